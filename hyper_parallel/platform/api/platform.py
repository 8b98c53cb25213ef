"""Everything that shared code may ask of a framework."""

from __future__ import annotations

from typing import Protocol

from hyper_parallel.platform.api.collectives import DifferentiableCollectives
from hyper_parallel.platform.api.device import Device
from hyper_parallel.platform.api.guards import Guards
from hyper_parallel.platform.api.layers import Layers
from hyper_parallel.platform.api.modules import Modules
from hyper_parallel.platform.api.native import Native
from hyper_parallel.platform.api.recompute import Recompute
from hyper_parallel.platform.api.tape import Tape
from hyper_parallel.platform.api.tensor import T
from hyper_parallel.platform.api.training_state import TrainingState


class Platform(DifferentiableCollectives[T], Protocol[T]):
    """The roles `ops`, `memory`, `autograd`, `comm`, `modules` and `device`, and the differentiable collectives."""

    @property
    def name(self) -> str:
        """For messages and records. Shared code never branches on it."""

    @property
    def modules(self) -> Modules[T]: ...

    @property
    def device(self) -> Device: ...

    @property
    def tape(self) -> Tape[T]: ...

    @property
    def recompute(self) -> Recompute[T]: ...

    @property
    def training_state(self) -> TrainingState[T]: ...

    @property
    def guards(self) -> Guards[T]: ...

    @property
    def layers(self) -> Layers[T]: ...

    @property
    def native(self) -> Native[T]: ...
