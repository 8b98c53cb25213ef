"""What a cross-entropy needs of a head's logits, computed for one tile of the vocabulary at a time.

Tiles of the vocabulary, and not of the tokens, make each row of the weight's gradient one product. It is then as exact
as a linear layer's, and needs no float32 sum of the weight's size. The price is a second forward product in backward,
which the first tiles are spared by being kept.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

from hyper_parallel.platform import SavingNode, Tensor, memory, ops
from hyper_parallel.tensor_parallel.vocabulary import within
from hyper_parallel.transport.arrays import DTYPES, HALF_DTYPES

# A tile should stay in a processor's cache, and keep an accelerator busy.
HOST_TILE_BYTES, DEVICE_TILE_BYTES = 4 << 20, 64 << 20
NARROWEST = 256  # logits a token. Products with fewer are slow
MOST_KEPT_BYTES = 256 << 20


class Shaping(NamedTuple):
    """What follows the head: `soft_cap * tanh(scale * logits / soft_cap)`."""

    scale: float = 1.0
    soft_cap: float | None = None

    def __call__(self, raw: Tensor) -> Tensor:
        logits = ops.cast(raw, "float32") if memory.dtype_name(raw) in HALF_DTYPES else raw
        if self.soft_cap is not None:
            return ops.tanh(logits * (self.scale / self.soft_cap)) * self.soft_cap
        return logits if self.scale == 1 else logits * self.scale

    def backward(self, grad: Tensor, logits: Tensor) -> Tensor:
        if self.soft_cap is not None:
            return grad * (logits * logits * (-self.scale / self.soft_cap**2) + self.scale)
        return grad if self.scale == 1 else grad * self.scale


def tiles_of(hidden: Tensor, weight: Tensor) -> list[range]:
    size = HOST_TILE_BYTES if memory.device_of(hidden) == "cpu" else DEVICE_TILE_BYTES
    width = max(1, size // (_itemsize(hidden) * hidden.shape[0] * NARROWEST)) * NARROWEST
    whole = range(memory.shape_of(weight)[0])
    return [whole[start : start + width] for start in whole[::width]]


class HeadTerms(SavingNode[Tensor]):
    """Takes hidden states [tokens, features], a weight and any bias. Gives [tokens, 2]: the log-sum-exp of a token's
    logits, and the logit of its label, or 0 if that is no row of this weight."""

    def __init__(self, labels: Tensor, shaping: Shaping, keeps_tiles: bool) -> None:
        self._labels, self._shaping, self._keeps_tiles = labels, shaping, keeps_tiles  # labels: [tokens, 1]

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        hidden, *weights = map(memory.alias, inputs)
        room = min(MOST_KEPT_BYTES, math.prod(weights[0].shape) * _itemsize(weights[0]))
        totals, picks, kept = list[Tensor](), list[Tensor](), list[Tensor]()
        for run in tiles_of(hidden, weights[0]):
            raw = ops.linear(hidden, *_rows(weights, run))
            logits, (own, inside) = self._shaping(raw), within(self._labels, run.start, len(run))
            totals.append(ops.logsumexp(logits, 1, True))
            picks.append(ops.where(inside, ops.take_along_dim(logits, own, 1), 0))
            self._dtype = memory.dtype_name(raw)  # autocast may have chosen it
            if self._keeps_tiles and run.stop * hidden.shape[0] * _itemsize(raw) <= room:
                kept.append(raw)
            del raw, logits  # before the next tile's exist
        total = ops.logsumexp(ops.cat(totals, 1), 1, True)
        # A rank all of whose logits are masked by -inf has no part in the gradient.
        self.saved = *inputs, ops.where(~ops.equal(total, -math.inf), total, 0), *kept
        return (ops.cat([total, ops.sum(ops.cat(picks, 1), 1, True)], 1),)

    def backward(self, *grads: Tensor | None) -> Sequence[Tensor | None]:
        count = len(self.needed)
        (given, *weights), (total, *kept) = map(memory.alias, self.saved[:count]), map(memory.alias, self.saved[count:])
        device, hidden = memory.device_of(given), ops.cast(given, self._dtype)
        factors = ops.split(ops.cast(cast(Tensor, grads[0]), memory.dtype_name(total)), [1, 1], 1)
        hidden_grad = memory.zeros(given.shape, memory.dtype_name(total), device) if self.needed[0] else None
        weight_grad, *bias_grad = weight_grads = [
            memory.empty(each.shape, memory.dtype_name(each), device) if is_needed else None
            for each, is_needed in zip(weights, self.needed[1:])
        ]
        for index, run in enumerate(tiles_of(given, weights[0])):
            rows = [ops.cast(each, self._dtype) for each in _rows(weights, run)]
            grad = self._gradient(kept[index] if index < len(kept) else ops.linear(hidden, *rows), run, total, *factors)
            if hidden_grad is not None:
                memory.add([hidden_grad], [ops.matmul(grad, rows[0])])
            if weight_grad is not None:
                memory.write(weight_grad, ops.matmul(ops.transpose(grad, 0, 1), hidden), run.start * hidden.shape[1])
            if bias_grad and bias_grad[0] is not None:
                memory.write(bias_grad[0], ops.sum(grad, 0), run.start)
            del grad
        return [None if hidden_grad is None else ops.cast(hidden_grad, memory.dtype_name(given)), *weight_grads]

    def _gradient(self, raw: Tensor, run: range, total: Tensor, of_total: Tensor, of_pick: Tensor) -> Tensor:
        logits = self._shaping(raw)
        del raw
        columns = memory.arange(run.start, run.stop, memory.device_of(logits))
        grad = ops.exp(logits - total) * of_total
        memory.add([grad], [ops.where(ops.equal(self._labels, columns), of_pick, 0)])
        return ops.cast(self._shaping.backward(grad, logits), self._dtype)


class Late(SavingNode[Tensor]):
    """Holds a weight's gradient back. torch adds a tied embedding's sparse one in place only if that came first."""

    runs_last = True

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        return (memory.alias(inputs[0]),)

    def backward(self, *grads: Tensor | None) -> Sequence[Tensor | None]:
        return grads


def _rows(weights: Sequence[Tensor], run: range) -> list[Tensor]:
    return [each if len(run) == each.shape[0] else ops.narrow(each, 0, run.start, len(run)) for each in weights]


def _itemsize(tensor: Tensor) -> int:
    return DTYPES[memory.dtype_name(tensor)].itemsize
