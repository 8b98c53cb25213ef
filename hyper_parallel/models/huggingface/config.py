"""Translates between config.json and our configs. What would change the logits is implemented or refused."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from pydantic import ValidationError

from hyper_parallel.checkpoint.reader import PathLike
from hyper_parallel.models.config import FREE_MODEL_KEYS, LlamaConfig, MoEConfig, problems_in
from hyper_parallel.models.huggingface.hub_format import HubFormat
from hyper_parallel.models.huggingface.source import Source
from hyper_parallel.models.spec import get_model_spec, hub_formats
from hyper_parallel.transport.wire import Json

if TYPE_CHECKING:
    from hyper_parallel.models.llama import Llama
    from hyper_parallel.models.llama_spec import LlamaSpec

QUANTIZATION = "quantization_config"
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_SAME = (
    *_SIZES,
    *("num_key_value_heads", "head_dim", "max_position_embeddings", "rms_norm_eps", "tie_word_embeddings"),
    "initializer_range",
)
# The shapes of the weights show these.
_SHOWN = {*_SIZES, "num_key_value_heads", "tie_word_embeddings", "shared_expert_intermediate_size"}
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
    """The config of a Hugging Face model that one of ours computes, from a hub name or a folder."""
    source = Source(name_or_path, revision)
    return from_hf_config(source.config(), source.name)


def is_ours(given: Json) -> bool:
    """Whether one of our models computes what this config.json describes."""
    try:
        from_hf_config(given, "the model")
    except ValueError:
        return False
    return True


def format_for(family: object) -> HubFormat | None:
    """By the `model_type`."""
    return next((each for each in hub_formats() if isinstance(family, str) and family in each.families), None)


def format_of(config: LlamaConfig) -> HubFormat:
    return next(each for kind in type(config).__mro__ for each in hub_formats() if each.config_class is kind)


def model_class_of(config: LlamaConfig) -> type[Llama]:
    """The model that transformers has a like of, and none of its variants."""
    return cast("LlamaSpec", get_model_spec(hub_formats()[format_of(config)])).model_class


def from_hf_config(given: Json, name: str) -> LlamaConfig:
    family: Any = given.get("model_type")
    if (kind := format_for(family)) is None:
        known = sorted(family for each in hub_formats() for family in each.families)
        advice = "On torch, build it with transformers and shard that (`model.name: hf` in the trainer)."
        if given.get("auto_map"):
            advice += (
                " That needs a model_type that transformers has, since code that comes with a model is never run. If "
                "it is a known model under another name, set that model_type in a copy of config.json."
            )
        raise ValueError(f"{name} has model_type {family!r}, and our models cover {', '.join(known)}. {advice}")
    if given.get(QUANTIZATION) is not None:
        raise ValueError(
            f"The config of {name} has {QUANTIZATION}={repr(given[QUANTIZATION])[:80]}, and our models do not read "
            "quantized weights. Start from a copy in bfloat16 or float32."
        )
    values = {**kind.families[family], **given}
    if refused := _refused(given, {*_SAME, *_ROPE, *kind.families[family]}, _OFF | kind.fixed):
        raise ValueError(
            f"The config of {name} has {', '.join(refused)}, which our models do not implement. On torch, use the "
            "transformers model. If it does not bear on the logits, take it out of a copy of config.json."
        )
    if missing := [key for key in _SIZES if values.get(key) is None]:
        raise ValueError(f"The config of {name} lacks {', '.join(missing)}.")
    try:
        shared = {key: values[key] for key in _SAME if values.get(key) is not None}
        shared |= {**_rope(values), "pad_token_id": _pad_token_id(values)}
        return kind.config_class(**shared | kind.read(family, values))
    except ValidationError as error:
        raise ValueError(f"The config of {name} cannot be used. {problems_in(error)}") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"The config of {name} cannot be used. {error}") from None


def to_hf_config(config: LlamaConfig, preferred: object = None) -> Json:
    """In the keys that transformers 4 and 5 both read, for the `preferred` or first family with all of its features."""
    shared = {
        **{key: getattr(config, key) for key in (*_SAME, "rope_theta", "rope_scaling", "pad_token_id")},
        **{"num_key_value_heads": config.kv_heads, "head_dim": config.head_size, "hidden_act": "silu"},
    }
    kind, lost = format_of(config), list[str]()
    for family, own in sorted(kind.write(config).items(), key=lambda item: item[0] != preferred):
        name = f"{family.title().replace('_', '')}ForCausalLM"
        candidate = {"architectures": [name], "model_type": family, **shared, **own}
        if not (lost := differences(config, from_hf_config(candidate, "the model"), "there")):
            return candidate
    raise ValueError(kind.refusal(config, lost))


def differences(model: LlamaConfig, stored: LlamaConfig, where: str = "in the checkpoint") -> list[str]:
    """The settings that make the same weights give other logits. A key counts unless it is known not to."""
    ours, theirs = _meaning(model), _meaning(stored)
    keys = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    return [f"{key} is {theirs.get(key)} {where} but {ours.get(key)} in the model" for key in keys]


def _meaning(config: LlamaConfig) -> Json:
    keys = format_of(config).config_class.model_fields.keys() - _SHOWN - FREE_MODEL_KEYS - {"router_bias_update_rate"}
    scaling = {("rope_type" if key == "type" else key): value for key, value in (config.rope_scaling or {}).items()}
    return {
        **config.model_dump(include=keys),
        "a shared expert": isinstance(config, MoEConfig) and config.shared_size > 0,
        "an expert bias": isinstance(config, MoEConfig) and config.router.has_bias,
        "head_dim": config.head_size,
        "rope_scaling": None if scaling.get("rope_type", "default") == "default" else scaling,
    }


def _refused(given: Json, known: set[str], fixed: Json) -> list[str]:
    refused = [
        f"{key}={repr(value)[:60]}"
        for key, value in given.items()
        if not (key in known or key in _HARMLESS or key.startswith("_") or key.endswith("_token_id"))
        if value is not None and value != fixed.get(key)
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
