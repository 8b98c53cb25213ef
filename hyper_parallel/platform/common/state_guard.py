"""Sends a module's state dict through a keeper. Both frameworks build theirs with the same two methods."""

from __future__ import annotations

from typing import Any

from hyper_parallel.platform.api import Module, T
from hyper_parallel.platform.api.guards import Keeper


def guard_state(module: Module, keeper: Keeper[T], save_method: str, load_method: str) -> None:
    native_save, native_load = getattr(module, save_method), getattr(module, load_method)

    def save(destination: dict[str, object], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: keeper.state(name) for name in keeper.parameters()})
        with keeper.hidden():
            native_save(destination, prefix, keep_vars)

    def load(state: dict[str, object], prefix: str, metadata: Any, strict: bool, *reports: list[str]) -> None:
        missing, unexpected, errors = reports
        # The framework goes first, because its hooks may rename keys. It takes ours for unexpected.
        with keeper.hidden():
            native_load(state, prefix, metadata, strict, *reports)
        for name in keeper.parameters():
            key = prefix + name
            if key in unexpected:
                unexpected.remove(key)
            if key not in state:
                missing += [key] if strict else []
                continue
            try:
                keeper.load(name, state[key])
            except ValueError as error:
                errors.append(f"Cannot load '{key}': {error}.")

    vars(module).update({save_method: save, load_method: load})
