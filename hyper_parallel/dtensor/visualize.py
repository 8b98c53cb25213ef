"""A text picture of which rank holds what."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from hyper_parallel.dtensor.dtensor import DTensor
from hyper_parallel.dtensor.layout import Layout, Split, layout_of
from hyper_parallel.dtensor.placements import Partial
from hyper_parallel.platform import Tensor, memory
from hyper_parallel.transport.arrays import Array

Box = tuple[tuple[int, int], ...]


def visualize_sharding(x: DTensor | Tensor) -> str:
    """A table of the blocks of a DTensor or a sharded parameter, and their ranks. All those ranks must call it."""
    if not isinstance(x, DTensor):
        if not memory.is_tensor(x):
            raise TypeError(f"visualize_sharding takes a DTensor or a parameter, not {type(x).__name__}.")
        if (layout := layout_of(x)) is None:
            return f"shape {tuple(x.shape)}, whole on every rank"
        x = DTensor(x, layout)
    holders, empty = _holders(x._layout)
    lines = [f"shape {x.shape}, {_describe(x)}", *_table(holders)]
    if empty:
        lines.append(f"nothing on {_ranks(empty)}")
    if any(isinstance(placement, Partial) for placement in x.placements):
        lines.append("Partial: the ranks hold terms of these blocks, not their values")
    return "\n".join(lines)


def _describe(x: DTensor) -> str:
    names = [(split.mesh.mesh_dim_names or (f"mesh dim {i}",))[0] for i, split in enumerate(x._layout.splits)]
    return ", ".join(f"{placement} over {name}" for placement, name in zip(x.placements, names))


def _holders(layout: Layout) -> tuple[dict[Box, list[int]], list[int]]:
    """The ranks that hold each block, and those that hold none. A rank knows its own block only, so they ask."""
    rows = np.array([[layout.splits[0].mesh.get_rank(), *[end for run in layout.box for end in (run.start, run.stop)]]])
    for split in layout.splits:
        rows = _gather_rows(rows.astype(np.int64), split)
    holders: dict[Box, list[int]] = {}
    for rank, *ends in sorted(rows.tolist()):
        holders.setdefault(tuple(zip(ends[::2], ends[1::2])), []).append(rank)
    empty = [box for box in holders if any(start == stop for start, stop in box)]
    return holders, sorted(rank for box in empty for rank in holders.pop(box))


def _gather_rows(rows: Array, split: Split) -> Array:
    group = split.mesh.get_group()
    shape = (group.size * len(rows), rows.shape[1])
    (gathered,) = group.all_gather([memory.from_numpy(rows, group.device_type)], [shape], "drawing a layout")()
    return memory.to_numpy(gathered)


def _table(holders: dict[Box, list[int]]) -> list[str]:
    """The last dimension runs across, and the others down."""
    if not holders:
        return []
    down, across = sorted({box[:-1] for box in holders}), sorted({box[-1:] for box in holders})
    cells = [["", *map(_label, across)]]
    cells += [[_label(row), *[_ranks(holders.get(row + column, [])) for column in across]] for row in down]
    widths = [max(map(len, column)) for column in zip(*cells)]
    rule = " " * widths[0] + " +" + "+".join("-" * (width + 2) for width in widths[1:]) + "+"
    lines = ["   ".join(cell.ljust(width) for cell, width in zip(cells[0], widths)).rstrip(), rule]
    for row in cells[1:]:
        lines += [" | ".join(cell.ljust(width) for cell, width in zip(row, widths)) + " |", rule]
    return lines


def _label(box: Box) -> str:
    return ", ".join(f"{start}:{stop}" for start, stop in box)


def _ranks(ranks: Sequence[int]) -> str:
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    return f"rank{'s' * (len(ranks) > 1)} {text}" if ranks else ""
