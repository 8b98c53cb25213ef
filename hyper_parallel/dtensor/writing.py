"""Tells sharded modules that a loader is about to write a parameter. It lies here so that neither imports the other."""

from __future__ import annotations

from collections.abc import Callable

from hyper_parallel.platform.api import Tensor

# Each is called with every parameter. It gives a deferred one of its own memory, and drops what it has cached of it.
BEFORE_WRITE: list[Callable[[Tensor], None]] = []
