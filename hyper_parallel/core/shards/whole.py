"""Runs an operation on the wholes of its marked operands. All ranks must do so together."""

from __future__ import annotations

from functools import partial

import numpy as np

from hyper_parallel.core.shards.local import may_write
from hyper_parallel.core.shards.marks import Gathered, Joined, Part, mark_of, marked
from hyper_parallel.core.shards.sizes import in_the_whole
from hyper_parallel.platform import Tensor, autograd, memory
from hyper_parallel.platform.api.guards import Call
from hyper_parallel.platform.common.collectives import LinearMap
from hyper_parallel.platform.common.tree import tree_leaves


def run_on_wholes(call: Call) -> object:
    doing, writes = f"gathering a sharded tensor for `{call.name}`, which all ranks must call", may_write(call.name)
    copies: dict[Gathered, int] = {}
    stand_ins: dict[int, Tensor] = {}
    originals: dict[int, Tensor] = {}
    for tensor in tree_leaves((call.args, call.kwargs)):
        mark = mark_of(tensor)
        if isinstance(mark, Gathered):
            mark.refresh(doing, always=writes and not copies)
            copies[mark] = memory.version(mark.values)
        elif isinstance(mark, Joined) or (isinstance(mark, Part) and not mark.is_plain):
            copy = Gathered(tensor, mark, doing)
            copy.values = memory.copy(copy.values) if writes else copy.values  # MindSpore assigns to no view
            stand_ins[id(tensor)] = stand_in = _stand_in(copy, writes)
            copies[copy], originals[id(stand_in)] = memory.version(copy.values), tensor
    call.args, call.kwargs = list(map(in_the_whole, call.args)), {k: in_the_whole(v) for k, v in call.kwargs.items()}
    try:
        result = call.run(lambda tensor: stand_ins.get(id(tensor), tensor))
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        shapes = ", ".join(str(copy.mark.shape) for copy in copies)
        note = f"`{call.name}` takes a sharded tensor as its whole, {shapes}, while `shape` is that of this rank's part"
        error.args = (f"{error} ({note}.)",)
        raise
    target = next(iter(tree_leaves((call.args, call.kwargs))), None) if writes else None
    for copy, version in copies.items():
        is_target = target is not None and (copy.source is target or mark_of(target) is copy)
        if is_target or memory.version(copy.values) != version:
            if memory.shape_of(copy.values) != copy.mark.shape:
                raise RuntimeError(f"`{call.name}` would change the shape of a sharded tensor. Shard it afterwards.")
            copy.write_back(doing)
    return originals[id(result)] if id(result) in originals else _watched(result, list(copies))


def _stand_in(copy: Gathered, writes: bool) -> Tensor:
    if writes or not (autograd.is_recording() and autograd.requires_grad(copy.source)):
        return copy.values
    assert isinstance(copy.mark, (Part, Joined))
    return LinearMap(lambda _: copy.values, partial(_gradient, copy.source, copy.mark))(copy.source)


def _gradient(source: Tensor, mark: Part | Joined, grad: Tensor) -> Tensor:
    """That of the mean of the ranks' losses. Where they have the same loss, so is its gradient."""
    grad = memory.contiguous(grad)
    part = mark if isinstance(mark, Part) else next(part for part, _ in mark.pieces if part)
    for group in part.layout.cutting_groups:
        total = group.all_reduce([memory.copy(grad, group.device_type)], "reducing the gradient of a whole")()[0]
        grad = total / group.size
    return mark.own(source, grad)


def _watched(result: object, copies: list[Gathered]) -> object:
    if isinstance(result, np.ndarray):
        result.flags.writeable = False  # a write would not reach the shards
    by_storage = {memory.storage_key(copy.values): copy for copy in copies}
    for tensor in result if isinstance(result, (tuple, list)) else [result]:
        if memory.is_tensor(tensor) and (key := memory.storage_key(tensor)) and key in by_storage:
            copy = by_storage[key]
            if tensor is copy.values:  # it must not keep its own mark alive
                copy.values = memory.alias(tensor)
            marked(tensor, copy)
    return result
