import contextlib
import os

from hyper_parallel import custom_ops

COMPILER = (os.environ.get("CC") or "cc").split()


@contextlib.contextmanager
def nothing_loaded():
    """Ranks are shared with other tests, which get back what they had."""
    before = custom_ops.loaded()
    custom_ops.unload()
    try:
        yield
    finally:
        custom_ops.unload()
        for name in before:
            custom_ops.load(name)
