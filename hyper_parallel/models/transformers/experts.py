"""Deals fused experts out to ranks. Each rank's module then runs its own forward on the tokens that chose its experts.

Tensor-parallel ranks have the same tokens, so each computes the terms of its own experts, and they add those up.
Expert-parallel ranks have different tokens, which travel. Whole experts are cut, so it does not matter how gate and up
are fused.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hyper_parallel.core.guards import guard_split
from hyper_parallel.core.params import replace_parameter, shard_parameter
from hyper_parallel.core.state_dict import named_tensors
from hyper_parallel.core.wrap import Method, wrap_forward
from hyper_parallel.dtensor import DeviceMesh, Partial, Replicate
from hyper_parallel.dtensor.redistribute import redistribute_along
from hyper_parallel.expert_parallel.runs import by_column, permuting
from hyper_parallel.models.transformers.layers import expert_count, refusal, takes_choices
from hyper_parallel.platform import autograd, get_platform, memory, ops
from hyper_parallel.platform.common.collectives import even_ranges, gathered_values, with_summed_gradients
from hyper_parallel.transport.arrays import Array

SPREAD = "_hyper_parallel_spread"  # on experts that differ between the expert-parallel ranks


def find_experts(model: Any, tp: int, ep: int) -> dict[str, int]:
    """How many there are in each module that can be dealt out."""
    found = {name: count for name, module in model.named_modules() if (count := expert_count(module))}
    if ep > 1 and not found:
        raise refusal(model, "ep", "it has no experts, or none that go through transformers' experts interface")
    obstacles = {name: _obstacle(model, name, count, tp * ep) for name, count in found.items()}
    if ep > 1 and any(obstacles.values()):
        raise refusal(model, "ep", next(filter(None, obstacles.values())))
    return {name: count for name, count in found.items() if not obstacles[name]}


def _obstacle(model: nn.Module, name: str, count: int, ranks: int) -> str | None:
    if count < ranks:
        return f"'{name}' has {count} experts, too few for {ranks} ranks"
    if name.endswith(".base_layer"):
        return f"an adapter changes the weights of '{name.removesuffix('.base_layer')}'"
    if any(weight.ndim < 2 or len(weight) != count for weight in model.get_submodule(name).parameters()):
        return f"'{name}' has weights that all its experts share"
    return None


def spread(experts: nn.Module, name: str, count: int, tp: DeviceMesh | None, ep: DeviceMesh | None) -> None:
    """After the tensor-parallel plan has made its cuts."""
    share = even_ranges(count, tp.size())[tp.get_local_rank()] if tp else range(count)
    owned = even_ranges(len(share), ep.size() if ep else 1)
    if ep:
        for one in [one for one in named_tensors(experts) if one.is_parameter]:
            shard = shard_parameter(
                one.tensor, lambda old: old.split(ep, 0, owned), "spreading experts over their ranks"
            )
            replace_parameter(one.module, one.key, shard)
        vars(experts)[SPREAD] = True
    guard_split(experts)
    wrap_forward(experts, _Dispatch(name, count, share, owned, tp, ep))


@dataclass(frozen=True, eq=False)
class _Dispatch:
    name: str
    count: int
    share: range  # the experts of this tensor-parallel rank
    owned: tuple[range, ...]  # those of each expert-parallel rank, within that
    tp: DeviceMesh | None
    ep: DeviceMesh | None

    def __call__(self, experts: nn.Module, call: Method, /, *args: Tensor, **kwargs: Tensor) -> object:
        return autograd.uncompiled(self._forward, experts, call, *args, *kwargs.values())

    def _forward(self, experts: nn.Module, call: Method, tokens: Any, choices: Any = None, weights: Any = None) -> Any:
        shape, tokens = tokens.shape, tokens.reshape(-1, tokens.shape[-1])
        if choices is None:  # the rows come expert by expert
            choices = torch.arange(len(tokens), device=tokens.device).unsqueeze(1) // (len(tokens) // self.count)
        if self.tp:
            tokens, weights = with_summed_gradients(
                [tokens, weights], self.tp.get_group(), f"the inputs of '{self.name}'"
            )
        order, _, ends = ops.group_by(choices.reshape(-1), self.count)
        if self.ep:
            table = gathered_values(self.ep.get_group(), ends, "counting the tokens for each expert")
        else:
            table = memory.to_numpy(ends)[None]
        bounds = np.pad(table, ((0, 0), (1, 0)))[:, self.share.start : self.share.stop + 1]
        own = bounds[self.ep.get_local_rank() if self.ep else 0]
        taken: Any = order[int(own[0]) : int(own[-1])]
        origins = taken // choices.shape[-1]
        rows = self._there_and_back(experts, call, tokens.index_select(0, origins), np.diff(bounds))
        if weights is not None:
            rows = rows * weights.reshape(-1, 1).index_select(0, taken)
        output = rows.new_zeros((len(tokens), rows.shape[1])).index_add(0, origins, rows).to(tokens.dtype)
        if self.tp:
            doing = f"summing the outputs of '{self.name}'"
            output = redistribute_along(self.tp.get_group(), Partial(), Replicate(), doing=doing)(output)
        return output.reshape(*shape[:-1], -1).clone() if self.tp else output.reshape(*shape[:-1], -1)

    def _there_and_back(self, experts: nn.Module, call: Method, rows: Any, sizes: Array) -> Any:
        """`sizes[r, e]` rows go from rank r to expert e."""
        if not self.ep:
            return _compute(experts, call, rows, sizes[0])
        group, all_to_all = self.ep.get_group(), get_platform().differentiable_all_to_all
        arriving = sizes[:, self.owned[group.index].start : self.owned[group.index].stop]
        sent, received = [int(sizes[group.index, run].sum()) for run in self.owned], arriving.sum(1).tolist()
        rows = all_to_all(rows, group, input_split_sizes=sent, output_split_sizes=received)
        order = by_column(arriving, memory.device_of(rows))
        rows = _compute(experts, call, permuting(*order)(rows) if order else rows, arriving.sum(0))
        rows = permuting(*reversed(order))(rows) if order else rows
        return all_to_all(rows, group, input_split_sizes=received, output_split_sizes=sent)


def _compute(experts: Any, call: Method, rows: Any, counts: Array) -> Any:
    """The rows are sorted by expert. Where there are none, one of zeros keeps the weights in the graph."""
    length, whole = len(rows), experts.num_experts
    if not length:
        rows, counts = rows.sum(0, keepdim=True), np.eye(1, len(counts), dtype=np.int64)[0]
    experts.num_experts = len(counts)
    try:
        if not takes_choices(experts):
            return call(rows)
        ends, numbers = (
            memory.from_numpy(counts.cumsum(), memory.device_of(rows)),
            torch.arange(len(rows), device=rows.device),
        )
        choices: Any = ops.searchsorted(ends, numbers)
        return call(rows, choices.unsqueeze(1), rows.new_ones((len(rows), 1)))[:length]
    finally:
        experts.num_experts = whole
