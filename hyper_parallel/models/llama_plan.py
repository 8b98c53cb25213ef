"""The parallel plans of Llama and MoE, or of a part of one such as a pipeline stage."""

from __future__ import annotations

from functools import singledispatch
from typing import Any

from hyper_parallel.context_parallel import ContextParallel
from hyper_parallel.context_parallel.tokens import Arrangement
from hyper_parallel.core.wrap import Method
from hyper_parallel.dtensor import DeviceMesh, DTensor, Placement, Replicate, Shard
from hyper_parallel.expert_parallel import ExpertParallel, ExpertTensorParallel, MixtureOfExperts, RouterContextParallel
from hyper_parallel.models.config import LlamaConfig
from hyper_parallel.models.llama import FeedForward, Llama
from hyper_parallel.platform import Tensor, memory, modules
from hyper_parallel.platform.common.walk import named_modules
from hyper_parallel.tensor_parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
)
from hyper_parallel.tensor_parallel.edges import Placed, handed_over, moved


def tensor_parallel_plan(
    model: Llama, *, sequence_parallel: bool = True, loss_parallel: bool = True
) -> dict[str, ParallelStyle]:
    """Splits heads, feed-forward features and the vocabulary.

    With `sequence_parallel`, the hidden states between blocks are cut along the sequence, so a part that is not the
    first needs `position_ids`. With `loss_parallel` each rank returns its run of the logits, for
    `vocab_parallel_cross_entropy`. Each expert is split as a feed-forward block is. A block of another kind stays
    replicated.
    """
    config, decoder = model.config, model.model
    between = Shard(1) if sequence_parallel else Replicate()
    plan: dict[str, ParallelStyle] = {}
    if hasattr(decoder, "embed_tokens"):
        plan["model.embed_tokens"] = RowwiseParallel(output_layouts=between)
    for number, layer in modules.children(decoder.layers):
        within = attention_plan(getattr(layer, "self_attn", None), config, between)
        styles = {f"self_attn.{name}": style for name, style in within.items()}
        if isinstance(mlp := getattr(layer, "mlp", None), FeedForward):
            styles |= _feed_forward_plan("mlp", between)
        elif sequence_parallel:
            styles["mlp"] = _OnWholeSequence()
        if isinstance(mlp, MixtureOfExperts):
            styles["mlp.experts"] = ExpertTensorParallel()
            if isinstance(getattr(mlp, mlp.shared_name), FeedForward):
                styles |= _feed_forward_plan(f"mlp.{mlp.shared_name}", Replicate())
        if sequence_parallel:
            styles["*_layernorm"] = SequenceParallel()
            styles["*_dropout"] = PrepareModuleInput(  # the keys, one a token
                input_layouts=(None, Replicate()), desired_input_layouts=(None, between)
            )
        plan |= {f"model.layers.{number}.{name}": style for name, style in styles.items()}
    if model.last:
        if sequence_parallel:
            plan["model.norm"] = SequenceParallel()
        plan["lm_head"] = ColwiseParallel(input_layouts=between, output_layouts=None if loss_parallel else Replicate())
    return plan


@singledispatch
def attention_plan(attention: object, config: LlamaConfig, between: Placement) -> dict[str, ParallelStyle]:
    """Tensor parallel within one attention, whose input and output lie as `between`. Other kinds register theirs."""
    heads, kv_heads = config.num_attention_heads, config.kv_heads
    plan: dict[str, ParallelStyle] = {
        "q_proj": ColwiseParallel(input_layouts=between, heads=heads),
        "[kv]_proj": ColwiseParallel(input_layouts=between, heads=heads, kv_heads=kv_heads),
        "o_proj": RowwiseParallel(output_layouts=between),
    }
    if config.qk_norm:  # each rank applies them to its own heads
        plan["[qk]_norm"] = SequenceParallel(sequence_dim=1)
    return plan


def context_parallel_plan(
    model: Llama, mode: str = "ring", *, balanced_inputs: bool = False, tensor_parallel_size: int = 1
) -> dict[str, ParallelStyle]:
    """Each rank then passes its tokens from `shard_sequence`. Positions default to those of the whole sequence."""
    heads = model.config.num_attention_heads // tensor_parallel_size
    plan: dict[str, ParallelStyle] = {"model": _GlobalPositions(balanced_inputs)}
    if len(model.model.layers):
        plan["model.layers.*.self_attn.core"] = ContextParallel(mode, balanced_inputs=balanced_inputs, heads=heads)
    return plan | dict.fromkeys(_mixtures(model), RouterContextParallel())


def expert_parallel_plan(model: Llama, *, chunks: int | None = None) -> dict[str, ParallelStyle]:
    """Afterwards, shard each layer's `mlp.experts` on their own, over the ranks that hold the same experts."""
    if not (names := _mixtures(model)):
        raise ValueError(f"This {type(model).__name__} has no experts to spread. Build a MoE.")
    return dict.fromkeys(names, ExpertParallel(chunks=chunks))


def _feed_forward_plan(name: str, between: Placement) -> dict[str, ParallelStyle]:
    entering = dict.fromkeys((f"{name}.gate_proj", f"{name}.up_proj"), ColwiseParallel(input_layouts=between))
    return {**entering, f"{name}.down_proj": RowwiseParallel(output_layouts=between)}


def _mixtures(model: Llama) -> list[str]:
    return [name for name, module in named_modules(modules, model) if isinstance(module, MixtureOfExperts)]


class _OnWholeSequence(ParallelStyle):
    """Every rank runs the module on all tokens, as without tensor parallel, and keeps the results of its own."""

    def forward(self, module: Any, mesh: DeviceMesh, call: Method, /, *args: Any, **kwargs: Any) -> Any:
        whole = DTensor.from_local(args[0], mesh, [Shard(1)]).full_tensor()
        output = call(whole, *args[1:], **kwargs)
        label = "a replicated block's output"
        return handed_over(moved(Placed(output, Replicate()), Shard(1), mesh.get_group(), label), mesh, True, label)


class _GlobalPositions(ParallelStyle):
    replicates_parameters = False

    def __init__(self, balanced: bool) -> None:
        self._balanced = balanced

    def forward(
        self,
        module: Any,
        mesh: DeviceMesh,
        call: Method,
        /,
        inputs: Tensor,
        position_ids: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if position_ids is None and inputs.ndim > 1:
            group = mesh.get_group()
            held = Arrangement.found(group, inputs.shape, 1, self._balanced, "the model's input")
            position_ids = memory.from_numpy(held.positions(group.index), memory.device_of(inputs))
        return call(inputs, position_ids, *args, **kwargs)
