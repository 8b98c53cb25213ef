"""The tokenizer files that go with an exported model."""

from __future__ import annotations

import json
from typing import Any

from hyper_parallel.models.huggingface.source import CONFIG, Source

TOKENIZER = "tokenizer.json"
_FILES = (
    *(TOKENIZER, "tokenizer.model", "vocab.json", "merges.txt", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "generation_config.json"),
)
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_GENERIC_CONFIG = json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}).encode()


def tokenizer_files(source: Source) -> dict[str, bytes]:
    """Empty if it has no tokenizer."""
    return with_config({name: path.read_bytes() for name in _FILES if (path := source.file(name))})


def with_config(files: dict[str, bytes]) -> dict[str, bytes]:
    """Without a config, transformers would rebuild the tokenizer as that of the model's family."""
    if TOKENIZER in files:
        return {"tokenizer_config.json": _GENERIC_CONFIG, **files}
    return files if files.keys() & {"tokenizer.model", "vocab.json"} else {}


def byte_tokenizer_files() -> dict[str, bytes]:
    """A tokenizer whose ids are the bytes of UTF-8."""
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": {f"<0x{i:02X}>": i for i in range(256)}, "merges": []},
    }
    return with_config({TOKENIZER: json.dumps(tokenizer).encode()})


def token_ids(source: Source | None) -> dict[str, Any]:
    """All three keys: where one is absent, transformers would assume Llama's own."""
    config = (source.json(CONFIG) if source else None) or {}
    return {key: config.get(key) for key in _TOKEN_IDS}
