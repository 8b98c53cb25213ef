"""Plain classes whose instances are native modules, and the seeds that they start from."""

from __future__ import annotations

import functools
import hashlib
import itertools
import types
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from typing_extensions import Self

from hyper_parallel.platform import Shape, modules
from hyper_parallel.platform.api import Module
from hyper_parallel.platform.common.walk import join_names
from hyper_parallel.transport.arrays import Array

_unnamed = itertools.count()


@dataclass(frozen=True)
class Init:
    """How a layer starts. A parent hands each child `init / "its_name"`."""

    seed: int = 0
    name: str = ""
    std: float = 0.02
    dtype: str = "float32"

    @classmethod
    def unnamed(cls) -> Init:
        """For a layer that was given none: it differs from every other one in this process."""
        return cls(name=f"unnamed.{next(_unnamed)}")

    def __truediv__(self, name: str | int) -> Init:
        return replace(self, name=join_names(self.name, str(name)))

    def generator(self) -> np.random.Generator:
        digest = hashlib.sha256(f"{self.seed}/{self.name}".encode()).digest()
        return np.random.default_rng(int.from_bytes(digest, "little"))

    def normal(self, shape: Shape) -> Array:
        values = self.generator().standard_normal(shape, np.float32)
        values *= self.std
        return values


class Layer:
    """Subclass it, call `super().__init__()` and define `forward`. An instance is also an `nn.Module` or a `Cell`."""

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        base: Any = modules.base
        plain: type = cls
        layer: Self = base.__new__(cls if issubclass(cls, base) else _native_class(plain))
        return layer

    def __reduce_ex__(self, protocol: Any) -> Any:
        reduced = super().__reduce_ex__(protocol)
        plain = vars(type(self)).get("_plain_class")
        return (_blank, (plain,), *reduced[2:]) if plain else reduced  # pickle cannot import a combined class

    if TYPE_CHECKING:

        def __call__(self, *args: object, **kwargs: object) -> Any: ...
        def __getattr__(self, name: str) -> Any: ...


class LayerList(Layer):
    """Modules named by number. Given a mapping, it keeps those numbers, as a part of a longer list."""

    def __init__(self, layers: Iterable[Module] | Mapping[int, Module] = ()) -> None:
        super().__init__()
        for index, layer in layers.items() if isinstance(layers, Mapping) else enumerate(layers):
            self[index] = layer

    def __iter__(self) -> Iterator[Any]:
        return iter(self._by_number().values())

    def __len__(self) -> int:
        return len(self._by_number())

    def __getitem__(self, index: int) -> Any:
        layers = self._by_number()
        if index < 0:
            return list(layers.values())[index]
        if index not in layers:
            raise IndexError(f"There is no layer {index} here, only {list(layers)}.")
        return layers[index]

    def __setitem__(self, index: int, layer: Module) -> None:
        setattr(self, str(list(self._by_number())[index] if index < 0 else index), layer)

    def _by_number(self) -> dict[int, Module]:
        return dict(sorted((int(name), child) for name, child in modules.children(self)))


@functools.cache
def _native_class(plain: type) -> type:
    members = {"__module__": plain.__module__, "__qualname__": plain.__qualname__, "_plain_class": plain}
    if modules.forward_name != "forward":
        members[modules.forward_name] = _call_forward
    return types.new_class(plain.__name__, (plain, modules.base), exec_body=lambda body: body.update(members))


def _call_forward(self: Layer, *args: object, **kwargs: object) -> object:
    return self.forward(*args, **kwargs)


def _blank(plain: type[Layer]) -> Layer:
    return plain.__new__(plain)
