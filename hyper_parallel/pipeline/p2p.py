"""Carries lists of tensors between stages, whatever their shapes turn out to be.

A header says what a message holds. Once two messages in a row between two stages were alike, the receiver expects a
third and posts for header and tensors together, so they travel while it computes. If the next one differs after all,
the sender fills those buffers with zeros, and the real tensors follow.

Whether anything follows is known only from the header. So a rank reads it before it posts anything else, which keeps
the order that `program` has proved. Only where messages do not queue can a send go first, so that its reader need not
wait for this rank's next input.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hyper_parallel.pipeline.actions import Message
from hyper_parallel.platform import Group, Shape, Tensor, memory
from hyper_parallel.platform.api import Incoming
from hyper_parallel.transport.arrays import DTYPES

HEADER_WORDS = 512  # a tensor takes two, and one for each dimension
_SENDS_IN_FLIGHT = 2  # each holds its tensors
_DTYPE_NAMES = tuple(DTYPES)


class Spec(NamedTuple):
    shape: Shape
    dtype: str
    requires_grad: bool


Specs = tuple[Spec | None, ...]


class Parcel(NamedTuple):
    specs: Specs
    tensors: Sequence[Tensor | None]


class _Route:
    """What both ends remember of the messages from one stage to another."""

    def __init__(self) -> None:
        self.last: Specs | None = None
        self.expected: Specs = ()
        self.is_fixed = False

    def note(self, specs: Specs, static: bool) -> None:
        self.expected = specs if static or specs == self.last else ()
        self.last, self.is_fixed = specs, static


class P2PCommunicator:
    def __init__(self, group: Group, static_shapes: bool) -> None:
        self._group, self._static = group, static_shapes
        self._routes: dict[tuple[int, int], _Route] = {}
        self._headers: dict[tuple[int, int], tuple[Specs, Tensor]] = {}
        self._sends: deque[Callable[[], object]] = deque()
        self._unread: tuple[Message, int, Callable[[], list[Tensor]]] | None = None
        self._arrivals: dict[Message, Callable[[], Parcel]] = {}

    def hand_over(self, message: Message, parcel: Parcel) -> None:
        """To a stage on this rank."""
        self._arrivals[message] = lambda: parcel

    def send(self, message: Message, peer: int) -> None:
        """Send on what was handed over, without waiting for it to arrive."""
        specs, tensors = self._arrivals.pop(message)()
        route = self._route(message)
        if route.is_fixed and specs != route.expected:
            raise ValueError(
                f"With static_shapes=True all micro-batches of a step must be alike, but {message} are {_shown(specs)} "
                f"after {_shown(route.expected)}. Pad the batch, or leave static_shapes off."
            )
        payload = [memory.contiguous(t) for t in tensors if t is not None and all(t.shape)]
        if route.is_fixed:
            batches = [payload]
        elif _buffers(specs) == _buffers(route.expected):
            batches = [[self._header(message, specs), *payload]]
        else:
            filler = [memory.zeros(*buffer, self._group.device_type) for buffer in _buffers(route.expected)]
            batches = [[self._header(message, specs), *filler], payload]
        route.note(specs, self._static)
        if self._group.queues_messages:
            self._read_header()
        doing = f"sending {message}"
        waits = [self._group.exchange([(peer, t) for t in batch], (), doing) for batch in batches if batch]
        self._sends.append(lambda: [wait() for wait in waits])
        self._finish_old_sends()

    def post_receive(self, message: Message, peer: int) -> None:
        self._read_header()
        route = self._route(message)
        specs = route.expected
        if route.is_fixed:
            wait = self._receive(message, peer, _buffers(specs))
            self._arrivals[message] = lambda: self._parcel(specs, wait())
        else:
            self._unread = message, peer, self._receive(message, peer, [((HEADER_WORDS,), "int64"), *_buffers(specs)])

    def take(self, message: Message) -> Parcel:
        if message not in self._arrivals:
            self._read_header()
        return self._arrivals.pop(message)()

    def finish_step(self) -> None:
        while self._sends:
            self._sends.popleft()()
        for route in self._routes.values():
            route.is_fixed = False

    def _read_header(self) -> None:
        if self._unread is None:
            return
        (message, peer, wait), self._unread = self._unread, None
        header, *tensors = wait()
        route, specs = self._route(message), decode(memory.to_numpy(header).tolist())
        if _buffers(specs) == _buffers(route.expected):
            self._arrivals[message] = lambda: self._parcel(specs, tensors)
        else:
            rest = self._receive(message, peer, _buffers(specs))
            self._arrivals[message] = lambda: self._parcel(specs, rest())
        route.note(specs, self._static)
        self._finish_old_sends()

    def _finish_old_sends(self) -> None:
        # Not while a header is unread: their reader may be waiting to send what follows it.
        while self._unread is None and len(self._sends) > _SENDS_IN_FLIGHT:
            self._sends.popleft()()

    def _receive(self, message: Message, peer: int, buffers: list[tuple[Shape, str]]) -> Callable[[], list[Tensor]]:
        incoming = [Incoming(peer, *buffer) for buffer in buffers]
        return self._group.exchange((), incoming, f"receiving {message}") if incoming else list

    def _parcel(self, specs: Specs, received: list[Tensor]) -> Parcel:
        filled, zeros, device = iter(received), memory.zeros, self._group.device_type
        return Parcel(
            specs, [s and (next(filled) if math.prod(s.shape) else zeros(s.shape, s.dtype, device)) for s in specs]
        )

    def _route(self, message: Message) -> _Route:
        return self._routes.get(message[:2]) or self._routes.setdefault(message[:2], _Route())

    def _header(self, message: Message, specs: Specs) -> Tensor:
        kept = self._headers.get(message[:2])
        if kept is None or kept[0] != specs:
            header = memory.from_numpy(np.array(encode(specs), np.int64), self._group.device_type)
            kept = self._headers[message[:2]] = specs, header
        return kept[1]


def encode(specs: Specs) -> list[int]:
    words = [len(specs)]
    for spec in specs:
        if spec is None:
            words.append(-1)
        else:
            words += [2 * _DTYPE_NAMES.index(spec.dtype) + spec.requires_grad, len(spec.shape), *spec.shape]
    if len(words) > HEADER_WORDS:
        raise ValueError(
            f"{len(specs)} tensors are too many to pass between stages: their header needs {len(words)} of "
            f"{HEADER_WORDS} words, two a tensor and one a dimension. Stack some of them."
        )
    return words + [0] * (HEADER_WORDS - len(words))


def decode(words: Sequence[int]) -> Specs:
    stream = iter(words)
    specs: list[Spec | None] = []
    for _ in range(next(stream)):
        if (code := next(stream)) < 0:
            specs.append(None)
        else:
            shape = tuple([next(stream) for _ in range(next(stream))])
            specs.append(Spec(shape, _DTYPE_NAMES[code // 2], bool(code % 2)))
    return tuple(specs)


def _buffers(specs: Specs) -> list[tuple[Shape, str]]:
    """Empty tensors do not travel."""
    return [(spec.shape, spec.dtype) for spec in specs if spec and math.prod(spec.shape)]


def _shown(specs: Specs) -> str:
    return ", ".join(f"{spec.dtype}{list(spec.shape)}" for spec in specs if spec) or "no tensors"
