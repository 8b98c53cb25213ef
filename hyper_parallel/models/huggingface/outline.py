"""A transformers model as the planner sees it: the shapes of one built without memory, and how ranks split them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from hyper_parallel.errors import UsageError
from hyper_parallel.models.config import ModelConfig
from hyper_parallel.models.huggingface import private
from hyper_parallel.models.huggingface.architecture import decoder_layers, is_within, towers_of
from hyper_parallel.models.huggingface.building import new_transformers_model
from hyper_parallel.models.huggingface.hub_layout import name_in_base
from hyper_parallel.models.huggingface.layer_values import LayerValues, values_of
from hyper_parallel.models.huggingface.tracing import on_meta
from hyper_parallel.platform import Shape

_HEADS = ("decoder_attention_heads", "num_decoder_attention_heads", "num_attention_heads")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


class Splits(NamedTuple):
    """By the names of parameters."""

    tp: dict[str, int]  # the dim that is cut
    ep: set[str]  # cut along the first dim
    refusals: dict[str, str]  # why the model does not take an axis


def splits_of(model: Any) -> Splits:
    """What `parallelize` would split, found as it finds that."""
    from hyper_parallel.models.transformers.split import Plans, stages_of, twin_of

    twin, refusals, found = twin_of(model), dict[str, str](), dict[str, Any]()
    tries: dict[str, Callable[[], object]] = {
        "tp": lambda: Plans(twin, 2, 1, 1),
        "cp": lambda: Plans(twin, 1, 2, 1),
        "ep": lambda: Plans(twin, 1, 1, 2),
        "pp": lambda: stages_of(twin, 2),
    }
    for axis, attempt in tries.items():
        try:
            found[axis] = attempt()
        except UsageError as error:
            refusals[axis] = str(error)
    cuts = found["tp"].tensor.cuts if "tp" in found else {}
    experts = list(found["ep"].experts) if "ep" in found else []
    spread = {name for name, _ in model.named_parameters() if is_within(name, experts)}
    return Splits({name: cut.dim for name, cut in cuts.items()}, spread, refusals)


class Weight(NamedTuple):
    shape: Shape
    tp_dim: int | None
    is_expert: bool
    is_trained: bool


class Layer(NamedTuple):
    weights: tuple[Weight, ...]
    values: LayerValues


class Outline:
    """`settings` are those of the Llama or mixture of experts that comes nearest, for traffic and time."""

    def __init__(self, settings: ModelConfig) -> None:
        with on_meta().device:
            wrapped = new_transformers_model(settings)
        model = wrapped.get_base_model() if settings.lora.r else wrapped
        text, splits, (_, layers) = model.config.get_text_config(), splits_of(model), decoder_layers(model)
        self.family, self.refusals = model.config.model_type, splits.refusals
        self.parameters = sum(weight.numel() for weight in model.parameters())
        self.has_experts, self.is_recurrent = bool(splits.ep), "recurrent layer" in splits.refusals.get("cp", "")
        self.keeps_scores = private.attention_of(text) == "eager"
        kinds = getattr(text, "layer_types", None) or ["sliding_attention"]
        self.window, self.windowed = _size(text, "sliding_window"), kinds.count("sliding_attention") / len(kinds)
        weights = {
            id(p): Weight(tuple(p.shape) or (1,), splits.tp.get(name), name in splits.ep, p.requires_grad)
            for name, p in model.named_parameters()
        }
        self.settings = _nearest(settings, text, [w.shape for w in weights.values() if w.is_expert], model)
        is_split = {key for key, weight in weights.items() if weight.tp_dim is not None}
        self.layers = [
            Layer(tuple(weights.pop(id(p)) for p in layer.parameters() if id(p) in weights), values)
            for layer in layers
            for values in [values_of(layer, self.settings, is_split)]
        ]
        self.first, self.last = _ends(model, weights)
        self.both = tuple(weights.values())


def _ends(model: Any, weights: dict[int, Weight]) -> tuple[tuple[Weight, ...], tuple[Weight, ...]]:
    """What lies outside the layers: tables and towers come before them, and the rest after. A tie is at both ends."""
    head, towers = model.get_output_embeddings(), towers_of(model)
    ends: tuple[dict[int, Weight], dict[int, Weight]] = {}, {}
    for path, module in model.named_modules():
        is_first = module is not head and (hasattr(module, "num_embeddings") or is_within(name_in_base(path), towers))
        ends[not is_first].update({id(p): weights[id(p)] for p in module.parameters(recurse=False) if id(p) in weights})
    return tuple(ends[0].values()), tuple(ends[1].values())


def _nearest(settings: ModelConfig, text: Any, experts: list[Shape], model: Any) -> ModelConfig:
    width = _size(text, "hidden_size", "d_model") or model.get_input_embeddings().weight.shape[-1]
    heads = _size(text, *_HEADS) or 1
    inner = _size(text, "intermediate_size", "ffn_dim", "decoder_ffn_dim") or 4 * width
    inner = min((math.prod(shape[1:]) // width for shape in experts if len(shape) == 3), default=inner)
    kinds = set(getattr(text, "layer_types", None) or ["sliding_attention"])
    sizes = {
        **{"hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads},
        "num_key_value_heads": math.gcd(_size(text, "num_key_value_heads", "num_kv_heads"), heads),
        "head_dim": _size(text, "qk_head_dim", "head_dim") or max(1, width // heads),
        "sliding_window": _size(text, "sliding_window") or None if kinds == {"sliding_attention"} else None,
        "tie_word_embeddings": bool(getattr(model.config, "tie_word_embeddings", False)),
        "num_experts": _size(text, *_EXPERTS) or 1,
        "num_experts_per_tok": _size(text, "num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts") or 1,
    }
    return settings.model_copy(update=sizes)


def _size(config: Any, *names: str) -> int:
    given = config.to_dict()
    values = (given.get(config.attribute_map.get(name, name)) for name in names)
    return next((value for value in values if type(value) is int and value > 0), 0)
