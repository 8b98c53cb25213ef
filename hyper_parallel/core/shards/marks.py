"""Says beside a tensor that it holds only this rank's values, and how to get and write the whole of it."""

from __future__ import annotations

import contextlib
import math
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol, TypeVar

from hyper_parallel.core.params import owner_of, write_part
from hyper_parallel.core.shards.overflow import OverflowVote
from hyper_parallel.dtensor.layout import LAYOUT, Layout, layout_of
from hyper_parallel.dtensor.parts import catch_up, from_first_rank, gather_whole, padded_part
from hyper_parallel.platform import Shape, Tensor, guards, memory, ops
from hyper_parallel.platform.common.backend import ACTS_WHOLE, MARK, Total

_PATIENCE = 20  # seconds
V = TypeVar("V")


class Mark(Protocol):
    @property
    def shape(self) -> Shape:
        """Of the whole."""

    def whole(self, tensor: Tensor, doing: str) -> Tensor: ...

    def own(self, tensor: Tensor, whole: Tensor) -> Tensor:
        """This rank's values of a whole, in the tensor's shape."""

    def write(self, tensor: Tensor, whole: Tensor, doing: str) -> None: ...


@dataclass(frozen=True, eq=False)
class Part:
    """A shard, its gradient, or a copy of either that may be reshaped."""

    layout: Layout
    stored: Shape  # of the shard
    shape: Shape
    is_gathered_to_compute: bool  # otherwise a forward computes with the part itself
    home: Tensor | None = field(default=None, repr=False)  # the parameter whose memory it shares
    is_gradient: bool = False
    is_plain: bool = False  # only its norms and the check for overflow cover all ranks
    stages: OverflowVote | None = None  # the pipeline that it is a part of
    key: int = 0  # there, the id of its parameter

    def whole(self, tensor: Tensor, doing: str) -> Tensor:
        if memory.device_of(tensor) == "meta":
            return memory.zeros(self.shape, memory.dtype_name(tensor), "meta")
        if (lent := self._lent(tensor)) is not None:
            return memory.copy(lent).reshape(self.shape)
        catch_up(self.parameter(tensor))
        with _reminding(doing):
            return gather_whole(memory.contiguous(tensor).reshape(self.stored), self.layout, doing).reshape(self.shape)

    def own(self, tensor: Tensor, whole: Tensor) -> Tensor:
        like = memory.contiguous(tensor).reshape(self.stored)
        return padded_part(whole.reshape(self.layout.shape), self.layout, like).reshape(memory.shape_of(tensor))

    def write(self, tensor: Tensor, whole: Tensor, doing: str) -> None:
        if (lent := self._lent(tensor)) is not None:
            memory.write(lent, whole)
        elif memory.device_of(whole) != "meta":
            whole = from_first_rank(memory.contiguous(whole).reshape(self.layout.shape), self.layout, doing)
            write_part(self.parameter(tensor), self.layout.cut(whole))

    def parameter(self, tensor: Tensor) -> Tensor:
        return tensor if self.home is None else self.home

    def _lent(self, tensor: Tensor) -> Tensor | None:
        """Inside `gathered` the whole is at hand, so a rank may use it alone."""
        owner = owner_of(parameter := self.parameter(tensor))
        lent = owner.lend(parameter) if owner else None
        is_same = lent is not None and memory.dtype_name(lent) == memory.dtype_name(tensor)
        return lent if lent is not None and is_same and tuple(lent.shape) == self.layout.shape else None

    def acts_whole(self, tensor: Tensor) -> bool:
        return bool(vars(self.parameter(tensor)).get(ACTS_WHOLE))

    @cached_property
    def plain(self) -> Part:
        return replace(self, home=None, is_plain=True)

    @cached_property
    def is_laid_out(self) -> bool:
        return not self.is_plain and self.shape == self.layout.shape


@contextlib.contextmanager
def _reminding(doing: str) -> Iterator[None]:
    """Ranks that wait in another library's collective cannot be seen to diverge, and our timeout is long."""
    timer = threading.Timer(_PATIENCE, warnings.warn, [f"For {_PATIENCE} s, this rank has been {doing}."])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@dataclass(frozen=True, eq=False)
