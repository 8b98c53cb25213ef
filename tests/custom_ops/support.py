import contextlib
from unittest import mock

from hyper_parallel import custom_ops, native


@contextlib.contextmanager
def nothing_loaded(components=None):
    """Ranks are shared with other tests, which get back what they had. No component is installed but those given."""
    before = custom_ops.loaded()
    custom_ops.unload()
    try:
        with mock.patch.object(native, "FOLDER", components or native.FOLDER / "nothing"):
            yield
    finally:
        custom_ops.unload()
        for name in before:
            custom_ops.load(name)
