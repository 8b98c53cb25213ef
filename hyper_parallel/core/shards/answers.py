"""Answers a backend's questions about split parameters."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from hyper_parallel.core.grads import any_rank, total_norm, whole_norms
from hyper_parallel.core.params import OWNERS, owner_of
from hyper_parallel.core.shards.dispatch import dispatch
from hyper_parallel.core.shards.marks import Joined, Part, gradient_mark, mark_of, marked
from hyper_parallel.core.shards.misreadings import forget_shapes
from hyper_parallel.core.shards.optimizers import refuse_unless_elementwise
from hyper_parallel.core.shards.strays import compare_narrow, compare_strays
from hyper_parallel.dtensor.layout import Layout, layout_of
from hyper_parallel.dtensor.parts import gather_whole, padded_part
from hyper_parallel.platform import Shape, Tensor, autograd, guards, memory, ops
from hyper_parallel.platform.api.guards import Call, Rehearsal

_PROBE = Part(Layout(()), (), (), True, is_gradient=True, is_plain=True)


class Layouts:
    def of(self, parameter: Tensor) -> Layout | None:
        return layout_of(parameter)

    def shape(self, layout: Layout) -> Shape:
        return layout.shape

    def place(self, layout: Layout) -> str:
        return str(layout.box)

    def gather(self, stored: Tensor, layout: Layout) -> Tensor:
        return gather_whole(stored, layout, "gathering a whole tensor")

    def cut(self, whole: Tensor, layout: Layout, like: Tensor) -> Tensor:
        return padded_part(whole, layout, like)

    def dispatch(self, call: Call) -> object:
        return dispatch(call)

    def mark_gradient(self, grad: Tensor, parameter: Tensor, is_plain: bool = False) -> None:
        if part := gradient_mark(parameter):
            marked(grad, part.plain if is_plain else part)

    def mark_state(self, state: Tensor, parameter: Tensor) -> None:
        if isinstance(part := mark_of(parameter), Part):
            marked(state, replace(part, is_plain=True))

    def mark_probe(self, grad: Tensor) -> None:
        marked(grad, _PROBE)

    def norms(self, tensors: Sequence[Tensor], local: Callable[[], Any], order: float | None) -> list[Tensor] | None:
        marks = list(map(mark_of, tensors))
        parts = {index: mark for index, mark in enumerate(marks) if isinstance(mark, Part)}
        if any(not _has_local_norm(tensor, mark) for tensor, mark in zip(tensors, marks) if mark):
            return None
        if order is None:
            if any(part.is_gradient and part.is_plain and part.layout.cutting_groups for part in parts.values()):
                raise RuntimeError(
                    "What is computed from a shard's gradient has only norms of positive order over all its elements. "
                    "For any other norm, start from hyper_parallel.full_grad(parameter)."
                )
            return None
        norms = list(own_norms := local())
        for index, part in parts.items():
            if part.layout is _PROBE.layout:
                norms[index] = norms[index] * 0 + 1
            elif part.stored != part.layout.local_shape and part.layout.cutting_groups:  # padding may have been written
                own = part.layout.trim(memory.contiguous(tensors[index]))
                norm = ops.norm([own], order) if part.layout.local_count else norms[index] * 0
                norms[index] = ops.cast(norm, memory.dtype_name(norms[index]))
        for index, whole in zip(
            parts, whole_norms([norms[i] for i in parts], [p.layout for p in parts.values()], order)
        ):
            norms[index] = whole.reshape(own_norms[index].shape)
        return norms

    def total_norm(self, parameters: Sequence[Tensor], grads: Sequence[Tensor], order: float) -> Tensor:
        return total_norm(list(zip(parameters, grads)), order, None)

    def any(self, flag: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        parts = _gradient_parts(tensors)
        flag = any_rank(flag, [group for part in parts for group in part.layout.cutting_groups])
        for stages in dict.fromkeys(part.stages for part in parts if part.stages):
            flag = stages.any(flag, {part.key for part in parts if part.stages is stages})
        return flag

    def warn_of_stages(self, tensors: Sequence[Tensor], tool: str) -> None:
        if any(part.stages for part in _gradient_parts(tensors[:1])):
            warn_of_stages(tool)

    def is_spread(self, parameter: Tensor) -> bool:
        return any(part.layout.cutting_groups or part.stages for part in _gradient_parts([parameter]))

    def refuse_mixing(self, tensor: Tensor, ranks: Collection[int], doing: str) -> None:
        mark = mark_of(tensor)
        parts = [part for part, _ in mark.pieces] if isinstance(mark, Joined) else [mark]
        for split in [s for part in parts if isinstance(part, Part) and not part.is_plain for s in part.layout.splits]:
            own = split.ranges and split.ranges[split.mesh.get_local_rank()]
            if others := [r for r, run in zip(split.mesh.get_group().ranks, split.ranges) if run != own and r in ranks]:
                raise RuntimeError(
                    f"{doing} would mix this rank's shard with that of rank {others[0]}, which holds other rows. "
                    "A sharded model already starts from the same weights and reduces its gradients: call it directly, "
                    "and do not wrap it in DistributedDataParallel or pass it to a tool that does. For "
                    "Fabric, use hyper_parallel.integrations.fabric.ShardedStrategy."
                )

    def check_optimizer(
        self, name: str, key: object, groups: Sequence[Sequence[Tensor]], rehearse: Rehearsal | None
    ) -> None:
        refuse_unless_elementwise(name, key, groups, rehearse)

    def before_step(self, parameters: Callable[[], Sequence[Tensor]], check_sync: bool = True) -> None:
        before_step(parameters(), check_sync)

    def gathered(self) -> tuple[list[Tensor], int]:
        return [weight for owner in OWNERS for weight in owner.shown], sum(owner.lookups for owner in OWNERS)


def before_step(parameters: Sequence[Tensor], check_sync: bool = True) -> None:
    forget_shapes()
    owners = dict.fromkeys(map(owner_of, parameters))
    for owner in filter(None, owners):
        owner.before_step(check_sync)
    if None in owners:
        compare_strays(parameters, next(filter(None, owners), None))
    compare_narrow(parameters)


@functools.cache
def install_guards() -> None:
    guards.install(Layouts())


def warn_of_stages(tool: str) -> None:
    warnings.warn(
        f"{tool} takes the norm of this pipeline stage alone. For that of the whole model, call "
        "hyper_parallel.clip_grad_norm_ with pp_mesh=.",
        stacklevel=3,
    )


def is_probe(grad: Tensor) -> bool:
    return isinstance(mark := mark_of(grad), Part) and mark.layout is _PROBE.layout


def _gradient_parts(tensors: Sequence[Tensor]) -> list[Part]:
    """Of gradients, or of parameters."""
    marks = [mark if isinstance(mark := mark_of(t), Part) and mark.is_gradient else gradient_mark(t) for t in tensors]
    return list(filter(None, marks))


def _has_local_norm(tensor: Tensor, mark: object) -> bool:
    """Only a gradient is worth the short cut: it is clipped at every step."""
    is_differentiated = autograd.is_recording() and autograd.requires_grad(tensor)
    return isinstance(mark, Part) and (mark.is_plain or (mark.is_gradient and not is_differentiated))
