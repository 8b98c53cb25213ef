"""How transformers describes and stores one of our models. Each model's spec has a subclass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from hyper_parallel.models.config import LlamaConfig, MoEConfig
from hyper_parallel.models.huggingface.expert_files import ExpertNames, Readable, as_ours
from hyper_parallel.platform import Shape
from hyper_parallel.transport.wire import Json


class HubFormat(ABC):
    """It deals with the keys of config.json that not all families have. Any that it does not list is refused.

    Attributes:
        families: For each `model_type`, its own keys with their defaults, and the shared keys whose defaults are not
            those of LlamaConfig.
        fixed: Keys that may have just this value, since the model has no other way.
        never_copied: Keys in which an export goes by the model alone, and not by its source.
        expert_names: What the files call each expert's matrices.
        buffers: How the names of tensors end that keep their dtype in an export.
    """

    config_class: ClassVar[type[LlamaConfig]]
    families: ClassVar[dict[str, Json]]
    fixed: ClassVar[Json] = {}
    never_copied: tuple[str, ...] = ()
    expert_names = ExpertNames()
    buffers: tuple[str, ...] = ()

    @abstractmethod
    def read(self, family: str, values: Json) -> Json:
        """Arguments for `config_class`, from a config.json with its defaults filled in. It may raise `ValueError`."""

    @abstractmethod
    def write(self, config: Any) -> dict[str, Json]:
        """The own keys for each family that may hold the model. The first that reads back as the same is taken."""

    def refusal(self, config: Any, differences: list[str]) -> str:
        """Why none does."""
        return (
            f"transformers' {' or '.join(self.families)} cannot express this model: {'; '.join(differences)}. Use "
            "save_checkpoint for it."
        )

    def empty_tensors(self, config: Any) -> dict[str, Shape]:
        """Those without elements, which transformers stores and our model lacks."""
        return {}

    def as_ours(self, files: Mapping[str, Readable], config: LlamaConfig) -> Mapping[str, Readable]:
        """The tensors of the files, under our names and in our shapes."""
        empty = self.empty_tensors(config)
        files = {key: file for key, file in files.items() if file.tensors[key].shape != empty.get(key)}
        if not isinstance(config, MoEConfig):
            return files
        return as_ours(files, self.expert_names, config.num_experts, config.hidden_size, config.expert_size)


def read_biases(values: Json) -> Json:
    return dict.fromkeys(("qkv_bias", "o_bias"), values.get("attention_bias") or False)


def read_router_loss(values: Json) -> Json:
    """transformers takes one loss over all layers, and adds it only if it is asked for the routers' logits."""
    weight = values["router_aux_loss_coef"] if values["output_router_logits"] else 0.0
    return {"router_aux_loss_coef": weight, "router_aux_loss_scope": "model"}


def write_router_loss(config: MoEConfig) -> Json:
    """transformers has no loss for each layer. That stays off, with the weight that is as strong under even routing."""
    factor = len(config.expert_layers) / config.num_experts_per_tok if config.router_aux_loss_scope == "layer" else 1
    weight = float(factor * config.router_aux_loss_coef)
    return {"router_aux_loss_coef": weight, "output_router_logits": config.has_joint_router_loss}


def read_either(values: Json, key: str, other: str, default: object) -> Any:
    """For two keys that transformers takes for one."""
    first, second = values.get(key), values.get(other)
    if None not in (first, second) and first != second:
        raise ValueError(f"{key} is {first!r} but {other} is {second!r}, and they name one thing. Keep the right one.")
    return next((value for value in (first, second) if value is not None), default)
