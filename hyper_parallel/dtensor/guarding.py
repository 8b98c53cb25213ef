"""Lets styles ask for the guards that `fully_shard` puts on modules. It lies here so that neither imports the other."""

from __future__ import annotations

from collections.abc import Callable

from hyper_parallel.platform.api import Module

# Each is called with a module in which a style has laid parameters out.
AFTER_SPLIT: list[Callable[[Module], None]] = []


def guard_split(root: Module) -> None:
    for guard in AFTER_SPLIT:
        guard(root)
