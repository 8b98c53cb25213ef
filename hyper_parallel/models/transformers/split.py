"""Applies tensor, context and expert parallelism to a transformers model, or to one pipeline stage of it."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any

import torch
from torch import nn

from hyper_parallel.core.axes import Axes
from hyper_parallel.core.wrap import Method, Wrapper, wrap_forward
from hyper_parallel.dtensor import DeviceMesh
from hyper_parallel.errors import UsageError
from hyper_parallel.models.transformers.experts import find_experts, spread
from hyper_parallel.models.transformers.head import HEAD, Head, takes_parts
from hyper_parallel.models.transformers.layers import has_weights, inner_model, refusal
from hyper_parallel.models.transformers.pipelined import LossFacts, Pipelined
from hyper_parallel.models.transformers.sequence import SequenceCut
from hyper_parallel.models.transformers.sequence_plan import sequence_plan, takes_our_attention
from hyper_parallel.models.transformers.shaping import shaping_of
from hyper_parallel.models.transformers.stages import Stage, StagePlan, stage_plans
from hyper_parallel.models.transformers.tensor_plan import TensorPlan
from hyper_parallel.models.transformers.twin import Twin
from hyper_parallel.models.transformers.user_code import HookWatch, is_wrapped, makes_own_loss
from hyper_parallel.platform.common.collectives import even_ranges
from hyper_parallel.recompute import hugging_face
from hyper_parallel.tensor_parallel.fused_loss import is_plain_linear
from hyper_parallel.versions import RECOMPUTING, SPLITTING

_TWIN = "_hyper_parallel_twin"  # on a stage, until it is split: the twin of the whole model


class Plans:
    """All that can refuse a layout, so that a refusal leaves the model as it was."""

    def __init__(self, twin: Twin, tp: int, cp: int, ep: int, tp_rank: int = 0, fuses: bool = False) -> None:
        SPLITTING.check()
        self.twin = twin
        with torch.device("cpu"):
            self.experts = find_experts(twin.model, tp, ep)
            self.tensor = TensorPlan(twin, tp, tp_rank, self.experts) if tp > 1 else None
            self.sequence = sequence_plan(twin) if cp > 1 else None
            self.takes_parts = (tp * cp > 1 or fuses) and takes_parts(twin)
            self.shaping = shaping_of(twin) if fuses and self.takes_parts else None

    def parts(self) -> dict[str, str]:
        """What each module has only a part of, by its name."""
        layers = tuple(f"{name}." for name in self.sequence.layers) if self.sequence else ()
        tokens = [name for name in self.twin.names.values() if f"{name}.".startswith(layers)]
        features = self.tensor.parted if self.tensor else []
        return dict.fromkeys(features, "features") | dict.fromkeys(tokens, "tokens")

    def apply(self, root: nn.Module, axes: Axes, cp_mode: str) -> None:
        model = inner_model(root)
        if self.tensor and axes.tp:
            self.tensor.apply(model, axes.tp)
        for name, count in self.experts.items() if axes.tp or axes.ep else ():
            if has_weights(experts := model.get_submodule(name)):
                spread(experts, name, count, axes.tp, axes.ep)
        if (axes.cp or axes.pp) and RECOMPUTING.shortfall():
            wrap_forward(model, _without_recompute)
        cut = SequenceCut(model, self.sequence, axes.cp, cp_mode) if self.sequence and axes.cp else None
        if self.tensor or cut or self.shaping:
            Head(model, axes.tp, self.tensor.head if self.tensor else (), cut, self.takes_parts, self.shaping)


def _without_recompute(model: Any, call: Method, /, *args: object, **kwargs: object) -> object:
    """Users may turn it on at any time."""
    if any(module.training and hugging_face.is_on(module) for module in model.modules()):
        RECOMPUTING.check()
    return call(*args, **kwargs)


def twin_of(root: nn.Module) -> Twin:
    model = inner_model(root)
    with torch.device("cpu"):
        return vars(model).pop(_TWIN, None) or Twin(model)


def plans_for(root: nn.Module, axes: Axes, fuses: bool = False) -> Plans:
    SPLITTING.check()  # before the twin is made
    tp, cp, ep = (mesh.size() if mesh else 1 for mesh in (axes.tp, axes.cp, axes.ep))
    return Plans(twin_of(root), tp, cp, ep, axes.tp.get_local_rank() if axes.tp else 0, fuses)


def stages_of(twin: Twin, ranks: int) -> list[StagePlan]:
    SPLITTING.check()
    with torch.device("cpu"):
        if (count := len(twin.stack("pp"))) < ranks:
            raise refusal(twin.model, "pp", f"it has {count} layers, too few for {ranks} stages")
        return stage_plans(twin, even_ranges(count, ranks), count)


def keep_stage(root: nn.Module, layers: range, count: int) -> None:
    """Removes the weights of the other stages."""
    SPLITTING.check()
    twin = twin_of(root)
    with torch.device("cpu"):
        (plan,) = stage_plans(twin, [layers], count)
        Stage(root, plan).takes_our_attention = takes_our_attention(twin)
    vars(inner_model(root))[_TWIN] = twin


def fuse_if_possible(root: nn.Module, axes: Axes) -> None:
    """For a model that is not split. It trains whether or not it has a twin."""
    plans = None
    with contextlib.suppress(Exception):
        plans = plans_for(root, axes, fuses=True)
    if plans:
        plans.apply(root, axes, "")


def split_for_own_loop(root: Any, axes: Axes, cp_mode: str, microbatches: int | None, fuses: bool) -> list[Wrapper]:
    """Returns what has to go around the model's whole call."""
    _check_surroundings(root, axes)
    plans = plans_for(root, axes, fuses)
    head_layer = inner_model(root).get_output_embeddings()
    if fuses and (makes_own_loss(root) or not (plans.shaping and is_plain_linear(head_layer))):
        raise UsageError(
            f"fused_loss needs a plain linear head whose logits are at most scaled and capped before transformers' "
            f"causal loss, and this {type(inner_model(root)).__name__} does something else. Leave fused_loss out."
        )
    pipelined = _pipelined(root, plans.twin, axes.pp, microbatches) if axes.pp else None
    plans.apply(root, axes, cp_mode)
    head: Head | None = vars(inner_model(root)).get(HEAD)
    around: list[Wrapper] = [pipelined] if pipelined else [partial(_in_parts, head)] if head else []
    if pipelined and RECOMPUTING.shortfall():  # before the stages begin, so that all ranks are told alike
        around.append(_without_recompute)
    return [*around, HookWatch(plans.parts())]


