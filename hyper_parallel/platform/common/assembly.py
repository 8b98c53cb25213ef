"""A Platform put together from its roles."""

from __future__ import annotations

from dataclasses import dataclass

from hyper_parallel.platform.api import (
    Autograd,
    Comm,
    Device,
    Guards,
    Layers,
    Memory,
    Modules,
    Native,
    Ops,
    Recompute,
    T,
    Tape,
    TrainingState,
)
from hyper_parallel.platform.api.collectives import DifferentiableCollectives


@dataclass(eq=False, repr=False)
class Roles(DifferentiableCollectives[T]):
    name: str
    modules: Modules[T]
    device: Device
    ops: Ops[T]
    memory: Memory[T]
    autograd: Autograd[T]
    comm: Comm[T]
    tape: Tape[T]
    recompute: Recompute[T]
    training_state: TrainingState[T]
    guards: Guards[T]
    layers: Layers[T]
    native: Native[T]

    def __repr__(self) -> str:
        return f"<Platform {self.name}>"
