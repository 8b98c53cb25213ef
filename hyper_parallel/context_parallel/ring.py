"""Ring attention: keys and values travel from rank to rank while each rank works on the block it has.

A rank holds its own tokens and two blocks at most, so its memory falls with the size of the group. Backward sends the
blocks round again, each followed by its gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

from hyper_parallel.context_parallel.tokens import Arrangement, rearranging
from hyper_parallel.nn import AttentionMask
from hyper_parallel.nn.attention_blocks import BlockNode, Sums, in_one_dtype, merged, plan_for, wide_dtype
from hyper_parallel.nn.attention_plan import Meeting, Plan
from hyper_parallel.platform import Group, Tensor, autograd, memory, ops
from hyper_parallel.platform.api import Incoming
from hyper_parallel.platform.common.collectives import resized


def ring_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, scale: float, group: Group, held: Arrangement
) -> Tensor:
    # A window that is shorter than a rank's tokens spreads the work evenly by itself.
    is_lopsided = mask.causal and (mask.window is None or mask.window * group.size > held.length)
    working = Arrangement.of(held.length, group.size, balanced=True) if is_lopsided else held
    query, key, value = in_one_dtype(query, key, value)
    plan = plan_for(mask, held.length, working.runs[group.index], query, value)
    inputs = [query, ops.cat([key, value], 3)]
    if working != held:
        balance = rearranging(group, 2, held, working, "balancing the tokens of ring attention")
        inputs = [balance(tensor) for tensor in inputs]
    (output,) = autograd.apply(_Ring(group, working, plan, scale), inputs)
    if working != held:
        output = rearranging(group, 2, working, held, "returning the tokens of ring attention")(output)
    return output


class _Ring(BlockNode):
    """Its inputs are queries, and keys and values side by side."""

    def __init__(self, group: Group, held: Arrangement, plan: Plan, scale: float) -> None:
        super().__init__(plan, scale)
        self._group, self._held = group, held

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        size, query, block, outputs = self._group.size, inputs[0], memory.contiguous(inputs[1]), Sums(merged)
        for turn in range(size):
            arrival = self._pass_on([(block, turn)] if turn < size - 1 else [])
            self._attend(self._meetings(turn), query, *_apart(block, query), outputs)
            (block,) = arrival() or [block]
        del block
        return self._finish(inputs, outputs)

    def backward(self, *grads: Tensor | None) -> Sequence[Tensor]:
        """The gradient of a block is summed in float32 on its way round, since each hop would round it again."""
        size, grad, query, own = self._group.size, cast(Tensor, grads[0]), self.saved[0], self.saved[1]
        dtype, query_grads, own_grads = memory.dtype_name(query), Sums(), Sums()

        def differentiate(meetings: Sequence[Meeting], block: Tensor, sums: Sums) -> None:
            self._differentiate(meetings, grad, *_apart(block, query), query_grads, sums)

        def total(block: Tensor, sums: Sums, arrived: Sequence[Tensor]) -> Tensor:
            summed = ops.cat(sums.take(_apart(block, query), [wide_dtype(query)] * 2), 3)
            return memory.contiguous(summed + arrived[0] if arrived else summed)

        # Half of the work on this rank's own block hides the first message, and the other half the last.
        at_home = self._meetings(0)
        half = (len(at_home) + 1) // 2
        block = own = memory.contiguous(own)
        behind: list[tuple[Tensor, int]] = []  # the gradient of the last turn's block, on its way to the owner
        for turn in range(size):
            ahead, sums = [(block, turn)] if turn < size - 1 else [], Sums() if turn else own_grads
            arrival = self._pass_on(ahead + behind)
            differentiate(self._meetings(turn) if turn else at_home[:half], block, sums)
            arrived = arrival()
            behind = [(total(block, sums, arrived[len(ahead) :]), turn)] if turn else []
            block = arrived[0] if ahead else own
            del arrival, arrived, ahead
        arrival = self._pass_on(behind)
        differentiate(at_home[half:], own, own_grads)
        own_grad = ops.cast(total(own, own_grads, arrival()), dtype)
        return *query_grads.take([query], [dtype]), own_grad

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

    def _meetings(self, turn: int) -> list[Meeting]:
        return self._plan.meetings(self._held.runs[self._owner(turn)])


def _apart(block: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
    key, value = ops.split(block, [query.shape[3], block.shape[3] - query.shape[3]], 3)
    return key, value
