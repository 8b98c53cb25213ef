"""Translates between config.json and LlamaConfig. What would change the logits is implemented or refused."""

from __future__ import annotations

from pydantic import ValidationError

from hyper_parallel.checkpoint.reader import PathLike
from hyper_parallel.models.config import LlamaConfig, MoEConfig
from hyper_parallel.models.huggingface.source import Source
from hyper_parallel.transport.wire import Json

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_SAME = (
    *_SIZES,
    *("num_key_value_heads", "head_dim", "max_position_embeddings", "rms_norm_eps", "tie_word_embeddings"),
    "initializer_range",
)
_QWEN = {
    **{"num_key_value_heads": 32, "max_position_embeddings": 32768, "layer_types": None},
    **{"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28},
}
# Each family's own keys, and the defaults in which transformers differs from LlamaConfig.
_FAMILIES: dict[str, Json] = {
    "llama": {"attention_bias": False, "mlp_bias": False},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    "mixtral": {
        **{"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": None},
        **{"rms_norm_eps": 1e-5, "rope_theta": 1e6},
        **{"num_local_experts": 8, "num_experts_per_tok": 2},
        **{"router_aux_loss_coef": 0.001, "output_router_logits": False},
    },
    "qwen2": _QWEN,
    "qwen3": {**_QWEN, "head_dim": 128, "attention_bias": False},
}
_EXPERTS = {"num_experts": "num_local_experts", "num_experts_per_tok": "num_experts_per_tok"}
_ROUTING = ("num_experts", "num_experts_per_tok", "router_score_function", "norm_topk_prob")
_ROPE = ("rope_theta", "rope_scaling", "rope_parameters")
# Features that we lack, with the value that turns each off.
_OFF = {
    **{"hidden_act": "silu", "attention_dropout": 0, "partial_rotary_factor": 1, "is_causal": True},
    **dict.fromkeys(("rope_interleaved", "use_mrope", "attention_bias", "mlp_bias", "use_sliding_window"), False),
    **dict.fromkeys(("is_encoder_decoder", "add_cross_attention", "tie_encoder_decoder"), False),
    "pruned_heads": {},
    "router_jitter_noise": 0,
}
# These describe the file, the tokenizer, sampling, or how transformers orders the same computation.
_HARMLESS = frozenset(
    """model_type architectures dtype torch_dtype transformers_version transformers.js_config is_llama_config
    unsloth_fixed unsloth_version use_cache pretraining_tp chunk_size_feed_forward is_decoder return_dict torchscript
    output_attentions output_hidden_states id2label label2id problem_type gradient_checkpointing use_bfloat16
    tf_legacy_loss tokenizer_class max_sequence_length max_length min_length do_sample temperature top_k top_p typical_p
    num_beams num_beam_groups early_stopping diversity_penalty repetition_penalty length_penalty no_repeat_ngram_size
    encoder_no_repeat_ngram_size num_return_sequences output_scores return_dict_in_generate
    output_router_logits remove_invalid_values""".split()  # noqa: SIM905
)


def pretrained_config(name_or_path: PathLike, *, revision: str | None = None) -> LlamaConfig:
    """The config of a Hugging Face Llama, Mistral, Mixtral, Qwen2 or Qwen3, from a hub name or a folder."""
    source = Source(name_or_path, revision)
    return from_hf_config(source.config(), source.name)


def is_ours(given: Json) -> bool:
    """Whether our Llama or mixture of experts computes what this config.json describes."""
    try:
        from_hf_config(given, "the model")
    except ValueError:
        return False
    return True


def from_hf_config(given: Json, name: str) -> LlamaConfig:
    family = given.get("model_type")
    if not isinstance(family, str) or family not in _FAMILIES:
        raise ValueError(
            f"{name} has model_type {family!r}, and our models cover {', '.join(_FAMILIES)}. On torch, build it with "
            "transformers and shard that (`model.name: hf` in the trainer)."
        )
    values = {**_FAMILIES[family], **given}
    if refused := _refused(given, {*_SAME, *_ROPE, *_FAMILIES[family]}):
        raise ValueError(
            f"The config of {name} has {', '.join(refused)}, which our models do not implement. On torch, use the "
            "transformers model. If it does not bear on the logits, take it out of a copy of config.json."
        )
    if missing := [key for key in _SIZES if values.get(key) is None]:
        raise ValueError(f"The config of {name} lacks {', '.join(missing)}.")
    try:
        return (MoEConfig if family == "mixtral" else LlamaConfig)(
            **(_our_experts(values) if family == "mixtral" else {}),
            **{key: values[key] for key in _SAME if values.get(key) is not None},
            **_rope(values),
            pad_token_id=_pad_token_id(values),
            sliding_window=_window(family, values),
            qkv_bias=family == "qwen2" or values.get("attention_bias") or False,
            o_bias=values.get("attention_bias") or False,
            mlp_bias=values.get("mlp_bias") or False,
            qk_norm=family == "qwen3",
        )
    except ValidationError as error:
        problems = [": ".join([*map(str, e["loc"]), e["msg"].removeprefix("Value error, ")]) for e in error.errors()]
        raise ValueError(f"The config of {name} cannot be used. {' '.join(problems)}") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"The config of {name} cannot be used. {error}") from None


