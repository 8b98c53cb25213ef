"""What PEFT has added to a model, and what its adapter file must hold."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.checkpoint import Checkpoint
from hyper_parallel.checkpoint.boxes import Box, bands
from hyper_parallel.checkpoint.holdings import holdings
from hyper_parallel.checkpoint.manifest import model_key
from hyper_parallel.core.initializers import adapter_children
from hyper_parallel.core.state_dict import named_tensors
from hyper_parallel.models.huggingface.mixtral import Readable
from hyper_parallel.models.huggingface.source import hf_library
from hyper_parallel.platform import Module, Tensor, autograd, memory, modules
from hyper_parallel.platform.common.walk import named_modules
from hyper_parallel.transport.arrays import DTYPES
from hyper_parallel.transport.wire import Json

PREFIX = "base_model.model."
_WRAPPING = re.compile(r"^base_model\.model\.|\.base_layer|\.original_module|\.modules_to_save\.[^.]+")
_FACTOR = re.compile(r"\.(lora_\w+)\.default")
_BAND = 1 << 21


class Adapter(NamedTuple):
    keys: dict[str, str]  # the name in the model of each key that PEFT itself saves
    trained: Collection[str]
    buffers: Collection[str] = ()
    merged: Collection[str] = ()  # weights to which the adapter is added at present

    @staticmethod
    def of_model(model: Module) -> Adapter:
        held = holdings(model)
        trained = {one.name for one in held if one.is_parameter and autograd.requires_grad(one.tensor)}
        layers = [m for _, m in named_modules(modules, model) if vars(m).get("merged_adapters")]
        summed = {id(one.tensor) for layer in layers for one in named_tensors(layer)}
        merged = {one.name for one in held if id(one.tensor) in summed}
        adapter = Adapter(adapter_keys(model), trained, {one.name for one in held if not one.is_parameter}, merged)
        if both := sorted(trained & merged - set(adapter.keys.values())):
            raise ValueError(f"The adapter is merged into the trained '{both[0]}'. Call unmerge_adapter() first.")
        return adapter

    @staticmethod
    def of_run(checkpoint: Checkpoint) -> Adapter:
        """With no PEFT to ask: the trainer makes plain LoRA."""
        keys = {_FACTOR.sub(r".\1", name): name for name in checkpoint.shapes if _FACTOR.search(name)}
        return Adapter(keys, [name for name, state in checkpoint.manifest.optimizer.items() if state.tensors])

    def contents(self, checkpoint: Checkpoint, base: Mapping[str, Readable] | None) -> dict[str, str]:
        """Also all that is not as in the `base` model's files. PEFT loads that by its name in the model."""
        own = set(map(checkpoint.stored_name, self.keys.values()))
        others = [name for name in checkpoint.shapes if name not in checkpoint.manifest.aliases and name not in own]
        changed = set(self.buffers) if base is None else _changed(checkpoint, others, base) - set(self.merged)
        keys = self.keys | {name: name for name in others if name in self.trained or name in changed}
        return {with_prefix(key): name for key, name in keys.items()}


def adapter_config(model: Module) -> Json | None:
    """None for a model with no adapter, or one whose adapter has been merged and unloaded."""
    configs = getattr(model, "peft_config", None)
    if not configs or not (any(c.is_prompt_learning for c in configs.values()) or any(map(id, adapter_tensors(model)))):
        return None
    first, *others = configs.values()
    if others or first.peft_type != "LORA":
        found = {name: str(config.peft_type.value) for name, config in configs.items()}
        raise ValueError(f"Only one adapter, a LoRA, can be exported or loaded. This has {found}. Use save_checkpoint.")
    return dict(json.loads(json.dumps(first.to_dict(), default=sorted)))


def adapter_keys(model: Any) -> dict[str, str]:
    """PEFT picks them from a state dict of placeholders, so nothing is gathered."""
    state = {name: memory.zeros((1,), "float32", "cpu") for held in holdings(model) for name in held.names}
    names, (adapter,) = {id(placeholder): name for name, placeholder in state.items()}, model.peft_config
    peft = hf_library("peft", "An adapter", "lora")
    picked = peft.get_peft_model_state_dict(model, state, adapter, save_embedding_layers=False)
    return {with_prefix(key): names[id(placeholder)] for key, placeholder in picked.items()}


def adapter_tensors(model: Module) -> Iterator[Tensor]:
    for _, module in named_modules(modules, model):
        for key, child in modules.children(module):
            if key in adapter_children(module):
                yield from (one.tensor for one in named_tensors(child))


def with_prefix(name: str) -> str:
    return name if name.startswith(PREFIX) else PREFIX + name


def name_in_base(name: str) -> str:
    return _WRAPPING.sub("", name)


def _changed(checkpoint: Checkpoint, names: list[str], base: Mapping[str, Readable]) -> set[str]:
    spellings = {name: [name_in_base(name)] for name in names}
    for alias, name in checkpoint.manifest.aliases.items():
        spellings.get(name, []).append(name_in_base(alias))
    # A file saved from a model without its head lacks the first part of each name.
    keys = {
        name: [key for full in each for key in (full, full.partition(".")[2]) if key in base]
        for name, each in spellings.items()
    }
    changed = {name for name in names if keys[name] and _differs(checkpoint, name, base[keys[name][0]], keys[name][0])}
    is_renamed = bool(base.keys() - {key for each in keys.values() for key in each})  # by transformers, as it loads
    return changed if is_renamed else changed | {name for name in names if not keys[name]}


def _differs(checkpoint: Checkpoint, name: str, file: Readable, stored: str) -> bool:
    key = model_key(name)
    whole, dtype = Box.whole(checkpoint.shape(key)), DTYPES[checkpoint.dtype(key)]
    if file.tensors[stored].shape != whole.shape:
        return True
    for band in bands(whole, _BAND):
        before, after = np.empty(band.shape, dtype), np.empty(band.shape, dtype)
        file.read(stored, band, before)
        checkpoint.read(key, band, after, part_of=whole)
        if before.tobytes() != after.tobytes():
            return True
    return False
