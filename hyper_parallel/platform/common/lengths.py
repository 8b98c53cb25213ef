"""How long the other ranks' parts of a plain tensor are.

CPU ranks ask each other. On a device the answer would stall the host, so a planned forward keeps a record of the cuts
that its ranks already know: those that it has made or asked for, and those that it was given. Each place that needs
lengths asks once, and notes which of these cuts the answer was. From then on it takes that cut.

What must stay true:
- All ranks of a group ask at the same places. So whether to ask depends only on what all of them know.
- Equal cuts may be equal by chance. So a place is known by which cuts before it were equal, and asks again until its
  cut has been the answer for two different sets of lengths.
- A rank whose own length is not that of the cut asks anyway. If the others do not, the divergence names the place.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from hyper_parallel.platform import autograd, memory
from hyper_parallel.platform.api import Group, Module, Shape, Tensor
from hyper_parallel.platform.common.collectives import Ranges, gathered_numbers, ranges_of, resized
from hyper_parallel.platform.common.replay import remembered
from hyper_parallel.platform.common.transfers import check_later
from hyper_parallel.platform.common.tree import tree_leaves
from hyper_parallel.transport.arrays import Array

KnownCut: TypeAlias = tuple[Group, Ranges]
# By a place's pattern: the number of its cut, if any, and the one set of lengths for which that is proven, or None.
_Answers: TypeAlias = dict[int, tuple[int | None, int | None]]

_marks: dict[int, KnownCut] = {}  # by a tensor's id. An attribute would be saved with it
_CHANGED = " (they had matched another cut by chance: pass that tensor as a DTensor, or straight from shard_sequence)"
_MOST_PLACES = 1 << 16  # for one group, if a model's path changes with every call


class _Record:
    """What the ranks of one group all know, in one forward."""

    def __init__(self, answers: _Answers, sizes: Sequence[int]) -> None:
        self._answers, self._sizes = answers, sizes  # of all dims of this rank's arguments
        self._cuts: list[Ranges] = []
        self._pattern = self._lengths = 0

    def note(self, ranges: Ranges) -> None:
        if (ranges := tuple(ranges)) not in self._cuts:
            self._cuts.append(ranges)
            self._lengths = hash((self._lengths, ranges))
        self._pattern = hash((self._pattern, self._cuts.index(ranges)))

    def find(self, group: Group, shape: Shape, dim: int, doing: str) -> Ranges:
        place = self._pattern = hash((self._pattern, doing))
        number, proven_for = self._answers.get(place, (-1, 0))
        is_trusted = number is not None and number >= 0 and proven_for in (None, self._lengths)
        if is_trusted and number is not None:
            if len(self._cuts[number][group.index]) == shape[dim]:
                return self._cuts[number]
            doing += _CHANGED
        # The arguments' sizes ride along, since cuts that the user made come from them.
        sizes = tuple(self._sizes)
        table = _exchange(group, (*shape, hash(sizes), hash(tuple(map(sizes.index, sizes)))), doing)
        ranges = _joined([row[:-2] for row in table], dim, doing)
        if len(self._answers) >= _MOST_PLACES:
            self._answers.clear()
        if number is None or ranges not in self._cuts or number not in (-1, self._cuts.index(ranges)):
            self._answers[place] = None, None
            self._lengths = hash((self._lengths, *[row[-2] for row in table]))
            self._pattern = hash((self._pattern, *[row[-1] for row in table]))
            self.note(ranges)
        else:
            self._answers[place] = self._cuts.index(ranges), self._lengths if number < 0 else None
        return ranges


class _Scope(threading.local):
    record_of: Callable[[Group], _Record] | None = None
    given: Sequence[KnownCut] = ()


_scope = _Scope()


class RecordCuts:
    """Goes around the forward of a module with a plan on a device. The outermost one keeps the records."""

    def __init__(self) -> None:
        self._answers: dict[tuple[int, ...], _Answers] = {}

    def __deepcopy__(self, memo: object) -> RecordCuts:
        return RecordCuts()

    def __call__(self, module: Module, call: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if not autograd.untraced(self._open, (args, kwargs)):
            return call(*args, **kwargs)
        try:
            return call(*args, **kwargs)
        finally:
            autograd.untraced(setattr, _scope, "record_of", None)

    def _open(self, arguments: object) -> bool:
        if _scope.record_of:
            return False
        tensors, records = tree_leaves(arguments), dict[tuple[int, ...], _Record]()
        sizes = [size for tensor in tensors for size in tensor.shape]

        def record_of(group: Group) -> _Record:
            if group.ranks not in records:
                records[group.ranks] = _Record(self._answers.setdefault(group.ranks, {}), sizes)
            return records[group.ranks]

        _scope.record_of = record_of
        # Beside an input whose cut is unknown, marks could match its lengths by chance. Asking sees all the inputs.
        marks = [cut for tensor in tensors if (cut := _marks.get(id(tensor)))]
        for group, ranges in (*_scope.given, *(marks if len(marks) == sum(t.ndim > 0 for t in tensors) else ())):
            record_of(group).note(ranges)
        return True


@contextlib.contextmanager
def known_cuts(cuts: Sequence[KnownCut]) -> Iterator[None]:
    """Cuts that the inputs of the forwards inside may have. All ranks of a group give the same."""
    outer, _scope.given = _scope.given, cuts
    try:
        yield
    finally:
        _scope.given = outer


@contextlib.contextmanager
def unrecorded_cuts() -> Iterator[None]:
    """For a call that only one step makes. It must not change the places that the other steps know."""
    outer, _scope.record_of = _scope.record_of, None
    try:
        yield
    finally:
        _scope.record_of = outer


def note_cut(group: Group, ranges: Ranges) -> None:
    """All ranks call it, where a tensor with these runs goes on as a plain one."""
    if group.device_type != "cpu":
        autograd.untraced(_note, group, ranges)


def _note(group: Group, ranges: Ranges) -> None:
    if _scope.record_of:
        _scope.record_of(group).note(ranges)


def mark_cut(tensor: Tensor, group: Group, ranges: Ranges) -> Tensor:
    """For a tensor that was cut outside a forward, and may be passed to one."""
    if group.device_type != "cpu":
        _mark(tensor, (group, ranges))
        note_cut(group, ranges)
    return tensor


def carry_marks(originals: object, copies: object) -> None:
    """From the tensors of some arguments to those that have taken their places."""
    for original, copy in (
        zip(tree_leaves(originals), tree_leaves(copies)) if _marks and copies is not originals else ()
    ):
        if copy is not original and (cut := _marks.get(id(original))):
            _mark(copy, cut)


def _mark(tensor: Tensor, cut: KnownCut) -> None:
    _marks[id(tensor)] = cut
    weakref.finalize(tensor, _marks.pop, id(tensor), None)


def ranges_in(group: Group, shape: Shape, dim: int, doing: str) -> Ranges:
    """The runs along `dim` that the ranks' tensors make when laid end to end."""
    if group.size == 1:
        return (range(shape[dim]),)
    find = partial(_find, group, tuple(shape), dim, doing)
    return autograd.untraced(find) if group.device_type == "cpu" else autograd.untraced(remembered, find)


