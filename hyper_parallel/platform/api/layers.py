"""The role that recognises the framework's own layers."""

from __future__ import annotations

from typing import Protocol

from hyper_parallel.platform.api.tensor import T


class Layers(Protocol[T]):
    pass
