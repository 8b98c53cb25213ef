"""`model.name: hf`: an unmodified transformers model, with PEFT's LoRA if the config asks for it."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Mapping
from typing import Any, cast

from hyper_parallel.core.axes import Axes
from hyper_parallel.models.config import ModelConfig
from hyper_parallel.models.huggingface.adapter import adapter_config
from hyper_parallel.models.huggingface.architecture import read_config, without_memory
from hyper_parallel.models.huggingface.building import new_transformers_model, stored_shape
from hyper_parallel.models.huggingface.export import transformers_config
from hyper_parallel.models.spec import ModelSpec, Part, Splitting
from hyper_parallel.platform import Module, Tensor, modules
from hyper_parallel.platform.common.walk import named_modules, named_parameters
from hyper_parallel.transport.wire import Json


class TransformersSpec(ModelSpec):
    name, backends, takes_lora = "hf", ("torch",), True
    axes = ("tp", "cp", "pp", "ep")
    deferred_init = _cuts_rows = True

    def build(self, config: ModelConfig, part: Part, seed: int) -> Module:
        model = new_transformers_model(config)
        if not (part.first and part.last):
            _loaded("split").keep_stage(model, part.layers, config.num_hidden_layers)
        return model

    def _apply_plans(self, model: Module, axes: Axes, options: Splitting) -> None:
        if axes.splits:
            _loaded("split").plans_for(model, axes, options.fused_loss).apply(model, axes, options.cp_mode)
        elif options.fused_loss:
            _loaded("split").fuse_if_possible(model, axes)
        _loaded("training").prepare(model)

    def _expert_modules(self, model: Module) -> Iterator[Module]:
        return (module for _, module in named_modules(modules, model) if _loaded("experts").SPREAD in vars(module))

    def _layers(self, model: Module) -> Iterator[Module]:
        return self.blocks(_loaded("layers").inner_model(model).get_decoder())

    def _mixes_rows(self, model: Module, settings: ModelConfig) -> bool:
        has_own_loss = type(self).auxiliary_loss is not TransformersSpec.auxiliary_loss
        if (
            has_own_loss
            or settings.lora.dropout
            or _loaded("training").has_router_loss(_loaded("layers").inner_model(model))
        ):
            return True
        try:
            return bool(_loaded("twin").Twin(without_memory(read_config(str(settings.weights_path)))).draws)
        except Exception:  # not every model runs without its weights, and rows that stay together are never wrong
            return True

    def _use_our_ops(self, model: Module) -> None:
        _loaded("kernels").use_our_ops(model)

    def _head_owner(self, model: Module) -> Module | None:
        is_read = modules.has_hooks(model) or _loaded("user_code").is_wrapped(model)
        is_ours = type(self).logits is TransformersSpec.logits and not is_read
        return _loaded("layers").inner_model(model) if is_ours else None

    def _routes_tokens(self, settings: ModelConfig) -> bool:
        return bool(_loaded("experts").find_experts(without_memory(read_config(str(settings.weights_path))), 1, 1))

    def _computes_in(self, model: Module, dtype: object) -> None:
        if dtype is not None:
            _loaded("stages").compute_in(model, dtype)

    def blocks(self, model: Module) -> Iterator[Module]:
        for _, child in modules.children(model):
            if type(child).__name__ == "ModuleList":
                blocks = (block for block in cast(list[Module], child) if type(block).__name__ != "ModuleList")
                yield from (block for block in blocks if any(named_parameters(modules, block)))
            else:
                yield from self.blocks(child)

    def keywords(self, model: Module, extras: Mapping[str, Any]) -> dict[str, object]:
        return dict(_loaded("training").keywords(model, extras))

    def ways_to_pack(self, model: Module) -> Iterator[None]:
        yield from _loaded("training").ways_to_pack(model)

    def logits(self, output: Any) -> Tensor:
        return cast(Tensor, output.logits)

    def auxiliary_loss(self, model: Module) -> Tensor | None:
        return cast("Tensor | None", _loaded("training").extra_loss(model))

    def export_configs(self, model: Any) -> dict[str, Json]:
        adapter = adapter_config(model)
        return {"hf_config": transformers_config(model), **({"peft_config": adapter} if adapter else {})}

    def completed(self, settings: ModelConfig, max_seq_len: int) -> dict[str, object]:
        return stored_shape(settings, max_seq_len)


def _loaded(name: str) -> Any:
    """These modules import torch and transformers."""
    return importlib.import_module(f"hyper_parallel.models.transformers.{name}")
