"""Translates between transformers' experts and ours, which lie side by side in three matrices a layer."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from hyper_parallel.checkpoint.boxes import Box
from hyper_parallel.checkpoint.tensor_file import Outgoing, Stored
from hyper_parallel.errors import CheckpointMismatchError
from hyper_parallel.expert_parallel.layer import MATRICES
from hyper_parallel.transport.arrays import DTYPES, Array

_ROUTER = ".mlp.gate.weight"
_OURS = re.compile(r"(.*)\.mlp\.experts\.(gate_proj|up_proj|down_proj)")

Read = Callable[[Box, Array], None]


class Readable(Protocol):
    @property
    def tensors(self) -> Mapping[str, Stored]: ...

    def read(self, key: str, box: Box, out: Array) -> None: ...


class ExpertNames(NamedTuple):
    """In files that have a tensor for each expert."""

    block: str = "mlp"
    gate_proj: str = "gate_proj"
    up_proj: str = "up_proj"
    down_proj: str = "down_proj"


class _Block(NamedTuple):
    """One expert's [hidden, inner] block of one of our matrices, in a file."""

    file: Readable
    key: str
    before: tuple[int, ...]  # its index in a tensor of all experts
    first_row: int
    transposed: bool

    def columns(self, hidden: int, start: int, stop: int) -> Array:
        corners = [(self.first_row + start, 0), (self.first_row + stop, hidden)]
        low, high = corners if self.transposed else [(0, start), (hidden, stop)]
        box = Box((*self.before, *low), (*(index + 1 for index in self.before), *high))
        values = np.empty(box.shape, DTYPES[self.file.tensors[self.key].dtype])
        self.file.read(self.key, box, values)
        block = values.reshape(box.shape[-2:])
        return block.T if self.transposed else block


class _Translated:
    """Shows the routers and experts of some files under our names and in our shapes."""

    def __init__(self, hidden: int) -> None:
        self.tensors: dict[str, Stored] = {}
        self.routers: dict[str, Read] = {}
        self.blocks: dict[str, list[_Block]] = {}
        self._hidden = hidden
        # A band of our rows is a band of their columns, which only reading the whole block again would give.
        self._latest: tuple[object, Array] | None = None

    def read(self, key: str, box: Box, out: Array) -> None:
        if key in self.routers:
            return self.routers[key](box, out)
        hidden, start, stop = self._hidden, box.start[1], box.stop[1]
        for expert in range(box.start[0] // hidden, -(-box.stop[0] // hidden)):
            if self._latest is None or self._latest[0] != (key, expert, start, stop):
                self._latest = (key, expert, start, stop), self.blocks[key][expert].columns(hidden, start, stop)
            block = Box((expert * hidden, start), ((expert + 1) * hidden, stop))
            if common := block.overlap(box):
                common.within(box).of(out)[...] = common.within(block).of(self._latest[1])


def as_ours(
    files: Mapping[str, Readable], names: ExpertNames, experts: int, hidden: int, inner: int
) -> dict[str, Readable]:
    """Takes a tensor for each expert, as on the hub, or the fused ones that transformers 5 computes with."""
    result, translated = dict(files), _Translated(hidden)

    def taken(key: str, *shape: int) -> Readable:
        stored = files[key].tensors[key] if key in files else None
        if stored is None or stored.shape != shape:
            found = "is missing" if stored is None else f"has shape {stored.shape}"
            raise CheckpointMismatchError(f"The config of this model implies '{key}' of shape {shape}, but it {found}.")
        result.pop(key, None)
        return files[key]

    def block(layer: str, matrix: str, expert: int) -> _Block:
        is_down, fused = matrix == "down_proj", f"{layer}.mlp.experts.gate_up_proj"
        if fused not in files:
            key = f"{layer}.{names.block}.experts.{expert}.{getattr(names, matrix)}.weight"
            return _Block(taken(key, *((hidden, inner) if is_down else (inner, hidden))), key, (), 0, not is_down)
        key = f"{layer}.mlp.experts.down_proj" if is_down else fused
        file = taken(key, experts, *((hidden, inner) if is_down else (2 * inner, hidden)))
        return _Block(file, key, (expert,), inner if matrix == "up_proj" else 0, not is_down)

    router = re.compile(rf"(.*)\.(?:{names.block}|mlp)\.gate\.weight")
    for match in filter(None, map(router.fullmatch, files)):
        file, name = taken(match[0], experts, hidden), f"{match[1]}.mlp.gate.weight"
        translated.tensors[name], translated.routers[name] = file.tensors[match[0]], partial(file.read, match[0])
        for matrix in MATRICES:
            name = f"{match[1]}.mlp.experts.{matrix}"
            first, *_ = translated.blocks[name] = [block(match[1], matrix, expert) for expert in range(experts)]
            translated.tensors[name] = first.file.tensors[first.key]._replace(shape=(experts * hidden, inner))
    return result | dict.fromkeys(translated.tensors, translated)


def as_theirs(
    tensor: Outgoing, runs: Callable[[Box], Iterator[Array]], names: ExpertNames, hidden: int
) -> list[Outgoing]:
    """One of our tensors as the hub's models store it. `runs` gives the values of a box of it."""
    if tensor.key.endswith(_ROUTER):
        return [tensor._replace(key=f"{tensor.key.removesuffix(_ROUTER)}.{names.block}.gate.weight")]
    if not (match := _OURS.fullmatch(tensor.key)):
        return [tensor]
    (rows, inner), transposed = tensor.shape, match[2] != "down_proj"

    def values(expert: int) -> list[Array]:
        block = np.concatenate([run.ravel() for run in runs(Box((expert * hidden, 0), ((expert + 1) * hidden, inner)))])
        return [np.ascontiguousarray(block.reshape(hidden, inner).T) if transposed else block]

    return [
        Outgoing(
            f"{match[1]}.{names.block}.experts.{expert}.{getattr(names, match[2])}.weight",
            tensor.dtype,
            (inner, hidden) if transposed else (hidden, inner),
            partial(values, expert),
        )
        for expert in range(rows // hidden)
    ]
