"""Optimizers, clipping and loss scaling that do the same maths on both frameworks."""

from hyper_parallel.optim.adamw import AdamW
from hyper_parallel.optim.muon import Muon

__all__ = ["AdamW", "Muon"]
