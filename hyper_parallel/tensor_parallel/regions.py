"""The ends of a split region: between a column-wise layer and a row-wise one, a rank holds only some features."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from hyper_parallel.core.wrap import Args, Kwargs, Method, Wrapper, wrappers_of
from hyper_parallel.dtensor.mesh import DeviceMesh
from hyper_parallel.dtensor.placements import Placement, Shard
from hyper_parallel.platform import Module, autograd, memory
from hyper_parallel.tensor_parallel import draws

SEARCH = "_hyper_parallel_search"  # on a layer whose block the plan has not seen: what looks for it at the first call


class Watcher(Protocol):
    """A trial of one block."""

    def covers(self, module: Module) -> bool: ...

    def stand_in(self, layer: SplitLinear, module: Module, value: object) -> object:
        """What to return in place of the layer's output."""

    def leave(self, module: Module, value: object) -> object:
        """This rank's features of a tensor that a style is about to gather."""


class _Current(threading.local):
    trial: Watcher | None = None


_current = _Current()


@contextlib.contextmanager
def watched_by(trial: Watcher) -> Iterator[None]:
    _current.trial = trial
    try:
        yield
    finally:
        _current.trial = None


def is_on_trial() -> bool:
    return _current.trial is not None


@dataclass(frozen=True, eq=False)
class SplitLinear:
    """Goes around a linear layer that a style has split."""

    compute: Wrapper
    mesh: DeviceMesh
    source: Placement
    target: Placement
    is_local: bool  # whether it returns a plain tensor
    shape: tuple[int, ...]  # of the whole weight
    own: tuple[range, ...] = ()  # of a column-wise layer: the output features that this rank computes
    head_size: int | None = None
    runs: tuple[range, ...] = ()  # those of all ranks, if no two compute the same
    computes_adapters = True

    @property
    def opens(self) -> bool:
        return bool(self.own) and self.is_local and isinstance(self.target, Shard)

    @property
    def closes(self) -> bool:
        return self.source == Shard(-1) or (isinstance(self.source, Shard) and not self.own)

    def __deepcopy__(self, memo: object) -> SplitLinear:
        return self

    def __call__(self, module: Module, call: Method, /, *args: object, **kwargs: object) -> object:
        value = only_argument(args, kwargs)
        if (trial := _current.trial) is not None:
            return trial.stand_in(self, module, value) if trial.covers(module) else self.compute(module, value)
        if SEARCH in vars(module):
            autograd.untraced(vars(module)[SEARCH], module)
        if (forks := vars(module).get(draws.FORKS)) is None:
            return self.compute(module, value)
        autograd.untraced(draws.rejoin)
        output = self.compute(module, value)
        if vars(module)["training"] in forks:
            autograd.untraced(draws.fork, self.mesh.get_local_rank())
        return output


@dataclass(frozen=True)
class Gathering:
    """Goes beside a style that gathers the features of a module's first argument, or of its first result."""

    is_output: bool
    opens, closes = False, True

    def __call__(self, module: Module, call: Method, /, *args: object, **kwargs: object) -> object:
        if not self.is_output:
            return call(*[self._leave(module, first) for first in args[:1]], *args[1:], **kwargs)
        output = call(*args, **kwargs)
        if type(output) in (tuple, list) and output:
            return type(output)([self._leave(module, output[0]), *output[1:]])
        return self._leave(module, output)

    def _leave(self, module: Module, value: object) -> object:
        if (trial := _current.trial) is not None:
            return trial.leave(module, value) if trial.covers(module) and memory.is_tensor(value) else value
        if draws.FORKS in vars(module):
            autograd.untraced(draws.rejoin)
        return value


def ends_of(module: Module) -> list[SplitLinear | Gathering]:
    return [wrapper for wrapper in wrappers_of(module) if isinstance(wrapper, SplitLinear | Gathering)]


def only_argument(args: Args, kwargs: Kwargs) -> object:
    if len(args) + len(kwargs) != 1:
        raise TypeError(f"A linear or embedding layer takes one argument, not {len(args) + len(kwargs)}.")
    return args[0] if args else next(iter(kwargs.values()))
