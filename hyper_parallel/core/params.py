"""Turns a parameter into a shard, and writes to one. A shard stays a native leaf, with its layout beside it."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

from hyper_parallel.dtensor.dtensor import DTensor
from hyper_parallel.dtensor.layout import Layout, layout_of, set_layout
from hyper_parallel.dtensor.mesh import DeviceMesh
from hyper_parallel.dtensor.parts import catch_up, from_first_rank, padded
from hyper_parallel.platform import Module, Shape, Tensor, get_platform, memory, modules

_OWNER = "_hyper_parallel_owner"
KEPT_EQUAL = "_hyper_parallel_kept_equal"  # on a whole parameter whose gradient someone reduces, or need not
# On a parameter that is several matrices, one below the other: how many, and whether their rows are a layer's inputs.
# Its module has the same by the parameter's name, since a copy of a parameter loses its attributes.
STACK = "_hyper_parallel_stack"
FEEDS_A_STAGE = "_hyper_parallel_feeds_a_stage"  # on the module of a pipeline stage: whether another follows


class ParamOwner(Protocol):
    """Looks after some shards, and must hear of what others do to them. `fully_shard` makes one for each unit."""

    acts_full: bool  # whether its shards go on acting as full tensors until the next forward
    shown: Sequence[Tensor]  # the whole weights that its modules now compute with
    lookups: int  # how often a module was asked for one of them

    @property
    def mesh(self) -> DeviceMesh: ...

    @property
    def device(self) -> str:
        """Where its shards belong."""

    def written(self) -> None: ...

    def lend(self, shard: Tensor) -> Tensor | None:
        """The gathered weight, if the user holds it for a block. What is written to it reaches the shards."""

    def edited(self, shard: Tensor, is_foreign: bool) -> None:
        """The user has changed this rank's part. If `is_foreign`, to values that were not computed from shards."""

    def replaced(self, shard: Tensor, was_deferred: bool) -> None:
        """A shard has new memory."""

    def before_step(self, check_sync: bool) -> None:
        """Raises if an optimizer must not step its shards now."""


OWNERS: weakref.WeakSet[ParamOwner] = weakref.WeakSet()


class HeldWeights(Protocol):
    """Weights that were gathered once. Until `release`, modules compute with them and start no collective."""

    @property
    def shards(self) -> Sequence[Tensor]:
        """The trainable parameters."""

    @property
    def weights(self) -> Sequence[Tensor]:
        """For each of `shards`, the leaf that stands in for it. Differentiate with respect to these."""

    def reduce(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Turn the gradients of `weights`, in any float dtype, into those of `shards`, with one reduction a unit.

        Where the framework keeps gradients on parameters, they are also accumulated there, as by a backward pass.
        """

    def release(self) -> None: ...


@runtime_checkable
class HoldsWeights(Protocol):
    def hold_weights(self) -> HeldWeights:
        """Gather the weights of this module and of all sharded modules below it."""


def owner_of(parameter: Tensor) -> ParamOwner | None:
    owner: ParamOwner | None = vars(parameter).get(_OWNER)
    return owner


def set_owner(parameter: Tensor, owner: ParamOwner) -> None:
    vars(parameter)[_OWNER] = owner
    OWNERS.add(owner)


def shard_parameter(
    parameter: Tensor,
    cut: Callable[[Layout], Layout],
    doing: str,
    *,
    source: int | None = 0,
    stored_shape: Shape | None = None,
    device: str | None = None,
) -> Tensor:
    """The leaf that holds this rank's part, padded to `stored_shape`. It may be the same object [leaf.optimizable].

    `cut` adds the new cuts to a layout. The values are those of their rank at index `source`, or with None its own.
    """
    before, stack = Layout(memory.shape_of(parameter)), vars(parameter).get(STACK)
    own, layout = cut(before), cut(layout_of(parameter) or before)
    shape = stored_shape or own.local_shape
    if memory.device_of(parameter) == "meta":
        data = memory.zeros(shape, memory.dtype_name(parameter), "meta")
    else:
        data = memory.alias(parameter)
        data = own.cut(data if source is None else from_first_rank(data, own, doing, source))
        if stored_shape or device not in (None, memory.device_of(data)):
            data = padded(data, shape, device or memory.device_of(data))
    shard = modules.reshaped_parameter(parameter, data)
    set_layout(shard, layout)
    if stack:
        vars(shard)[STACK] = stack
    return shard


def replace_parameter(module: Module, name: str, parameter: Tensor) -> None:
    modules.parameter_table(module)[name] = parameter
    if name in vars(module):
        vars(module)[name] = parameter


def write_part(parameter: Tensor, part: Tensor | None, device: str | None = None) -> None:
    """Write this rank's values, without padding. A deferred parameter gets its memory first.

    A caller that fills the memory itself passes None beforehand.
    """
    platform, owner = get_platform(), owner_of(parameter)
    catch_up(parameter)
    if is_deferred := memory.device_of(parameter) == "meta":
        device = owner.device if owner else device or platform.device.available()[0]
        data = memory.zeros(memory.shape_of(parameter), memory.dtype_name(parameter), device)
        modules.set_data(parameter, data)
    if part is not None and all(part.shape):
        memory.write(parameter, part)
    if owner:
        owner.written()
        if is_deferred:
            owner.replaced(parameter, was_deferred=True)


def load_value(parameter: Tensor, value: object) -> None:
    """Fill a parameter from a DTensor or a shard, or from a whole tensor that every rank has."""
    layout = layout_of(parameter) or Layout(memory.shape_of(parameter))
    if not (isinstance(value, DTensor) or memory.is_tensor(value)):
        raise ValueError(f"expected a tensor or a DTensor, not a {type(value).__name__}")
    if not isinstance(value, DTensor) and (held := layout_of(value)) and held.is_split:  # a copy of a shard
        value = DTensor(held.trim(memory.contiguous(value)), held)
    if tuple(value.shape) != layout.shape:
        raise ValueError(f"its shape is {layout.shape} in the model, but {tuple(value.shape)} in the state")
    if isinstance(value, DTensor):
        write_part(parameter, value.to_local() if value.layout == layout else layout.cut(value.full_tensor()))
    else:
        write_part(parameter, layout.cut(value))


@contextlib.contextmanager
def shadowed(slots: Sequence[tuple[Module, str]], values: Sequence[Any]) -> Iterator[None]:
    """A lookup finds these before the parameter table. fully_shard may have put its own there."""
    before = [vars(owner).get(key) for owner, key in slots]
    _shadow(slots, values)
    try:
        yield
    finally:
        _shadow(slots, before)


def _shadow(slots: Sequence[tuple[Module, str]], values: Sequence[Any]) -> None:
    for (owner, key), value in zip(slots, values):
        if value is None:
            vars(owner).pop(key, None)
        else:
            vars(owner)[key] = value
