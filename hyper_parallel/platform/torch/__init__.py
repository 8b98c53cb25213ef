"""The Torch backend: primitives only, one file per role."""

from hyper_parallel.platform.torch.assembly import create

__all__ = ["create"]
