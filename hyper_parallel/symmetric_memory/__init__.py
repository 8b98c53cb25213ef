"""Tensors that the ranks of a host allocate together, and then read and write without each other's help."""

from hyper_parallel.symmetric_memory.allocation import signals, zeros
from hyper_parallel.symmetric_memory.buffer import Signals, SymmetricBuffer

__all__ = ["Signals", "SymmetricBuffer", "signals", "zeros"]
