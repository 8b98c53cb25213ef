"""Thousands of ranks on loopback sockets. Rank 0 is a real process; the others are threads that run the real code."""

import contextlib
import functools
import multiprocessing
import random
import resource
import secrets
import selectors
import sys
import threading
import time
from pathlib import Path

from hyper_parallel.core.objects import ObjectCollectives
from hyper_parallel.transport.door import knock
from hyper_parallel.transport.monitor import Monitor
from hyper_parallel.transport.rendezvous import FileBoard, Meeting, Venue, meet
from hyper_parallel.transport.world import World
from hyper_parallel.verification.judge import Weight, judge_step

TIMEOUT = 900
RANKS_A_PROCESS = 1024


class SimulatedMonitor(Monitor):
    """Its rank's thread runs only when `resume` lets it. Thousands that wake at once would fight over the GIL."""

    def play(self, stages):
        def run():
            self._may_run.acquire()
            try:
                self.receive("seat", "joining", [0])
                world = World(self.rank, self.size, self.rank % 8, Meeting(self, None, False, self.rank % 8), None)
                for stage in stages.values():
                    _finished(stage, world)
            finally:
                self._done = bool
                self._has_paused.release()

        self._may_run, self._has_paused = threading.Lock(), threading.Lock()
        self._may_run.acquire()
        self._has_paused.acquire()
        self._done = lambda: "seat" in self._values
        threading.Thread(target=run, daemon=True).start()

    def resume(self):
        """Read, and run the rank until it waits again. False once the connection has ended."""
        self._read()
        if self._done():
            self._may_run.release()
            self._has_paused.acquire()
        return self._connected

    def _wait_for(self, done, seconds):
        if not done():
            self._done = done
            self._has_paused.release()
            self._may_run.acquire()


def run_crowd(size, stages, open_files=None):
    """Call each of `stages` with every rank's world. Returns rank 0's (result, processor seconds, peak MiB) by stage.

    The peak is above what it held before the ranks joined. `open_files` are its soft and hard limits.
    """
    context, job = multiprocessing.get_context("spawn"), secrets.token_hex(8)
    reader, writer = context.Pipe(duplex=False)
    processes = [context.Process(target=_first, args=(job, size, stages, open_files, writer))]
    for start in range(1, size, RANKS_A_PROCESS):
        ranks = range(start, min(size, start + RANKS_A_PROCESS))
        processes.append(context.Process(target=_others, args=(job, ranks, size, stages)))
    try:
        with writer:
            for process in processes:
                process.start()
        assert reader.poll(TIMEOUT), "rank 0 did not finish"
        if isinstance(outcome := reader.recv(), Exception):
            raise outcome
        return outcome
    finally:
        for process in processes:
            process.kill()
            process.join()


def _first(job, size, stages, open_files, pipe):
    if open_files:
        resource.setrlimit(resource.RLIMIT_NOFILE, open_files)
    figures, before = {}, _status_mib("VmRSS")

    def measured(name, call):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        start, result = time.process_time(), call()
        figures[name] = result, time.process_time() - start, _status_mib("VmHWM") - before
        print(f"{size} ranks, {name}: {figures[name][1]:.2f} s, {figures[name][2]:.0f} MiB", file=sys.stderr)

    try:
        measured("join", lambda: meet(Venue(FileBoard(job)), 0, size, TIMEOUT))
        world = World(0, size, 0, figures["join"][0], None)
        figures["join"] = None, *figures["join"][1:]
        for name, stage in stages.items():
            measured(name, functools.partial(_finished, stage, world))
        pipe.send(figures)
    except Exception as error:
        pipe.send(error)
    time.sleep(TIMEOUT)


def _finished(stage, world):
    """With a barrier after it, so that rank 0's last answers are counted."""
    result = stage(world)
    world.monitor.barrier("ending a stage")
    return result


def _others(job, ranks, size, stages):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    threading.stack_size(256 << 10)
    while not (addresses := FileBoard(job).read()):
        time.sleep(0.01)

    with selectors.DefaultSelector() as selector, contextlib.suppress(OSError):
        for rank in ranks:
            wire = knock(*addresses[0], TIMEOUT)
            wire.send("join", rank, size, f"host{rank // 8}")
            selector.register(wire.socket, selectors.EVENT_READ, monitor := SimulatedMonitor(wire, rank, size, TIMEOUT))
            monitor.play(stages)
        while all(key.data.resume() for key, _ in selector.select()):
            pass


def _status_mib(name):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:")) / 1024


def nothing(world):
    """Leaves the barrier that follows every stage."""


def mesh_groups(world):
    """A step in each group of a mesh with 8 ranks a host."""
    for ranks in _groups(world.size, world.rank % 8), tuple(range(world.rank // 8 * 8, world.size)[:8]):
        world.monitor.barrier("making a group", ranks)


@functools.cache
def _groups(size, first):
    return tuple(range(first, size, 8))


def audit(world, shards=8, layers=32, astray=None):
    """The first-step audit of a Llama-8B, in so many shards. The rank `astray` has updated one weight differently."""
    weights = _weights(world.rank % shards, layers)
    if world.rank == astray:
        weights = [weights[0]._replace(after=[9.0] * 4), *weights[1:]]
    everyone = ObjectCollectives("auditing the first step", world)
    return judge_step(everyone, weights, {}, stage=0, may_idle=False, is_idle=False)


@functools.lru_cache(maxsize=8)
def _weights(shard, layers):
    shapes = {"q": (4096, 4096), "k": (1024, 4096), "v": (1024, 4096), "o": (4096, 4096), "down": (4096, 14336)}
    shapes |= {"gate": (14336, 4096), "up": (14336, 4096), "input_norm": (4096,), "post_attention_norm": (4096,)}
    named = {f"model.layers.{layer}.{name}.weight": shape for layer in range(layers) for name, shape in shapes.items()}
    named |= {
        "model.embed_tokens.weight": (128256, 4096),
        "model.norm.weight": (4096,),
        "lm_head.weight": (128256, 4096),
    }
    before = [random.Random(shard).random()] * 4
    return [Weight(name, f"{shape}{shard}", 0, before, [before[0] + 0.01] * 4) for name, shape in named.items()]
