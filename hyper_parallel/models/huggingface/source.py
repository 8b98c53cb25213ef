"""The files of a pretrained model, in a folder or on the hub."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import re
from pathlib import Path
from typing import Any

from hyper_parallel.checkpoint.reader import PathLike
from hyper_parallel.checkpoint.tensor_file import TensorFile
from hyper_parallel.errors import UsageError
from hyper_parallel.paths import local_path
from hyper_parallel.transport.wire import Json

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
TOKENIZER, TOKENIZER_CONFIG, GENERATION_CONFIG = "tokenizer.json", "tokenizer_config.json", "generation_config.json"
TEMPLATE, TEMPLATES = "chat_template.jinja", "additional_chat_templates"
PROCESSOR_TEMPLATE = "chat_template.json"
VOCABULARIES = (TOKENIZER, "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")
_BESIDE = ("merges.txt", TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json", TEMPLATE, PROCESSOR_TEMPLATE)
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_GENERIC_CONFIG = json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}).encode()


def hf_library(name: str, needed_for: str, extra: str = "hf") -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UsageError(
            f"{needed_for} needs {name.partition('.')[0]} ({error}). Install the `{extra}` extra."
        ) from None


class Source:
    """A folder wins over a hub model of the same name. Files are downloaded one by one, as they are asked for.

    With `cached`, the hub is asked only for files that are new to its cache. With `offline`, it is never asked.
    """

    def __init__(
        self, name_or_path: PathLike, revision: str | None = None, *, cached: bool = False, offline: bool = False
    ) -> None:
        if not isinstance(name_or_path, (str, os.PathLike)):
            raise TypeError(f"Expected a hub name or a folder, not a {type(name_or_path).__name__}.")
        self.name, self.revision, self._cached = os.fspath(name_or_path), revision, cached
        self.is_offline = offline
        path = local_path(self.name, "The model") if self.name else Path()
        self.folder = path.absolute() if self.name and path.is_dir() else None
        if self.folder is None and path.is_file():
            raise FileNotFoundError(f"{path} is a file. Name the folder that holds {CONFIG} and the weights.")
        if self.folder is None and not (isinstance(name_or_path, str) and _HUB_NAME.fullmatch(self.name)):
            raise FileNotFoundError(f"{self.name!r} is neither a folder nor a hub name such as 'Qwen/Qwen3-0.6B'.")

    def file(self, name: str) -> Path | None:
        if self.folder is not None:
            return self.folder / name if (self.folder / name).is_file() else None
        try:
            from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache
        except ImportError as error:
            raise ImportError(
                f"'{self.name}' is not a folder, and the hub needs huggingface_hub. Install the `hf` extra."
            ) from error
        if self._cached and (known := try_to_load_from_cache(self.name, name, revision=self.revision)) is not None:
            return Path(known) if isinstance(known, str) else None
        try:
            return Path(hf_hub_download(self.name, name, revision=self.revision, local_files_only=self.is_offline))
        except Exception as error:  # its errors share no base class
            is_offline = isinstance(error, errors.LocalEntryNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and not (is_offline and name == CONFIG):
                return None
            raise FileNotFoundError(
                f"'{self.name}' is not a folder, and the hub did not give its {name}. Check the name, the network "
                f"and, for a gated model, HF_TOKEN. {type(error).__name__}: {(str(error).splitlines() or [''])[0]}"
            ) from error

    def named_templates(self) -> dict[str, Path]:
        """By their path within the model."""
        folder = self.folder
        if folder is None and (settings := self.file(TOKENIZER_CONFIG)):
            folder, hub = settings.parent, hf_library("huggingface_hub", "A hub name")
            with contextlib.suppress(Exception):  # it has none, or offline those in the cache are all there are
                for entry in (
                    () if self.is_offline else hub.list_repo_tree(self.name, TEMPLATES, revision=self.revision)
                ):
                    self.file(entry.path)
        return {f"{TEMPLATES}/{p.name}": p for p in sorted((folder / TEMPLATES).glob("*.jinja"))} if folder else {}

    def json(self, name: str) -> Json | None:
        if (path := self.file(name)) is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}.") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} holds no JSON object.")
        return content

    def config(self) -> Json:
        if (config := self.json(CONFIG)) is None:
            if adapter := self.adapter():
                raise FileNotFoundError(
                    f"{self.name} holds only a PEFT adapter, for {adapter.get('base_model_name_or_path') or 'a base'}. "
                    "Give it to from_pretrained, or add its adapters to that model first: with apply_lora(like=) for "
                    "ours, or with PEFT."
                )
            raise FileNotFoundError(
                f"{self.name} has no {CONFIG}, so it is not a Hugging Face model. For one of our checkpoints, use "
                "load_checkpoint or `hyper-parallel export`."
            )
        return config

    def adapter(self) -> Json | None:
        """Its config, if it is an adapter and no whole model."""
        lacks_weights = self.folder is not None and not (self.file(WEIGHTS) or self.file(INDEX))
        return self.json(ADAPTER_CONFIG) if lacks_weights or not self.file(CONFIG) else None

    def weights(self) -> dict[str, TensorFile]:
        """The file of each tensor. Only headers are read."""
        if path := self.file(ADAPTER_WEIGHTS if self.adapter() else WEIGHTS):
            file = TensorFile(path)
            return dict.fromkeys(file.tensors, file)
        if self.adapter():
            raise FileNotFoundError(
                f"{self.name} has no {ADAPTER_WEIGHTS}. Pickled weights (.bin) are never read: have PEFT load them "
                "and save them again."
            )
        if (index := self.json(INDEX)) is None:
            raise FileNotFoundError(
                f"{self.name} has neither {WEIGHTS} nor {INDEX}. Pickled weights (.bin) are never read: have "
                "transformers load them and save them again."
            )
        places = index.get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(p, str) and Path(p).name == p for p in places.values()):
            raise ValueError(f"The weight_map in {INDEX} of {self.name} must name files in that same folder.")
        files = {}
        for name in sorted(set(places.values())):
            if (path := self.file(name)) is None:
                raise FileNotFoundError(f"{self.name} lacks {name}, which its {INDEX} names. Download it again.")
            files[name] = TensorFile(path)
        for key, name in places.items():
            if key not in files[name].tensors:
                raise ValueError(f"{files[name].path} lacks '{key}', which {INDEX} puts there.")
        return {key: files[name] for key, name in places.items()}


def tokenizer_files(source: Source) -> dict[str, bytes]:
    """Empty if it has no tokenizer."""
    names = VOCABULARIES[:3] if source.file(TOKENIZER) else VOCABULARIES  # each is a request to the hub
    if not (paths := {name: path for name in names if (path := source.file(name))}):
        return {}
    paths |= {name: path for name in (*_BESIDE, GENERATION_CONFIG) if (path := source.file(name))}
    return {name: path.read_bytes() for name, path in (paths | source.named_templates()).items()}


def is_of_tokenizer(name: str) -> bool:
    return name in (*VOCABULARIES, *_BESIDE) or name.startswith(f"{TEMPLATES}/")


def with_config(files: dict[str, bytes]) -> dict[str, bytes]:
    """Without a config, transformers would rebuild the tokenizer as that of the model's family."""
    return {TOKENIZER_CONFIG: _GENERIC_CONFIG, **files}


def byte_tokenizer_files() -> dict[str, bytes]:
    """A tokenizer whose ids are the bytes of UTF-8."""
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": {f"<0x{i:02X}>": i for i in range(256)}, "merges": []},
    }
    return with_config({TOKENIZER: json.dumps(tokenizer).encode()})


def token_ids(source: Source | None) -> Json:
    """All three keys: where one is absent, transformers would assume Llama's own."""
    config = (source.json(CONFIG) if source else None) or {}
    return {key: config.get(key) for key in _TOKEN_IDS}
