"""Small Python values as strict JSON. What JSON lacks is written as {"$": type, "value": ...}."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

MAX_DEPTH = 64


def encode(value: object, where: str, depth: int = 0) -> Any:
    """`where` names the value in errors."""
    if depth > MAX_DEPTH:
        raise ValueError(f"{where[:80]}... is nested over {MAX_DEPTH} levels deep, or contains itself. Flatten it.")
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$": "float", "value": repr(value)}
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, (list, tuple)):
        items = [encode(item, f"{where}[{index}]", depth + 1) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"$": "tuple", "value": items}
    if isinstance(value, Mapping):
        pairs = [[encode(k, where, depth + 1), encode(v, f"{where}[{k!r}]", depth + 1)] for k, v in value.items()]
        if isinstance(value, Counter):
            return {"$": "counter", "value": pairs}
        is_plain = all(isinstance(key, str) and key != "$" for key in value)
        return dict(pairs) if is_plain else {"$": "dict", "value": pairs}
    raise TypeError(
        f"{where} is a {type(value).__name__}, and a checkpoint holds no pickle. Use numbers, strings, None, lists, "
        "tuples and dicts; make a tensor a buffer of the model."
    )


def decode(value: object) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "$" not in value:
        return {key: decode(item) for key, item in value.items()}
    kind, content = value["$"], decode(value["value"])
    if kind == "counter":
        return Counter(dict(content))
    return {"float": float, "tuple": tuple, "dict": dict}[kind](content)
