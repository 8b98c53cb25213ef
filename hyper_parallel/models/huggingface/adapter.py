"""What LoRA has added to a model, by PEFT or on our own layers, and what its adapter file must hold."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.checkpoint import Checkpoint
from hyper_parallel.checkpoint.boxes import Box, bands
from hyper_parallel.checkpoint.holdings import holdings
from hyper_parallel.core.initializers import adapter_children
from hyper_parallel.core.state_dict import named_tensors
from hyper_parallel.expert_parallel.layer import MATRICES
from hyper_parallel.models.huggingface.expert_files import Readable
from hyper_parallel.models.huggingface.hub_layout import HubLayout, as_stored, dtype_of, key_among, reader_of
from hyper_parallel.models.huggingface.source import hf_library
from hyper_parallel.models.huggingface.views import View
from hyper_parallel.models.lora.files import FACTOR_KEYS, PREFIX, as_theirs, name_in_file, places_among
from hyper_parallel.models.lora.settings import settings_of
from hyper_parallel.platform import Module, Tensor, autograd, memory, modules
from hyper_parallel.platform.common.walk import named_modules
from hyper_parallel.transport.arrays import DTYPES
from hyper_parallel.transport.wire import Json

_OF_THE_ADAPTER = re.compile(r"(?<=\.lora_magnitude_vector)\.default\.weight|(\.modules_to_save)?\.default(?=\.|$)")
_BAND = 1 << 21


class Adapter(NamedTuple):
    keys: dict[str, str]  # the name in the model of each key that PEFT itself saves
    trained: Collection[str]
    merged: Collection[str] = ()  # weights to which the adapter is added at present
    may_have_changed: bool = True  # whether a frozen weight may once have been trained

    @staticmethod
    def of_model(model: Module) -> Adapter:
        held = holdings(model)
        trained = {one.name for one in held if one.is_parameter and autograd.requires_grad(one.tensor)}
        layers = [m for _, m in named_modules(modules, model) if vars(m).get("merged_adapters")]
        summed = {id(one.tensor) for layer in layers for one in named_tensors(layer)}
        merged = {one.name for one in held if id(one.tensor) in summed}
        adapter = Adapter({} if settings_of(model) else adapter_keys(model), trained, merged)
        if both := sorted(trained & merged - set(adapter.keys.values())):
            raise ValueError(f"The adapter is merged into the trained '{both[0]}'. Call unmerge_adapter() first.")
        return adapter

    @staticmethod
    def of_run(checkpoint: Checkpoint) -> Adapter:
        """With no PEFT to ask. It leaves the adapter's name out of its keys."""
        keys = {key: name for name in checkpoint.shapes if (key := _OF_THE_ADAPTER.sub("", name)) != name}
        trained = [name for name, state in checkpoint.manifest.optimizer.items() if state.tensors]
        return Adapter(keys, trained, may_have_changed=False)

    def contents(
        self, checkpoint: Checkpoint, settings: Json, base: Mapping[str, Readable] | None, layout: HubLayout | None
    ) -> dict[str, View]:
        """Also all that is not as in the `base` model's files. PEFT loads that by its name in the model."""
        shapes, factors = checkpoint.shapes, as_theirs(checkpoint.shapes, settings)
        own = {*map(checkpoint.stored_name, self.keys.values()), *(f.how for v in factors.values() for f in v.leaves())}
        others = [name for name in shapes if name not in checkpoint.manifest.aliases and name not in own]
        if base is not None:
            changed = _changed(checkpoint, others, base, layout)
        elif checkpoint.manifest.base:  # it has next to nothing of the base
            changed = set(others)
        elif changed := set(others if self.may_have_changed else ()):
            warnings.warn(
                "The adapter's file gets all weights of the base too: the base's own safetensors files are not at "
                "hand to show which of them were trained. For a small file, set the LoraConfig's "
                "base_model_name_or_path to a folder that has them.",
                stacklevel=2,
            )
        changed -= set(self.merged)
        extra, places = [name for name in others if name in self.trained or name in changed], places_among(shapes)
        if places and (stacked := [name for name in extra if name.rpartition(".")[2] in MATRICES]):
            raise ValueError(f"'{stacked[0]}' is not as in the base, and no adapter holds experts. Export it merged.")
        keys = {with_prefix(key): name for key, name in self.keys.items()}
        keys |= {name_in_file(name, places) if places else with_prefix(name): name for name in extra}
        return factors | {key: View("stored", shapes[name], name) for key, name in keys.items()}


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
    yield from (one.tensor for one in named_tensors(model) if one.key in FACTOR_KEYS and settings_of(model))
    for _, module in named_modules(modules, model):
        for key, child in modules.children(module):
            if key in adapter_children(module):
                yield from (one.tensor for one in named_tensors(child))


def with_prefix(name: str) -> str:
    return name if name.startswith(PREFIX) else PREFIX + name


def _changed(
    checkpoint: Checkpoint, names: list[str], base: Mapping[str, Readable], layout: HubLayout | None
) -> set[str]:
    own = set(names)
    aliases = [alias for alias, name in checkpoint.manifest.aliases.items() if name in own]
    found, changed, used = set[str](), set[str](), set[str]()
    for key, view in as_stored(checkpoint, [*aliases, *names], layout).items():
        if stored := key_among(key, base):
            parts = {checkpoint.stored_name(leaf.how) for leaf in view.leaves()}
            found |= parts
            used.add(stored)
            if not parts <= changed and _differs(checkpoint, view, base[stored], stored):
                changed |= parts
    is_renamed = layout is None and bool(base.keys() - used)  # by transformers, as it loads
    return changed if is_renamed else changed | (own - found)


def _differs(checkpoint: Checkpoint, view: View, file: Readable, stored: str) -> bool:
    if file.tensors[stored].shape != view.shape:
        return True
    dtype = DTYPES[dtype_of(checkpoint, view)]
    for band in bands(Box.whole(view.shape), _BAND):
        before, after = np.empty(band.shape, dtype), np.empty(band.shape, dtype)
        file.read(stored, band, before)
        view.read(reader_of(checkpoint), band, after)
        if before.tobytes() != after.tobytes():
            return True
    return False
