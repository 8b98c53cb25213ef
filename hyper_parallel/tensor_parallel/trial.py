"""Runs a block with random values in place of what its split layers return, and notes what it makes of them.

The layers themselves are right by construction: only the code between them can take a rank's features for all. So
"unsplit" needs no gathered weight, and no weight, however fresh, can hide what that code does.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.core.wrap import Args, Kwargs, Method, WrapSlot, wrappers_of
from hyper_parallel.dtensor.placements import Shard, checked_placement
from hyper_parallel.errors import CommunicationError
from hyper_parallel.platform import Group, Module, Shape, Tensor, get_platform, memory, modules, ops
from hyper_parallel.platform.common.collectives import filled_ranges, resized
from hyper_parallel.platform.common.tree import tree_leaves
from hyper_parallel.platform.common.walk import named_modules
from hyper_parallel.tensor_parallel.dropout import is_dropout
from hyper_parallel.tensor_parallel.edges import Placed, handed_over, placed
from hyper_parallel.tensor_parallel.layers import facts_of
from hyper_parallel.tensor_parallel.regions import SplitLinear, ends_of, watched_by
from hyper_parallel.tensor_parallel.sandbox import held_by, sandboxed, values_in
from hyper_parallel.transport.arrays import FLOAT_DTYPES, HALF_DTYPES

_ROWS = 251  # distinct ones, so that the host draws little for a long sequence


class Count(NamedTuple):
    """A number in a block that was divided among the ranks, and its whole value."""

    holder: dict[str, Any]
    key: str
    whole: int


class Setting(NamedTuple):
    """How one run goes."""

    is_whole: bool = False
    counts: Sequence[Count] = ()
    in_eval: bool = False
    altered: int | None = None  # the rank whose features get other values
    reseeded: int | None = None  # the stretch whose random ops get another seed


@dataclass
class Run:
    """What one run has shown. A stretch is the code after a split layer, up to the next."""

    layers: list[str] = field(default_factory=list)  # as they were called. Stretch i follows layer i
    arrivals: list[tuple[str, Tensor]] = field(default_factory=list)  # this rank's features, at a region's end
    shared: list[Tensor] = field(default_factory=list)  # the other inputs of split layers
    outputs: list[Tensor] = field(default_factory=list)
    results: dict[str, Tensor | float] = field(default_factory=dict)  # those two and all that it keeps, by name
    drawing: list[int] = field(default_factory=list)  # the stretches with random ops
    other_draws: list[object] = field(default_factory=list)  # the generators beside the framework's that it moved
    opened: list[Shape] = field(default_factory=list)  # of the whole outputs of column-wise layers
    is_coarse: bool = False  # whether 16 bits took part
    error: Exception | None = None


class Trial:
    """One call of a block, which can be repeated."""

    def __init__(
        self, block: Module, ends: Mapping[str, Module], group: Group, call: Method, arguments: tuple[Args, Kwargs]
    ) -> None:
        self.block, self.ends, self.group = block, ends, group
        self._call, self._arguments = call, arguments
        self.members = [module for _, module in named_modules(modules, block)]
        # Looked up now, so that no unit of fully_shard opens while nothing is recorded.
        self._weights = [(owner, key, getattr(owner, key)) for owner, key in _open_slots(block)]
        self._is_blank: dict[int, bool] = {}

    @property
    def cuts_tokens(self) -> bool:
        """Whether each rank has tokens of its own outside the region, as under sequence parallel."""
        ends = [end for layer in self.ends.values() for end in ends_of(layer) if isinstance(end, SplitLinear)]
        return any(end.opens and isinstance(end.source, Shard) for end in ends)

    def run(self, setting: Setting, split: Run | None = None) -> Run:
        """An unsplit run needs the split one, to know where the last region ends."""
        watcher = _Watcher(self, setting, split)
        try:
            sandbox = sandboxed(self.members, self._arguments, self._copy, watcher.run.other_draws)
            with sandbox as (args, kwargs), watched_by(watcher):
                self._arrange(setting)
                with contextlib.closing(watcher):
                    watcher.begin_stretch()
                    output = self._call(*args, **kwargs)
                    get_platform().device.synchronize(self.group.device_type)  # an op's error may come late
                watcher.run.outputs = tree_leaves(output)
                watcher.run.results.update(self._results(output, args, kwargs))
        except CommunicationError:
            raise
        except Exception as error:
            watcher.run.error = error.with_traceback(None)
        return watcher.run

    def _results(self, output: object, args: Args, kwargs: Kwargs) -> dict[str, Tensor | float]:
        arguments = {f"its argument {key!r}": value for key, value in (*enumerate(args), *kwargs.items())}
        found = values_in({"its output": output, **held_by(self.block), **arguments})
        return {key: value for key, value in found if isinstance(value, float) or _dtype_of(value)}

    def _arrange(self, setting: Setting) -> None:
        for module in self.members:
            if setting.in_eval or is_dropout(module):  # the plan looks after dropout modules
                vars(module)["training"] = False
        for count in setting.counts:
            count.holder[count.key] = count.whole
        for owner, key, weight in self._weights:
            if weight is not None and not ends_of(owner) and self._is_zero(weight):
                vars(owner)[key] = _noise_like(weight) * (weight.shape[-1] ** -0.5 if weight.ndim > 1 else 1)

    def _copy(self, tensor: Tensor) -> Tensor:
        return _noise_like(tensor) if self._is_zero(tensor) else memory.copy(tensor)

    def _is_zero(self, tensor: Tensor) -> bool:
        """A factor of zeros would make any two runs agree."""
        if id(tensor) not in self._is_blank:
            is_float = _dtype_of(tensor) in FLOAT_DTYPES and tensor.ndim > 0 and all(tensor.shape)
            self._is_blank[id(tensor)] = is_float and float(ops.norm([memory.alias(tensor)], math.inf)) == 0
        return self._is_blank[id(tensor)]


class _Watcher:
    def __init__(self, trial: Trial, setting: Setting, split: Run | None) -> None:
        self.run, self._setting, self._split, self._group = Run(), setting, split, trial.group
        self._names = {id(module): name for name, module in trial.ends.items()}
        self._stream = contextlib.ExitStack()
        self._state: object = None

    def covers(self, module: Module) -> bool:
        return id(module) in self._names

    def stand_in(self, layer: SplitLinear, module: Module, value: object) -> object:
        name, group = self._names[id(module)], self._group
        held = placed(value, layer.source, layer.mesh, label := f"the input of '{name}'")
        shape = tuple(held.local.shape)
        if held.placement == Shard(len(shape) - 1):
            self._arrive(name, held.local, layer.shape[1])
        else:
            self.run.shared.append(held.local)
            self.run.results[label + " at a later call" * self.run.layers.count(name)] = held.local
            if isinstance(held.placement, Shard):
                shape = resized(shape, held.placement.dim, held.runs(group, label)[-1].stop)
        self._end_stretch(name)
        return self._output(layer, module, (*shape[:-1], layer.shape[0]), held.local)

    def leave(self, module: Module, value: Any) -> object:
        name, split, index = self._names[id(module)], self._split, len(self.run.arrivals)
        is_part = not self._setting.is_whole or (
            split is not None and index < len(split.arrivals) and split.arrivals[index][1].shape == value.shape
        )
        own = self._arrive(name, value, None if is_part else value.shape[-1])
        self._end_stretch(name)
        return own

    def begin_stretch(self) -> None:
        device, stretch = get_platform().device, len(self.run.layers) - 1
        self._stream.enter_context(device.seeded_draws(2 * stretch + 3 + (stretch == self._setting.reseeded)))
        self._state = device.rng_state()

    def close(self) -> None:
        if get_platform().device.rng_state() != self._state:
            self.run.drawing.append(len(self.run.layers) - 1)
        self._stream.close()

    def _end_stretch(self, name: str) -> None:
        self.close()
        self.run.layers.append(name)
        self.begin_stretch()

    def _arrive(self, name: str, tensor: Tensor, width: int | None) -> Tensor:
        if width is not None:
            own = filled_ranges(width, self._group.size)[self._group.index]
            if self._setting.is_whole and tensor.shape[-1] == width:
                tensor = ops.narrow(tensor, tensor.ndim - 1, own.start, len(own))
            elif tensor.shape[-1] != len(own):
                raise ValueError(f"'{name}' takes {len(own)} of {width} features, but got {tensor.shape[-1]}")
        self.run.arrivals.append((name, memory.copy(tensor)))
        return tensor

    def _output(self, layer: SplitLinear, module: Module, shape: Shape, given: Tensor) -> object:
        group, last, device = self._group, len(shape) - 1, memory.device_of(given)
        one = memory.zeros((1, 1), memory.dtype_name(given), device)
        dtype = memory.dtype_name(ops.linear(one, one))  # as autocast has it
        self.run.is_coarse |= dtype in HALF_DTYPES
        target, table = checked_placement(layer.target, len(shape)), _table(shape, len(self.run.layers))
        if layer.opens and target == Shard(last):
            self.run.opened.append(shape)
            if self._setting.altered is not None:
                run = filled_ranges(shape[-1], group.size)[self._setting.altered]
                is_hit = self._setting.is_whole or group.index == self._setting.altered
                table[:, run.start : run.stop] *= -1.5 if is_hit else 1
            if not self._stays_whole():
                table = np.concatenate([table[:, run.start : run.stop] for run in layer.own], 1)
            return _activated(module, _spread(table, shape[:-1], dtype, device))
        output = Placed(_activated(module, _spread(table, shape[:-1], dtype, device)), target)
        if isinstance(target, Shard):
            runs = filled_ranges(shape[target.dim], group.size)
            own = runs[group.index]
            output = Placed(memory.copy(ops.narrow(output.local, target.dim, own.start, len(own))), target, runs)
        return handed_over(output, layer.mesh, layer.is_local, "the output of a split layer")

    def _stays_whole(self) -> bool:
        """A layer after the last region, such as a head, hands its part to code that expects a part."""
        split = self._split
        is_past = split is not None and split.error is None and len(self.run.arrivals) >= len(split.arrivals)
        return self._setting.is_whole and not is_past


def _table(shape: Shape, seed: int) -> Any:
    """The features differ in scale, so that a statistic of some is not that of all."""
    rows = max(1, min(math.prod(shape[:-1]), _ROWS))
    values = np.random.default_rng(seed).standard_normal((rows, shape[-1]), np.float32)
    return values * np.linspace(0.5, 1.5, shape[-1], dtype=np.float32)


def _spread(table: Any, leading: Shape, dtype: str, device: str) -> Tensor:
    rows = ops.cast(memory.from_numpy(table, device), dtype)
    if (count := math.prod(leading)) != len(table):
        rows = ops.index_select(rows, 0, memory.from_numpy(np.arange(count) % len(table), device))
    return rows.reshape((*leading, table.shape[1]))


def _noise_like(tensor: Tensor) -> Tensor:
    """Between 0 and 1, so that it is as valid as zeros were as a probability or, rounded down, an index."""
    shape = tuple(tensor.shape)
    return _spread(
        0.5 + 0.4 * np.tanh(_table(shape, 0)), shape[:-1], memory.dtype_name(tensor), memory.device_of(tensor)
    )


def _activated(module: Module, output: Tensor) -> Tensor:
    facts = facts_of(module)
    return output if facts is None or facts.activation is None else facts.activation(output)


def _dtype_of(tensor: Tensor) -> str | None:
    try:
        return memory.dtype_name(tensor)
    except TypeError:
        return None


def _open_slots(module: Module) -> list[tuple[Module, str]]:
    """The parameters down to the sharded modules inside, which gather their own."""
    inner = [child for _, child in modules.children(module) if not wrappers_of(child, WrapSlot.FSDP)]
    return [(module, key) for key in modules.parameter_table(module)] + [s for c in inner for s in _open_slots(c)]
