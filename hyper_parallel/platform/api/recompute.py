"""The role that runs a forward again in backward."""

from __future__ import annotations

from typing import Protocol

from hyper_parallel.platform.api.tensor import T


class Recompute(Protocol[T]):
    pass
