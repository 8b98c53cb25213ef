"""Tensors that the ranks of a host allocate together, and then read and write without each other's help."""

from hyper_parallel.symmetric_memory.buffer import Signals, SymmetricBuffer, signals, zeros

__all__ = ["Signals", "SymmetricBuffer", "signals", "zeros"]
