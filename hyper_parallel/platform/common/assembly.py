"""What a backend's Platform inherits: the differentiable collectives, and the earlier names of some members."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

from hyper_parallel.platform import start_world
from hyper_parallel.platform.api import (
    Autograd,
    Device,
    Group,
    Guards,
    Link,
    Modules,
    Ops,
    Platform,
    SavingNode,
    T,
    Tensor,
    TrainingState,
)
from hyper_parallel.platform.api.memory import Memory
from hyper_parallel.platform.common import collectives
from hyper_parallel.platform.common.backend import term_of
from hyper_parallel.platform.common.collectives import LinearMap, chunk_ranges, ranges_of, reordered, scaled
from hyper_parallel.platform.common.comm import RoutedComm, as_group
from hyper_parallel.transport.world import World

_Map = Callable[[Tensor], Tensor]
_SCATTERING = "reduce-scattering a tensor"


class BasePlatform(Platform[T]):
    # Plain attributes, in place of the protocol's properties.
    ops = memory = autograd = modules = comm = device = guards = training_state = cast(Any, None)
    tape = recompute = layers = native = SimpleNamespace()

    def __init__(
        self,
        ops: Ops[T],
        memory: Memory[T],
        autograd: Autograd[T],
        modules: Modules[T],
        device: Device[T],
        guards: Guards[T],
        training_state: TrainingState[T],
        device_link: Callable[[World, str], Link[T]],
        native_group: Callable[[Group[T], World], Group[T]] | None = None,
    ) -> None:
        self.ops, self.memory, self.autograd, self.modules = ops, memory, autograd, modules
        self.device, self.guards, self.training_state = device, guards, training_state
        self.comm = RoutedComm(memory, ops, device, device_link, native_group)
        self.comm.open(start_world)
        _keep_earlier_names(self, autograd, device, memory, modules)

    def __repr__(self) -> str:
        return f"<Platform {self.name}>"

    def differentiable_all_gather_concat(
        self, data: T, group: object, concat_size: int, concat_dim: int, rank_list: Sequence[int] | None = None
    ) -> T:
        members, doing = self._group(data, group), "all-gathering a tensor"
        dim, ranks = _checked_dim(data, concat_dim, "concat_dim"), members.ranks
        if concat_size != len(ranks):
            raise ValueError(f"concat_size is {concat_size} but the group has {len(ranks)} ranks. Pass its size.")
        if rank_list is not None and sorted(rank_list) != sorted(ranks):
            raise ValueError(f"rank_list {list(rank_list)} must list each of the group's ranks {list(ranks)} once.")
        order = [ranks.index(rank) for rank in (ranks if rank_list is None else rank_list)]
        inverse, runs = sorted(range(len(order)), key=order.__getitem__), ranges_of([data.shape[dim]] * len(ranks))
        return self._record(
            data,
            members,
            lambda x: reordered(collectives.all_gather(x, members, dim, runs, doing), dim, order),
            lambda g: collectives.reduce_scatter(reordered(g, dim, inverse), members, dim, runs, _SCATTERING),
        )

    def differentiable_all_reduce(self, data: T, group: object, op: str = "sum") -> T:
        members = self._group(data, group)
        reduce = partial(
            collectives.all_reduce, group=members, doing="all-reducing a tensor", scale=_scale(op, members)
        )
        return self._record(term_of(data, members.ranks, op == "sum"), members, reduce, reduce)

    def differentiable_reduce_scatter(self, data: T, group: object, scatter_dim: int = 0, op: str = "sum") -> T:
        members = self._group(data, group)
        scale, dim = _scale(op, members), _checked_dim(data, scatter_dim, "scatter_dim", members.size)
        runs = chunk_ranges(data.shape[dim], members.size)
        return self._record(
            data,
            members,
            lambda x: collectives.reduce_scatter(x, members, dim, runs, _SCATTERING, scale=scale),
            lambda g: scaled(collectives.all_gather(g, members, dim, runs, "all-gathering a tensor"), scale),
        )

    def differentiable_all_to_all(
        self,
        data: T,
        group: object,
        split_dim: int = 0,
        concat_dim: int = 0,
        *,
        input_split_sizes: Sequence[int] | None = None,
        output_split_sizes: Sequence[int] | None = None,
    ) -> T:
        members, doing = self._group(data, group), "exchanging a tensor all-to-all"
        is_even = input_split_sizes is None and output_split_sizes is None
        join = _checked_dim(data, concat_dim, "concat_dim")
        cut = _checked_dim(data, split_dim, "split_dim", members.size if is_even else 1)
        if is_even and cut != join:
            held, wanted = ranges_of([data.shape[join]] * members.size), chunk_ranges(data.shape[cut], members.size)
            return self._record(
                data,
                members,
                lambda x: collectives.all_to_all(x, members, join, held, cut, wanted, doing),
                lambda g: collectives.all_to_all(g, members, cut, wanted, join, held, doing),
            )
        if is_even:
            input_split_sizes = output_split_sizes = [data.shape[cut] // members.size] * members.size
        if input_split_sizes is None or output_split_sizes is None or cut != join:
            raise ValueError("Uneven parts need input_split_sizes, output_split_sizes and split_dim == concat_dim.")
        sent, received = list(input_split_sizes), list(output_split_sizes)
        return self._record(
            data,
            members,
            lambda x: collectives.all_to_all_rows(x, members, cut, sent, received, doing),
            lambda g: collectives.all_to_all_rows(g, members, cut, received, sent, doing),
        )

    def _group(self, data: T, group: object) -> Group:
        if not self.memory.is_tensor(data):
            raise TypeError(
                f"Expected a tensor of the platform's framework, not {type(data).__module__}.{type(data).__name__}."
            )
        return cast(Group, as_group(self.comm, group, self.memory.device_of(data)))

    def _record(self, data: T, group: Group, there: _Map, back: _Map) -> T:
        # A group of one hands back its input, and the caller may write to the result.
        fresh = there if group.size > 1 else lambda x: self.memory.copy(cast(T, there(x)))
        return cast(T, LinearMap(fresh, back)(data))


def _scale(op: str, group: Group) -> float:
    if op not in ("sum", "avg"):
        raise ValueError(f"op must be 'sum' or 'avg', not {op!r}: other reductions have no adjoint.")
    return 1 / group.size if op == "avg" else 1.0


def _checked_dim(data: T, dim: int, name: str, parts: int = 1) -> int:
    shape = tuple(data.shape)
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"{name}={dim} is out of range for a tensor of shape {shape}.")
    if shape[dim] % parts:
        raise ValueError(f"{name}={dim} of shape {shape} does not divide among {parts} ranks. Pad it first.")
    return dim % len(shape)


class _EarlierNode(SavingNode[T]):
    """A node with one output, as `layers.apply_saving` and `native.apply` take them."""

    def __init__(self, forward: Callable[..., tuple[T, Sequence[T]]], backward: Callable[..., Sequence[T]]) -> None:
        self._forward, self._backward = forward, backward

    def forward(self, *inputs: T) -> Sequence[T]:
        output, self.saved = self._forward(*inputs)
        return (output,)

    def backward(self, *grads: T | None) -> Sequence[T | None]:
        return self._backward(grads[0], self.saved, self.needed)


def _keep_earlier_names(
    platform: BasePlatform[T], autograd: Autograd[T], device: Device[T], memory: Memory[T], modules: Modules[T]
) -> None:

    def view(role: object, *names: str, **renamed: object) -> SimpleNamespace:
        return SimpleNamespace(**{name: getattr(role, name) for name in names}, **renamed)

    def apply(
        forward: Callable[..., tuple[T, Sequence[T]]], backward: Callable[..., Sequence[T]], inputs: Sequence[T]
    ) -> T:
        return autograd.apply(_EarlierNode(forward, backward), inputs)[0]

    platform.tape = view(autograd, "record", "backward", "backward_inputs")
    platform.recompute = view(
        autograd,
        *("stand_in", "before_backward", "uncompiled"),
        conditions=autograd.autocast_state,
        random_state=device.rng_state,
        set_random_state=device.set_rng_state,
        repeatable_draws=device.repeatable_draws,
        state_tables=modules.state_tables,
        park=lambda tensor: (held := device.offload(tensor)) and view(held, "prefetch", fetch=held.reload),
    )
    platform.layers = view(
        modules,
        "facts",
        apply_saving=lambda node, inputs: apply(node.forward, lambda *a: node.backward(*a[:2]), inputs),
    )
    platform.native = view(
        memory,
        *("is_plain", "address", "strides", "mark_changed"),
        slow_on_host=platform.ops.slow_on_host,
        apply=lambda kernel, inputs: apply(lambda *x: (kernel.forward(*x), kernel.saves(x)), kernel.backward, inputs),
    )
    vars(platform.ops).update(lazy_parameter=modules.lazy_parameter)
    vars(platform.training_state).update(
        portable_key=modules.portable_key,
        random_state=lambda device_type: device.rng_state()[device_type],
        set_random_state=lambda device_type, state: device.set_rng_state({device_type: state}),
        persistent_buffers=lambda module: [
            key
            for key, value in modules.buffer_table(module).items()
            if value is not None and key not in modules.transient_buffers(module)
        ],
    )
