"""Random values that depend on a seed and a name, and not on the backend, the layout or the order of building."""

from __future__ import annotations

import hashlib
import itertools
from dataclasses import dataclass, replace

import numpy as np

from hyper_parallel.platform.api import Shape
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
