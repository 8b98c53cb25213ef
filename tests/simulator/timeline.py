"""Reads the device's journal (see native/state.h): counts, peak memory, races, and the time on a modelled H100.

Each stream has a vector clock and the time at which it falls idle. Two accesses race if they overlap, one writes, and
neither the later one's stream nor the host has waited for the earlier. A kernel takes the longer of its memory traffic
and its arithmetic, and starts when the host has launched it and its stream is idle.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

MEMORY, PCIE, LINK, SLOW_LINK = 2.6e12, 25e9, 350e9, 50e9  # bytes a second, as usually achieved
TENSOR_CORES, FLOAT32 = 650e12, 50e12  # FLOP a second. float32 gets no tensor cores by default
LAUNCH, SHORTEST_KERNEL, LATENCY = 8e-6, 2e-6, 20e-6  # seconds: the host's for an op, a kernel's, a collective's
MAIN_STREAM = "0"


@dataclass
class Report:
    kernels: Counter = field(default_factory=Counter)  # by op
    traffic: Counter = field(default_factory=Counter)  # bytes read and written, by (op, "main" or "side")
    syncs: Counter = field(default_factory=Counter)  # by "why file:line"
    collectives: Counter = field(default_factory=Counter)  # by "call:dtype"
    wire: Counter = field(default_factory=Counter)  # bytes that this rank sends, by "call:dtype"
    faults: Counter = field(default_factory=Counter)
    warnings: Counter = field(default_factory=Counter)
    communicators: int = 0  # that made their first call
    flops: float = 0.0  # of products and attention
    peak: int = 0  # bytes
    time: float = 0.0  # modelled seconds
    busy: float = 0.0  # of those, the main stream's in kernels

    @property
    def copied(self):
        """Bytes that casts, copies and concatenations read and wrote, on all streams."""
        return sum(count for (op, _), count in self.traffic.items() if "copy" in op or "cat" in op)

    def __str__(self):
        return (
            f"{self.kernels.total()} kernels, {self.collectives.total()} collectives, "
            f"{self.wire.total() / 1e6:.3f} MB sent, {self.copied / 1e6:.3f} MB copied, peak {self.peak / 1e6:.3f} MB, "
            f"{self.time * 1e3:.2f} ms modelled; syncs {dict(self.syncs)}, faults {dict(self.faults)}, "
            f"warnings {dict(self.warnings)}"
        )


@dataclass
class Block:
    size: int
    home: str  # the stream that it was allocated on
    lent_to: set = field(default_factory=set)
    uses: dict = field(default_factory=dict)  # the latest (tick, op) for each (stream, mode, first, end)


class Timeline:
    """It must read the whole journal, in order. There is one method for each kind of entry."""

    def __init__(self):
        self._blocks, self._events, self._memory = {}, {}, 0
        self._clocks, self._host_clock = defaultdict(Counter), Counter()
        self._idle_at, self._host_time = defaultdict(float), 0.0

    def read(self, journal, link=LINK):
        """The report on one piece, which starts with the host and all streams idle."""
        self._report, self._link = Report(peak=self._memory), link
        start = self._host_time = self._end()
        for entry in journal.splitlines():
            kind, *words = entry.split()
            getattr(self, f"_{kind}")(*words)
        self._report.time = self._end() - start
        return self._report

    def _allocate(self, block, size, stream):
        self._blocks[block] = Block(int(size), stream)
        self._memory += int(size)
        self._report.peak = max(self._report.peak, self._memory)

    def _free(self, name):
        """Stricter than a caching allocator, where only a reuse can race."""
        block = self._blocks.pop(name)
        self._memory -= block.size
        for (stream, *_), (tick, op) in block.uses.items():
            if stream not in block.lent_to and not self._has_waited(block.home, stream, tick):
                self._report.faults[f"freed while {op} may still run"] += 1

    def _lend(self, block, stream):
        if block in self._blocks:
            self._blocks[block].lent_to.add(stream)

    def _record(self, event, stream):
        self._events[event] = self._clocks[stream].copy(), max(self._idle_at[stream], self._host_time)

    def _wait(self, event, stream):
        clock, time = self._events[event]
        self._clocks[stream] |= clock
        self._idle_at[stream] = max(self._idle_at[stream], time)

    def _seen(self, event):
        self._host_clock |= self._events[event][0]

    def _sync(self, on, which, *why_and_place):
        self._report.syncs[" ".join(why_and_place)] += 1
        streams = {"device": list(self._clocks), "stream": [which], "event": []}[on]
        awaited = [(self._clocks[stream], self._idle_at[stream]) for stream in streams]
        for clock, time in [self._events[which]] if on == "event" else awaited:
            self._host_clock |= clock
            self._host_time = max(self._host_time, time)

    def _kernel(self, stream, op, flops, itemsize, *accesses):
        moved = self._access(stream, op, accesses)
        bandwidth = PCIE if op in ("h2d", "d2h") else MEMORY
        cost = max(SHORTEST_KERNEL, moved / bandwidth, float(flops) / (FLOAT32 if itemsize == "4" else TENSOR_CORES))
        self._report.kernels[op] += 1
        self._report.flops += float(flops)
        self._report.traffic[op, "main" if stream == MAIN_STREAM else "side"] += moved
        self._report.busy += cost * (stream == MAIN_STREAM)
        self._launch(stream, cost)

    def _collective(self, stream, call, sent, carried, *accesses):
        self._access(stream, call, accesses)
        self._report.collectives[call] += 1
        self._report.wire[call] += int(sent)
        self._launch(stream, LATENCY + int(carried) / self._link)

    def _communicator(self):
        self._report.communicators += 1

    def _fault(self, *words):
        self._report.faults[" ".join(words)] += 1

    def _warning(self, *words):
        self._report.warnings[" ".join(words)] += 1

    def _access(self, stream, op, accesses):
        """Check an op's accesses for races, and return the bytes that it moves."""
        self._clocks[stream][stream] += 1
        moved = 0
        for access in accesses:
            mode, block, *numbers = access.split(",")
            (first, end, count), uses = map(int, numbers), self._blocks[block].uses
            for (other, other_mode, other_first, other_end), (tick, earlier) in uses.items():
                conflicts = other != stream and "w" in mode + other_mode and other_first < end and first < other_end
                if conflicts and not self._has_waited(stream, other, tick):
                    self._report.faults[f"{op} races with {earlier}"] += 1
            uses[stream, mode, first, end] = self._clocks[stream][stream], op
            moved += count
        return moved

    def _has_waited(self, stream, for_stream, tick):
        return tick <= max(self._clocks[stream][for_stream], self._host_clock[for_stream])

    def _launch(self, stream, cost):
        self._host_time += LAUNCH
        self._idle_at[stream] = max(self._idle_at[stream], self._host_time) + cost

    def _end(self):
        return max([self._host_time, *self._idle_at.values()])
