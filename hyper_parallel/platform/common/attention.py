"""Block attention over a backend's kernels: what they all need done around them, and a kernel composed of ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, TypeAlias, cast

from typing_extensions import NamedTuple

from hyper_parallel.platform.api import Memory, Ops, T, Tensor
from hyper_parallel.platform.api.ops_attention import CAUSAL, OPEN, UNSEEN, AttentionKernel, Band

Native: TypeAlias = Any  # the backend's tensor
ASCEND_MASK_SIDE = 2048  # of the one triangle that stands for every band
_ASCEND_NO_BOUND = 2**31 - 1


class Block(NamedTuple, Generic[T]):
    """A kernel's arguments. A mask has four dims and includes the band, which is then only a hint of what to skip."""

    query: T
    key: T
    value: T
    scale: float
    mask: T | None
    band: Band


class Kernel(Generic[T]):
    """What it gives for a query that sees no key is never read."""

    kind: AttentionKernel
    alignment = 1  # head sizes are multiples of this
    has_one_width = True  # for keys and values
    takes_masks = True

    def forward(self, block: Block[T]) -> tuple[T, T]:
        raise NotImplementedError

    def backward(self, block: Block[T], grad: T, output: T, logsumexp: T) -> Sequence[T]:
        raise NotImplementedError

    def takes(self, band: Band, queries: int, keys: int) -> bool:
        if self.kind != "banded":
            return band == OPEN or (band == CAUSAL and self.kind == "causal")
        # FlashAttention ignores a bound that is as long as the keys, which is right only on no more queries than keys.
        sees_last_key = band.high is None or band.high >= keys - queries
        return band == OPEN or (queries <= keys and sees_last_key and _all_see_a_key(band, queries, keys))


class BlockAttention:
    """The block members of a backend's `Ops`."""

    _block_memory: Memory[Native]

    @property
    def _ops(self) -> Ops[Native]:
        return cast("Ops[Native]", self)

    def _fused_kernels(self, query: Native, value: Native) -> Sequence[Kernel[Native]]:
        """Those that take such tensors, the fastest first."""
        raise NotImplementedError

    def _any_key(self, mask: Native) -> Native:
        """Along the last dim, which stays."""
        raise NotImplementedError

    def attention_kernel(self, query: Native, value: Native) -> AttentionKernel:
        kernels = self._fused_kernels(query, value)
        return kernels[0].kind if kernels else "composed"

    def attention_block(
        self, query: Native, key: Native, value: Native, scale: float, mask: Native | None = None, band: Band = OPEN
    ) -> tuple[Native, Native]:
        ops = self._ops
        kernel, block = self._prepared(query, key, value, scale, mask, band)
        output, logsumexp = kernel.forward(block)
        output = self._with_width(output, value.shape[3])
        if block.mask is None or (mask is None and _all_see_a_key(band, query.shape[2], key.shape[2])):
            return output, logsumexp
        sees = self._any_key(block.mask)
        return ops.where(sees, output, 0), ops.where(sees, logsumexp, UNSEEN)

    def attention_block_backward(
        self,
        grad: Native,
        query: Native,
        key: Native,
        value: Native,
        output: Native,
        logsumexp: Native,
        scale: float,
        mask: Native | None = None,
        band: Band = OPEN,
    ) -> tuple[Native, Native, Native]:
        kernel, block = self._prepared(query, key, value, scale, mask, band)
        if mask is not None or not _all_see_a_key(band, query.shape[2], key.shape[2]):
            # A hidden score minus UNSEEN would not be hidden.
            logsumexp = self._ops.where(logsumexp > UNSEEN / 2, logsumexp, 0)
        grad, output = (self._with_width(tensor, block.value.shape[3]) for tensor in (grad, output))
        grads = kernel.backward(block, grad, output, logsumexp)
        first, second, third = (self._with_width(g, x.shape[3]) for g, x in zip(grads, (query, key, value)))
        return first, second, third

    def _prepared(
        self, query: Native, key: Native, value: Native, scale: float, mask: Native | None, band: Band
    ) -> tuple[Kernel[Native], Block[Native]]:
        memory, lengths = self._block_memory, (query.shape[2], key.shape[2])
        kernels = [*self._fused_kernels(query, value), Composed(self._ops, memory)]
        if mask is not None or not kernels[0].takes(band, *lengths):
            kernels = [kernel for kernel in kernels if kernel.takes_masks]
            if band != OPEN:
                inside = band_mask(memory, band, *lengths, memory.device_of(query))
                mask = inside if mask is None else mask & inside
            assert mask is not None
            mask = mask.reshape((1, 1, 1, 1, *mask.shape)[-4:])
        kernel, widths = kernels[0], [query.shape[3], value.shape[3]]
        widths = [rounded_up(max(widths) if kernel.has_one_width else width, kernel.alignment) for width in widths]
        query, key, value = map(self._with_width, (query, key, value), (widths[0], *widths))
        return kernel, Block(query, key, value, scale, mask, band)

    def _with_width(self, tensor: Native, width: int) -> Native:
        """Zeros at the end of a head change no score, and add only zeros to the output."""
        ops, memory, extra = self._ops, self._block_memory, width - tensor.shape[3]
        if extra <= 0:
            return ops.narrow(tensor, 3, 0, width) if extra else tensor
        zeros = memory.zeros((*tensor.shape[:3], extra), memory.dtype_name(tensor), memory.device_of(tensor))
        return ops.cat([tensor, zeros], 3)


