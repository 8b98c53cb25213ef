"""Names a group's ranks in a few bytes. Were each member to list them, rank 0 would read the square of their number."""

from __future__ import annotations

from functools import lru_cache


@lru_cache(maxsize=4)
def everyone(size: int) -> tuple[int, ...]:
    return tuple(range(size))


@lru_cache(maxsize=1024)
def pack(ranks: tuple[int, ...]) -> str:
    """A slice of a mesh is a first rank with a count and a stride for each axis, as in "3 4*64 8*1"."""
    axes = []
    while len(ranks) > 1:
        stride = ranks[1] - ranks[0]
        count = next((at for at, rank in enumerate(ranks) if rank != ranks[0] + at * stride), len(ranks))
        if _repeat(ranks[::count], count, stride) != ranks:
            break
        axes.append(f"{count}*{stride}")
        ranks = ranks[::count]
    return " ".join([",".join(map(str, ranks)), *reversed(axes)])


def unpack(text: str) -> tuple[int, ...]:
    firsts, *axes = text.split(" ")
    ranks = tuple(map(int, firsts.split(","))) if firsts else ()
    for axis in axes:
        count, stride = axis.split("*")
        ranks = _repeat(ranks, int(count), int(stride))
    return ranks


def _repeat(firsts: tuple[int, ...], count: int, stride: int) -> tuple[int, ...]:
    return tuple(first + at * stride for first in firsts for at in range(count))
