"""The role that stops the framework's own tools from taking a shard for the whole."""

from __future__ import annotations

from typing import Protocol

from hyper_parallel.platform.api.tensor import T


class Guards(Protocol[T]):
    pass
