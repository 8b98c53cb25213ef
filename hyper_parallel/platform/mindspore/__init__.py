"""The MindSpore backend: primitives only, one file per role."""

from hyper_parallel.platform.mindspore.assembly import create

__all__ = ["create"]
