"""The tensor-parallel plan of a transformers model."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from hyper_parallel.context_parallel.tokens import Arrangement
from hyper_parallel.core.style import Cut, ParallelStyle
from hyper_parallel.core.wrap import Method, wrap_forward
from hyper_parallel.dtensor import DeviceMesh
from hyper_parallel.dtensor.parts import broadcast
from hyper_parallel.errors import UsageError
from hyper_parallel.models.transformers.layers import (
    base_of,
    has_weights,
    kind_of,
    note_width,
    output_dim,
    refusal,
    sizes_of,
)
from hyper_parallel.models.transformers.regions import Graph, Region
from hyper_parallel.models.transformers.shares import Search, Share, set_count
from hyper_parallel.models.transformers.tensor_styles import Column, Cuts, Entering, Row, Summed, Unwrapped, Vocabulary
from hyper_parallel.models.transformers.twin import Call, Twin
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.common.collectives import even_ranges
from hyper_parallel.tensor_parallel import draws
from hyper_parallel.tensor_parallel.dropout import SharedDropout, is_dropout
from hyper_parallel.tensor_parallel.edges import share_inputs
from hyper_parallel.tensor_parallel.parallelize import parallelize_module


class TensorPlan:
    """By the names in the whole model. It is made from the twin alone, so every rank and stage gets the same."""

    def __init__(self, twin: Twin, ranks: int, rank: int, experts: Mapping[str, int]) -> None:
        self._twin, self._ranks, self._rank, self._graph = twin, ranks, rank, Graph(twin)
        self._styles: dict[str, list[ParallelStyle]] = defaultdict(list)
        self._changes: list[Callable[[nn.Module], None]] = []
        self._shares: dict[object, Share | None] = {}
        self.cuts: dict[str, Cut] = {}  # of parameters, under each of their names
        self.layers: list[str] = []
        self.gathered: list[str] = []  # those of them that lie in no region, and so exchange their features
        self.parted: list[str] = []  # the modules that give only a rank's features
        self.head: tuple[range, ...] = ()  # each rank's logits, if the head is split
        for call in {call.name: call for call in twin.plain.calls}.values():
            self._plan_block(call)
        for name, count in experts.items():
            stacks = twin.model.get_submodule(name).named_parameters(name)
            self.cuts |= {path: Cut(0, even_ranges(count, ranks)) for path, _ in stacks}
        if not (self.layers or experts):
            raise refusal(twin.model, "tp", "its layers have no linear layers that ranks could share")
        self._plan_vocabulary()

    def apply(self, model: Any, mesh: DeviceMesh) -> None:
        """To the model, or to a stage of it. The head's outputs stay split."""
        plan: dict[str, list[ParallelStyle]] = defaultdict(list)
        for name, module in model.named_modules(remove_duplicate=False):
            cuts = {key: self.cuts[path] for key in module._parameters if (path := _joined(name, key)) in self.cuts}
            plan[name] += [Cuts(cuts)] if cuts else []
            plan[name] += self._styles[name] if has_weights(module) else []
            plan[name] += [SharedDropout()] if is_dropout(module) else []
        families: dict[str, dict[str, bool]] = defaultdict(dict)
        for name in (name for name in self.layers if has_weights(model.get_submodule(name))):
            parent, _, key = name.rpartition(".")
            families[parent][key] = base_of(layer := model.get_submodule(name)) is not layer
        for parent, kinds in families.items():
            plan[parent].append(Unwrapped(kinds))
        parallelize_module(model, mesh, {name: styles for name, styles in plan.items() if styles})
        for change in self._changes:
            change(model)
        for parent, kinds in families.items():
            if len(kinds) > 1:
                share_inputs(model.get_submodule(parent))
        hosts = DeviceMesh("cpu", mesh.mesh, mesh_dim_names=mesh.mesh_dim_names) if self._twin.draws else None
        wrap_forward(model.get_submodule(self._twin.body()), partial(_on_all_ranks, hosts))

    def _plan_block(self, call: Call) -> None:
        block, planned = self._twin.model.get_submodule(call.name), self._graph.planned
        loose = {
            name: "rowwise" in style for name, style in (planned or {}).items() if name.startswith(f"{call.name}.")
        }
        for region in self._graph.regions(call.name):
            names = (region.row, *region.columns)
            kind = kind_of(block, call.name), re.sub(rf"{re.escape(call.name)}\.", "", repr(_sorted(region)))
            if kind not in self._shares:
                is_sound = region.is_closed and all(map(self._may_split, names)) and self._has_owners(region)
                is_sound = is_sound and not any(map(self._twin.is_rebuilt, names))
                self._shares[kind] = Search(self._twin, call, region, self._ranks).find() if is_sound else None
            if share := self._shares[kind]:
                self._plan_region(call.name, region, share)
                loose = {name: is_row for name, is_row in loose.items() if name not in (*names, *region.entering)}
            elif planned is None and not _has_convolution(
                self._twin.model.get_submodule(region.row.rpartition(".")[0])
            ):
                loose |= {name: name == region.row for name in names}  # a recurrence's kernel may read the weights
        for name, is_row in loose.items():
            if self._may_split(name) and (width := sizes_of(self._graph.layers[name])[is_row]) >= self._ranks:
                runs = even_ranges(width, self._ranks)
                self._split(name, Row(name, runs, cuts_input=True) if is_row else Column(name, runs, gathered=True))
                self.gathered.append(name)

    def _plan_region(self, block: str, region: Region, share: Share) -> None:
        forks, row_width = self._twin.draws, sizes_of(self._graph.layers[region.row])[1]
        self._split(region.row, Row(region.row, share.runs_of(row_width), forks=forks))
        for name in region.columns:
            width = sizes_of(self._graph.layers[name])[0]
            features = tuple(share.features(width, row_width, rank) for rank in range(self._ranks))
            if share.is_shared(width, row_width):
                self._styles[name].append(Entering(name, features[self._rank], forks))
            else:
                wanted = Arrangement(features) if share.pieces else None
                enters = name not in region.inner
                self._split(name, Column(name, share.runs_of(width), wanted, enters=enters, forks=forks))
        scope = region.scope
        inside = [name for name in self._twin.names.values() if name.startswith(f"{scope}.")]
        self.parted += region.columns if scope == block else [name for name in inside if name != region.row]
        for name in region.entering:
            self._styles[name].append(Entering(name, forks=forks))
        for name in sorted(region.weights):
            if name.removeprefix(f"{block}.") in share.weights:
                self.cuts[name] = Cut(0, share.runs_of(len(self._twin.model.get_parameter(name))))
            else:
                self._sum(name)
        for count in share.counts:
            value = share.count(count.whole, self._rank)
            self._changes.append(lambda model, c=count, v=value: set_count(model.get_submodule(block), c, v))  # type: ignore[misc]

    def _split(self, name: str, style: Column | Row) -> None:
        layer, is_row = self._graph.layers[name], isinstance(style, Row)
        base = self._twin.names[id(base_of(layer))]
        self.cuts[f"{base}.weight"] = Cut(int(is_row) ^ (output_dim(base_of(layer)) or 0), style.runs)
        if not is_row:
            self.cuts |= {f"{base}.bias": Cut(0, style.runs)} if base_of(layer).bias is not None else {}
            self._changes.append(lambda model: note_width(model.get_submodule(base), len(style.runs[self._rank])))
        for path in _adapter_weights(layer):
            if not re.fullmatch(r"lora_[AB]\.[^.]+\.weight", path):
                raise refusal(self._twin.model, "tp", f"of adapters it takes plain LoRA, and '{name}' has {path}")
            if path.startswith("lora_A") == is_row:
                self.cuts[f"{name}.{path}"] = Cut(int(is_row), style.runs)
            else:
                self._sum(f"{name}.{path}")
        self._styles[name].append(style)
        self.layers.append(name)

    def _sum(self, weight: str) -> None:
        owner, _, key = weight.rpartition(".")
        self._styles[owner].append(Summed(weight, [key]))

    def _plan_vocabulary(self) -> None:
        """The embedding and the head, unless a tie reaches beyond them."""
        model, names = self._twin.model, self._twin.names
        table, head = model.get_input_embeddings(), model.get_output_embeddings()
        is_table = isinstance(table, nn.Embedding) and not (table.max_norm or table.scale_grad_by_freq or table.sparse)
        is_table = is_table and len(list(table.parameters())) == 1 and not table._buffers.keys() - _scalars(table)
        is_head = names.get(id(head)) in self._graph.layers and base_of(head) is head
        chosen = [module for module, fits in ((table, is_table), (head, is_head)) if fits]
        for module in [*chosen, *chosen]:  # the first may turn out to be tied to a second that has to go
            if module in chosen and not all(self._is_only_in(weight, chosen) for weight in module.parameters()):
                chosen.remove(module)
        for module in chosen:
            name, runs = names[id(module)], even_ranges(len(module.weight), self._ranks)
            self._styles[name].append(Vocabulary(name, runs) if module is table else Column(name, runs))
            self.head = runs if module is head else self.head
            own = set(map(id, module.parameters()))
            self.cuts |= {n: Cut(0, runs) for n, p in model.named_parameters(remove_duplicate=False) if id(p) in own}

    def _is_only_in(self, weight: nn.Parameter, chosen: list[nn.Module]) -> bool:
        """A parent may hold it too, as long as it does not read it."""
        holders = [m for m in self._twin.model.modules() if any(p is weight for p in m._parameters.values())]
        others = [module for module in holders if module not in chosen and not module._modules]
        return not (others or self._graph.is_read_directly(self._twin.weight_names[id(weight)]))

    def _may_split(self, name: str) -> bool:
        weights = list(self._graph.layers[name].named_parameters(name))
        names = [self._twin.weight_names[id(weight)] for _, weight in weights]
        return not any(self._graph.is_read_directly(each) or each in self._twin.tied for each in names)

    def _has_owners(self, region: Region) -> bool:
        """A gradient is summed around the call of the module that owns the weight."""
        owners = [self._twin.model.get_submodule(name.rpartition(".")[0]) for name in region.weights]
        return all(type(owner).forward is not nn.Module.forward for owner in owners)


