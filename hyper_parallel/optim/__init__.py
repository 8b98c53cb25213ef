"""Optimizers, clipping and loss scaling that do the same maths on both frameworks."""

from hyper_parallel.optim.adamw import AdamW

__all__ = ["AdamW"]
