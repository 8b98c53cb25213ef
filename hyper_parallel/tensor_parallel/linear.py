"""The styles that split a linear layer or an embedding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hyper_parallel.core.style import Change, Cut, ParallelStyle, Site, even_cut, whole_shape
from hyper_parallel.core.wrap import Wrapper
from hyper_parallel.dtensor.mesh import DeviceMesh
from hyper_parallel.dtensor.placements import Partial, Placement, Replicate, Shard
from hyper_parallel.platform import Module, Tensor, memory, modules, ops
from hyper_parallel.platform.api.modules import LayerFacts
from hyper_parallel.platform.common.collectives import with_summed_gradients
from hyper_parallel.tensor_parallel import edges
from hyper_parallel.tensor_parallel.adapters import inner_layer, with_adapter_columns, with_adapter_rows
from hyper_parallel.tensor_parallel.counts import note_counts
from hyper_parallel.tensor_parallel.edges import PARTIAL, REPLICATE, Placed, moved, one_placement, placed
from hyper_parallel.tensor_parallel.layers import facts_of, head_counts, head_share, splittable
from hyper_parallel.tensor_parallel.regions import SplitLinear, only_argument
from hyper_parallel.tensor_parallel.vocabulary import embed_run

Layouts = Placement | Sequence[Placement] | None
# Attention modules that repeat their key heads keep the count under one of these names.
_REPEAT_NAMES = ("num_key_value_groups", "n_rep")


class ColwiseParallel(ParallelStyle):
    """Each rank computes a run of the output features, from the whole input.

    For attention, give the query projection `heads`, and the key and value projections `heads` and `kv_heads`. Key
    heads that do not divide among the ranks are replicated. Both counts are found without help when the parent has a
    `head_dim` and the projections have their usual names.
    """

    def __init__(
        self,
        *,
        input_layouts: Layouts = None,
        output_layouts: Layouts = None,
        use_local_output: bool = True,
        heads: int | None = None,
        kv_heads: int | None = None,
    ) -> None:
        self.input_layout = one_placement(input_layouts, REPLICATE, "input_layouts")
        self.output_layout = one_placement(output_layouts, Shard(-1), "output_layouts")
        if any(n is not None and not (isinstance(n, int) and n > 0) for n in (heads, kv_heads)) or (
            kv_heads and not heads
        ):
            raise ValueError(f"heads={heads!r} and kv_heads={kv_heads!r} must be positive, and kv_heads needs heads.")
        self.use_local_output, self.heads, self.kv_heads = use_local_output, heads, kv_heads

    def plan(self, site: Site) -> Change:
        facts = splittable(site, "ColwiseParallel")
        if facts.kind == "embedding":
            cut = even_cut(site, facts.weight, 1)
            return Change({facts.weight: cut}, self._embedding(site, facts, cut))
        stays_split = isinstance(self.output_layout, Shard)
        _check_activation(site, facts, self.output_layout)
        rows = whole_shape(site, "weight")[0]
        counts = head_counts(site, rows, self.heads, self.kv_heads) if stays_split else None
        if counts is not None and counts[1] % site.mesh.size():
            return self._plan_replicated_heads(site, facts, rows, *counts)
        cut, group = even_cut(site, "weight", 0), site.mesh.get_group()
        linear, source, label = _product(facts), self.input_layout, f"the input of {site.label}"
        mesh, finish = site.mesh, _finisher(site, facts, self.output_layout, self.use_local_output)
        own, name = [cut.ranges[group.index]], site.label

        def compute(module: Any, value: object) -> object:
            whole = edges.whole_for_split_use(placed(value, source, mesh, label), group, label)
            output = linear(module, whole, module.weight, module.bias)
            output = with_adapter_rows(module, whole, output, own, group, name)
            return finish(Placed(output, Shard(output.ndim - 1), cut.ranges))

        around = self._around(site, compute, own, counts and rows // counts[1])
        around = replace(around, runs=cut.ranges)
        return Change(_with_bias(site, cut), around, lambda: _share_with_siblings(site))

    def _around(self, site: Site, compute: Wrapper, own: Sequence[range], head_size: int | None) -> SplitLinear:
        layouts = self.input_layout, self.output_layout, self.use_local_output
        return SplitLinear(compute, site.mesh, *layouts, whole_shape(site, "weight"), tuple(own), head_size)

    def _plan_replicated_heads(self, site: Site, facts: LayerFacts, rows: int, heads: int, kv_heads: int) -> Change:
        mesh, width = site.mesh, rows // kv_heads
        if self.output_layout != Shard(-1) or not self.use_local_output:
            raise ValueError(f"The {kv_heads} heads of {site.label} are replicated, so its output must stay local.")
        shares = [head_share(heads, kv_heads, mesh.size(), index) for index in range(mesh.size())]
        cut = Cut(0, tuple(range(share.held.start * width, share.held.stop * width) for share in shares))
        share, group = shares[mesh.get_local_rank()], mesh.get_group()
        replicas = DeviceMesh(
            mesh.device_type, [group.ranks[i] for i in share.replicas], mesh_dim_names=mesh.mesh_dim_names
        ).get_group()
        source, label, name = self.input_layout, f"the input of {site.label}", site.label
        linear = _product(facts)
        own = [range(head * width, (head + 1) * width) for head in map(share.held.__getitem__, share.used)]

        def select(weight: Tensor | None) -> Any:
            if weight is None or len(share.held) == 1 == len(share.used):
                return weight
            return ops.cat([ops.narrow(weight, 0, head * width, width) for head in share.used], 0)

        def compute(module: Any, value: object) -> object:
            whole = edges.whole_for_split_use(placed(value, source, mesh, label), group, label)
            weight, bias = with_summed_gradients([module.weight, module.bias], replicas, name)
            output = linear(module, whole, select(weight), select(bias))
            output = with_adapter_rows(module, whole, output, own, group, name)
            return output if facts.activation is None else facts.activation(output)

        def finish() -> None:
            _share_with_siblings(site)
            for attribute in _REPEAT_NAMES:
                if getattr(site.parent, attribute, None) == heads // kv_heads:
                    note_counts(site.parent)
                    setattr(site.parent, attribute, share.serves)

        return Change(_with_bias(site, cut), self._around(site, compute, own, width), finish)

    def _embedding(self, site: Site, facts: LayerFacts, cut: Cut) -> Wrapper:
        size, finish = (
            whole_shape(site, facts.weight)[0],
            _finisher(site, facts, self.output_layout, self.use_local_output),
        )
        look_up = _lookup(site, facts, self.input_layout, range(size), size)

        def around(module: Module, call: object, /, *args: object, **kwargs: object) -> object:
            rows = look_up(module, only_argument(args, kwargs))
            return finish(Placed(rows, Shard(rows.ndim - 1), cut.ranges))

        return around


class RowwiseParallel(ParallelStyle):
    """Each rank takes a run of the input features, or of an embedding's vocabulary, and the results are summed."""

    def __init__(
        self, *, input_layouts: Layouts = None, output_layouts: Layouts = None, use_local_output: bool = True
    ) -> None:
        self.input_layout = None if input_layouts is None else one_placement(input_layouts, REPLICATE, "input_layouts")
        self.output_layout = one_placement(output_layouts, REPLICATE, "output_layouts")
        self.use_local_output = use_local_output

    def plan(self, site: Site) -> Change:
        facts = splittable(site, "RowwiseParallel")
        _check_activation(site, facts, self.output_layout)
        cut = even_cut(site, facts.weight, 0 if facts.kind == "embedding" else 1)
        build = self._embedding if facts.kind == "embedding" else self._linear
        return Change({facts.weight: cut}, build(site, facts, cut))

    def _linear(self, site: Site, facts: LayerFacts, cut: Cut) -> Wrapper:
        mesh, group = site.mesh, site.mesh.get_group()
        source, target, name = self.input_layout or Shard(-1), self.output_layout, site.label
        label, result_label, own = f"the input of {name}", f"the output of {name}", cut.ranges[group.index]
        linear, finish, width = _product(facts), _finisher(site, facts, target, self.use_local_output), len(own)

        def compute(module: Any, value: object) -> object:
            part = moved(placed(value, source, mesh, label), Shard(-1), group, label, cut.ranges).local
            if part.shape[-1] != width:
                raise ValueError(
                    f"{name} takes {width} of its {cut.ranges[-1].stop} input features on this rank, but got "
                    f"{part.shape[-1]}. Make the layer before it ColwiseParallel, or pass input_layouts=Replicate()."
                )
            term = with_adapter_columns(module, part, linear(module, part, module.weight), own, group, name)
            result = moved(Placed(term, PARTIAL), target, group, result_label)
            bias = module.bias
            return finish(result if bias is None else result._replace(local=result.local + share_of(bias, result)))

        def share_of(bias: Any, result: Placed) -> Any:
            """The bias comes after the sum, so it counts once."""
            if isinstance(result.placement, Replicate):
                return ops.cast(bias, memory.dtype_name(result.local))
            (bias,) = with_summed_gradients([bias], group, f"the bias of {name}")
            if result.placement == Shard(result.local.ndim - 1):
                bias = ops.narrow(bias, 0, result.ranges[group.index].start, len(result.ranges[group.index]))
            elif result.placement == PARTIAL:
                bias = bias * float(group.index == 0)
            return ops.cast(bias, memory.dtype_name(result.local))

        return SplitLinear(compute, mesh, source, target, self.use_local_output, whole_shape(site, "weight"))

    def _embedding(self, site: Site, facts: LayerFacts, cut: Cut) -> Wrapper:
        run, size = cut.ranges[site.mesh.get_local_rank()], cut.ranges[-1].stop
        look_up = _lookup(site, facts, self.input_layout or REPLICATE, run, size)
        finish = _finisher(site, facts, self.output_layout, self.use_local_output)
        return lambda module, call, /, *args, **kwargs: finish(
            Placed(look_up(module, only_argument(args, kwargs)), PARTIAL)
        )


