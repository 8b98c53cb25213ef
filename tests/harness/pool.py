"""Sets of ranks that stay alive from one test to the next."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Listener, wait
from pathlib import Path

from tests.simulator import autoload

ROOT = Path(__file__).parents[2]
MOST_IDLE_RANKS = 14
LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "SLURM_", "MS_WORKER", "HYPER_PARALLEL_")
LAUNCHER_VARIABLES += ("TORCHELASTIC_", "OMPI_", "PMI", "MV2_", "PET_")
KEPT_VARIABLES = ("HYPER_PARALLEL_SHARE_DEVICES", "HYPER_PARALLEL_CUSTOM_OPS")


class RankFailure(AssertionError):
    """A test body failed on a rank. The text is that rank's traceback."""


def clean_environment(**extra):
    """The environment for a process that a test starts: this checkout, one thread, and no launcher's variables."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHER_VARIABLES)}
    environment |= {name: os.environ[name] for name in KEPT_VARIABLES if name in os.environ}
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    return {**environment, **threads, "GLOG_v": "3", "PYTHONPATH": str(ROOT), **autoload.inherited(), **extra}


class Server:
    def __init__(self, backend, folder, preloads):
        self.listener = Listener(f"{folder}/{backend}", backlog=64)
        command = [sys.executable, "-m", "tests.harness.server", self.listener.address, backend, *preloads]
        self.process = subprocess.Popen(command, cwd=folder, env=clean_environment(HYPER_PARALLEL_PLATFORM=backend))
        self.control = self.listener.accept()

    def fork(self, environment):
        self.control.send(environment)
        connection = self.listener.accept()
        return connection.recv(), connection

    def close(self):
        self.process.kill()
        self.process.wait()
        self.listener.close()


class Ranks:
    _jobs = itertools.count(1)

    def __init__(self, server, size, environment):
        job = {
            "WORLD_SIZE": str(size),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": "1",  # ranks on one host only use it to tell jobs apart
            "TORCHELASTIC_RUN_ID": f"{os.getpid()}.{next(self._jobs)}",
            "HYPER_PARALLEL_TIMEOUT": "120",
            "HYPER_PARALLEL_INTERFACE": "127.0.0.1",  # however slow a rank is to start
            **environment,
        }
        forked = [server.fork({**job, "RANK": str(rank), "LOCAL_RANK": str(rank)}) for rank in range(size)]
        self.pids, self.connections = zip(*forked)
        self.alive = True

    def run(self, function, *args, **kwargs):
        """Call a module-level function on every rank and return the results. Any failure ends these ranks."""
        try:
            for connection in self.connections:
                connection.send((function.__module__, function.__name__, args, kwargs))
            return self._collect(time.monotonic() + 400)
        except BaseException:
            self.close()
            raise

    def _collect(self, deadline):
        results, pending = {}, list(self.connections)
        while pending:
            ready = wait(pending, max(0, deadline - time.monotonic()))
            if not ready:
                raise RankFailure(f"ranks {[self.connections.index(c) for c in pending]} did not finish")
            for connection in ready:
                rank = self.connections.index(connection)
                try:
                    succeeded, results[rank] = connection.recv()
                except (EOFError, ConnectionError):
                    raise RankFailure(f"rank {rank} died") from None
                if not succeeded:
                    raise RankFailure(f"on rank {rank} of {len(self.pids)}:\n{results[rank]}")
                pending.remove(connection)
        return [results[rank] for rank in range(len(self.pids))]

    def close(self):
        if self.alive:
            self.alive = False
            for pid, connection in zip(self.pids, self.connections):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                connection.close()


class Pool:
    def __init__(self, device="cpu"):
        self._device = device
        self._folder = tempfile.TemporaryDirectory(prefix="ranks")
        self._servers, self._idle = {}, {}

    def fresh(self, backend, size, link=None, device="cpu", **environment):
        """New ranks, which the caller closes. With `link=None` they have not joined each other yet."""
        from tests.harness.rank import join

        if backend not in self._servers:
            # For gloo, and what takes each rank seconds to load. That may ask CUDA, which no fork can use afterwards.
            is_safe = backend == "torch" and self._device == "cpu"
            preloads = ["torch._dynamo", "transformers.modeling_utils"] if is_safe else ["torch.distributed"]
            self._servers[backend] = Server(backend, self._folder.name, preloads)
        ranks = Ranks(self._servers[backend], size, environment)
        if link:
            ranks.run(join, link, device)
        return ranks

    def shared(self, backend, size, link="default", device="cpu"):
        """Joined ranks that other tests have used and will use."""
        key = backend, size, link, device
        ranks = self._idle.pop(key, None)
        if ranks is None or not ranks.alive:
            while sum(len(idle.pids) for idle in self._idle.values()) + size > MOST_IDLE_RANKS:
                self._idle.pop(next(iter(self._idle))).close()
            ranks = self.fresh(backend, size, link, device)
        self._idle[key] = ranks
        return ranks

    def close(self):
        for closable in (*self._idle.values(), *self._servers.values()):
            closable.close()
        self._folder.cleanup()
