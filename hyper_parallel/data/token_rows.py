"""Reads rows that were tokenized already."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from hyper_parallel.data.documents import Tokenized
from hyper_parallel.data.messages import shown
from hyper_parallel.errors import UsageError
from hyper_parallel.transport.arrays import Array
from hyper_parallel.transport.wire import Json

_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
TOKEN_KEYS = ("input_ids", "labels", "attention_mask", "position_ids", "seq_lengths", *_MASKS)
_NO_LOSS = -100


def tokenized(row: Json, place: str) -> Iterator[Tokenized]:
    """Without its padding. A row that was packed gives each of its documents."""
    given = {name: _integers(row, name, place) for name in TOKEN_KEYS if name == "input_ids" or row[name] is not None}
    ids, lengths = given["input_ids"], given.pop("seq_lengths", None)
    for name, values in given.items():
        if len(values) != len(ids):
            raise UsageError(f"{place} has {len(ids)} 'input_ids', but {len(values)} {name!r}. Give one for each.")
        if name in (*_MASKS, "attention_mask") and np.any((values < 0) | (values > 1)):
            raise UsageError(f"{place}: {name!r} must hold only 0 and 1.")
    is_real = given.get("attention_mask", np.ones(len(ids))) == 1
    if len(wrong := ids[is_real & ((ids < 0) | (ids >= 1 << 31))]):
        raise UsageError(f"{place}: 'input_ids' has {wrong[0]}, which is no token.")
    labels = given.get("labels", ids)
    if len(wrong := np.flatnonzero(is_real & (labels != ids) & (labels != _NO_LOSS))):
        raise UsageError(
            f"{place}: label {wrong[0] + 1} is {labels[wrong[0]]}, but the token there is {ids[wrong[0]]}. Each of "
            f"'labels' must be its own token or {_NO_LOSS}: do not shift them."
        )
    learned = np.all([labels != _NO_LOSS, *(given[name] == 1 for name in _MASKS if name in given)], 0)
    starts = np.flatnonzero(given["position_ids"] == 0) if "position_ids" in given else np.zeros(0, np.int64)
    if lengths is not None:
        if np.any(lengths < 0) or lengths.sum() not in (len(ids), is_real.sum()):
            raise UsageError(f"{place}: 'seq_lengths' must add up to the {len(ids)} 'input_ids'.")
        starts = np.cumsum(lengths) + (np.argmax(is_real) if lengths.sum() < len(ids) else 0)
    for part in np.split(np.arange(len(ids)), starts):
        if len(part := part[is_real[part]]):
            yield Tokenized(ids[part], None if learned[part].all() else learned[part], place)


def _integers(row: Json, name: str, place: str) -> Array:
    with contextlib.suppress(ValueError, OverflowError):
        values = np.array(row[name])
        is_whole = values.dtype.kind in "ib" or (values.dtype.kind == "f" and all(map(float.is_integer, values.flat)))
        if values.ndim == 1 and is_whole and np.all(np.abs(values) < 1 << 62):
            return values.astype(np.int64)
    raise UsageError(f"{place}: {name!r} must be a list of whole numbers, not {shown(row[name])}.")
