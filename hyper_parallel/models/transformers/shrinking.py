"""A small config of the same architecture as a large one. It goes by the keys' names, and each guess is tried."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any

import torch

from hyper_parallel.models.huggingface.architecture import read_config, without_memory
from hyper_parallel.models.sizes import near
from hyper_parallel.models.transformers.twin import Twin
from hyper_parallel.transport.wire import Json

_LAYERS = "num_hidden_layers|num_layers|n_layers?|decoder_layers|encoder_layers|depth|num_blocks"
_WIDTH = "hidden_size|n_embd|d_model|word_embed_proj_dim|embedding_dim|embedding_size|emb_dim|lru_width"
_HEADS = "(num|n|decoder|encoder)_(attention_)?heads?"
_KEY_HEADS = "num_(key_value|kv)_heads"
_INNER = r".*(intermediate|ffn).*(size|dim)\w*|n_inner|d_ff|dff|.*_lora_rank|.*chunk_size"
_EXPERTS = "(num|n|moe_num)_(local_|routed_)?experts"
_CHOSEN = "num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts|n_group"
_STATE = "(mamba_d_|ssm_)?state(_size)?"
_STATE_HEADS = "mamba_(n|num)_heads|num_heads|mamba_d_ssm"
_MOST_LAYERS = 8


def smaller(name: str, content: Json, tp: int, ep: int, stages: int, most: int) -> Json | None:
    """Of at most `most` parameters, if there is one that builds and runs."""
    for guess in _guesses(content, tp, ep, stages):
        with contextlib.suppress(Exception), torch.device("cpu"):
            model = without_memory(read_config(name, guess))
            if model.num_parameters() <= most and Twin(model).plain:
                return guess
    return None


def _guesses(content: Json, tp: int, ep: int, stages: int) -> Iterator[Json]:
    for keeps_heads in (False, True):  # rotary sections and scaling factors may go by the size of a head
        for keeps_layers in (False, True):
            yield _shrunk(content, keeps_heads, None if keeps_layers else max(2, stages), tp, ep)


def _shrunk(content: Json, keeps_heads: bool, layers: int | None, tp: int, ep: int) -> Json:
    def keys(pattern: str) -> list[str]:
        return [
            key for key, value in content.items() if re.fullmatch(pattern, key) and type(value) is int and value > 0
        ]

    def first(pattern: str) -> int:
        return int(next((content[key] for key in keys(pattern)), 0))

    def at_most(pattern: str, size: int, divisor: int = 1) -> Json:
        return {key: near(content[key], size, divisor) for key in keys(pattern)}

    result = dict(content)
    result |= {
        k: _shrunk(v, keeps_heads, layers, tp, ep)
        for k, v in content.items()
        if k.endswith("config") and isinstance(v, dict)
    }
    result |= {
        key: 0
        for key, value in content.items()
        if key.endswith("_token_id") and "image" not in key and "video" not in key and value is not None
    }
    result |= at_most(_INNER, 64, tp) | at_most(_EXPERTS, 8, tp * ep) | at_most(_CHOSEN, 2) | at_most("topk_group", 1)
    result |= (
        at_most(_STATE, 16) | at_most("sliding_window", 24) | dict.fromkeys(keys(r"(unpadded_)?vocab_size\w*"), 256)
    )
    heads, width = first(_HEADS), first(_WIDTH)
    groups = near(first(_KEY_HEADS) or heads, 2, tp)
    fewer = groups * min(heads // (first(_KEY_HEADS) or heads or 1), 3 if groups % tp else 2)
    result |= dict.fromkeys(keys(_KEY_HEADS), groups) | dict.fromkeys(keys(_HEADS), fewer)
    if not keeps_heads:
        result |= at_most("head_dim", 8) | at_most("rotary_dim", 4)
    size = width // heads if heads and keeps_heads and not first(r"\w*head_dim") else 8
    narrow = min(width, size * (fewer or 8))
    if first(_STATE):  # a state-space layer's heads fill a multiple of the width
        narrow = min(width, width // math.gcd(width, *(content[key] for key in keys(_STATE_HEADS))) * 8)
        result |= {key: content[key] * narrow // width for key in keys(_STATE_HEADS)} | at_most("(mamba_)?n_groups", 1)
    result |= dict.fromkeys(keys(_WIDTH), narrow)
    return result | _fewer_layers(content, first(_LAYERS), layers, keys(_LAYERS))


def _fewer_layers(content: Json, count: int, least: int | None, keys: list[str]) -> Json:
    """Enough to have each kind of layer."""
    if least is None or not count:
        return {}
    lists: dict[str, Any] = {k: v for k, v in content.items() if isinstance(v, list) and len(v) == count}
    kinds = [[repr(item) for item in each] for each in lists.values()]
    firsts = [each.index(kind) + 1 for each in kinds if len(set(each)) <= 3 for kind in each]
    kept = min(count, max(least, min(_MOST_LAYERS, max(*firsts, (content.get("first_k_dense_replace") or 0) + 1, 0))))
    return {key: min(kept, content[key]) for key in keys} | {key: value[:kept] for key, value in lists.items()}


def changes(before: Json, after: Json) -> Iterator[str]:
    for key, value in after.items():
        if isinstance(value, dict) and isinstance(before.get(key), dict):
            yield from changes(before[key], value) if key == "text_config" else ()
        elif type(value) is int and value != before.get(key) and not key.endswith("_token_id"):
            yield f"{key} {value}"
