"""Attention as a merge of blocks, each one call of the device's kernel. No mask or score outlives its block."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import cast

from hyper_parallel.nn.attention_mask import AttentionMask, Runs, documents_of, joined_along
from hyper_parallel.nn.attention_plan import Meeting, Plan
from hyper_parallel.platform import SavingNode, Tensor, autograd, memory, ops
from hyper_parallel.platform.common.collectives import resized

Terms = Sequence[Tensor]


def plan_for(mask: AttentionMask, length: int, queries: Runs, query: Tensor, value: Tensor) -> Plan:
    if mask.document_lengths is not None:
        documents_of(mask, length, query.shape[0])
    return Plan(mask, length, queries, ops.attention_kernel(query, value), memory.device_of(query))


def in_one_dtype(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Under autocast, a norm or a rotation leaves queries and keys wider than the values."""
    return [ops.cast(tensor, memory.dtype_name(value)) for tensor in (query, key, value)]


def blockwise_attention(query: Tensor, key: Tensor, value: Tensor, plan: Plan, scale: float) -> Tensor:
    """To the keys of the whole sequence, in order."""
    return autograd.untraced(autograd.apply, _Whole(plan, scale), (query, key, value))[0]


def added(first: Terms, second: Terms) -> Terms:
    return [_wide(total) + term for total, term in zip(first, second)]


def merged(first: Terms, second: Terms) -> Terms:
    """The output and log-sum-exp of two blocks of keys together."""
    (output, logsumexp), (other, other_logsumexp) = first, second
    peak = ops.where(logsumexp > other_logsumexp, logsumexp, other_logsumexp)
    weight, other_weight = ops.exp(logsumexp - peak), ops.exp(other_logsumexp - peak)
    total = weight + other_weight
    return output * (weight / total) + other * (other_weight / total), peak + ops.log(total)


class Sums:
    """Tensors that are built up from terms for runs of their tokens. Whatever has two terms is in float32 at least."""

    def __init__(self, combine: Callable[[Terms, Terms], Terms] = added) -> None:
        self._combine = combine
        self._pieces: dict[range, Terms] = {}  # they do not overlap
        self._samples: dict[int, Sums] = {}  # in their place, if each row of the batch gets terms of its own

    def add(self, run: range, terms: Terms, sample: int | None = None) -> None:
        if sample is not None:
            self._samples.setdefault(sample, Sums(self._combine)).add(run, terms)
            return
        if run in self._pieces:
            self._pieces[run] = self._combine(self._pieces[run], terms)
            return
        met = [other for other in self._pieces if other.start < run.stop and run.start < other.stop]
        sources = [(other, self._pieces.pop(other)) for other in met] + [(run, terms)]
        edges = sorted({edge for source, _ in sources for edge in (source.start, source.stop)})
        for piece in itertools.starmap(range, itertools.pairwise(edges)):
            parts = [
                [_part(tensor, range(piece.start - source.start, piece.stop - source.start)) for tensor in tensors]
                for source, tensors in sources
                if piece.start in source
            ]
            self._pieces[piece] = parts[0] if len(parts) == 1 else self._combine(*parts)

    def take(self, likes: Sequence[Tensor], dtypes: Sequence[str]) -> list[Tensor]:
        """Each tensor whole, shaped as its like, with zeros where it got no term. This empties the sums."""
        if self._samples:
            firsts = [_part(like, range(like.shape[2]), 0) for like in likes]
            rows = [self._samples.pop(sample, Sums()).take(firsts, dtypes) for sample in range(likes[0].shape[0])]
            return [joined_along(parts, 0) for parts in zip(*rows)]
        pieces, self._pieces, wholes = sorted(self._pieces.items(), key=lambda item: item[0].start), {}, []
        for index, (like, dtype) in enumerate(zip(likes, dtypes)):
            parts, end = [], 0
            for run, tensors in [*pieces, (range(like.shape[2], like.shape[2]), ())]:
                if run.start > end:
                    parts.append(memory.zeros(resized(like.shape, 2, run.start - end), dtype, memory.device_of(like)))
                parts += [ops.cast(tensors[index], dtype)] if run else []
                end = run.stop
            wholes.append(joined_along(parts, 2))
        return wholes


class BlockNode(SavingNode[Tensor]):
    """What a node needs to attend block by block. It saves its inputs, and then the output and its log-sum-exp."""

    def __init__(self, plan: Plan, scale: float) -> None:
        self._plan, self._scale = plan, scale

    def _attend(self, meetings: Iterable[Meeting], query: Tensor, key: Tensor, value: Tensor, outputs: Sums) -> None:
        for meeting in meetings:
            rows, columns, sample = meeting.rows, meeting.columns, meeting.sample
            inputs = _part(query, rows, sample), _part(key, columns, sample), _part(value, columns, sample)
            outputs.add(rows, ops.attention_block(*inputs, self._scale, *self._plan.rules(meeting)), sample)

    def _finish(self, inputs: Sequence[Tensor], outputs: Sums) -> Sequence[Tensor]:
        query = inputs[0]  # every query has met a key, its own
        output, logsumexp = outputs.take([query, query], [memory.dtype_name(query), wide_dtype(query)])
        self.saved = *inputs, output, logsumexp
        return (memory.copy(output),)

    def _differentiate(
        self, meetings: Iterable[Meeting], grad: Tensor, key: Tensor, value: Tensor, query_grads: Sums, key_grads: Sums
    ) -> None:
        """`key_grads` gets the gradients of keys and of values."""
        query, *_, output, logsumexp = self.saved
        for meeting in meetings:
            rows, columns, part = meeting.rows, meeting.columns, partial(_part, sample=meeting.sample)
            inputs = part(grad, rows), part(query, rows), part(key, columns), part(value, columns)
            results = part(output, rows), part(logsumexp, rows)
            grads = ops.attention_block_backward(*inputs, *results, self._scale, *self._plan.rules(meeting))
            query_grads.add(rows, grads[:1], meeting.sample)
            key_grads.add(columns, grads[1:], meeting.sample)
            del grads  # before the next block's exist


class _Whole(BlockNode):
    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        (query, key, value), outputs = inputs, Sums(merged)
        self._attend(self._plan.meetings([range(key.shape[2])]), query, key, value, outputs)
        return self._finish(inputs, outputs)

    def backward(self, *grads: Tensor | None) -> Sequence[Tensor]:
        (query, key, value), query_grads, key_grads = self.saved[:3], Sums(), Sums()
        meetings, dtype = self._plan.meetings([range(key.shape[2])]), memory.dtype_name(query)
        self._differentiate(meetings, cast(Tensor, grads[0]), key, value, query_grads, key_grads)
        return query_grads.take([query], [dtype]) + key_grads.take([key, value], [dtype, dtype])


def wide_dtype(tensor: Tensor) -> str:
    return "float64" if memory.dtype_name(tensor) == "float64" else "float32"


def _wide(tensor: Tensor) -> Tensor:
    return ops.cast(tensor, wide_dtype(tensor))


def _part(tensor: Tensor, run: range, sample: int | None = None) -> Tensor:
    tensor = memory.alias(tensor)
    if sample is not None and tensor.shape[0] > 1:
        tensor = ops.narrow(tensor, 0, sample, 1)
    return tensor if len(run) == tensor.shape[2] else ops.narrow(tensor, 2, run.start, len(run))
