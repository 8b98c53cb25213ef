"""The frozen weights that a checkpoint leaves out. It keeps a fingerprint of each, to know them again."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hyper_parallel.checkpoint.boxes import Box, bands
from hyper_parallel.checkpoint.holdings import LocalShard
from hyper_parallel.checkpoint.manifest import BaseRecord
from hyper_parallel.checkpoint.progress import frozen_state, slots_of
from hyper_parallel.core.replicas import leading_values
from hyper_parallel.errors import CheckpointMismatchError, listed
from hyper_parallel.platform import autograd, memory, modules
from hyper_parallel.transport.arrays import DTYPES, FLOAT_DTYPES, Array

NOT_OF_BASE = (
    "_hyper_parallel_not_of_base"  # on a parameter whose values came with an adapter, or with what was trained
)
_BAND, _MODULUS = 1 << 18, 1 << 32

Report = list[Any]  # of one rank's part of a weight: its names, shape, dtype, box and fingerprint


def fingerprint(read: Callable[[Box, Array], None], box: Box, dtype: str) -> int:
    """Of a box of a tensor, rounded to `dtype`. Those of the parts add up to that of the whole, however it is cut."""
    total = 0
    for band in bands(box, _BAND):
        with np.errstate(over="ignore"):
            read(band, values := np.empty(band.shape, DTYPES[dtype]))
            bits: Array = values.astype(np.float32, copy=False).view(np.uint32)
            bits ^= bits >> np.uint32(16)  # a 16-bit weight has only zeros in the lower half
            for dim in reversed(range(len(band.shape))):
                bits = np.einsum("...i,i->...", bits, _factors(dim, band.start[dim], band.stop[dim]))
        total += int(bits)
    return total % _MODULUS


def _factors(dim: int, start: int, stop: int) -> Array:
    """An odd number for each position, so that a change of any one element shows."""
    mixed = (np.arange(start + 1, stop + 1, dtype=np.uint64) + np.uint64(dim << 40)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xD6E8FEB86659FD93)
    factors: Array = (mixed >> np.uint64(32)).astype(np.uint32) | np.uint32(1)
    return factors


def frozen_among(held: Sequence[LocalShard], optimizer: object) -> list[LocalShard]:
    """The weights that do not train, and of which no optimizer remembers anything."""
    slots = slots_of(optimizer, list(held))

    def is_frozen(one: LocalShard) -> bool:
        (module, key), tensor = one.places[0], one.tensor
        if not one.is_parameter or autograd.requires_grad(tensor) or key in modules.statistics(module):
            return False
        has_state = frozen_state(tensor) or ((slot := slots.get(id(tensor))) and slot.optimizer.state(tensor).tensors)
        return memory.dtype_name(tensor) in FLOAT_DTYPES and not (has_state or NOT_OF_BASE in vars(tensor))

    return list(filter(is_frozen, held))


def report_of(held: LocalShard, names: list[str], dtype: str) -> Report:
    if memory.device_of(held.tensor) == "meta":
        raise CheckpointMismatchError(
            f"'{held.name}' has no values, and a checkpoint of what is trained has none for it. Load the base first."
        )
    if (box := held.box) is None:
        return [names, held.shape, dtype, None, 0]
    values = leading_values(held.tensor, box.size).reshape(box.shape)

    def read(band: Box, out: Array) -> None:
        out[...] = band.within(box).of(values)

    return [names, held.shape, dtype, box, fingerprint(read, box, dtype)]


def records_of(ranks: Sequence[Sequence[Report]]) -> dict[str, BaseRecord]:
    """From the reports of all ranks."""
    firsts, parts = dict[str, Report](), dict[str, dict[Box, int]]()
    for rank, reports in enumerate(ranks):
        for report in reports:
            (name, *_), _, _, box, value = report
            firsts.setdefault(name, report)
            own = parts.setdefault(name, {})
            if box and own.setdefault(Box(*map(tuple, box)), value) != value:
                raise CheckpointMismatchError(
                    f"The frozen '{name}' differs between rank {rank} and its replicas. Load one base on all ranks."
                )
    for name, (_, shape, *_) in firsts.items():
        if sum(box.size for box in parts[name]) != math.prod(shape):
            raise ValueError(f"The ranks' parts of '{name}' leave gaps or overlap. Every rank must pass all it holds.")
    return {
        name: BaseRecord(
            shape=list(shape), dtype=dtype, aliases=names[1:], fingerprint=sum(parts[name].values()) % _MODULUS
        )
        for name, (names, shape, dtype, _, _) in firsts.items()
    }


def refuse_changed(found: Mapping[str, int], saved: Mapping[str, BaseRecord], checkpoint: object) -> None:
    if changed := [name for name, value in found.items() if value != saved[name].fingerprint]:
        raise CheckpointMismatchError(
            f"{checkpoint} holds only what was trained, and the base has changed since: {len(changed)} of its "
            f"{len(saved)} weights differ, such as {listed(changed, most=2)}. Use the base that it was trained on, in "
            f"{saved[changed[0]].dtype} or wider."
        )
