"""Makes an export say what its weights do: transformers ties the head to the embedding by the config alone."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from hyper_parallel.checkpoint import Checkpoint
from hyper_parallel.checkpoint.boxes import Box, bands
from hyper_parallel.checkpoint.manifest import model_key
from hyper_parallel.transport.wire import Json

TIE = "tie_word_embeddings"
_BAND = 1 << 21


def with_ties(checkpoint: Checkpoint, config: Json, ties: Mapping[str, str] | None) -> tuple[list[str], Json]:
    """The names to write, and the config. A shared weight comes under each name that transformers would not tie.

    `ties` are those that transformers makes under this config, if it was asked.
    """
    shapes, aliases = checkpoint.shapes, checkpoint.manifest.aliases
    if ties is None:
        tables = _tables(checkpoint, config) if config.get(TIE) else []
        groups, spare = [tables], {name for name in tables if name in aliases}
    else:
        groups = [[target, source] for target, source in ties.items() if target in shapes and source in shapes]
        spare = {target for target, _ in groups}
    if not any(_is_untied(checkpoint, group) for group in groups):
        return [name for name in shapes if name not in spare], config
    inner = {key: {**value, TIE: False} for key, value in config.items() if isinstance(value, dict) and value.get(TIE)}
    return list(shapes), {**config, **inner, TIE: False}


def check_adapter_ties(checkpoint: Checkpoint, config: Json, names: Collection[str]) -> None:
    tables = [name for name in _tables(checkpoint, config) if ".modules_to_save." not in name and ".lora_" not in name]
    if config.get(TIE) and set(tables) & set(names) and _is_untied(checkpoint, tables):
        raise ValueError(
            "The head and the embedding differ, but the adapter's base ties them, so PEFT would load both into one. "
            f"Name them in modules_to_save, or set config.{TIE} to False and load onto a base with that config."
        )


def _tables(checkpoint: Checkpoint, config: Json) -> list[str]:
    """The matrices with a row for each token."""
    sizes = {each.get("vocab_size") for each in (config, *config.values()) if isinstance(each, dict)}
    return [name for name, shape in checkpoint.shapes.items() if len(shape) == 2 and shape[0] in sizes]


def _is_untied(checkpoint: Checkpoint, tables: list[str]) -> bool:
    """Pipeline stages may hold equal copies of a tie."""
    if len(tables) < 2 or any(name in checkpoint.manifest.aliases for name in tables):
        return False
    keys = [model_key(name) for name in tables]
    if len({checkpoint.shape(key) for key in keys}) > 1:
        return True
    whole = Box.whole(checkpoint.shape(keys[0]))
    for band in bands(whole, _BAND):
        values = np.empty((len(keys), *band.shape), np.float64)
        for key, out in zip(keys, values):
            checkpoint.read(key, band, out, part_of=whole)
        if (values != values[0]).any():
            return True
    return False
