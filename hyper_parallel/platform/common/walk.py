"""Walks over a module tree, the same way on both frameworks."""

from __future__ import annotations

from collections.abc import Iterator

from hyper_parallel.platform.api import Module, Modules, T


def named_modules(modules: Modules[T], root: Module, *, repeats: bool = False) -> Iterator[tuple[str, Module]]:
    """`root` as "" and all below it, parents first. With `repeats`, a shared module comes under each of its names."""
    seen: set[int] = set()
    stack = [("", root)]
    while stack:
        name, module = stack.pop()
        if repeats or id(module) not in seen:
            seen.add(id(module))
            yield name, module
            stack += reversed([(join_names(name, key), child) for key, child in modules.children(module)])


def named_parameters(modules: Modules[T], root: Module, *, repeats: bool = False) -> Iterator[tuple[str, T]]:
    """With `repeats`, a tied parameter comes under each of its names."""
    seen: set[int] = set()
    for prefix, module in named_modules(modules, root, repeats=repeats):
        for key, parameter in modules.parameter_table(module).items():
            if parameter is not None and (repeats or id(parameter) not in seen):
                seen.add(id(parameter))
                yield join_names(prefix, key), parameter


def join_names(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name
