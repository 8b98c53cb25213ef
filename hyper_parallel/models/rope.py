"""The frequencies of rotary embeddings, with the scalings that stretch them over a longer context."""

from __future__ import annotations

import math

import numpy as np

from hyper_parallel.transport.arrays import Array
from hyper_parallel.transport.wire import Json

_ORIGINAL = "original_max_position_embeddings"
_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL),
    "yarn": ("factor", _ORIGINAL),
}
_OPTIONAL = {"yarn": ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")}


def rope_frequencies(head_dim: int, theta: float, scaling: Json | None = None) -> tuple[Array, float]:
    """The angle per position of each pair of channels, in float32, and the factor on their cosines and sines.

    `scaling` is the `rope_scaling` of a Hugging Face config.
    """
    kind, given = _checked(scaling or {})
    # Rounded at the same points as in transformers: a late position multiplies any difference.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    base = np.float32(1) / (float(theta) ** exponents.astype(np.float64)).astype(np.float32)
    if kind == "default":
        return base, 1.0
    kept, amplitude = np.zeros(len(base)), 1.0  # the share of each frequency that is not slowed down
    if kind == "llama3":
        turns = given[_ORIGINAL] * base.astype(np.float64) / (2 * math.pi)
        kept = (turns - given["low_freq_factor"]) / (given["high_freq_factor"] - given["low_freq_factor"])
    elif kind == "yarn":
        kept, amplitude = _yarn_kept(head_dim, theta, given), _yarn_amplitude(given)
    kept = np.clip(kept, 0, 1)
    return (base * (kept + (1 - kept) / given["factor"])).astype(np.float32), amplitude


def _yarn_kept(head_dim: int, theta: float, given: Json) -> Array:
    def pair_that_makes(turns: float) -> float:
        return head_dim / 2 * math.log(given[_ORIGINAL] / (2 * math.pi * turns), theta)

    first, last = pair_that_makes(given.get("beta_fast") or 32), pair_that_makes(given.get("beta_slow") or 1)
    if given.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return 1 - (np.arange(head_dim // 2) - first) / (last - first or 1e-3)


def _yarn_amplitude(given: Json) -> float:
    growth = 0.1 * math.log(max(given["factor"], 1))
    if given.get("mscale") and given.get("mscale_all_dim"):
        default = (1 + growth * given["mscale"]) / (1 + growth * given["mscale_all_dim"])
    else:
        default = 1 + growth
    return float(given.get("attention_factor", default))


def _checked(scaling: Json) -> tuple[str, Json]:
    given = {key: value for key, value in scaling.items() if value is not None and key not in ("rope_type", "type")}
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    if not isinstance(kind, str) or kind not in _REQUIRED:
        raise ValueError(f"RoPE scaling of type {kind!r} is not implemented. These are: {', '.join(_REQUIRED)}.")
    if missing := [key for key in _REQUIRED[kind] if key not in given]:
        raise ValueError(f"RoPE scaling of type '{kind}' needs {', '.join(missing)}.")
    if unknown := [key for key in given if key not in (*_REQUIRED[kind], *_OPTIONAL.get(kind, ()))]:
        raise ValueError(f"RoPE scaling of type '{kind}' with {', '.join(unknown)} is not implemented.")
    for key, value in given.items():
        if not isinstance(value, (int, float)) or not 0 <= value < math.inf or (key in _REQUIRED[kind] and not value):
            raise ValueError(f"RoPE scaling needs a positive number for {key}, not {value!r}.")
    if "truncate" in scaling:  # to transformers, null is false here, and the default in the other keys
        given["truncate"] = bool(scaling["truncate"])
    if kind == "llama3" and given["high_freq_factor"] <= given["low_freq_factor"]:
        raise ValueError("RoPE scaling of type 'llama3' needs high_freq_factor above low_freq_factor.")
    return kind, given