def _on_all_ranks(hosts: DeviceMesh | None, body: Any, call: Method, /, *args: object, **kwargs: object) -> object:
    if kwargs.get("output_attentions", getattr(body.config, "output_attentions", False)):
        raise UsageError("Under tensor parallelism a rank has only its own heads. Leave output_attentions off.")
    if hosts is None or not body.training:
        return call(*args, **kwargs)
    # Dropout on what is whole must be the same on all ranks, however they were seeded.
    seed: Any = broadcast(torch.randint(1 << 62, (1,), device="cpu"), [hosts], 0)
    get_platform().device.seeded_draws(int(seed))
    try:
        return call(*args, **kwargs)
    finally:
        draws.abandon()


def _sorted(region: Region) -> list[object]:
    return [sorted(value) if isinstance(value, frozenset) else value for value in vars(region).values()]


def _adapter_weights(layer: nn.Module) -> list[str]:
    names = [name for name, _ in layer.named_parameters()] if base_of(layer) is not layer else []
    return [name for name in names if not name.startswith("base_layer.")]


def _has_convolution(module: nn.Module) -> bool:
    return any(isinstance(member, nn.Conv1d) for member in module.modules())


def _scalars(module: nn.Module) -> set[str]:
    return {key for key, buffer in module._buffers.items() if buffer is None or buffer.numel() == 1}


def _joined(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key
