"""A model of what a transformers layer keeps for backward, from its weights' shapes and the kinds of its parts."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from hyper_parallel.models.config import ModelConfig
from hyper_parallel.platform import get_platform

_PROBE = 7  # the length of a tensor that no constant has


class LayerValues(NamedTuple):
    """How many for each token."""

    split: int  # that tensor parallel divides
    whole: int
    wide: int  # in float32, between the blocks
    attends: bool


def values_of(layer: Any, model: ModelConfig, is_split: Collection[int]) -> LayerValues:
    """`is_split` has the ids of the weights that tensor parallel cuts."""
    width, counts, wide = model.hidden_size, [0, 0], 0
    modules = dict(layer.named_modules())
    for module in modules.values():
        if "Norm" in (kind := type(module).__name__) and not any(True for _ in module.children()):
            copies = 1 if isinstance(getattr(module, "normalized_shape", None), tuple) else 2  # torch's own are fused
            size = next((weight.numel() for weight in module.parameters()), width)
            if size == width:
                wide, counts[0] = wide + copies * width, counts[0] + width  # the next product keeps the output
            else:
                heads = (model.num_attention_heads + model.kv_heads) // 2 if size == model.head_size else 1
                counts[heads > 1] += copies * size * heads
        elif hasattr(module, "kernel_size"):
            counts[0] += 2 * module.out_channels
        elif "Linear" not in kind and (own := list(_products(module, model))):
            visits = model.num_experts_per_tok if own[0][0].ndim == 3 else 1
            counts[0] += 2 * width * visits * (own[0][0].ndim == 3)  # an expert's inputs and outputs
            for weight, side in own:
                counts[id(weight) in is_split] += visits * side
            sides = [side for _, side in own if side != width] or [width]
            is_gated = sum(sides) == 3 * min(sides)
            for activation in filter(_is_activation, module.children()):
                counts[id(own[-1][0]) in is_split] += visits * min(sides) * (_kept_by(activation) - 1 + is_gated)
    attends = any("Attention" in type(module).__name__ for module in modules.values())
    return LayerValues(counts[1], counts[0], wide, attends)


def _products(module: Any, model: ModelConfig) -> Iterator[tuple[Any, int]]:
    """The matrices of a block. Each makes or takes values beside the hidden states, and those are kept."""
    children = [getattr(child, "base_layer", child) for child in module.children()]
    matrices = [child.weight for child in children if getattr(getattr(child, "weight", None), "ndim", 0) == 2]
    for weight in matrices or [weight for weight in module.parameters(recurse=False) if weight.ndim == 3]:
        if weight.ndim == 2 or len(weight) == model.num_experts:
            sides = weight.shape[-2:]
            yield weight, sum(sides) - model.hidden_size * (model.hidden_size in sides)


def _is_activation(module: Any) -> bool:
    is_known = type(module).__module__ in ("transformers.activations", "torch.nn.modules.activation")
    return is_known and not any(True for _ in module.parameters())


def _kept_by(activation: Any) -> int:
    """The tensors that it saves, with its output, less one. One that is written out in Python saves several."""
    platform, saved = get_platform("torch"), list[Any]()
    inputs: Any = platform.modules.new_parameter(platform.memory.zeros((_PROBE,), "float32", "cpu"))
    with platform.autograd.swap_saved(saved.append):
        saved.append(activation(inputs + 1))
    return len({tensor.data_ptr() for tensor in saved if tensor.numel() == _PROBE}) - 1