def to_hf_config(config: LlamaConfig, preferred: object = None) -> Json:
    """In the keys that transformers 4 and 5 both read, for the `preferred` or first family with all of its features."""
    common = {
        **{key: getattr(config, key) for key in (*_SAME, "rope_theta", "rope_scaling", "pad_token_id")},
        **{"num_key_value_heads": config.kv_heads, "head_dim": config.head_size, "hidden_act": "silu"},
    }
    window = config.sliding_window
    qwen = {"use_sliding_window": window is not None, "sliding_window": window, "max_window_layers": 0}
    families: dict[str, Json] = {
        "llama": {"attention_bias": config.o_bias, "mlp_bias": config.mlp_bias},
        "mistral": {"sliding_window": window},
        "qwen2": qwen,
        "mixtral": {"sliding_window": window, **_their_experts(config)},
        "qwen3": {**qwen, "attention_bias": config.o_bias},
    }
    for family, own in sorted(families.items(), key=lambda item: item[0] != preferred):
        candidate = {"architectures": [f"{family.capitalize()}ForCausalLM"], "model_type": family, **common, **own}
        fits = family != "llama" or config.hidden_size % config.num_attention_heads == 0  # transformers insists
        if fits and not differences(config, from_hf_config(candidate, "the model")):
            return candidate
    if isinstance(config, MoEConfig):
        raise ValueError(
            "Only a mixture of experts like Mixtral can be exported: with normalised softmax scores, and with no "
            "shared expert, expert bias, other bias or qk_norm. Use save_checkpoint for this one."
        )
    used = [key for key in ("qkv_bias", "o_bias", "mlp_bias", "qk_norm", "sliding_window") if getattr(config, key)]
    raise ValueError(f"No transformers model has just {' and '.join(used)}, so this one cannot be exported.")


def differences(model: LlamaConfig, stored: LlamaConfig) -> list[str]:
    """The settings that make the same weights give other logits."""

    def settings(config: LlamaConfig) -> Json:
        scaling = {("rope_type" if key == "type" else key): value for key, value in (config.rope_scaling or {}).items()}
        keys = ("rms_norm_eps", "rope_theta", "sliding_window", "qkv_bias", "o_bias", "mlp_bias", "qk_norm")
        return {
            **{key: getattr(config, key) for key in keys},
            **{key: getattr(config, key) if isinstance(config, MoEConfig) else None for key in _ROUTING},
            "a shared expert": isinstance(config, MoEConfig) and config.shared_expert_intermediate_size > 0,
            "an expert bias": isinstance(config, MoEConfig) and config.router_bias_update_rate > 0,
            "head_dim": config.head_size,
            "rope_scaling": None if scaling.get("rope_type", "default") == "default" else scaling,
        }

    ours, theirs = settings(model), settings(stored)
    return [f"{k} is {theirs[k]} in the checkpoint but {ours[k]} in the model" for k in ours if ours[k] != theirs[k]]


def _our_experts(values: Json) -> Json:
    """transformers adds its router loss only if it is asked for the routers' logits."""
    weight = values["router_aux_loss_coef"] if values["output_router_logits"] else 0.0
    sizes = {ours: values[theirs] for ours, theirs in _EXPERTS.items()}
    return {**sizes, "router_aux_loss_coef": weight, "router_aux_loss_scope": "model"}


def _their_experts(config: LlamaConfig) -> Json:
    """transformers has no loss for each layer. That stays off, with the weight that is as strong under even routing."""
    sizes = {theirs: getattr(config, ours, 1) for ours, theirs in _EXPERTS.items()}
    if not isinstance(config, MoEConfig):
        return sizes
    factor = config.num_hidden_layers / config.num_experts_per_tok if config.router_aux_loss_scope == "layer" else 1
    weight = factor * config.router_aux_loss_coef
    return {**sizes, "router_aux_loss_coef": weight, "output_router_logits": config.has_joint_router_loss}


def _refused(given: Json, known: set[str]) -> list[str]:
    refused = [
        f"{key}={repr(value)[:60]}"
        for key, value in given.items()
        if not (key in known or key in _HARMLESS or key.startswith("_") or key.endswith("_token_id"))
        if value is not None and value != _OFF.get(key)
    ]
    heads = given.get("architectures") or []
    if not isinstance(heads, list) or not all(str(head).endswith("ForCausalLM") for head in heads):
        refused.append(f"architectures={heads!r}")
    return refused


def _pad_token_id(values: Json) -> int | None:
    """Some configs name one that the embedding has no row for."""
    pad, size = values.get("pad_token_id"), values["vocab_size"]
    return pad if type(pad) is int and type(size) is int and -size <= pad < size else None


def _rope(values: Json) -> Json:
    """transformers 5 puts under `rope_parameters` what 4 had in `rope_theta` and `rope_scaling`."""
    scaling = dict(values.get("rope_scaling") or values.get("rope_parameters") or {})
    theta = scaling.pop("rope_theta", None) or values.get("rope_theta") or 10000.0
    if scaling.get("partial_rotary_factor") == 1:
        del scaling["partial_rotary_factor"]
    old_name = scaling.pop("type", "default")
    kind = scaling.setdefault("rope_type", old_name)
    if kind in ("yarn", "llama3"):
        scaling.setdefault("original_max_position_embeddings", values.get("max_position_embeddings", 2048))
    return {"rope_theta": theta, "rope_scaling": None if scaling == {"rope_type": "default"} else scaling}


def _window(family: str, values: Json) -> int | None:
    window: int | None = values.get("sliding_window")
    if family in ("llama", "mistral", "mixtral"):
        return window
    window = window if values["use_sliding_window"] else None
    kinds = set(values["layer_types"] or ())
    if not kinds:
        ends = (0, values["num_hidden_layers"] - 1)
        kinds = {"sliding_attention" if window and i >= values["max_window_layers"] else "full_attention" for i in ends}
    if kinds not in ({"full_attention"}, {"sliding_attention"}):
        raise ValueError(f"Layers of types {sorted(kinds)} in one model are not implemented.")
    return window if kinds == {"sliding_attention"} else None