def _check_surroundings(root: Any, axes: Axes) -> None:
    """The twin is that of the transformers model alone."""
    model, adapters = inner_model(root), getattr(root, "peft_config", {}).values()
    prompts = [config.peft_type.value for config in adapters if config.is_prompt_learning]
    if axes.pp and (prompts or is_wrapped(root)):
        around = f"PEFT's {prompts[0]}" if prompts else f"a {type(root).__name__}"
        raise refusal(model, "pp", f"it lies within {around}, whose own work belongs to no stage")
    if axes.tp and "PREFIX_TUNING" in prompts:
        raise refusal(model, "tp", "PEFT's PREFIX_TUNING makes keys for all heads, and a rank has only its own")


def _in_parts(head: Head, root: Any, call: Method, /, *args: object, **kwargs: object) -> object:
    return call(*args, **kwargs) if makes_own_loss(root) else head.around(root, call, *args, **kwargs)


def _pipelined(root: nn.Module, twin: Twin, mesh: DeviceMesh, microbatches: int | None) -> Pipelined:
    stages = stages_of(twin, mesh.size())
    own, facts = stages[mesh.get_local_rank()], LossFacts.of(twin)
    labels = {id(weight): name for name, weight in inner_model(root).named_parameters()}
    shared = {name for name in own.weights if sum(name in stage.weights for stage in stages) > 1}
    ties = {labels[id(p)]: name for name, p in root.named_parameters() if labels.get(id(p)) in shared}
    Stage(root, own)
    return Pipelined(mesh, ties, facts, microbatches)
