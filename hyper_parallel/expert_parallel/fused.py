"""The fused path: one node for dispatch, experts and combine. While one chunk is computed the others travel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import cast

from hyper_parallel.expert_parallel.batches import Batch, joined, split
from hyper_parallel.expert_parallel.dispatch import Chunk
from hyper_parallel.platform import Group, SavingNode, Tensor, autograd, memory, ops
from hyper_parallel.platform.common.collectives import zeros_like


def overlapped(rows: Tensor, matrices: Sequence[Tensor], chunks: Sequence[Chunk], group: Group) -> Tensor:
    """What `dispatch_and_combine` gives. `matrices` are gate, up and down, each [experts x hidden, inner]."""
    is_recording, kept = autograd.is_recording(), []
    with autograd.no_grad():
        relay, dtype = _Relay(rows, chunks, group, "tokens"), memory.dtype_name(rows)
        for chunk, runs in relay:
            outputs = []
            for batch, own in runs:
                gate, up, down = _blocks(matrices, batch, own)
                gated, lifted = batch.times(own, gate), batch.times(own, up)
                outputs.append(ops.cast(batch.times(ops.swiglu(gated, lifted), down, transposed=True), dtype))
                kept += [own, gated, lifted] if is_recording else []
            relay.send_back(chunk, outputs)
        output = relay.returned()
    return autograd.apply(_Backward(output, kept, chunks, group), [rows, *matrices])[0]


class _Backward(SavingNode[Tensor]):
    """Puts a forward that has already run into the graph."""

    def __init__(self, output: Tensor, kept: Sequence[Tensor], chunks: Sequence[Chunk], group: Group) -> None:
        self._output, self.saved, self._chunks, self._group = [output], kept, chunks, group

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        self.saved = *inputs[1:], *self.saved
        return (self._output.pop(),)

    def backward(self, *incoming: Tensor | None) -> Sequence[Tensor | None]:
        grad, saved, needed = cast(Tensor, incoming[0]), self.saved, self.needed
        # Autocast may have computed in another dtype than that of the tokens.
        dtype, hidden = memory.dtype_name(saved[-1]), grad.shape[1]
        matrices = [ops.cast(memory.alias(matrix), dtype) for matrix in saved[:3]]
        kept = (ops.cast(memory.alias(tensor), dtype) for tensor in saved[3:])
        totals = [_Total(hidden) for _ in matrices]
        relay = _Relay(grad, self._chunks, self._group, "the gradients of tokens")
        for chunk, runs in relay:
            row_grads, factors = [], []
            for batch, arrived in runs:
                own_grad, (own, gated, lifted) = ops.cast(arrived, dtype), itertools.islice(kept, 3)
                gate, up, down = _blocks(matrices, batch, own)
                active, gated_grad, lifted_grad = _swiglu_backward(gated, lifted, batch.times(own_grad, down))
                terms = batch.times(gated_grad, gate, transposed=True), batch.times(lifted_grad, up, transposed=True)
                row_grads.append(ops.cast(terms[0] + terms[1], memory.dtype_name(grad)))
                factors.append((batch, [(own, gated_grad), (own, lifted_grad), (own_grad, active)]))
            relay.send_back(chunk, row_grads)
            # No other rank waits for the weights' gradients, so they come after the send.
            for batch, pairs in factors:
                for total, pair in itertools.compress(zip(totals, pairs), needed[1:4]):
                    total.add(batch.experts.start * hidden, batch.outer(*pair))
        grads = [totals[i].as_gradient_of(saved[i]) if needed[1 + i] else None for i in range(3)]
        return [relay.returned(), *grads]


class _Total:
    """The gradient of a matrix, from blocks in ascending order. Two may share the expert that lies across chunks."""

    def __init__(self, hidden: int) -> None:
        self._hidden, self._stop = hidden, 0
        self._blocks: list[Tensor] = []

    def add(self, start: int, block: Tensor) -> None:
        hidden, stop = self._hidden, start + block.shape[0]
        if start < self._stop:
            last = self._blocks.pop()
            *before, earlier = split(last, [size for size in (last.shape[0] - hidden, hidden) if size])
            later, *after = split(block, [size for size in (hidden, block.shape[0] - hidden) if size])
            self._blocks += [*before, earlier + later, *after]
        else:
            self._blocks += [*self._idle_until(start, block), block]
        self._stop = stop

    def as_gradient_of(self, matrix: Tensor) -> Tensor:
        blocks, self._blocks = self._blocks, []
        blocks += self._idle_until(matrix.shape[0], blocks[0] if blocks else matrix)
        return ops.cast(joined(blocks), memory.dtype_name(matrix))

    def _idle_until(self, row: int, like: Tensor) -> list[Tensor]:
        return [zeros_like(like, (row - self._stop, like.shape[1]))] if row > self._stop else []


class _Relay:
    """Sends all chunks off at once, hands them over as they arrive, and brings the results back."""

    def __init__(self, rows: Tensor, chunks: Sequence[Chunk], group: Group, what: str) -> None:
        self._group, self._what = group, what
        self._nothing = memory.zeros((0, rows.shape[1]), memory.dtype_name(rows), memory.device_of(rows))
        parts = ops.split(memory.contiguous(rows), [sum(chunk.sent) for chunk in chunks], 0)
        self._arrivals = [
            (chunk, self._start(part, chunk.sent, chunk.received, f"sending {what} to their experts"))
            for chunk, part in zip(chunks, parts)
        ]
        self._returns: list[Callable[[], list[Tensor]]] = []

    def __iter__(self) -> Iterator[tuple[Chunk, list[tuple[Batch, Tensor]]]]:
        """Each chunk, with the rows of each batch that has some in it."""
        while self._arrivals:
            chunk, wait = self._arrivals.pop(0)
            (rows,), entering = wait(), chunk.arrangement.entering
            rows = entering.there(rows) if entering else rows
            busy = [batch for batch in chunk.arrangement.batches if batch.rows]
            yield chunk, list(zip(busy, split(rows, [batch.rows for batch in busy]))) if busy else []

    def send_back(self, chunk: Chunk, results: Sequence[Tensor]) -> None:
        rows, entering = self._joined(results), chunk.arrangement.entering
        rows = entering.back(rows) if entering else rows
        self._returns.append(self._start(rows, chunk.received, chunk.sent, f"returning {self._what} from experts"))

    def returned(self) -> Tensor:
        return self._joined([wait()[0] for wait in self._returns])

    def _start(self, rows: Tensor, sent: list[int], received: list[int], doing: str) -> Callable[[], list[Tensor]]:
        rows = memory.contiguous(rows) if rows.shape[0] else self._nothing
        return self._group.all_to_all(rows, sent, received, doing)

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        return joined([part for part in parts if part.shape[0]] or [self._nothing])


def _blocks(matrices: Sequence[Tensor], batch: Batch, rows: Tensor) -> list[Tensor]:
    hidden, experts = rows.shape[1], batch.experts
    return [ops.narrow(matrix, 0, experts.start * hidden, len(experts) * hidden) for matrix in matrices]


def _swiglu_backward(gated: Tensor, lifted: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """silu(gated) * lifted, which is cheaper to compute again than to keep, and the gradients of its inputs."""
    sigmoid = ops.sigmoid(gated)
    silu = gated * sigmoid
    active = silu * lifted
    return active, grad * (active + sigmoid * (lifted - active)), grad * silu
