"""`model.name: hf`: an unmodified transformers model, with PEFT's LoRA if the config asks for it."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator, Mapping
from typing import Any, cast

from hyper_parallel.errors import UsageError, as_usage_error
from hyper_parallel.models.config import ModelConfig, MoEConfig
from hyper_parallel.models.huggingface.adapter import adapter_config
from hyper_parallel.models.huggingface.export import transformers_config
from hyper_parallel.models.huggingface.source import Source, hf_library
from hyper_parallel.models.spec import ModelSpec, Part
from hyper_parallel.models.transformers_packing import BY_DOCUMENTS, PLAIN, packed_keywords, register
from hyper_parallel.platform import Module, Tensor, modules
from hyper_parallel.transport.wire import Json


class TransformersSpec(ModelSpec):
    name, backends, takes_lora = "hf", ("torch",), True
    deferred_init = True

    def build(self, config: ModelConfig, part: Part, seed: int) -> Module:
        return new_transformers_model(config)

    def blocks(self, model: Module) -> Iterator[Module]:
        for _, child in modules.children(model):
            if type(child).__name__ == "ModuleList":
                yield from (block for block in cast(list[Module], child) if type(block).__name__ != "ModuleList")
            else:
                yield from self.blocks(child)

    def keywords(self, model: Module, extras: Mapping[str, Any]) -> dict[str, object]:
        packed = packed_keywords(model, extras["position_ids"], extras["mask"]) if "mask" in extras else {}
        return {"use_cache": False, **packed}

    def ways_to_pack(self, model: Any) -> Iterator[None]:
        if getattr(model, "_is_stateful", False):  # a recurrence would carry one document into the next
            return
        if model.config._attn_implementation == PLAIN and model._supports_attention_backend:
            register()
            model.config._attn_implementation = BY_DOCUMENTS
            yield
            model.config._attn_implementation = PLAIN
        yield

    def logits(self, output: Any) -> Tensor:
        return cast(Tensor, output.logits)

    def auxiliary_loss(self, model: Module) -> None:
        return None

    def export_configs(self, model: Any) -> dict[str, Json]:
        adapter = adapter_config(model)
        return {"hf_config": transformers_config(model), **({"peft_config": adapter} if adapter else {})}

    def completed(self, settings: ModelConfig, max_seq_len: int) -> dict[str, object]:
        if settings.weights_path is None:
            raise UsageError("model.name hf needs model.weights_path: a Hugging Face folder or hub name.")
        for library, extra in {"transformers": "hf", **({"peft": "lora"} if settings.lora.r else {})}.items():
            if importlib.util.find_spec(library) is None:
                raise UsageError(f"This model needs {library}, which is not installed. Install the `{extra}` extra.")
        with as_usage_error("model.weights_path: "):
            stored = Source(settings.weights_path).config()
        shape = {"vocab_size": stored.get("vocab_size", settings.vocab_size)}
        for key, field in (*MoEConfig.model_fields.items(), ("args", ModelConfig.model_fields["args"])):
            if getattr(settings, key) not in (field.default, shape.get(key, field.default)):
                raise UsageError(f"model.{key} means nothing to an hf model, which takes all from its config.json.")
        if isinstance(limit := stored.get("n_positions"), int) and max_seq_len > limit:
            raise UsageError(f"'{settings.weights_path}' has only {limit} positions. Lower data.max_seq_len.")
        return shape


def new_transformers_model(settings: ModelConfig, content: Json | None = None) -> Any:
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
