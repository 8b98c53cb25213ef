"""The role that reads and restores the state of native optimizers and random generators."""

from __future__ import annotations

from typing import Protocol

from hyper_parallel.platform.api.tensor import T


class TrainingState(Protocol[T]):
    pass
