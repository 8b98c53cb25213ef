"""A process that imports a framework once and forks ranks. It runs no op: MindSpore hangs if forked after one."""

import contextlib
import gc
import importlib
import os
import signal
import sys
import traceback
from multiprocessing.connection import Client
from pathlib import Path


def serve(address, backend, *preloads):
    control = Client(address)
    importlib.import_module(backend)
    for name in preloads:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    for name in ("hyper_parallel.trainer", "pytest"):
        importlib.import_module(name)
    gc.freeze()  # or each rank's first collection copies every page
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with contextlib.suppress(EOFError):
        while True:
            environment = control.recv()
            if os.fork() == 0:
                control.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                os.environ.update(environment)
                try:
                    work(Client(address))
                finally:
                    os._exit(0)


def work(connection):
    connection.send(os.getpid())
    while True:
        try:
            module, name, args, kwargs = connection.recv()
            calm_idle_threads()
            result = getattr(importlib.import_module(module), name)(*args, **kwargs)
            calm_idle_threads()
            connection.send((True, result))
        except EOFError:
            return
        except BaseException:
            connection.send((False, traceback.format_exc()))
        sys.stdout.flush()


def calm_idle_threads():
    """MindSpore's actor thread spins when it has no work, which halves the speed of ranks that share a core."""
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if (thread / "comm").read_text().startswith("ActorThread"):
                os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))


if __name__ == "__main__":
    serve(*sys.argv[1:])
