"""Streams Hugging Face weights into a model. Each rank reads only the parts that it holds."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from hyper_parallel.checkpoint.base import NOT_OF_BASE
from hyper_parallel.checkpoint.boxes import Box
from hyper_parallel.checkpoint.holdings import LocalShard, Models, fill, holdings, make_writable, parts_of
from hyper_parallel.checkpoint.matching import Findings, are_equal
from hyper_parallel.checkpoint.reader import PathLike
from hyper_parallel.core.objects import ObjectCollectives
from hyper_parallel.errors import CheckpointMismatchError
from hyper_parallel.fsdp import init_empty_weights, materialize
from hyper_parallel.models.huggingface.adapter import adapter_config, adapter_keys, adapter_tensors, with_prefix
from hyper_parallel.models.huggingface.config import differences, format_of, from_hf_config, model_class_of
from hyper_parallel.models.huggingface.conversion import Conversion
from hyper_parallel.models.huggingface.expert_files import Readable
from hyper_parallel.models.huggingface.hub_layout import name_in_base
from hyper_parallel.models.huggingface.origin import SOURCE_ATTRIBUTE
from hyper_parallel.models.huggingface.private import naming_the_version
from hyper_parallel.models.huggingface.source import Source
from hyper_parallel.models.llama import Llama
from hyper_parallel.models.lora import files as lora_files
from hyper_parallel.models.lora.layers import apply_lora
from hyper_parallel.models.lora.settings import plain_settings, settings_of
from hyper_parallel.platform import Module, memory
from hyper_parallel.platform.api import DTypeLike
from hyper_parallel.transport.arrays import FLOAT_DTYPES, Array
from hyper_parallel.transport.wire import Json

Reader = Callable[[Box, Array], None]

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Buffers that older versions of transformers saved, and that follow from the config.
_DERIVED = re.compile(r"\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias|position_ids)$")
_SCALING = ("lora_alpha", "alpha_pattern", "use_rslora", "fan_in_fan_out")  # of an adapter: no shape shows these


def from_pretrained(
    name_or_path: PathLike, *, dtype: DTypeLike = "float32", device: str = "cpu", revision: str | None = None
) -> Llama:
    """A whole Hugging Face model, as the one of ours that computes it: token ids to logits. It needs no ranks.

    Given a PEFT adapter, it is the adapter's base with that LoRA on it.
    """
    if (name := memory.dtype_name(dtype)) not in FLOAT_DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(FLOAT_DTYPES)}, not {name}.")
    sources = [Source(name_or_path, revision)]
    if adapter := sources[0].adapter():
        sources.insert(0, Source(*_base_of(name_or_path, adapter)))
    config = from_hf_config(sources[0].config(), sources[0].name)
    with init_empty_weights():
        model = model_class_of(config)(config, dtype=dtype)
        if adapter:
            apply_lora(model, like=sources[1].folder or _folder_of(sources[1]))
    for source in sources:
        load = _Load(model, source, strict=True)
        load.judge([vars(load.findings)])
        load.check_ties()
        load.apply(device)
    return model


def _folder_of(adapter: Source) -> Path:
    """In the hub's cache, which has that revision's files side by side."""
    return next(iter(adapter.weights().values())).path.parent


def load_pretrained(
    model: Models,
    name_or_path: PathLike,
    *,
    strict: bool = True,
    device: str | None = None,
    revision: str | None = None,
) -> tuple[list[str], list[str]]:
    """Fill a model, which may be sharded and need not have memory yet. Every rank must call it.

    Args:
        model: One of ours, a list of this rank's pipeline parts, or a transformers model, with LoRA or without.
            The weights of the latter are renamed and fused as transformers would.
        name_or_path: A model, or for one with LoRA an adapter. A deferred base is then loaded from where that says.
        strict: Refuse missing and extra weights, and settings such as `rope_theta` that differ from the config's.
        device: For deferred weights that are not sharded (default: that of the sharded ones, else the CPU).

    Returns:
        The missing and the extra names. Missing weights keep their values; deferred ones are initialised.
    """
    everyone = ObjectCollectives("loading pretrained weights")
    return load_in_turn(everyone, model, _sources(everyone, model, name_or_path, revision), strict, device)


def load_in_turn(
    everyone: ObjectCollectives,
    model: Models,
    sources: Sequence[tuple[PathLike, str | None]],
    strict: bool,
    device: str | None,
) -> tuple[list[str], list[str]]:
    """A model and then any adapter, each with its revision. Only what neither has is initialised."""
    missing, extra = list[str](), list[str]()
    for name, at in sources:
        found, device = _load(everyone, model, name, at, strict, device)
        missing, extra = missing + found[0], extra + found[1]
    for _, part in parts_of(model):
        materialize(part, device=device)
    return missing, extra


def stored_weights(model: Module, source: Source) -> dict[str, Reader] | None:
    """What reads a part of each tensor of a transformers model. None unless the files have them all."""
    load = _Load(model, source, strict=False)
    return None if load.findings.missing or load.findings.unfit or not Conversion.of(model) else load.readers()


def _sources(
    everyone: ObjectCollectives, model: Models, name: PathLike, revision: str | None
) -> list[tuple[PathLike, str | None]]:
    adapter, first = everyone.on_first(lambda: Source(name, revision).adapter()), parts_of(model)[0][1]
    if not (adapter and (hasattr(first, "peft_config") or settings_of(first))):
        return [(name, revision)]
    added = {id(tensor) for _, part in parts_of(model) for tensor in adapter_tensors(part)}
    if not any(memory.device_of(held.tensor) == "meta" and id(held.tensor) not in added for held in holdings(model)):
        return [(name, revision)]
    return [_base_of(name, adapter), (name, revision)]


def _base_of(name: PathLike, adapter: Json) -> tuple[PathLike, str | None]:
    if not (base := adapter.get("base_model_name_or_path")):
        raise ValueError(f"The adapter {name} does not name its base. Give that to load_pretrained first.")
    return base, adapter.get("revision")


def _load(
    everyone: ObjectCollectives, model: Models, name: PathLike, revision: str | None, strict: bool, device: str | None
) -> tuple[list[list[str]], str]:
    # One rank of each host asks the hub. The others then find the files in the cache.
    everyone.together(lambda: None if everyone.world.local_rank else _fetch(model, Source(name, revision), strict))
    load = everyone.together(lambda: _Load(model, Source(name, revision, cached=True), strict))
    found = everyone.consult_distinct(
        vars(load.findings), None, lambda reports, ranks: [load.judge(reports)] * len(ranks)
    )
    everyone.together(load.check_ties)
    return found, everyone.together(lambda: load.apply(device))


def _fetch(model: Models, source: Source, strict: bool) -> None:
    _config_differences(model, source, strict)  # refuse before the long download
    source.weights()


def _config_differences(model: Models, source: Source, strict: bool) -> list[str]:
    first = parts_of(model)[0][1]
    if (adapter := source.adapter()) and (own := settings_of(first) or adapter_config(first)):
        adapter = plain_settings(source) if settings_of(first) else adapter
        keys = [key for key in _SCALING if strict and (adapter.get(key) or None) != (own.get(key) or None)]
        return [f"{key} is {adapter.get(key)} in the checkpoint but {own.get(key)} in the model" for key in keys]
    config = source.config()
    ours = [part.config for _, part in parts_of(model) if isinstance(part, Llama)]
    if not ours:
        return ["the checkpoint is quantized"] if config.get("quantization_config") else []
    stored = from_hf_config(config, source.name)
    return differences(ours[0], stored) if strict else []


def _weights(model: Models, source: Source, conversion: Conversion | None) -> Mapping[str, Readable]:
    if conversion:
        names = [name_in_base(name) for held in holdings(model) for name in held.names]
        return conversion.as_in_model(source.weights(), names)
    if (adapter := source.adapter()) and settings_of(parts_of(model)[0][1]):
        return lora_files.as_ours(source.weights(), adapter)
    if isinstance(parts_of(model)[0][1], Llama) and not adapter:
        stored = from_hf_config(source.config(), source.name)
        return format_of(stored).as_ours(source.weights(), stored)
    return source.weights()


class _Load:
    def __init__(self, model: Models, source: Source, strict: bool) -> None:
        self.findings = Findings()
        self.findings.unfit += _config_differences(model, source, strict)
        self._parts: list[Module] = [part for _, part in parts_of(model)]
        self._conversion = None if source.adapter() or self.findings.unfit else Conversion.of(self._parts[0])
        self._source, self._strict, self._files = source, strict, _weights(model, source, self._conversion)
        self._is_adapter, self._is_of_peft = bool(source.adapter()), not settings_of(self._parts[0])
        parts = self._parts if self._is_adapter and self._is_of_peft else []
        self._peft_keys = {name: key for part in parts for key, name in adapter_keys(part).items()}
        self._is_tied = not self._is_adapter and bool(source.config().get("tie_word_embeddings"))
        self._matches: list[tuple[LocalShard, list[str]]] = []
        added = {id(tensor) for part in self._parts for tensor in adapter_tensors(part)}
        for held in holdings(model):
            keys = list(dict.fromkeys(key for name in held.names if (key := self._key_for(name))))
            if keys:
                self._matches.append((held, keys))
            elif (held.name in self._peft_keys if parts else id(held.tensor) in added) != self._is_adapter:
                continue
            elif not (self._conversion and self._conversion.is_optional(name_in_base(held.name))):
                self.findings.missing.append(held.name)
            self.findings.used += keys
            for key in keys:
                stored = self._files[key].tensors[key]
                self.findings.check_tensor(held, stored.shape, stored.dtype)

    def judge(self, reports: list[Json]) -> list[list[str]]:
        keys = self._conversion.weights_among(self._files, self._source.config()) if self._conversion else self._files
        offered = [key for key in keys if not _DERIVED.search(key)]
        with naming_the_version(self._parts[0]):
            return Findings.judge(reports, offered, self._source.name, self._strict)

    def readers(self) -> dict[str, Reader]:
        firsts = {name: keys[0] for held, keys in self._matches for name in held.names}
        return {name: functools.partial(self._files[key].read, key) for name, key in firsts.items()}

    def check_ties(self) -> None:
        for held, keys in self._matches:
            if held.box and not are_equal(held.box, [functools.partial(self._files[key].read, key) for key in keys]):
                raise CheckpointMismatchError(
                    f"The model ties {' and '.join(keys)}, but they differ in {self._source.name}. Nothing was "
                    "changed. Set tie_word_embeddings to false."
                )

    def apply(self, device: str | None) -> str:
        """Returns the device that it chose for what had none."""
        in_use = [kind for held, _ in self._matches for kind in held.device_types if kind not in ("cpu", "meta")]
        device = device or next(iter(in_use), "cpu")
        for held, keys in self._matches:
            make_writable(held, device)
            if held.box:
                fill(held.tensor, held.box, functools.partial(self._files[keys[0]].read, keys[0]))
            if self._is_adapter:
                vars(held.tensor)[NOT_OF_BASE] = True
        for part in () if self._is_adapter else self._parts:
            vars(part)[SOURCE_ATTRIBUTE] = str(self._source.folder or self._source.name), self._source.revision
        return device

    def _key_for(self, name: str) -> str | None:
        if self._is_adapter:
            key = self._peft_keys.get(name, with_prefix(name)) if self._is_of_peft else name
            return key if key in self._files else None
        name = name_in_base(name)
        # A file saved from a model without its head lacks the first part of each name.
        prefix = getattr(self._parts[0], "base_model_prefix", "model")
        candidates = [name, name.removeprefix(f"{prefix}."), f"{prefix}.{name}"]
        candidates += self._conversion.tied_to(name) if self._conversion else ()
        if self._is_tied and name in (_EMBEDDING, _HEAD):
            candidates += [_EMBEDDING, _HEAD]
        return next((key for key in candidates if key in self._files), None)
