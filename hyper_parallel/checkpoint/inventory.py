"""What this rank could contribute to a save."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import NamedTuple

import numpy as np

from hyper_parallel.checkpoint import plain
from hyper_parallel.checkpoint.boxes import Box
from hyper_parallel.checkpoint.holdings import LocalShard, describe
from hyper_parallel.checkpoint.manifest import model_key, state_key
from hyper_parallel.checkpoint.progress import FrozenParamState, frozen_state, slots_of
from hyper_parallel.checkpoint.tensor_file import CODES
from hyper_parallel.core.replicas import fingerprint
from hyper_parallel.platform import Shape, Tensor, memory
from hyper_parallel.transport.wire import Json

_SAMPLED = 16  # elements of each weight


class Item(NamedTuple):
    tensor: Tensor
    dtype: str
    box: Box | None
    cut: int
    is_weight: bool
    is_first_replica: bool


class Inventory:
    """`table` is the same on most ranks, and `boxes` is short: one for each cut, that is, each shape and box."""

    def __init__(self, held: list[LocalShard], optimizers: object, left_out: Container[int] = ()) -> None:
        self.items: dict[str, Item] = {}
        self._cuts: dict[tuple[Shape, Box | None], int] = {}
        self.table: Json = {"tensors": {}, "buffers": [], "aliases": {}, "groups": [], "optimizer": {}}
        slots = slots_of(optimizers, held)
        firsts: dict[str, LocalShard] = {}
        for one in (one for one in held if id(one) not in left_out):
            if (first := firsts.setdefault(one.name, one)) is one:
                self._add(model_key(one.name), one.tensor, one, one.is_parameter)
            elif not _are_copies(first, one):
                raise ValueError(
                    f"Two different tensors are named '{one.name}'. Let each part keep the names that it has in the "
                    "whole model, or pass a dict of the parts, whose keys become prefixes."
                )
            self.table["aliases"].update(dict.fromkeys(one.names[1:], one.name))
            if not one.is_parameter:
                self.table["buffers"].append(model_key(one.name))
            if slot := slots.get(id(one.tensor)):
                self._add_state(
                    one, FrozenParamState(slot.optimizer.kind, slot.info.options, slot.optimizer.state(one.tensor))
                )
            elif optimizers is not None and (frozen := frozen_state(one.tensor)):
                self._add_state(one, frozen)
        self.table["shapes"] = [shape for shape, _ in self._cuts]
        self.boxes = [box for _, box in self._cuts]

    def _add_state(self, one: LocalShard, found: FrozenParamState) -> None:
        if self.table["optimizer"].get(one.name, {}).get("tensors"):
            return  # another copy of this weight has brought it
        group = {"kind": found.kind, "options": plain.encode(found.options, "The optimizer's options")}
        if group not in self.table["groups"]:
            self.table["groups"].append(group)
        self.table["optimizer"][one.name] = {
            "group": self.table["groups"].index(group),
            "tensors": list(found.state.tensors),
            "scalars": plain.encode(found.state.scalars, "The optimizer's state"),
        }
        for key, tensor in found.state.tensors.items():
            is_elementwise = tuple(tensor.shape) == (shape := memory.shape_of(one.tensor))
            if not (is_elementwise or one.is_whole):
                raise ValueError(
                    f"The optimizer's '{key}' for the sharded '{one.name}' has shape {tuple(tensor.shape)}, not that "
                    f"of the shard, {shape}. Use an elementwise optimizer, such as AdamW."
                )
            self._add(state_key(one.name, key), tensor, one if is_elementwise else describe(tensor, False), False)

    def _add(self, key: str, tensor: Tensor, like: LocalShard, is_weight: bool) -> None:
        if memory.device_of(tensor) == "meta":
            raise ValueError(f"'{like.name}' has no values yet. Call materialize(model) before saving it.")
        dtype = memory.dtype_name(tensor)
        if dtype not in CODES:
            raise TypeError(f"'{like.name}' is {dtype}, which safetensors cannot store. Convert it.")
        cut = self._cuts.setdefault((like.shape, like.box), len(self._cuts))
        self.items[key] = Item(tensor, dtype, like.box, cut, is_weight, like.is_first_replica)
        self.table["tensors"][key] = [dtype, cut]


def _are_copies(first: LocalShard, second: LocalShard) -> bool:
    if (first.shape, first.box) != (second.shape, second.box):
        return False
    return not are_apart(sample([(first.tensor, first.box)]), sample([(second.tensor, second.box)]))


def sample(parts: Iterable[tuple[Tensor, Box | None]]) -> list[float]:
    """Enough to tell copies of some weights from other weights that were given the same names."""
    prints = [fingerprint(tensor, min(box.size if box else 0, _SAMPLED), _SAMPLED) for tensor, box in parts]
    return list(map(float, np.sum(prints, 0)))


def are_apart(first: list[float], second: list[float]) -> bool:
    """Rounding may make true copies drift a little, and that must not cost a checkpoint."""
    if first == second:
        return False
    return sum(abs(a - b) for a, b in zip(first, second)) > 0.01 * sum(map(abs, first + second)) + 1e-6
