"""Styles under which a layer runs its own forward on its part of the weights, whatever its class or its adapters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.context_parallel.tokens import Arrangement, rearranging
from hyper_parallel.core.params import shadowed
from hyper_parallel.core.style import Change, Cut, ParallelStyle, Site
from hyper_parallel.core.wrap import Method
from hyper_parallel.dtensor import DeviceMesh, Partial, Replicate, Shard
from hyper_parallel.dtensor.redistribute import copy_to_parallel_region, redistribute_along
from hyper_parallel.errors import UsageError
from hyper_parallel.models.transformers.layers import base_of
from hyper_parallel.models.transformers.shares import selected
from hyper_parallel.platform import autograd
from hyper_parallel.platform.common.collectives import with_summed_gradients
from hyper_parallel.tensor_parallel import draws
from hyper_parallel.tensor_parallel.adapters import (
    follows_inner_layer,
    odd_part_of,
    with_adapter_columns,
    with_adapter_rows,
    with_whole_adapter,
)
from hyper_parallel.tensor_parallel.edges import REPLICATE, Placed, whole_for_split_use
from hyper_parallel.tensor_parallel.vocabulary import check_ids_later


@dataclass(frozen=True, eq=False)
class _Style(ParallelStyle):
    def __deepcopy__(self, memo: object) -> _Style:
        return self


@dataclass(frozen=True, eq=False)
class _LinearStyle(_Style):
    def plan(self, site: Site) -> Change:
        change = super().plan(site)
        vars(change.around)["computes_adapters"] = True
        return change


@dataclass(frozen=True, eq=False)
class Cuts(_Style):
    cuts: Mapping[str, Cut] = field(default_factory=dict)

    def plan(self, site: Site) -> Change:
        return Change(self.cuts)


@dataclass(frozen=True, eq=False)
class Summed(_Style):
    """For whole parameters that meet only a rank's features."""

    name: str
    keys: Sequence[str]

    def forward(self, module: Any, device_mesh: DeviceMesh, call: Method, /, *args: Any, **kwargs: Any) -> Any:
        weights = [getattr(module, key) for key in self.keys]
        weights = with_summed_gradients(weights, device_mesh.get_group(), f"'{self.name}'")
        with shadowed([(module, key) for key in self.keys], weights):
            return call(*args, **kwargs)


@dataclass(frozen=True, eq=False)
class Column(_LinearStyle):
    """Gives this rank's run of the outputs, unless they are `wanted` in another arrangement or `gathered`."""

    name: str
    runs: tuple[range, ...]
    wanted: Arrangement | None = None
    gathered: bool = False
    enters: bool = True  # whether its input comes from outside the region
    forks: bool = False

    def forward(self, module: Any, device_mesh: DeviceMesh, call: Method, value: Any, /) -> Any:
        group, label = device_mesh.get_group(), f"'{self.name}'"
        if self.forks:
            autograd.untraced(draws.rejoin)
        value = whole_for_split_use(Placed(value, REPLICATE), group, label) if self.enters else value
        output: Any = with_adapter_rows(module, value, call(value), [self.runs[group.index]], group, label)
        last = output.ndim - 1
        if self.gathered:
            return redistribute_along(group, Shard(last), Replicate(), self.runs, (), f"gathering {label}")(output)
        if self.wanted:
            held = Arrangement(tuple(zip(self.runs)))
            output = rearranging(group, last, held, self.wanted, f"dealing out the projections in {label}")(output)
        if self.forks and module.training:
            autograd.untraced(draws.fork, group.index)
        return output


@dataclass(frozen=True, eq=False)
class Entering(_LinearStyle):
    """For a whole layer of whose outputs each rank makes another use: of all, or of its `own` only."""

    name: str
    own: Sequence[range] = ()
    forks: bool = False

    def forward(self, module: Any, device_mesh: DeviceMesh, call: Method, value: Any, /) -> Any:
        group = device_mesh.get_group()
        if self.forks:
            autograd.untraced(draws.rejoin)
        entering = copy_to_parallel_region(group, f"summing the gradient of '{self.name}'")
        output: Any = entering(with_whole_adapter(module, value, call(value)))
        if self.forks and module.training:
            autograd.untraced(draws.fork, group.index)
        return selected(self.own, output) if self.own else output


@dataclass(frozen=True, eq=False)
class Row(_LinearStyle):
    name: str
    runs: tuple[range, ...]
    cuts_input: bool = False
    forks: bool = False

    def forward(self, module: Any, device_mesh: DeviceMesh, call: Method, value: Any, /) -> Any:
        base: Any = base_of(module)
        group, doing = device_mesh.get_group(), f"summing the outputs of '{self.name}'"
        if self.cuts_input:
            value = redistribute_along(group, Replicate(), Shard(value.ndim - 1), (), self.runs, doing)(value)
        # One rank adds the bias, and all get its gradient.
        once = redistribute_along(group, Replicate(), Partial())
        with shadowed([(base, "bias")], [None if base.bias is None else once(base.bias)]):
            output = with_adapter_columns(module, value, call(value), self.runs[group.index], group, f"'{self.name}'")
        if self.forks:
            autograd.untraced(draws.rejoin)
        return redistribute_along(group, Partial(), Replicate(), doing=doing)(output)


@dataclass(frozen=True, eq=False)
class Vocabulary(_Style):
    """For an embedding, which may also scale its rows."""

    name: str
    runs: tuple[range, ...]

    def forward(self, module: Any, device_mesh: DeviceMesh, call: Method, ids: Tensor, /) -> Any:
        group, padding = device_mesh.get_group(), module.padding_idx
        own = self.runs[group.index]
        check_ids_later(ids, self.runs[-1].stop, f"The ids given to '{self.name}'")
        inside = (ids >= own.start) & (ids < own.stop)
        module.padding_idx = padding - own.start if padding is not None and padding in own else None
        try:
            rows = call(torch.where(inside, ids - own.start, 0))
        finally:
            module.padding_idx = padding
        total = redistribute_along(group, Partial(), Replicate(), doing=f"summing the rows of '{self.name}'")
        return total(torch.where(inside.unsqueeze(-1), rows, 0))


@dataclass(frozen=True, eq=False)
class Unwrapped(_Style):
    """For the parent of split layers. Whatever else is put around one later would take it for whole."""

    kinds: Mapping[str, bool]  # for each, whether it is an adapter

    def forward(self, module: Any, device_mesh: DeviceMesh, call: Method, /, *args: Any, **kwargs: Any) -> Any:
        for key, was_adapter in self.kinds.items():
            if (
                not was_adapter
                and base_of(layer := module._modules[key]) is not layer
                and not follows_inner_layer(layer)
            ):
                if odd := odd_part_of(layer):
                    raise UsageError(f"Of adapters, tensor parallelism takes plain LoRA, and that of {key} has {odd}.")
                raise UsageError(
                    f"An adapter was put on {key} after tensor parallelism had split it. Call get_peft_model first, "
                    "and then parallelize."
                )
        return call(*args, **kwargs)
