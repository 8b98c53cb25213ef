"""Decides what an operation of the framework's means for a marked tensor.

It stays on this rank's part if `local.py` lists it and its other operands are not whole. Otherwise it runs on a
gathered copy, on all ranks, and what it writes there goes back to the shards.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence

from hyper_parallel.core.params import owner_of
from hyper_parallel.core.shards.local import Kind, kind_of, may_write
from hyper_parallel.core.shards.marks import Gathered, Joined, Part, gradient_mark, is_strong, mark_of, marked
from hyper_parallel.core.shards.misreadings import note_length, note_shape, warn_of_draws, warn_of_row
from hyper_parallel.core.shards.rearranging import REARRANGING, like_first
from hyper_parallel.core.shards.sizes import paired
from hyper_parallel.core.shards.totals import followed, noted, warn_of_term
from hyper_parallel.core.shards.whole import run_on_wholes
from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.dtensor.parts import catch_up
from hyper_parallel.platform import Tensor, memory, modules
from hyper_parallel.platform.api.guards import Call, Caller
from hyper_parallel.platform.common.backend import Total
from hyper_parallel.platform.common.tree import tree_leaves

_Marks = list[tuple[Tensor, Part | Joined]]
IN_PLAN = "_hyper_parallel_in_plan"  # on each module below one that a plan was applied to
_ALIASES = ("data", "detach")


class ShardShapeError(RuntimeError, ValueError):
    """Values that fit neither a shard nor its whole."""


def dispatch(call: Call) -> object:
    kind = kind_of(call.name)
    if call.caller is Caller.SAVER and any(map(is_strong, tree_leaves(call.args))):
        raise TypeError("This would store one rank's shard as the whole. Save hyper_parallel.full_state_dict(model).")
    if call.name == "register_hook" and call.caller is Caller.USER and call.args[1:]:
        call.args = call.args[0], _on_marked_gradient(*call.args)
    if kind is Kind.ABOUT or (kind is Kind.ELEMENTWISE and _scales_gradients(call)):
        return call.run()
    tensors = tree_leaves((call.args, call.kwargs))
    marks = [(tensor, mark) for tensor in tensors if isinstance(mark := mark_of(tensor), (Part, Joined))]
    if not (marks or _has_view(tensors)) and any(isinstance(mark_of(tensor), Total) for tensor in tensors):
        return followed(call, tensors)
    strong = [(tensor, mark) for tensor, mark in marks if not (isinstance(mark, Part) and mark.is_plain)]
    as_whole = any(isinstance(mark, Part) and mark.acts_whole(tensor) for tensor, mark in strong)
    if not as_whole and _is_meant_locally(call, strong):
        return call.run()
    # A function that is made of others, as `ops.norm` is of `square` and `sum`, must not start on the part.
    is_step_of_whole = call.within is not None and kind_of(call.within) is Kind.WHOLE
    as_whole = bool(strong) and (as_whole or is_step_of_whole or call.caller is Caller.INITIALIZER)
    if kind is Kind.SHAPE:
        return _of_whole_shape(call, strong) if as_whole else _of_own_shape(call, strong)
    if call.name in ("data_", "set_data", "assign_value") and strong and strong[0][0] is call.args[0]:
        return _assigned(call, *strong[0], as_whole)
    if call.name not in _ALIASES and (as_whole or (may_write(call.name) and _has_view(tensors))):
        return _on_wholes(call, strong)
    for tensor, mark in strong:
        catch_up(mark.parameter(tensor) if isinstance(mark, Part) else tensor)
    if kind is Kind.COPY and marks:
        return like_first(call, call.run())
    if not strong:
        return run_on_wholes(call) if _has_view(tensors) else _of_gradients(call, kind, call.run(), marks)
    if _is_elementwise(kind, call, tensors, strong):
        warn_of_draws(call.name, strong[0][0], tensors, strong[0][1].shape)
        return _of_gradients(call, kind, _elementwise(kind, call, strong), marks)
    if call.name in ("__getitem__", "__setitem__") and strong[0][0] is call.args[0]:
        warn_of_row(call.args[0], call.args[1], strong[0][1].shape)
    rearranged = REARRANGING[kind](call, *strong[0]) if kind in REARRANGING else None
    return _on_wholes(call, strong) if rearranged is None else rearranged


def _on_wholes(call: Call, marks: _Marks) -> object:
    return noted(call, run_on_wholes(call), [mark for _, mark in marks])


def _on_marked_gradient(parameter: Tensor, hook: Callable[[Tensor], Tensor | None]) -> Callable[..., object]:
    """The hook's gradient acts as the whole too, and it may return one."""
    part = gradient_mark(parameter) if is_strong(parameter) and layout_of(parameter) else None

    def run(grad: Tensor | None) -> Tensor | None:
        if grad is None or part is None:
            return None
        if memory.shape_of(grad) != part.stored:  # fully_shard has taken the hook since, and gives it the whole
            return hook(grad)
        own = marked(memory.copy(grad), part)
        result = own if (changed := hook(own)) is None else changed
        return part.own(grad, result) if memory.shape_of(result) != part.stored else memory.alias(result)

    return hook if part is None else run


