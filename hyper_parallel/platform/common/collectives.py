"""Collectives along any dim, over runs of any lengths, and the nodes that make them differentiable.

`differentiable_*`, DTensor, and tensor, context and expert parallel all go through these, which make a tensor
contiguous before it reaches a group [layout.forward-contiguous] [layout.backward-contiguous].

`ranges` holds one run for each rank of the group. They ascend, may be empty, and equal ones are replicas.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from hyper_parallel.platform import get_platform, platform_of, start_world
from hyper_parallel.platform.api import Group, Shape, Tensor
from hyper_parallel.transport.arrays import Array, ReduceOp

Ranges = Sequence[range]


class LinearMap:
    """A change of a rank's tensor, and the change that its gradient takes on the way back."""

    __slots__ = ("back", "there")  # no NamedTuple: torch 2.9's compiler fails on a call of one that holds functions

    def __init__(self, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> None:
        self.there, self.back = there, back

    def __call__(self, tensor: Tensor) -> Tensor:
        autograd = platform_of(tensor).autograd
        return autograd.untraced(autograd.apply, self, (tensor,))[0]  # a compiler cannot follow a collective

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        return (platform_of(inputs[0]).memory.alias(self.there(inputs[0])),)

    def backward(self, *grads: Tensor | None) -> Sequence[Tensor | None]:
        return (None if grads[0] is None else self.back(grads[0]),)


class _SumGradients:
    def __init__(self, group: Group, doing: str) -> None:
        self._group, self._doing = group, doing
        self._kinds: list[tuple[tuple[int, ...], str, str]] = []

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        memory = get_platform().memory
        self._kinds = [(tuple(x.shape), memory.dtype_name(x), memory.device_of(x)) for x in inputs]
        return [memory.alias(tensor) for tensor in inputs]

    def backward(self, *grads: Tensor | None) -> Sequence[Tensor | None]:
        memory = get_platform().memory
        # Another rank may have used what this one did not.
        terms = [memory.zeros(*kind) if g is None else memory.contiguous(g) for g, kind in zip(grads, self._kinds)]
        return self._group.all_reduce(terms, self._doing)()


def with_summed_gradients(weights: Sequence[Tensor | None], group: Group, label: str) -> list[Tensor | None]:
    """Stand-ins for replicated weights that each rank applies to other data. One collective serves them all.

    The sum lies in the graph, at the point of use, so every way of taking or sharding gradients comes after it.
    """
    autograd, result = get_platform().autograd, list(weights)
    trained = {i: weight for i, weight in enumerate(weights) if weight is not None and autograd.requires_grad(weight)}
    if trained:
        node = _SumGradients(group, f"summing the gradients of {label}")
        for index, stand_in in zip(trained, autograd.untraced(autograd.apply, node, list(trained.values()))):
            result[index] = stand_in
    return result


def chain(moves: Sequence[LinearMap]) -> LinearMap:
    """One node for them all, so that backward never runs some of their collectives without the others."""

    def there(tensor: Tensor) -> Tensor:
        for move in moves:
            tensor = move.there(tensor)
        return tensor

    def back(grad: Tensor) -> Tensor:
        for move in reversed(moves):
            grad = move.back(grad)
        return grad

    return LinearMap(there, back)


def keep(tensor: Tensor) -> Tensor:
    return tensor


def ranges_of(lengths: Sequence[int]) -> tuple[range, ...]:
    return tuple(itertools.starmap(range, itertools.pairwise(itertools.accumulate(lengths, initial=0))))


def chunk_ranges(length: int, parts: int) -> tuple[range, ...]:
    """Equal runs, as `torch.chunk` cuts them: the last ones may be short or empty."""
    step = -(-length // parts)
    return tuple(range(min(i * step, length), min((i + 1) * step, length)) for i in range(parts))


@functools.lru_cache(256)
def even_ranges(length: int, parts: int) -> tuple[range, ...]:
    """Runs whose lengths differ by one at most, the longer ones first."""
    return ranges_of([len(range(i, length, parts)) for i in range(parts)])


def filled_ranges(length: int, parts: int) -> tuple[range, ...]:
    """Chunks, unless one of them would be empty: then even runs."""
    chunks = chunk_ranges(length, parts)
    return chunks if chunks[-1] else even_ranges(length, parts)


def gathered_values(group: Group, tensor: Tensor, doing: str) -> Array:
    """A row for each rank. The host waits for the device."""
    platform = platform_of(tensor)
    (table,) = group.all_gather([tensor], [(group.size, *tensor.shape)], doing)()
    values = platform.memory.to_numpy(table)
    if group.device_type != "cpu":
        start_world().raise_if_failed()  # a collective that was broken off leaves any values
    return values


def gathered_numbers(group: Group, own: Array, doing: str) -> Array:
    """The same for numbers that the host has. On a device that keeps only shapes, all ranks pass for this one."""
    memory, device = get_platform().memory, group.device_type
    table = gathered_values(
        group, memory.host_tensor(own) if device == "cpu" else memory.from_numpy(own, device), doing
    )
    return table if table[group.index].tobytes() == own.tobytes() else np.stack([own] * group.size)


def resized(shape: Shape, dim: int, length: int) -> Shape:
    return (*shape[:dim], length, *shape[dim + 1 :])


def zeros_like(tensor: Tensor, shape: Shape | None = None) -> Tensor:
    memory = platform_of(tensor).memory
    shape = tuple(tensor.shape) if shape is None else shape
    return memory.zeros(shape, memory.dtype_name(tensor), memory.device_of(tensor))


def split(whole: Tensor, dim: int, run: range) -> Tensor:
    """A copy of one run: a view would keep the whole alive."""
    shape = resized(whole.shape, dim, len(run))
    if not math.prod(shape):
        return zeros_like(whole, shape)
    return platform_of(whole).memory.copy(_view(whole, dim, run))


def embed(part: Tensor, dim: int, run: range, length: int) -> Tensor:
    """`part` in its run of a tensor of zeros."""
    before, after = (zeros_like(part, resized(part.shape, dim, n)) for n in (run.start, length - run.stop))
    return _join([before, part, after], dim, part, resized(part.shape, dim, length))


def all_reduce(tensor: Tensor, group: Group, doing: str, op: ReduceOp = "sum", scale: float = 1.0) -> Tensor:
    if not math.prod(tensor.shape):
        return tensor
    return group.all_reduce([platform_of(tensor).memory.contiguous(tensor)], doing, op, scale)()[0]


def all_gather(part: Tensor, group: Group, dim: int, ranges: Ranges, doing: str) -> Tensor:
    """The ranks' parts joined along `dim`."""
    memory = platform_of(part).memory
    shape = resized(part.shape, dim, ranges[-1].stop)
    if not math.prod(shape):
        return zeros_like(part, shape)
    longest = max(map(len, ranges))
    piece = memory.contiguous(part if part.shape[dim] == longest else _padded(part, dim, longest))
    if _lie_in_order(shape, dim, ranges):
        return group.all_gather([piece], [shape], doing)()[0]
    (flat,) = group.all_gather([piece], [(group.size * math.prod(piece.shape),)], doing)()
    step = math.prod(piece.shape)
    parts = [
        _unpack(flat, index * step, resized(shape, dim, len(run)))
        for index, run in enumerate(ranges)
        if run and index == ranges.index(run)
    ]
    return _join(parts, dim, part, shape)


def reduce_scatter(
    whole: Tensor, group: Group, dim: int, ranges: Ranges, doing: str, op: ReduceOp = "sum", scale: float = 1.0
) -> Tensor:
    """This rank's run of the reduction of the ranks' tensors."""
    memory = platform_of(whole).memory
    shape = resized(whole.shape, dim, len(ranges[group.index]))
    if not math.prod(whole.shape):
        return zeros_like(whole, shape)
    longest = resized(whole.shape, dim, max(map(len, ranges)))
    if _lie_in_order(whole.shape, dim, ranges):
        packed = memory.contiguous(whole)
    else:
        step = math.prod(longest)
        packed = _pack(whole, dim, ranges, range(0, group.size * step, step), (group.size * step,))
    (piece,) = group.reduce_scatter([packed], [longest], doing, op, scale)()
    return piece if shape == longest else _unpack(piece.reshape((-1,)), 0, shape)


def all_to_all(part: Tensor, group: Group, joined: int, held: Ranges, cut: int, wanted: Ranges, doing: str) -> Tensor:
    """One all-to-all: from the run of `held` along dim `joined`, to the run of `wanted` along dim `cut`."""
    shape = resized(resized(part.shape, joined, held[-1].stop), cut, len(wanted[group.index]))
    sent = [math.prod(resized(part.shape, cut, len(run))) for run in wanted]
    shapes = [resized(shape, joined, len(run)) for run in held]
    received = [math.prod(incoming) for incoming in shapes]
    if sum(sent) and _lie_in_order(part.shape, cut, wanted):
        memory = platform_of(part).memory
        packed = memory.alias(memory.contiguous(part), (sum(sent),))
    else:
        packed = _pack(part, cut, wanted, [run.start for run in ranges_of(sent)], (sum(sent),))
    (flat,) = group.all_to_all(packed, sent, received, doing)()
    parts = [_unpack(flat, run.start, incoming) for run, incoming in zip(ranges_of(received), shapes)]
    return _join(parts, joined, part, shape)


def all_to_all_rows(
    tensor: Tensor, group: Group, dim: int, sent: Sequence[int], received: Sequence[int], doing: str
) -> Tensor:
    """Send each rank its number of slices along `dim`, and join those received."""
    platform = platform_of(tensor)
    memory, transpose = platform.memory, platform.ops.transpose
    rows = memory.contiguous(transpose(memory.alias(tensor), 0, dim) if dim else tensor)
    (rows,) = group.all_to_all(rows, sent, received, doing)()
    return memory.copy(transpose(rows, 0, dim)) if dim else rows


def reordered(whole: Tensor, dim: int, order: Sequence[int]) -> Tensor:
    """Its equal runs along `dim`, taken in this order."""
    if list(order) == sorted(order):
        return whole
    runs = chunk_ranges(whole.shape[dim], len(order))
    return _join([_view(whole, dim, runs[index]) for index in order], dim, whole, whole.shape)


def scaled(tensor: Tensor, scale: float) -> Tensor:
    return tensor if scale == 1.0 or 0 in tensor.shape else tensor * scale


def _lie_in_order(shape: Shape, dim: int, ranges: Ranges) -> bool:
    """Whether the parts, each padded to the longest, follow each other in memory just as they do in the whole."""
    return math.prod(shape[:dim]) == 1 and tuple(ranges) == chunk_ranges(shape[dim], len(ranges))


def _view(tensor: Tensor, dim: int, run: range) -> Tensor:
    platform = platform_of(tensor)
    tensor = platform.memory.alias(tensor)
    return tensor if len(run) == tensor.shape[dim] else platform.ops.narrow(tensor, dim, run.start, len(run))


def _padded(part: Tensor, dim: int, length: int) -> Tensor:
    """The part's elements first, then zeros."""
    piece = zeros_like(part, resized(part.shape, dim, length))
    if math.prod(part.shape):
        platform_of(part).memory.write(piece, part)
    return piece


def _pack(whole: Tensor, dim: int, ranges: Ranges, starts: Sequence[int], shape: Shape) -> Tensor:
    packed = zeros_like(whole, shape)
    for run, start in zip(ranges, starts):
        if run and math.prod(whole.shape):
            platform_of(whole).memory.write(packed, _view(whole, dim, run), start)
    return packed


# MindSpore's ops fail on empty tensors, so these two never hand it one.
def _unpack(flat: Tensor, start: int, shape: Shape) -> Tensor:
    count = math.prod(shape)
    return _view(flat, 0, range(start, start + count)).reshape(shape) if count else zeros_like(flat, shape)


def _join(parts: Sequence[Tensor], dim: int, like: Tensor, shape: Shape) -> Tensor:
    platform = platform_of(like)
    filled = [platform.memory.alias(part) for part in parts if math.prod(part.shape)]
    if len(filled) > 1:
        return platform.memory.contiguous(platform.ops.cat(filled, dim))
    return platform.memory.copy(filled[0]) if filled else zeros_like(like, shape)
