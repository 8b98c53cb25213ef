"""The local operations whose result is a shard again. Each returns None where it has to act on the whole."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hyper_parallel.core.shards.local import Kind
from hyper_parallel.core.shards.marks import Joined, Part, is_strong, mark_of, marked
from hyper_parallel.platform import Shape, Tensor, memory
from hyper_parallel.platform.api.guards import Call
from hyper_parallel.platform.common.tree import tree_leaves, tree_map


def like_first(call: Call, result: object, shape: Shape | None = None) -> object:
    """Marks a copy, an alias or a reshaped form of the first argument."""
    source = call.args[0] if call.args else None
    if not (memory.is_tensor(result) and memory.is_tensor(source)) or result is source:
        return result
    mark = mark_of(source)
    if isinstance(mark, Part):
        is_alias = memory.storage_key(result) == memory.storage_key(source) and not mark.is_plain
        mark = replace(mark, home=mark.parameter(source) if is_alias else None, shape=shape or mark.shape)
    return marked(result, mark) if isinstance(mark, (Part, Joined)) else result


def _reshaped(call: Call, source: Tensor, mark: Part | Joined) -> object:
    """Sizes that were read from `shape` are local. The result is a shard if the rows are kept, or it is flat."""
    try:
        result: Any = call.run()
    except (RuntimeError, ValueError):
        return None
    own, shape = memory.shape_of(source), memory.shape_of(result)
    if source is not call.args[0] or shape == own:
        return like_first(call, result)
    if isinstance(mark, Part) and len(shape) == 1:
        return like_first(call, result, (math.prod(mark.shape),))
    if isinstance(mark, Part) and mark.shape and shape[:1] == own[:1] and own[1:] == mark.shape[1:]:
        return like_first(call, result, (mark.shape[0], *shape[1:]))
    sizes = [size for arg in call.args[1:] for size in (arg if isinstance(arg, (tuple, list)) else [arg])]
    is_explicit = bool(sizes) and all(isinstance(size, int) and size >= 0 for size in sizes)
    return result if is_explicit and math.prod(own) != math.prod(mark.shape) else None


def _joined(call: Call, source: Tensor, mark: Part | Joined) -> object:
    """Flat shards stay local, because their lengths, which take them apart again, are."""
    pieces = call.args[0] if call.args else None
    if not isinstance(pieces, (list, tuple)) or "out" in call.kwargs:
        return None
    parts = [mark_of(piece) if is_strong(piece) else None for piece in pieces]
    if any(len(memory.shape_of(piece)) != 1 or isinstance(part, Joined) for piece, part in zip(pieces, parts)):
        return None
    own = [replace(part, home=None) if isinstance(part, Part) else None for part in parts]
    result: Any = call.run()
    return marked(result, Joined(tuple(zip(own, (memory.shape_of(piece)[0] for piece in pieces)))))


def _selected(call: Call, source: Tensor, mark: Part | Joined) -> object:
    """Just the pieces that were joined."""
    if not isinstance(mark, Joined):
        return None
    starts = itertools.accumulate((length for _, length in mark.pieces), initial=0)
    places = {(start, length): part for start, (part, length) in zip(starts, mark.pieces)}
    counted = memory.arange(0, memory.shape_of(source)[0], "cpu")
    try:
        runs = map(memory.to_numpy, tree_leaves(call.run(lambda tensor: counted if tensor is source else tensor)))
    except (RuntimeError, ValueError, IndexError):
        return None
    keys = [(int(r[0]), r.size) if r.ndim == 1 and r.size and r[-1] - r[0] == r.size - 1 else None for r in runs]
    parts = [places[key] for key in keys if key in places]
    if len(parts) != len(keys):
        return None
    return tree_map(lambda piece: marked(piece, part) if (part := parts.pop(0)) else piece, call.run())


def _drawn(call: Call, source: Tensor, mark: Part | Joined) -> object:
    """Equally seeded ranks would draw the same rows."""
    blank = memory.zeros(mark.shape, memory.dtype_name(source), memory.device_of(source))
    drawn: Any = call.run(lambda tensor: blank if tensor is source else tensor)
    return mark.own(source, drawn)


REARRANGING: dict[Kind, Callable[[Call, Tensor, Part | Joined], object]] = {
    Kind.RESHAPE: _reshaped,
    Kind.JOIN: _joined,
    Kind.SELECT: _selected,
    Kind.DRAW_LIKE: _drawn,
}
