"""Has PEFT put the adapters of `model.lora` on those layers of a transformers model that can take one."""

from __future__ import annotations

import copy
import re
from typing import Any

from hyper_parallel.errors import UsageError, as_usage_error
from hyper_parallel.models.config import ModelConfig
from hyper_parallel.models.huggingface import private
from hyper_parallel.models.huggingface.architecture import is_within
from hyper_parallel.models.huggingface.source import ADAPTER_CONFIG, Source, hf_library
from hyper_parallel.models.huggingface.tracing import on_meta


def with_lora(model: Any, settings: ModelConfig, towers: list[str]) -> Any:
    peft, lora = hf_library("peft", "model.lora", "lora"), settings.lora
    model.name_or_path = settings.weights_path  # an exported adapter names its base by this
    if lora.adapter_path is not None:
        with as_usage_error("model.lora.adapter_path: "):
            return peft.get_peft_model(model, _stored_config(peft, settings))
    adapter = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.r,
        lora_alpha=lora.lora_alpha,
        lora_dropout=lora.dropout,
        target_modules=lora.target_modules or "all-linear",
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
    )
    layers = {name: m for name, m in model.named_modules() if hasattr(m, "weight") and not is_within(name, towers)}
    fit = [name for name, layer in layers.items() if _is_fit(layer) and not private.peft_refuses(adapter, model, name)]
    if lora.target_modules:
        chosen = [name for target in lora.target_modules for name in _named(target, model, list(layers), fit)]
        spared = []
    else:
        linear = [name for name, m in layers.items() if _is_linear(m) and m is not model.get_output_embeddings()]
        usable = set(fit) - set(private.renamed_again(model, linear) if private.converts_weights() else ())
        chosen, spared = ([name for name in linear if (name in usable) == kind] for kind in (True, False))
    # Given short names, PEFT also adapts fused experts, by swapping their parameters in each forward. No shard can be.
    if is_exact := _has_fused_experts(model):
        adapter.target_modules = set(chosen)
    else:
        adapter.exclude_modules = _as_pattern(towers + spared)
    with as_usage_error("model.lora: "):
        wrapped = peft.get_peft_model(model, adapter)
    if is_exact:  # PEFT has shortened them, and would load an export by those
        wrapped.peft_config["default"].target_modules = set(chosen)
    return wrapped


def _stored_config(peft: Any, settings: ModelConfig) -> Any:
    path = Source(str(settings.lora.adapter_path)).file(ADAPTER_CONFIG)
    assert path is not None
    adapter = peft.LoraConfig.from_pretrained(path.parent)
    adapter.inference_mode, adapter.init_lora_weights, adapter.base_model_name_or_path = False, True, None
    adapter.lora_dropout = settings.lora.dropout
    return adapter


def _has_fused_experts(model: Any) -> bool:
    modules = (module for module in model.modules() if not hasattr(module, "kernel_size"))
    return any(weight.ndim == 3 and len(weight) > 1 for m in modules for weight in m.parameters(recurse=False))


def _is_linear(layer: Any) -> bool:
    return any(kind.__name__ in ("Linear", "Conv1D") for kind in type(layer).__mro__)


def _is_fit(layer: Any) -> bool:
    """A router is not: it has a weight, and may even be a kind of linear layer, but it returns its choices."""
    if not _is_linear(layer):
        return hasattr(layer, "num_embeddings") or hasattr(layer, "kernel_size")
    if type(layer).__name__ in ("Linear", "Conv1D"):
        return True
    probe = copy.copy(layer)
    vars(probe).update({name: on_meta(weight.shape) for name, weight in layer.named_parameters(recurse=False)})
    try:
        return bool(probe.forward(on_meta((1, layer.in_features))).shape == (1, layer.out_features))
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False


def _named(target: str, model: Any, layers: list[str], fit: list[str]) -> list[str]:
    """PEFT passes over a misspelt one if another matches."""
    found = [name for name in layers if f".{name}".endswith(f".{target}")]
    if usable := [name for name in found if name in fit]:
        return usable
    problem = f"{target!r} is not used as a plain linear layer" if found else f"The model has no {target!r}"
    experts = " Its experts are fused, and take no adapters." * _has_fused_experts(model)
    names = ", ".join(sorted({name.rpartition(".")[2] for name in fit}))
    raise UsageError(f"model.lora.target_modules: {problem}. Its layers are {names}.{experts}")


def _as_pattern(names: list[str]) -> str | None:
    """For these modules in any layer, and all inside them."""
    steps = [[r"\d+" if step.isdigit() else re.escape(step) for step in name.split(".")] for name in names]
    return "({})(\\..*)?".format("|".join(dict.fromkeys(map(r"\.".join, steps)))) if names else None
