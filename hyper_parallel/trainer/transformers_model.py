"""`model.name: hf`: an unmodified transformers model, with PEFT's LoRA if the config asks for it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from hyper_parallel.errors import as_usage_error
from hyper_parallel.models.huggingface.export import config_of, transformers_config
from hyper_parallel.models.huggingface.source import Source
from hyper_parallel.trainer.config import ModelConfig
from hyper_parallel.trainer.tokenizer import hf_library


def new_transformers_model(settings: ModelConfig, content: dict[str, Any] | None = None) -> Any:
    """`content` is that of config.json; by default, the one in `weights_path`. Code that it names is never run."""
    transformers = hf_library("transformers", "model.name hf")
    with as_usage_error("model.weights_path: "):
        content = dict(content or Source(str(settings.weights_path)).config())
        if (kind := content.pop("model_type", None)) not in transformers.CONFIG_MAPPING:
            raise ValueError(f"This version of transformers has no model_type {kind!r}. Upgrade it.")
        config = transformers.AutoConfig.for_model(kind, **content)
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ValueError(f"A {kind} model does not predict the next token, so the trainer cannot train it.")
        model = transformers.AutoModelForCausalLM.from_config(config, dtype="float32", trust_remote_code=False)
    return (_with_lora(model, settings) if settings.lora.r else model).train()


def transformer_blocks(model: Any) -> Iterator[Any]:
    """The entries of its outermost lists of modules."""
    for child in model.children():
        if type(child).__name__ == "ModuleList":
            yield from (block for block in child if type(block).__name__ != "ModuleList")
        else:
            yield from transformer_blocks(child)


def exported_configs(model: Any) -> dict[str, Any]:
    """For a checkpoint to keep, so that exporting it needs neither transformers nor the model's first folder."""
    if hasattr(model, "peft_config"):
        return {"hf_config": transformers_config(model.get_base_model()), "peft_config": config_of(model, None)}
    return {"hf_config": transformers_config(model)}


def seed_transformers(seed: int) -> None:
    """Their initializers and dropout draw from the global generators."""
    hf_library("transformers", "model.name hf").set_seed(seed % 2**32)


def _with_lora(model: Any, settings: ModelConfig) -> Any:
    peft, lora = hf_library("peft", "model.lora", "lora"), settings.lora
    adapter = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.r,
        lora_alpha=lora.alpha or 2 * lora.r,
        lora_dropout=lora.dropout,
        target_modules=lora.target_modules or "all-linear",
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
    )
    names = [f".{name}" for name, _ in model.named_modules()]
    with as_usage_error("model.lora.target_modules: "):
        for target in lora.target_modules or ():  # PEFT passes over a misspelt one if another matches
            if not any(name.endswith(f".{target}") for name in names):
                layers = {name.rpartition(".")[2] for name, m in model.named_modules() if hasattr(m, "weight")}
                raise ValueError(f"The model has no {target!r}. Its layers are {', '.join(sorted(layers))}.")
        model.name_or_path = settings.weights_path  # an exported adapter names its base by this
        return peft.get_peft_model(model, adapter)
