"""Ring attention: keys and values travel from rank to rank while each rank works on the block it has.

A rank holds its own tokens and two blocks at most, and scores exist for one tile at a time, so its memory falls with
the size of the group. Backward sends the blocks round again, each followed by its gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from hyper_parallel.context_parallel.masks import is_out_of_reach, visible
from hyper_parallel.context_parallel.tokens import Arrangement, rearranging
from hyper_parallel.nn import AttentionMask
from hyper_parallel.platform import Group, SavingNode, Tensor, autograd, memory, ops
from hyper_parallel.platform.api import Incoming
from hyper_parallel.platform.common.collectives import ranges_of, resized, zeros_like

TILE = 512  # tokens along each side of the scores that exist at one time
_HIDDEN = -1e30  # a hidden key's score; -inf would make NaN of a query that sees nothing


def ring_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, scale: float, group: Group, held: Arrangement
) -> Tensor:
    # A window that is shorter than a rank's tokens spreads the work evenly by itself.
    is_lopsided = mask.causal and (mask.window is None or mask.window * group.size > held.length)
    working = Arrangement.of(held.length, group.size, balanced=True) if is_lopsided else held
    inputs = [query, ops.cat([key, value], 3)]
    if working != held:
        balance = rearranging(group, 2, held, working, "balancing the tokens of ring attention")
        inputs = [balance(tensor) for tensor in inputs]
    (output,) = autograd.apply(_Ring(group, working, mask, scale), inputs)
    if working != held:
        output = rearranging(group, 2, working, held, "returning the tokens of ring attention")(output)
    return output


class Tile(NamedTuple):
    start: int  # among the rank's tokens
    positions: range


def tiles_of(runs: Sequence[range]) -> list[Tile]:
    parts = [run[start : start + TILE] for run in runs for start in range(0, len(run), TILE)]
    return [Tile(slot.start, part) for slot, part in zip(ranges_of(list(map(len, parts))), parts)]


class _Ring(SavingNode[Tensor]):
    """Its inputs are queries, and keys and values side by side.

    The query heads that share a key head are folded into one long run of queries, so keys are never repeated.
    """

    def __init__(self, group: Group, held: Arrangement, mask: AttentionMask, scale: float) -> None:
        self._group, self._held, self._mask, self._scale = group, held, mask, scale
        self._own = tiles_of(held.runs[group.index])

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        size = self._group.size
        query, block = inputs
        heads, width = block.shape[1], query.shape[3]
        queries = [tile * self._scale for tile in self._folded(query, heads)]
        # For each query: the largest score so far, and the sums of weights and of weighted values relative to it.
        peaks = [zeros_like(tile, (*tile.shape[:3], 1)) + _HIDDEN for tile in queries]
        totals = [zeros_like(peak) for peak in peaks]
        sums = [zeros_like(tile, (*tile.shape[:3], block.shape[3] - width)) for tile in queries]
        block = memory.contiguous(block)
        for turn in range(size):
            arrival = self._pass_on([(block, turn)] if turn < size - 1 else [])
            for keys, values, meetings in self._key_tiles(block, turn, width):
                for i, seen in meetings:
                    scores = self._masked(ops.matmul(queries[i], keys, True), seen, i, _HIDDEN)
                    highest = ops.max(scores, 3, True)
                    peak = ops.where(highest > peaks[i], highest, peaks[i])
                    weights, decay = self._masked(ops.exp(scores - peak), seen, i, 0), ops.exp(peaks[i] - peak)
                    peaks[i], totals[i] = peak, totals[i] * decay + ops.sum(weights, 3, True)
                    sums[i] = sums[i] * decay + ops.matmul(weights, values)
            (block,) = arrival() or [block]
        totals = [ops.where(total > 0, total, 1) for total in totals]  # a query that sees nothing gives zeros
        output = self._unfolded([part / total for part, total in zip(sums, totals)])
        normalizer = self._unfolded([peak + ops.log(total) for peak, total in zip(peaks, totals)])
        output = ops.cast(output, memory.dtype_name(query))
        self.saved = *inputs, output, normalizer
        return (memory.copy(output),)

    def backward(self, *incoming: Tensor | None) -> Sequence[Tensor]:
        size = self._group.size
        grad, (query, block, output, normalizer) = cast(Tensor, incoming[0]), self.saved
        heads, width, dtypes = block.shape[1], query.shape[3], [memory.dtype_name(query), memory.dtype_name(block)]
        queries = [tile * self._scale for tile in self._folded(query, heads)]
        grads, normalizers = self._folded(grad, heads), self._folded(normalizer, heads)
        means = [ops.sum(part * other, 3, True) for part, other in zip(grads, self._folded(output, heads))]
        query_grads = [zeros_like(tile) for tile in queries]
        block = memory.contiguous(block)
        behind: list[tuple[Tensor, int]] = []  # the gradient of the last turn's block, on its way to the owner
        for turn in range(size):
            ahead = [(block, turn)] if turn < size - 1 else []
            arrival, parts = self._pass_on(ahead + behind), []
            for keys, values, meetings in self._key_tiles(block, turn, width):
                key_grad, value_grad = zeros_like(keys), zeros_like(values)
                for i, seen in meetings:
                    scores = ops.matmul(queries[i], keys, True) - normalizers[i]
                    weights = ops.exp(self._masked(scores, seen, i, _HIDDEN))
                    score_grads = weights * (ops.matmul(grads[i], values, True) - means[i])
                    query_grads[i] = query_grads[i] + ops.matmul(score_grads, keys)
                    key_grad = key_grad + ops.matmul(ops.transpose(score_grads, 2, 3), queries[i])
                    value_grad = value_grad + ops.matmul(ops.transpose(weights, 2, 3), grads[i])
                parts.append(ops.cat([key_grad, value_grad], 3))
            arrived, block_grad = arrival(), ops.cat(parts, 2)
            block = arrived[0] if ahead else block
            behind = [(memory.contiguous(block_grad + arrived[-1] if behind else block_grad), turn)]
        (block_grad,) = self._pass_on(behind)() if size > 1 else [behind[0][0]]
        return list(map(ops.cast, (self._unfolded(query_grads) * self._scale, block_grad), dtypes))

    def _pass_on(self, items: Sequence[tuple[Tensor, int]]) -> Callable[[], list[Tensor]]:
        """Start sending the next rank tensors about the blocks of these turns, and receiving those of a turn later."""
        if not items:
            return list
        group = self._group
        receives = [
            Incoming(
                (group.index - 1) % group.size,
                resized(tensor.shape, 2, len(self._held.slots[self._owner(turn + 1)])),
                memory.dtype_name(tensor),
            )
            for tensor, turn in items
        ]
        sends = [((group.index + 1) % group.size, tensor) for tensor, _ in items]
        return group.exchange(sends, receives, "passing keys and values round the ring")

    def _owner(self, turn: int) -> int:
        return (self._group.index - turn) % self._group.size

    def _key_tiles(
        self, block: Tensor, turn: int, width: int
    ) -> Iterator[tuple[Tensor, Tensor, Iterator[tuple[int, Tensor | None]]]]:
        """The keys and values of each tile of a block, and the tiles of queries that may see them."""
        for tile in tiles_of(self._held.runs[self._owner(turn)]):
            keys, values = ops.split(self._part(block, tile), [width, block.shape[3] - width], 3)
            meetings = self._meetings(tile.positions, memory.device_of(block))
            yield memory.contiguous(keys), memory.contiguous(values), meetings

    def _meetings(self, keys: range, device: str) -> Iterator[tuple[int, Tensor | None]]:
        for index, (_, queries) in enumerate(self._own):
            if not is_out_of_reach(self._mask, queries, keys):
                asking, asked = (np.arange(run.start, run.stop, dtype=np.int64) for run in (queries, keys))
                yield index, visible(self._mask, asking, asked, device)

    def _masked(self, scores: Tensor, seen: Tensor | None, index: int, fill: float) -> Tensor:
        if seen is None:
            return scores
        by_head = scores.reshape((scores.shape[0], -1, len(self._own[index].positions), scores.shape[3]))
        return ops.where(seen, by_head, fill).reshape(scores.shape)

    def _part(self, tensor: Tensor, tile: Tile) -> Tensor:
        """In float32 at least."""
        part = memory.contiguous(ops.narrow(memory.alias(tensor), 2, tile.start, len(tile.positions)))
        return part if memory.dtype_name(part) == "float64" else ops.cast(part, "float32")

    def _folded(self, tensor: Tensor, heads: int) -> list[Tensor]:
        return [self._part(tensor, tile).reshape((tensor.shape[0], heads, -1, tensor.shape[3])) for tile in self._own]

    def _unfolded(self, parts: Sequence[Tensor]) -> Tensor:
        shapes = [(part.shape[0], -1, len(tile.positions), part.shape[3]) for part, tile in zip(parts, self._own)]
        return ops.cat([part.reshape(shape) for part, shape in zip(parts, shapes)], 2)
