"""Follows the sum or the norm of a shard, which is that of the whole, to a sum over ranks that would multiply it.

Beside such a number goes its share: what a rank would hold if all parts were alike. Each operation on the number is
repeated on the share. If the ranks' shares then add up to the number, the program meant it as a rank's term.
"""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hyper_parallel.core.callers import is_mentioned
from hyper_parallel.core.shards.local import Kind, kind_of, may_write
from hyper_parallel.core.shards.marks import Joined, Part, mark_of, marked, unmark
from hyper_parallel.platform import Group, Tensor, autograd, guards, memory, ops
from hyper_parallel.platform.api.guards import Call, Caller
from hyper_parallel.platform.common.backend import Total
from hyper_parallel.platform.common.tree import tree_leaves
from hyper_parallel.transport.arrays import HALF_DTYPES

_SUMS = ("sum", "nansum", "reduce_sum", "count_nonzero", "dot", "vdot", "inner", "histc", "bincount")
_NORMS = ("norm", "linalg_norm", "linalg_vector_norm", "linalg_matrix_norm", "lp_norm", "_foreach_norm")
_EXPORTS = ("item", "tolist", "numpy", "asnumpy", "__array__", "__float__", "__int__")
_REARRANGING = ("stack", "hstack", "unsqueeze", "expand_dims", "squeeze", "unbind", "mean", *_SUMS, *_NORMS)
_COLLECTIVE = re.compile(r"all_?(reduce|gather)|reduce_?scatter|^reduce$", re.IGNORECASE)
_SUMS_OVER_RANKS = re.compile(r"all_?(reduce|gather)|^Partial$", re.IGNORECASE)
_LARGEST = 1 << 14  # beside a larger tensor, it is a factor
_WHOLE = "of a sharded tensor is already that of the whole, on every rank"


@dataclass(frozen=True, eq=False)
class _Total(Total):
    name: str
    share: Tensor
    ranks: frozenset[int]  # that hold the parts
    groups: tuple[Group, ...]  # that cut them. Empty if they are cut in several ways

    def term(self, tensor: Tensor, ranks: Collection[int], is_sum: bool) -> Tensor:
        if len(self.ranks.intersection(ranks)) < 2:
            return tensor
        is_known = is_sum and bool(self.groups) and self.ranks.issubset(ranks)
        outcome = (
            "If the value is nothing but a sum of such sums or squared norms, each rank brings its share. Otherwise it"
        )
        warnings.warn(
            f"`{self.name}` {_WHOLE}, and is now combined over the ranks again. {outcome if is_known else 'It'} counts "
            "for every rank, which is right only in an average. Leave it out of the collective.",
            stacklevel=2,
        )
        if not is_known:
            return tensor
        with guards.unguarded():
            value, count = _wide(memory.alias(tensor)), math.prod(group.size for group in self.groups)
            tolerance = 5e-2 if memory.dtype_name(tensor) in HALF_DTYPES else 1e-4
            excess, margin = value - _wide(self.share) * count, value * tolerance
            is_first = not any(group.index for group in self.groups)
            term = tensor / count if "float" in memory.dtype_name(tensor) else tensor * int(is_first)
            return ops.where(excess * excess > margin * margin, tensor, term)


def noted(call: Call, result: object, sources: Sequence[Part | Joined]) -> object:
    """Marks the result of an operation on wholes, if the ranks' own results would have added up to it."""
    name = call.within or call.name
    if call.caller is not Caller.USER or name not in (*_SUMS, *_NORMS, *_EXPORTS):
        return result
    if (order := 1 if name not in _NORMS else _order(call)) is None:
        return result
    tensors = tree_leaves(result)
    for index, source in enumerate(sources if call.name == "_foreach_norm" else sources[:1]):
        part = source if isinstance(source, Part) else next(part for part, _ in source.pieces if part)
        if not (groups := part.layout.cutting_groups):
            continue
        if name in _EXPORTS or index >= len(tensors) or math.prod(tensors[index].shape) > 1:
            _lose(name)
        elif mark_of(tensors[index]) is None:
            share = _wide(memory.alias(tensors[index])) * math.prod(group.size for group in groups) ** (-1 / order)
            ranks = frozenset(rank for group in groups for rank in group.ranks)
            marked(tensors[index], _Total(name, share, ranks, groups))
    return result