def _product(facts: LayerFacts) -> Wrapper:
    def linear(module: Module, *operands: Any) -> Tensor:
        if facts.product_dtype is None or (dtype := facts.product_dtype(module)) is None:
            return ops.linear(*operands)
        return ops.cast(ops.linear(*[ops.cast(each, dtype) for each in operands if each is not None]), "float32")

    return linear


def _lookup(site: Site, facts: LayerFacts, source: Placement, run: range, size: int) -> Wrapper:
    mesh, name, label = site.mesh, site.label, f"the input of {site.label}"

    def look_up(module: Module, value: object) -> Tensor:
        ids = moved(placed(value, source, mesh, label), REPLICATE, mesh.get_group(), label).local
        return embed_run(ids, getattr(module, facts.weight), run, size, facts.frozen_row, name)

    return look_up


def _finisher(site: Site, facts: LayerFacts, target: Placement, use_local: bool) -> Wrapper:
    """What takes a layer's result to its output: the plan's layout, then the layer's own activation."""
    mesh, group, label = site.mesh, site.mesh.get_group(), f"the output of {site.label}"

    def finish(result: Placed) -> object:
        result = moved(result, target, group, label)
        if facts.activation is not None:
            result = result._replace(local=facts.activation(result.local))
        return edges.handed_over(result, mesh, use_local, label)

    return finish


def _check_activation(site: Site, facts: LayerFacts, target: Placement) -> None:
    if facts.activation is not None and (isinstance(target, Partial) or (facts.mixes_features and target != REPLICATE)):
        raise ValueError(
            f"The activation of {site.label} needs whole values, not those under {target}. Pass "
            "output_layouts=Replicate(), or apply it outside the layer."
        )


def _with_bias(site: Site, cut: Cut) -> dict[str, Cut]:
    has_bias = modules.parameter_table(site.module).get("bias") is not None
    return dict.fromkeys(("weight", "bias") if has_bias else ("weight",), cut)


def _share_with_siblings(site: Site) -> None:
    children = [] if site.parent is None else [inner_layer(child) for _, child in modules.children(site.parent)]
    if sum(facts is not None and facts.kind == "linear" for facts in map(facts_of, children)) > 1:
        edges.share_inputs(site.parent)
