"""The role that runs backward in pieces, for pipelines."""

from __future__ import annotations

from typing import Protocol

from hyper_parallel.platform.api.tensor import T


class Tape(Protocol[T]):
    pass