def _scales_gradients(call: Call) -> bool:
    """A short cut for clipping, which comes at every step."""
    if len(call.args) != 2 or call.kwargs or not may_write(call.name):
        return False
    targets, factor = call.args
    marks = map(mark_of, targets if isinstance(targets, (list, tuple)) else [targets])
    is_number = isinstance(factor, float) or (memory.is_tensor(factor) and not (factor.ndim or mark_of(factor)))
    return is_number and all(type(mark) is Part and mark.is_gradient for mark in marks)


def _is_meant_locally(call: Call, marks: _Marks) -> bool:
    """Our own code knows what a shard is, and the modules of a plan compute with theirs."""
    if call.caller is Caller.AWARE:
        return True
    are_computed_with = all(isinstance(mark, Part) and not mark.is_gathered_to_compute for _, mark in marks)
    return bool(marks) and are_computed_with and call.is_in_module(IN_PLAN)


def _has_view(tensors: Sequence[Tensor]) -> bool:
    return any(isinstance(mark_of(tensor), Gathered) for tensor in tensors)


def _is_plain(tensor: Tensor) -> bool:
    return isinstance(mark_of(tensor), Total | None)


def _of_whole_shape(call: Call, marks: _Marks) -> object:
    shapes = {id(tensor): mark.shape for tensor, mark in marks}
    return call.run(lambda t: memory.zeros(shapes[id(t)], memory.dtype_name(t), "meta") if id(t) in shapes else t)


def _of_own_shape(call: Call, marks: _Marks) -> object:
    own = call.run()
    if marks and call.name == "__len__" and call.within is None:
        note_length(marks[0][0])
    if not marks or call.name not in ("shape", "size"):
        return own
    if call.within is None:
        note_shape(marks[0][0])
    return paired(own, _of_whole_shape(call, marks))


def _is_elementwise(kind: Kind, call: Call, tensors: Sequence[Tensor], marks: _Marks) -> bool:
    (first, mark), shape_of = marks[0], memory.shape_of
    if kind in (Kind.PAIRED, Kind.SELECT):
        if call.name == "__setitem__" and _is_overflow(call, mark):
            return True
        if call.name == "__setitem__" and _is_assigned_its_own_shape(call, first, mark):
            return True
        beside = [t for t in tensors if shape_of(t) == shape_of(first) != mark.shape and not is_strong(t)]
        if call.name in ("__getitem__", "__setitem__"):
            return any(t is call.args[1] and memory.dtype_name(t) == "bool" for t in beside)
        are_alike = call.name in ("max", "min") or call.name.startswith("_foreach")
        if kind is Kind.SELECT or not (beside or (are_alike and len(tensors) > 1)):
            return False
    elif kind not in (Kind.ELEMENTWISE, Kind.OVERWRITE) or (
        call.name == "where" and not (call.args[1:] or call.kwargs)
    ):
        return False
    if call.name.startswith("_foreach"):
        return all(map(_fit, zip(*(arg for arg in call.args if isinstance(arg, (list, tuple))))))
    return _fit(tensors)


