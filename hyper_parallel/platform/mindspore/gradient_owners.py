"""Finds out whose gradients a tool was given. MindSpore's are plain tensors that nothing stores.

They are known if they are the very tensors that were returned, or have the shapes of whole lists of those, in order,
as after scaling or adding them.
"""

from __future__ import annotations

import math
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from mindspore import Tensor

from hyper_parallel.platform.api import Shape
from hyper_parallel.platform.common.backend import HELD
from hyper_parallel.platform.mindspore import private
from hyper_parallel.platform.mindspore.memory import MindSporeMemory
from hyper_parallel.platform.mindspore.shards import Shard

_MEMORY = MindSporeMemory()
_OWNER = "_hyper_parallel_gradient_of"
_MOST_LISTS = 32
# Lists of parameters, by their shapes and whether other ranks have a share in any. The latest is last.
_lists: dict[tuple[tuple[Shape, ...], bool], list[_Owner]] = {}


class _Owner(weakref.ref[Tensor]):
    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()


def expect_gradients(parameters: Sequence[Tensor]) -> None:
    if parameters:
        key = tuple(map(_MEMORY.shape_of, parameters)), any(map(Shard.layouts.is_spread, parameters))
        _lists.pop(key, None)
        _lists[key] = list(map(_Owner, parameters))
    if len(_lists) > _MOST_LISTS:
        del _lists[next(iter(_lists))]


def note_gradients(native: Callable[..., Any], function: object, op: object, weights: Any, *args: object) -> object:
    result, parameters = native(function, op, weights, *args), flat(weights)
    expect_gradients(parameters)
    for parameter, grad in zip(parameters[::-1], flat(result)[::-1]):  # those of the inputs come first
        vars(grad)[_OWNER] = _Owner(parameter)
    return result


def note_held_gradients(parameters: Sequence[Tensor]) -> None:
    """Those that a pipeline will hand out."""
    for parameter in parameters:
        if (grad := vars(parameter).get(HELD)) is not None:
            vars(grad)[_OWNER] = _Owner(parameter)


def flat(value: object) -> list[Tensor]:
    if isinstance(value, (tuple, list)):
        return [tensor for item in value for tensor in flat(item)]
    return [value] if isinstance(value, Tensor) else []


def parameters_of(grads: object, tool: str) -> list[Tensor]:
    """Empty unless other ranks have a share in some of them. A clone of a shard, such as a running sum, is its own."""
    tensors = flat(grads)
    found = [grad if isinstance(grad, Shard) else (vars(grad).get(_OWNER) or type(None))() for grad in tensors]
    parameters = [parameter for parameter in found if parameter is not None]
    if len(parameters) < len(tensors):
        parameters = _by_shapes(tuple(map(_MEMORY.shape_of, tensors)), tool)
    return parameters if any(map(Shard.layouts.is_spread, parameters)) else []


def _by_shapes(shapes: tuple[Shape, ...], tool: str) -> list[Tensor]:
    alive = {key: [p for owner in owners if (p := owner()) is not None] for key, owners in _lists.items()}
    alive = {key: own for key, own in alive.items() if len(own) == len(key[0])}
    found: list[Tensor] = []
    while len(found) < len(shapes):
        fitting = [key for key in alive if shapes[len(found) :][: len(key[0])] == key[0]]
        longest = [key for key in fitting if len(key[0]) == max(len(listed) for listed, _ in fitting)]
        if len(longest) != 1:
            break
        found += alive[longest[0]]
    else:
        return found
    of_shards = {shape for listed, is_spread in alive if is_spread for shape in listed}
    of_shards |= {(math.prod(shape),) for shape in of_shards}  # flattened, or all of them joined
    of_shards |= {(sum(map(math.prod, listed)),) for listed, is_spread in alive if is_spread}
    if of_shards.issuperset(shapes) and not private.is_recording():  # in a forward, it is an activation
        warnings.warn(
            f"{tool} cannot tell whether these are gradients of shards, and answers for this rank alone. If they are, "
            "give it all of them in their order, or use hyper_parallel.clip_grad_norm_ and hyper_parallel.all_finite.",
            stacklevel=5,
        )
    return []
