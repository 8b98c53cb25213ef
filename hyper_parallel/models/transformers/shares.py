"""Finds each rank's features in a region, by trying ways to cut it on the twin until one changes nothing."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from hyper_parallel.models.transformers.layers import linear_layers, sizes_of
from hyper_parallel.models.transformers.regions import Region
from hyper_parallel.models.transformers.twin import Call, Twin, first_of, hooked, is_near, running
from hyper_parallel.platform.common.collectives import even_ranges, ranges_of

_MOST_TRIES = 400


class Count(NamedTuple):
    """A number that a module reads, such as that of its heads."""

    module: str
    key: str
    in_config: bool
    whole: int


@dataclass(frozen=True)
class Share:
    """How a region is cut. Its names are those within the decoder layer, so that it serves all layers of a kind."""

    runs: tuple[range, ...]  # each rank's units, such as heads
    pieces: tuple[int, ...] = ()  # the widths of the projections that its one column fuses
    groups: int = 0  # if there are fewer key heads than ranks: how many. Their layers stay whole
    counts: tuple[Count, ...] = ()
    weights: tuple[str, ...] = ()  # other parameters that have a row for each head

    def runs_of(self, width: int, start: int = 0) -> tuple[range, ...]:
        step = width // self.runs[-1].stop
        return tuple(range(start + run.start * step, start + run.stop * step) for run in self.runs)

    def is_shared(self, width: int, row_width: int) -> bool:
        return bool(self.groups) and width < row_width and width % self.groups == 0

    def features(self, width: int, row_width: int, rank: int) -> tuple[range, ...]:
        """Those of a column's outputs that this rank needs."""
        if self.is_shared(width, row_width):
            group, step = self.runs[rank].start * self.groups // self.runs[-1].stop, width // self.groups
            return (range(group * step, (group + 1) * step),)
        return tuple(self.runs_of(len(piece), piece.start)[rank] for piece in ranges_of(self.pieces or [width]))

    def count(self, whole: int, rank: int) -> int:
        own, units = len(self.runs[rank]), self.runs[-1].stop
        if self.groups and whole in (units // self.groups, self.groups):
            return own if whole == units // self.groups else 1
        return whole * own // units


class DividedConfig:
    """What one module sees of the model's config. All but a few numbers follow the real one."""

    def __init__(self, config: object) -> None:
        self._whole = config

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") or name == "_whole":
            raise AttributeError(name)
        return getattr(self._whole, name)


def set_count(block: nn.Module, count: Count, value: int | None) -> None:
    state = vars(block.get_submodule(count.module))
    if count.in_config and not isinstance(state["config"], DividedConfig):
        state["config"] = DividedConfig(state["config"])
    (vars(state["config"]) if count.in_config else state)[count.key] = value


class Search:
    """For one region of one decoder layer."""

    def __init__(self, twin: Twin, call: Call, region: Region, ranks: int) -> None:
        self._call, self._ranks, self._block = call, ranks, twin.model.get_submodule(call.name)
        self._row, *self._columns = map(twin.model.get_submodule, (region.row, *region.columns))
        self._widths, self._row_width = [sizes_of(column)[0] for column in self._columns], sizes_of(self._row)[1]
        self._weights = sorted(name.removeprefix(f"{call.name}.") for name in region.weights)
        self._scope = region.scope.removeprefix(call.name).lstrip(".")
        self._handed_on = _handed_on(twin, call)
        self._arrivals: list[Tensor] = []
        with hooked({self._row: lambda value: self._arrivals.append(value.clone())}, {}):
            self._output = self._run()

    def find(self) -> Share | None:
        if len(self._arrivals) != 1 or self._output is None:
            return None
        return next(filter(self._is_right, itertools.islice(self._candidates(), _MOST_TRIES)), None)

    def _candidates(self) -> Iterator[Share]:
        """The simplest first."""
        numbers = self._numbers()
        cuts = [cut for pieces in self._fusions() for cut in self._cuts(pieces, {count.whole for count in numbers})]
        yield from cuts
        read = [count for count in numbers if self._is_read(count)]
        for size in range(len(read) + 1):
            for cut, counts in itertools.product(cuts, itertools.combinations(read, size)):
                units = cut.runs[-1].stop
                weights = tuple(n for n in self._weights if (*self._block.get_parameter(n).shape, 1)[0] % units == 0)
                if cut.groups or not any(count.whole * len(run) % units for count in counts for run in cut.runs):
                    choices = (c for n in range(len(weights) + 1) for c in itertools.combinations(weights, n))
                    yield from (replace(cut, counts=counts, weights=c) for c in choices if counts or c)

    def _fusions(self) -> list[tuple[int, ...]]:
        """Besides none: equal projections such as gate and up, or queries and then narrower keys and values."""
        (width, *others), row = self._widths, self._row_width
        if others or width <= row:
            return [()]
        equal, grouped = (row,) * (width // row), (row, *[(width - row) // 2] * 2)
        return [(), *dict.fromkeys(pieces for pieces in (equal, grouped) if sum(pieces) == width)]

    def _cuts(self, pieces: tuple[int, ...], numbers: set[int]) -> Iterator[Share]:
        def unit_counts(widths: Sequence[int]) -> list[int]:
            finest = math.gcd(self._row_width, *widths)
            named = {units for n in numbers if finest % n == 0 for units in (n, finest // n)}
            return [units for units in sorted({finest, *named}, reverse=True) if units >= self._ranks]

        counts = unit_counts(pieces or self._widths)
        even = [self._ranks] if any(units % self._ranks == 0 for units in counts) else []
        for units in (*even, *(units for units in counts if units % self._ranks)):
            yield Share(even_ranges(units, self._ranks), pieces)
        narrow = {width for width in self._widths if width < self._row_width}
        for units in unit_counts([width for width in self._widths if width not in narrow]) if len(narrow) == 1 else ():
            groups, left = divmod(units * min(narrow), self._row_width)
            if not left and groups < self._ranks and units % groups == 0:
                runs = even_ranges(units, self._ranks)
                if all(run.start * groups // units == run[-1] * groups // units for run in runs):
                    yield Share(runs, (), groups)

    def _numbers(self) -> list[Count]:
        scope, found = self._block.get_submodule(self._scope), []
        layers = tuple(f"{name}." for name, _ in linear_layers(scope, self._scope))
        for name, module in scope.named_modules(prefix=self._scope):
            config = vars(module).get("config")
            for in_config, holder in ((False, module), (True, getattr(config, "_whole", config))):
                state = {} if f"{name}.".startswith(layers) else getattr(holder, "__dict__", {})
                found += [Count(name, key, in_config, n) for key, n in state.items() if type(n) is int and n > 1]
        return [c for c in found if any(width % c.whole == 0 for width in (self._row_width, *self._widths))]

    def _is_read(self, count: Count) -> bool:
        with self._counted([(count, None)]):
            return not is_near(self._run(), self._output)

    def _is_right(self, share: Share) -> bool:
        return all(self._agrees(share, rank) for rank in dict.fromkeys((0, self._ranks - 1)))

    def _agrees(self, share: Share, rank: int) -> bool:
        (whole,), own = self._arrivals, share.runs_of(self._row_width)[rank]

        def arrive(value: Tensor) -> Tensor:
            if not is_near(value, whole[..., own.start : own.stop]):
                raise ValueError
            return whole.clone()

        features = [share.features(width, self._row_width, rank) for width in self._widths]
        after = {column: partial(selected, runs) for column, runs in zip(self._columns, features)}
        counts = [(count, share.count(count.whole, rank)) for count in share.counts]
        with hooked({self._row: arrive}, after), self._counted(counts), contextlib.ExitStack() as stack:
            for name in share.weights:
                owner, _, key = name.rpartition(".")
                state, weight = vars(self._block.get_submodule(owner)), self._block.get_parameter(name)
                run = share.runs_of(len(weight))[rank]
                state[key] = weight[run.start : run.stop]
                stack.callback(state.pop, key)
            return is_near(self._run(), self._output)

    @contextlib.contextmanager
    def _counted(self, values: Sequence[tuple[Count, int | None]]) -> Iterator[None]:
        for count, value in values:
            set_count(self._block, count, value)
        try:
            yield
        finally:
            for count, _ in values:
                set_count(self._block, count, count.whole)

    def _run(self) -> Any:
        """None if the layer fails."""
        args, kwargs = tree_map_only(Tensor, Tensor.clone, (self._call.args, self._call.kwargs))
        with torch.no_grad(), running(), contextlib.suppress(Exception):
            output = self._block(*args, **kwargs)
            if all(output[place].shape == self._call.output[place].shape for place in self._handed_on):
                return first_of(output)
        return None


def _handed_on(twin: Twin, call: Call) -> list[int]:
    """The places of the further results that other layers take, such as T5's bias for each head. They stay whole."""
    items = list(enumerate(call.output))[1:] if isinstance(call.output, tuple | list) else []
    others = [(other.args, other.kwargs) for other in twin.plain.calls if items and other is not call]
    given = [value for value in tree_leaves(others) if isinstance(value, Tensor)]
    return [place for place, item in items if isinstance(item, Tensor) and any(map(item.equal, given))]


def selected(runs: Sequence[range], features: Tensor) -> Tensor:
    return torch.cat([features[..., run.start : run.stop] for run in runs], -1)