def warn_of_term(call: Call, source: Tensor, part: Part, result: Tensor) -> None:
    """For a number that was reduced from a plain tensor, which comes from a gradient as `grad ** 2` does."""
    is_reduced = math.prod(result.shape) == 1 < math.prod(memory.shape_of(source))
    if not (is_reduced and part.layout.cutting_groups and call.caller is Caller.USER and call.within is None):
        return
    if kind_of(call.name) in (Kind.WHOLE, Kind.PAIRED) and not is_mentioned(_SUMS_OVER_RANKS):
        warnings.warn(
            f"This `{call.name}` covers only this rank's part of a gradient, since arithmetic on a shard gives a plain "
            "tensor. Unless you combine it over the ranks, take a norm, or start from hyper_parallel.full_grad.",
            stacklevel=2,
        )


def followed(call: Call, tensors: Sequence[Tensor]) -> object:
    """An operation on totals and plain tensors."""
    totals = [mark for tensor in tensors if isinstance(mark := mark_of(tensor), _Total)]
    first, is_user = totals[0], call.caller is Caller.USER or call.name == "clone"
    if _COLLECTIVE.search(call.name):
        first.term(tensors[0], first.ranks, False)
    elif is_user and call.name in _EXPORTS:
        _lose(first.name)
    target = call.args[0] if may_write(call.name) and call.args and memory.is_tensor(call.args[0]) else None
    shares = _shares(call, tensors, target) if is_user and _is_followed(call, tensors, target, first) else []
    result = call.run()
    if target is not None and call.name != "requires_grad_":
        unmark(target)
    groups = first.groups if all(total.groups == first.groups for total in totals) else ()
    joint = replace(first, ranks=frozenset().union(*(total.ranks for total in totals)), groups=groups)
    for tensor, share in zip(tree_leaves(result if target is None else target), shares):
        if memory.dtype_name(tensor) != "bool":
            marked(tensor, replace(joint, share=share))
    return result


def _is_followed(call: Call, tensors: Sequence[Tensor], target: Tensor | None, total: _Total) -> bool:
    """Not into a parameter or a buffer, but into an accumulator."""
    if "out" in call.kwargs or any(math.prod(tensor.shape) > _LARGEST for tensor in tensors):
        return False
    if target is not None and mark_of(target) is None:
        return type(target) is type(total.share) and bool(re.search("add|setitem", call.name))
    return kind_of(call.name) not in (Kind.WHOLE, Kind.DRAW_LIKE, Kind.SHAPE) or call.name in _REARRANGING


def _shares(call: Call, tensors: Sequence[Tensor], target: Tensor | None) -> list[Tensor]:
    try:
        with autograd.no_grad():
            stand_ins = {id(tensor): _share_of(tensor) for tensor in tensors}
            result = call.run(lambda tensor: stand_ins[id(tensor)])
    except (RuntimeError, TypeError, ValueError, IndexError):  # a count has become a float, or the real call fails too
        return []
    return tree_leaves(result) if target is None else [stand_ins[id(target)]]


def _share_of(tensor: Tensor) -> Tensor:
    if not isinstance(mark := mark_of(tensor), _Total):
        return memory.copy(tensor)
    dtype = memory.dtype_name(tensor)
    return memory.copy(ops.cast(mark.share, dtype if "float" in dtype else "float32"))


def _lose(name: str) -> None:
    """A Python number or an array takes no mark, so all that is left to ask is whether the program sums over ranks."""
    if is_mentioned(_SUMS_OVER_RANKS):
        warnings.warn(f"`{name}` {_WHOLE}. If this program sums it over the ranks, drop that sum.", stacklevel=2)


def _order(call: Call) -> float | None:
    order: Any = call.args[1] if call.args[1:] else call.kwargs.get("p", call.kwargs.get("ord"))
    order = 2 if order in (None, "fro") else order
    return order if isinstance(order, (int, float)) and 0 < order < math.inf else None


def _wide(tensor: Tensor) -> Tensor:
    return ops.cast(tensor, "float32")