class Composed(Kernel[Tensor]):
    """The query heads that share a key head are folded into one long run of queries, so keys are never repeated."""

    kind = "composed"
    has_one_width = False

    def __init__(self, ops: Ops[Tensor], memory: Memory[Tensor]) -> None:
        self._ops, self._memory = ops, memory

    def forward(self, block: Block[Tensor]) -> tuple[Tensor, Tensor]:
        ops, (query, key, value) = self._ops, self._folded(block, *block[:3])
        scores = self._scores(block, query * block.scale, key)
        peak = ops.max(scores, 3, True)
        weights = ops.exp(scores - peak)
        total, shape = ops.sum(weights, 3, True), (*block.query.shape[:3], -1)
        output, logsumexp = ops.matmul(weights, value) / total, peak + ops.log(total)
        return output.reshape(shape), logsumexp.reshape(shape)

    def backward(self, block: Block[Tensor], grad: Tensor, output: Tensor, logsumexp: Tensor) -> Sequence[Tensor]:
        ops = self._ops
        query, key, value, grad, output, logsumexp = self._folded(block, *block[:3], grad, output, logsumexp)
        query = query * block.scale
        weights = ops.exp(self._scores(block, query, key) - logsumexp)
        means = ops.sum(grad * output, 3, True)
        score_grads = weights * (ops.matmul(grad, value, True) - means)
        return (
            (ops.matmul(score_grads, key) * block.scale).reshape(block.query.shape),
            ops.matmul(ops.transpose(score_grads, 2, 3), query),
            ops.matmul(ops.transpose(weights, 2, 3), grad),
        )

    def _scores(self, block: Block[Tensor], query: Tensor, key: Tensor) -> Tensor:
        scores = self._ops.matmul(query, key, True)
        if block.mask is None:
            return scores
        dtype = "float64" if self._memory.dtype_name(scores) == "float64" else "float32"
        bias = self._ops.cast(~block.mask, dtype) * UNSEEN
        return (scores.reshape((*block.query.shape[:3], -1)) + bias).reshape(scores.shape)

    def _folded(self, block: Block[Tensor], *tensors: Tensor) -> list[Tensor]:
        """In float32 at least."""
        memory = self._memory
        dtype = "float64" if memory.dtype_name(block.query) == "float64" else "float32"
        wide = [self._ops.cast(memory.contiguous(tensor), dtype) for tensor in tensors]
        batch, heads = block.key.shape[:2]
        return [t if t.shape[1] == heads else t.reshape((batch, heads, -1, t.shape[3])) for t in wide]


def _all_see_a_key(band: Band, queries: int, keys: int) -> bool:
    low, high = -queries if band.low is None else band.low, keys if band.high is None else band.high
    return low <= min(high, keys - queries) and high >= 0


def rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def band_mask(memory: Memory[T], band: Band, queries: int, keys: int, device: str) -> T:
    """[queries, keys], True inside a band that has a bound. It is made on the device."""
    columns = memory.arange(0, keys, device).reshape((1, keys))

    def edge(bound: int) -> T:
        return cast(T, memory.arange(bound, bound + queries, device).reshape((queries, 1)))

    rules = [] if band.low is None else [columns >= edge(band.low)]
    rules += [] if band.high is None else [columns <= edge(band.high)]
    return cast(T, rules[0] & rules[1] if len(rules) > 1 else rules[0])


def reach(band: Band, queries: int, keys: int) -> tuple[int | None, int | None]:
    """How many keys a query sees before and after its own, as kernels count: the last query's own is the last key."""
    own = keys - queries
    return None if band.low is None else own - band.low, None if band.high is None else band.high - own


def ascend_sparsity(band: Band, queries: int, keys: int) -> tuple[int, int, int]:
    """The `sparse_mode` of Ascend's flash attention, and its two counts of tokens. Modes but 0 take the triangle."""
    if band in (OPEN, CAUSAL):
        return 0 if band == OPEN else 2, _ASCEND_NO_BOUND, _ASCEND_NO_BOUND
    before, after = reach(band, queries, keys)
    return 4, keys if before is None else before, queries if after is None else after
