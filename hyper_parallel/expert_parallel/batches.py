"""How a rank's experts compute on the rows that reach them: by one grouped kernel, in one padded batch, or in turn."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hyper_parallel.expert_parallel.runs import by_column, no_rows, permuting, places, selected
from hyper_parallel.platform import Tensor, memory, ops
from hyper_parallel.platform.common.collectives import LinearMap
from hyper_parallel.transport.arrays import DTYPES, Array

# Rough figures for an accelerator, which only choose between padding and the loop.
LAUNCH_SECONDS = 150e-6  # for the host to launch one expert's kernels, forward and backward
HALF_FLOPS, FULL_FLOPS = 300e12, 30e12
FREE_PADDING_BYTES = 32 << 20  # beyond this, padding may at most double the rows


class Batch(NamedTuple):
    """Neighbouring experts whose rows go through the same kernels."""

    experts: range
    rows: int
    ends: Tensor | None = None  # of each expert's rows. None if all have equally many
    filled: bool = True  # whether each is known to have some

    def times(self, rows: Tensor, block: Tensor, transposed: bool = False) -> Tensor:
        """`block` has these experts' rows of a matrix."""
        if (count := len(self.experts)) == 1:
            return ops.linear(rows, block) if transposed else ops.matmul(rows, block)
        matrices = block.reshape((count, -1, block.shape[1]))
        if self.ends is not None:
            return ops.grouped_matmul(rows, matrices, self.ends, transposed, self.filled)
        return ops.matmul(rows.reshape((count, -1, rows.shape[1])), matrices, transposed).reshape((self.rows, -1))

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """Each expert's left.T @ right, as a block."""
        if (count := len(self.experts)) == 1:
            return ops.matmul(ops.transpose(left, 0, 1), right)
        if self.ends is not None:
            products = ops.grouped_outer(left, right, self.ends, self.filled)
        else:
            left, right = (rows.reshape((count, -1, rows.shape[1])) for rows in (left, right))
            products = ops.matmul(ops.transpose(left, 1, 2), right)
        return products.reshape((-1, products.shape[2]))


@dataclass(frozen=True)
class Arrangement:
    entering: LinearMap | None  # from the order in which rows arrive to that of the batches
    batches: list[Batch]


class Work(NamedTuple):
    """What a rank's experts are like."""

    device: str
    hidden: int
    inner: int
    itemsize: int
    has_kernel: bool

    @staticmethod
    def of(tokens: Tensor, matrix: Tensor) -> Work:
        device, hidden, inner = memory.device_of(tokens), tokens.shape[1], matrix.shape[1]
        has_kernel = device != "cpu" and ops.has_grouped_kernel(memory.alias(matrix).reshape((-1, hidden, inner)))
        return Work(device, hidden, inner, DTYPES[memory.dtype_name(matrix)].itemsize, has_kernel)

    def padding_pays(self, counts: Array) -> bool:
        """The loop is bound by the host's launches where experts are small, and padding computes on rows of zeros."""
        if self.device == "cpu":
            return False
        padded, rows = len(counts) * int(counts.max()), int(counts.sum())
        row_bytes = (2 * self.hidden + 4 * self.inner) * self.itemsize
        if padded - rows > max(rows, FREE_PADDING_BYTES // row_bytes):
            return False
        row_seconds = 18 * self.hidden * self.inner / (HALF_FLOPS if self.itemsize == 2 else FULL_FLOPS)
        in_turn = np.maximum(counts[counts > 0] * row_seconds, LAUNCH_SECONDS).sum()
        return bool(max(padded * row_seconds, LAUNCH_SECONDS) < in_turn)


def arrange(arriving: Array, first: int, work: Work) -> Arrangement:
    """`arriving[r, i]` rows come from rank r for this rank's expert `first + i`, rank by rank."""
    counts, experts = arriving.sum(0), range(first, first + arriving.shape[1])
    rows, is_batch = int(counts.sum()), len(experts) > 1
    if is_batch and work.has_kernel:
        batches = [Batch(experts, rows, memory.from_numpy(counts.cumsum(), work.device), bool(counts.all()))]
    elif is_batch and work.padding_pays(counts):
        capacity = int(counts.max())
        slots = places(np.arange(len(experts)) * capacity + arriving.cumsum(0) - arriving, arriving, work.device)
        return Arrangement(_padding(slots, len(experts) * capacity), [Batch(experts, len(experts) * capacity)])
    else:
        batches = [Batch(range(expert, expert + 1), count) for expert, count in zip(experts, counts.tolist())]
    by_expert = by_column(arriving, work.device) if len(arriving) > 1 else None
    return Arrangement(by_expert and permuting(*by_expert), batches)


def _padding(slots: Tensor, length: int) -> LinearMap:
    def there(rows: Tensor) -> Tensor:
        zeros = memory.zeros((length, rows.shape[1]), memory.dtype_name(rows), memory.device_of(rows))
        return ops.index_add(zeros, slots, rows)

    return LinearMap(there, lambda padded: selected(padded, slots))


class Factors(NamedTuple):
    """LoRA on one of the three matrices. Each is [experts x rank, features]: of its inputs, and of its outputs."""

    a: Tensor
    b: Tensor
    scale: float


Adapters = Sequence[Factors | None]  # for gate, up and down, or none at all


def swiglu_of(rows: Tensor, matrices: Sequence[Tensor], arrangement: Arrangement, adapters: Adapters = ()) -> Tensor:
    """Each row through its expert. `matrices` are gate, up and down, each [experts x hidden, inner].

    If no rows arrive, the arrangement must be that of one. Zeros then stand in, so that an idle rank saves and gathers
    the weights at the same points as its peers.
    """
    if not rows.shape[0]:
        return no_rows(swiglu_of(ops.sum(rows, 0, keepdim=True), matrices, arrangement, adapters))
    entering, batches = arrangement.entering, arrangement.batches
    runs = split(entering(rows) if entering else rows, [batch.rows for batch in batches])
    gate, up, down = (
        _products(matrix, factors, batches, transposed)
        for matrix, factors, transposed in zip(matrices, adapters or [None] * 3, (False, False, True))
    )
    outputs = [down(i, ops.swiglu(gate(i, own), up(i, own))) for i, own in enumerate(runs) if batches[i].rows]
    output = ops.cast(joined(outputs), memory.dtype_name(rows))  # autocast may have chosen another
    return LinearMap(entering.back, entering.there)(output) if entering else output


def _products(
    matrix: Tensor, factors: Factors | None, batches: Sequence[Batch], transposed: bool
) -> Callable[[int, Tensor], Tensor]:
    """Multiplies the rows of the batch at an index."""
    counts = [len(batch.experts) for batch in batches]
    blocks, *low = (
        split(each, [count * each.shape[0] // sum(counts) for count in counts])
        for each in ([matrix] if factors is None else [matrix, factors.a, factors.b])
    )

    def product(index: int, rows: Tensor) -> Tensor:
        times = batches[index].times
        output = times(rows, blocks[index], transposed)
        if factors is None:
            return output
        return output + times(times(rows, low[0][index], True) * factors.scale, low[1][index])

    return product


def split(rows: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
    return [rows] if len(sizes) == 1 else ops.split(rows, sizes, 0)  # even one part would be copied in backward


def joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else ops.cat(parts, 0)
