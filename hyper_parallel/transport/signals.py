"""The values of a rank's signals."""

from __future__ import annotations

LOWEST, HIGHEST = -(2**63), 2**63 - 1


class SignalValues:
    """64-bit integers, all zero at first."""

    def __init__(self, count: int) -> None:
        self.values = [0] * count

    def change(self, index: int, value: int, add: bool) -> None:
        self.values[index] = (self.values[index] + value - LOWEST) % 2**64 + LOWEST if add else value
