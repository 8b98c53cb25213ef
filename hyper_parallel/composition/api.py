"""`parallelize`: every kind of parallelism in one call, by the names of a mesh's axes."""

from __future__ import annotations

from typing import Any, TypeVar

from hyper_parallel.composition.order import Sharding, recompute_and_shard
from hyper_parallel.composition.same_rows import SameRows
from hyper_parallel.composition.whole_rows import WholeRows
from hyper_parallel.context_parallel.style import MODES
from hyper_parallel.core.axes import Axes, remember_axes
from hyper_parallel.core.wrap import Wrapper, wrap_call
from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.dtensor.mesh import DeviceMesh, as_mesh, init_device_mesh
from hyper_parallel.errors import UsageError
from hyper_parallel.fsdp.policies import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, as_policy
from hyper_parallel.integrations import adopt
from hyper_parallel.models.llama import Llama
from hyper_parallel.models.llama_spec import LlamaSpec
from hyper_parallel.models.spec import ModelSpec, Part, Splitting
from hyper_parallel.models.transformers_spec import TransformersSpec
from hyper_parallel.platform import Module, get_platform, modules, platform_for
from hyper_parallel.platform.common.walk import named_modules, named_parameters
from hyper_parallel.recompute import hugging_face
from hyper_parallel.recompute.wrap import MODES as RECOMPUTE_MODES
from hyper_parallel.runtime import get_world_size

M = TypeVar("M")
_FULL_PRECISION, _NO_OFFLOAD = MixedPrecisionPolicy(), OffloadPolicy()


def parallelize(
    model: M,
    mesh: DeviceMesh | None = None,
    *,
    recompute: str | bool = "off",
    mp_policy: MixedPrecisionPolicy = _FULL_PRECISION,
    offload_policy: OffloadPolicy = _NO_OFFLOAD,
    reshard_after_forward: bool = True,
    cp_mode: str = "ring",
    microbatches: int | None = None,
    fused_loss: bool = False,
) -> M:
    """Split, recompute and shard a model in place, and return it. All ranks call it, before they make an optimizer.

    Ranks that differ only in `tp`, `cp` or `pp` then pass the same rows, and get the same loss. The gradients are those
    of one process whose loss is the mean over the other ranks.

    Args:
        model: One of ours or of transformers', with PEFT's adapters if any. It may lack its weights yet. Any other
            module takes the data-parallel axes only.
        mesh: Its axes are named from pp, dp_replicate, dp_shard (or dp), ep, cp and tp, in any order. The default
            shards over all ranks.
        recompute: "off", "full" (or True) or "selective".
        mp_policy: As for `fully_shard`, like the next two.
        cp_mode: "ring", "ulysses" or "gather".
        microbatches: Under `pp`, into how many a call's rows are cut. By default, twice the stages.
        fused_loss: A call with labels then gets its loss from `linear_cross_entropy`, and has no logits.
    """
    platform_for(module := model)
    recompute = ("off", "full")[recompute] if isinstance(recompute, bool) else recompute
    for name, value, allowed in ("recompute", recompute, RECOMPUTE_MODES), ("cp_mode", cp_mode, MODES):
        if value not in allowed:
            raise ValueError(f"{name} is one of {', '.join(map(repr, allowed))}, not {value!r}.")
    if not (microbatches is None or (type(microbatches) is int and microbatches > 0)):
        raise ValueError(f"microbatches must be a positive whole number or None, not {microbatches!r}.")
    mp_policy = as_policy(mp_policy, "mp_policy", MixedPrecisionPolicy)
    offload_policy = as_policy(offload_policy, "offload_policy", CPUOffloadPolicy, OffloadPolicy)
    if any(layout_of(parameter) for _, parameter in named_parameters(modules, module)):
        raise UsageError(
            f"This {type(model).__name__} is already split or sharded. Call parallelize once, on a whole model."
        )
    if mesh is None:
        mesh = init_device_mesh(get_platform().device.available()[0], (get_world_size(),))
    axes = Axes.of(as_mesh(mesh))
    spec = _spec_of(module, axes)
    outermost: list[Wrapper] = []
    if isinstance(spec, TransformersSpec) and (axes.splits or fused_loss):
        from hyper_parallel.models.transformers.split import split_for_own_loop

        outermost = split_for_own_loop(module, axes, cp_mode, microbatches, fused_loss)
    elif fused_loss and not (spec._head_owner(module) and getattr(module, "last", False)):
        raise UsageError(
            f"fused_loss cannot tell what a {type(model).__name__} does with its logits. Call linear_cross_entropy in "
            "its forward."
        )
    elif axes.splits or fused_loss:
        spec._apply_plans(module, axes, Splitting(cp_mode, sequence_parallel=False))
        outermost = [WholeRows(axes, fused_loss)] if axes.tp or axes.cp or fused_loss else []
    recompute_and_shard(
        module, spec, axes, Sharding(recompute, False, mp_policy, offload_policy, reshard_after_forward)
    )
    if axes.tp or axes.cp or axes.pp:
        outermost.append(SameRows(axes))
    for wrapper in outermost:
        wrap_call(module, wrapper)
    remember_axes(module, axes)
    adopt(module)
    return model


class _AnyModule(ModelSpec):
    name = "any"

    def build(self, config: Any, part: Part, seed: int) -> Module:
        raise TypeError("parallelize takes a model that is built already.")


def _spec_of(model: Module, axes: Axes) -> ModelSpec:
    if any(hugging_face.is_model(module) for _, module in named_modules(modules, model)):
        return TransformersSpec()
    if not isinstance(model, Llama):
        if axes.splits:
            raise UsageError(
                f"parallelize has no plan by which to split a {type(model).__name__} over {axes.splits[0]}. Use "
                "data-parallel axes only, or write a plan for parallelize_module and then call fully_shard."
            )
        return _AnyModule()
    if axes.pp or (axes.splits and not (model.first and model.last)):
        raise UsageError(
            "parallelize takes our models whole, and without pp. For a pipeline use the trainer, or build each stage "
            "with `layers`, `first` and `last` and give it to a schedule."
        )
    if axes.ep and not any(LlamaSpec()._expert_modules(model)):
        raise UsageError(f"ep spreads experts, and this {type(model).__name__} has none. Name that axis dp_shard.")
    return LlamaSpec()