def _find(group: Group, shape: Shape, dim: int, doing: str) -> Ranges:
    if _scope.record_of and group.device_type != "cpu":
        return _scope.record_of(group).find(group, shape, dim, doing)
    return _joined(_exchange(group, shape, doing), dim, doing)


def check_same_shape(group: Group, shape: Shape, doing: str, subject: str) -> None:
    def check(table: Array) -> None:
        if (table != table[0]).any():
            raise ValueError(f"{subject} all ranks hold one shape, but they hold {list(map(tuple, table.tolist()))}.")

    def gather() -> None:
        own = memory.from_numpy(np.array(shape, np.int64), group.device_type)
        check_later(check, group.all_gather([own], [(group.size, len(shape))], doing)())

    if group.size > 1 and shape:
        autograd.untraced(gather)


def _exchange(group: Group, numbers: Sequence[int], doing: str) -> list[Shape]:
    return list(map(tuple, gathered_numbers(group, np.array(numbers, np.int64), doing).tolist()))


def _joined(shapes: Sequence[Shape], dim: int, doing: str) -> Ranges:
    if len({resized(other, dim, 0) for other in shapes}) > 1:
        raise ValueError(f"The ranks hold shapes {shapes} while {doing}, but they may differ only in dim {dim}.")
    return ranges_of([other[dim] for other in shapes])