def _is_assigned_its_own_shape(call: Call, shard: Tensor, mark: Part | Joined) -> bool:
    """As in `p[:] = p * 2`, or `buffer[at : at + p.numel()] = p.view(-1)`."""
    (target, index, value), own = call.args, memory.shape_of(shard)
    if not memory.is_tensor(value) or memory.shape_of(value) != own or own == mark.shape:
        return False
    if target is shard:
        return index is Ellipsis or (isinstance(index, slice) and index == slice(None))
    return value is shard and memory.shape_of(target[index]) == own


def _is_overflow(call: Call, mark: Part | Joined) -> bool:
    """Wherever it is written, it voids the step. So one rank may do that alone, at an index into its part."""
    target, index, value = call.args
    if not (isinstance(mark, Part) and mark.is_gradient and isinstance(value, float)) or math.isfinite(value):
        return False
    with contextlib.suppress(IndexError):
        return target[index] is not None
    return False


def _fit(operands: Sequence[object]) -> bool:
    """Whether they all broadcast against this rank's part, and all parts are of the same place."""
    tensors = [operand for operand in operands if memory.is_tensor(operand)]
    marks = [(t, mark) for t in tensors if is_strong(t) and isinstance(mark := mark_of(t), (Part, Joined))]
    if not marks:
        return True
    if len({(m.shape, isinstance(m, Part) and str(m.layout.box)) for _, m in marks}) > 1:
        return False
    own, whole = memory.shape_of(marks[0][0]), marks[0][1].shape
    return not any(
        size == of_whole != of_part and size > 1
        for tensor in tensors
        for size, of_part, of_whole in zip(memory.shape_of(tensor)[::-1], own[::-1], whole[::-1])
    )


def _elementwise(kind: Kind, call: Call, marks: _Marks) -> object:
    result = call.run()
    target, mark = marks[0]
    if may_write(call.name) and call.args and call.args[0] is target and isinstance(mark, Part):
        source = call.args[1] if call.args[1:] else None
        is_foreign = kind is Kind.OVERWRITE and memory.is_tensor(source) and _is_plain(source)
        if owner := owner_of(parameter := mark.parameter(target)):
            owner.edited(parameter, is_foreign)
    return result


def _of_gradients(call: Call, kind: Kind, result: object, marks: _Marks) -> object:
    """What is computed from a gradient on the way to a norm."""
    is_new = kind in (Kind.ELEMENTWISE, Kind.RESHAPE) and not (may_write(call.name) or "out" in call.kwargs)
    if marks and memory.is_tensor(result) and mark_of(result) is None:
        source, mark = marks[0]
        if not (isinstance(mark, Part) and mark.is_gradient):
            return result
        if not is_new:
            warn_of_term(call, source, mark, result)
        elif math.prod(memory.shape_of(result)) == math.prod(memory.shape_of(source)):
            marked(result, mark.plain)
    return result


def _assigned(call: Call, target: Tensor, mark: Part | Joined, as_whole: bool) -> object:
    """`data = ` and `set_data`."""
    value, own = call.args[1], memory.shape_of(target)
    if not memory.is_tensor(value):
        return call.run()
    shape, is_shard = memory.shape_of(value), is_strong(value)
    is_meant_whole = as_whole and (own == mark.shape or call.name == "data_")
    is_local = is_shard or not math.prod(shape) or (shape == own and not is_meant_whole)
    if is_local and (memory.device_of(target) != "meta" or call.name == "data_"):
        return _elementwise(Kind.OVERWRITE, call, [(target, mark)])
    if shape != mark.shape:
        raise ShardShapeError(
            f"A sharded parameter of shape {mark.shape} was given data of shape {shape}, which it cannot take. Resize "
            "it, as resize_token_embeddings does, before it is sharded."
        )
    if call.name == "data_" and memory.dtype_name(value) != memory.dtype_name(target):
        modules.set_data(target, memory.zeros(own, memory.dtype_name(value), memory.device_of(target)))
    mark.write(target, value, "writing a whole value to a sharded parameter, which all ranks must do")
    return target
