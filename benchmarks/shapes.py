"""The sizes of Llama that the benchmarks share."""

from typing import NamedTuple


class Shape(NamedTuple):
    width: int
    layers: int
    batch: int  # per rank
    length: int
    vocabulary: int = 1024
    head_width: int = 32

    @property
    def inner_width(self) -> int:
        """8/3 of the width, rounded up to a multiple of 32."""
        return 32 * -(-self.width // 12)


SHAPES = {
    "tiny": Shape(64, 16, 1, 32),  # bound by overhead
    "comm": Shape(512, 6, 1, 32),  # by communication
    "compute": Shape(256, 4, 4, 256),  # by computation
}
