"""The fused path: one node for dispatch, experts and combine. While one chunk is computed the others travel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import cast

from hyper_parallel.expert_parallel.dispatch import Chunk, selected
from hyper_parallel.platform import Group, SavingNode, Tensor, autograd, memory, ops


def overlapped(rows: Tensor, matrices: Sequence[Tensor], chunks: Sequence[Chunk], group: Group) -> Tensor:
    """What `dispatch_and_combine` gives. `matrices` are gate, up and down, each [experts x hidden, inner]."""
    is_recording, kept = autograd.is_recording(), []
    with autograd.no_grad():
        relay, dtype = _Relay(rows, chunks, group, "tokens"), memory.dtype_name(rows)
        for chunk, runs in relay:
            outputs = []
            for expert, own in runs:
                gate, up, down = _blocks(matrices, expert, own)
                gated, lifted = ops.matmul(own, gate), ops.matmul(own, up)
                outputs.append(ops.cast(ops.linear(ops.swiglu(gated, lifted), down), dtype))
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
        dtype, hidden = memory.dtype_name(grad), grad.shape[1]
        matrices = [ops.cast(memory.alias(matrix), dtype) for matrix in saved[:3]]
        kept = (ops.cast(memory.alias(tensor), dtype) for tensor in saved[3:])
        totals: list[dict[int, Tensor]] = [{}, {}, {}]  # for each matrix, by expert
        relay = _Relay(grad, self._chunks, self._group, "the gradients of tokens")
        for chunk, runs in relay:
            row_grads, factors = [], []
            for expert, own_grad in runs:
                own, gated, lifted = itertools.islice(kept, 3)
                gate, up, down = _blocks(matrices, expert, own)
                active, gated_grad, lifted_grad = _swiglu_backward(gated, lifted, ops.matmul(own_grad, down))
                row_grads.append(ops.linear(gated_grad, gate) + ops.linear(lifted_grad, up))
                factors.append((expert, [(own, gated_grad), (own, lifted_grad), (own_grad, active)]))
            relay.send_back(chunk, row_grads)
            # No other rank waits for the weights' gradients, so they come after the send.
            for expert, pairs in factors:
                for total, (left, right) in itertools.compress(zip(totals, pairs), needed[1:4]):
                    product = ops.matmul(ops.transpose(left, 0, 1), right)
                    total[expert] = total[expert] + product if expert in total else product
        grads = [_stacked(totals[i], matrices[i], hidden) if needed[1 + i] else None for i in range(3)]
        return [relay.returned(), *grads]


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

    def __iter__(self) -> Iterator[tuple[Chunk, list[tuple[int, Tensor]]]]:
        """Each chunk, with the rows of each expert that has some in it."""
        while self._arrivals:
            chunk, wait = self._arrivals.pop(0)
            (rows,) = wait()
            rows = selected(rows, chunk.by_expert.order) if chunk.by_expert else rows
            busy = {expert: count for expert, count in enumerate(chunk.counts) if count}
            yield chunk, list(zip(busy, ops.split(rows, list(busy.values()), 0))) if busy else []

    def send_back(self, chunk: Chunk, results: Sequence[Tensor]) -> None:
        rows = self._joined(results)
        rows = selected(rows, chunk.by_expert.inverse) if chunk.by_expert else rows
        self._returns.append(self._start(rows, chunk.received, chunk.sent, f"returning {self._what} from experts"))

    def returned(self) -> Tensor:
        return self._joined([wait()[0] for wait in self._returns])

    def _start(self, rows: Tensor, sent: list[int], received: list[int], doing: str) -> Callable[[], list[Tensor]]:
        rows = memory.contiguous(rows) if rows.shape[0] else self._nothing
        return self._group.all_to_all(rows, sent, received, doing)

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        parts = [part for part in parts if part.shape[0]] or [self._nothing]
        return parts[0] if len(parts) == 1 else ops.cat(parts, 0)


def _blocks(matrices: Sequence[Tensor], expert: int, rows: Tensor) -> list[Tensor]:
    hidden = rows.shape[1]
    return [ops.narrow(matrix, 0, expert * hidden, hidden) for matrix in matrices]


def _swiglu_backward(gated: Tensor, lifted: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """silu(gated) * lifted, which is cheaper to compute again than to keep, and the gradients of its inputs."""
    sigmoid = ops.sigmoid(gated)
    silu = gated * sigmoid
    active = silu * lifted
    return active, grad * (active + sigmoid * (lifted - active)), grad * silu


def _stacked(by_expert: dict[int, Tensor], like: Tensor, hidden: int) -> Tensor:
    experts = range(like.shape[0] // hidden)
    idle = (hidden, like.shape[1]), memory.dtype_name(like), memory.device_of(like)
    blocks = [by_expert.pop(expert) if expert in by_expert else memory.zeros(*idle) for expert in experts]
    return blocks[0] if len(blocks) == 1 else ops.cat(blocks, 0)