class Joined:
    """Flat tensors laid end to end, with their local lengths. One without a part is whole on every rank."""

    pieces: tuple[tuple[Part | None, int], ...]

    @property
    def shape(self) -> Shape:
        return (sum(self._whole_lengths()),)

    def whole(self, tensor: Tensor, doing: str) -> Tensor:
        return ops.cat([part.whole(piece, doing) if part else piece for part, piece in self._apart(tensor)], 0)

    def own(self, tensor: Tensor, whole: Tensor) -> Tensor:
        pairs = zip(self._apart(tensor), ops.split(whole, self._whole_lengths(), 0))
        return ops.cat([part.own(piece, values) if part else values for (part, piece), values in pairs], 0)

    def write(self, tensor: Tensor, whole: Tensor, doing: str) -> None:
        memory.write(tensor, self.own(tensor, whole))

    def _apart(self, tensor: Tensor) -> list[tuple[Part | None, Tensor]]:
        parts, lengths = zip(*self.pieces)
        return list(zip(parts, ops.split(memory.alias(tensor), lengths, 0)))

    def _whole_lengths(self) -> list[int]:
        return [math.prod(part.shape) if part else length for part, length in self.pieces]


class Gathered:
    """The whole of a marked tensor. It marks its views, since what is written to them must reach the shards."""

    def __init__(self, source: Tensor, mark: Mark, doing: str) -> None:
        self.source, self.mark, self.values = source, mark, mark.whole(source, doing)
        self._seen = self._version()

    def refresh(self, doing: str, *, always: bool) -> None:
        if (always or self._seen != self._version()) and memory.device_of(self.values) != "meta":
            memory.write(self.values, self.mark.whole(self.source, doing))
            self._seen = self._version()

    def write_back(self, doing: str) -> None:
        self.mark.write(self.source, self.values, doing)
        self._seen = self._version()

    def _version(self) -> int:
        return memory.version(self.mark.parameter(self.source) if isinstance(self.mark, Part) else self.source)


def mark_of(tensor: Tensor) -> Part | Joined | Gathered | Total | None:
    mark: Part | Joined | Gathered | Total | None = vars(tensor).get(MARK)
    return mark


def marked(tensor: Tensor, mark: Part | Joined | Gathered | Total) -> Tensor:
    state = vars(tensor)
    state[MARK] = mark
    if type(mark) is Part and mark.is_laid_out:
        state[LAYOUT] = mark.layout  # for full_tensor and checkpoints
    guards.intercept(tensor, True)
    return tensor


def unmark(tensor: Tensor) -> None:
    if vars(tensor).pop(MARK, None):
        guards.intercept(tensor, False)


def mark_parameter(parameter: Tensor) -> None:
    """After its layout has changed. One that every rank holds whole needs no guard, unless it is being initialised."""
    state, layout = vars(parameter), layout_of(parameter)
    _gradient_marks.pop(id(parameter), None)
    if layout is None:
        return
    stored = memory.shape_of(parameter)
    is_initialised = state.get(ACTS_WHOLE) or memory.device_of(parameter) == "meta"
    if layout.cutting_groups or stored != layout.shape or is_initialised:
        marked(parameter, Part(layout, stored, layout.shape, owner_of(parameter) is not None))
    else:
        unmark(parameter)


def act_whole(parameter: Tensor, is_on: bool) -> bool:
    """Switch whether a split parameter shows its whole shape too. Returns whether it did."""
    if (was_on := guards.act_whole(parameter, is_on)) != is_on:
        mark_parameter(parameter)
    return was_on


# Not on the parameters, which a pipeline's users may pickle and copy.
_stages: dict[int, OverflowVote] = {}
_gradient_marks: dict[int, Part | None] = {}


def gradient_mark(parameter: Tensor) -> Part | None:
    """None if its gradient needs no guard."""
    if (key := id(parameter)) not in _gradient_marks:
        stored, stages = memory.shape_of(parameter), _stages.get(key)
        layout = layout_of(parameter) or Layout(stored)
        is_cut = bool(layout.cutting_groups)
        part = Part(layout, stored, layout.shape, True, is_gradient=True, is_plain=not is_cut, stages=stages, key=key)
        is_shared = layout.is_split and any(split.mesh.size() > 1 for split in layout.splits)
        _remember(_gradient_marks, parameter, part if is_shared or stages else None)
    return _gradient_marks[key]


def join_pipeline(parameters: Sequence[Tensor], stages: OverflowVote) -> None:
    """From now on, a check of these parameters' gradients for overflow covers all stages."""
    for parameter in parameters if stages.group.size > 1 else ():
        if _stages.get(id(parameter)) is not stages:
            _gradient_marks.pop(id(parameter), None)
            _remember(_stages, parameter, stages)
            stages.parameters[id(parameter)] = parameter


def stages_of(parameters: Sequence[Tensor]) -> OverflowVote | None:
    return next(filter(None, map(_stages.get, map(id, parameters))), None)


def _remember(table: dict[int, V], parameter: Tensor, value: V) -> None:
    table[id(parameter)] = value
    weakref.finalize(parameter, table.pop, id(parameter), None)


def is_strong(tensor: Tensor) -> bool:
    """Whether all that is not local acts on its whole."""
    mark = mark_of(tensor)
    return isinstance(mark, Joined) or (isinstance(mark, Part) and not mark.is_plain)
