"""A group of CPU tensors whose small collectives go through the shm transport's C library.

Such a call takes microseconds, so all that its sizes decide is worked out once, and tensors go by their addresses.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.platform.api import Memory, Ops, Shape, T
from hyper_parallel.platform.common.host_group import GATHERING, MOST_PLANS, REDUCING, SCATTERING, HostGroup
from hyper_parallel.transport.arrays import ReduceOp
from hyper_parallel.transport.plan import Place, Plan
from hyper_parallel.transport.pool import POOL, SMALLEST_LOAN
from hyper_parallel.transport.shmem import GATHER, OPS, Layout, address_of, describe_plan
from hyper_parallel.transport.slots import Slots
from hyper_parallel.transport.world import World


class _Route(NamedTuple):
    layout: Layout | None  # None if the library leaves these sizes or dtypes to the portable code
    digest: int
    bytes_sent: int
    result_bytes: int
    results: list[Place]
    is_simple: bool  # one result, too small for the pool, in a dtype of numpy's own
    dtypes: list[object]  # its key has only their ids


class ShmemGroup(HostGroup[T]):
    def __init__(
        self,
        world: World,
        ranks: tuple[int, ...],
        name: str,
        memory: Memory[T],
        ops: Ops[T],
        messages: Counter[tuple[int, int]],
        slots: Slots,
    ) -> None:
        super().__init__(world, ranks, name, memory, ops, messages)
        self._slots = slots
        self._routes: dict[Hashable, _Route] = {}
        self._barrier = describe_plan(Plan([], [], [], 1), slots.group)

    def all_gather(
        self, pieces: Sequence[T], shapes: Sequence[Shape], doing: str, dtypes: Sequence[str] = ()
    ) -> Callable[[], list[T]]:
        pieces = self._cast(pieces, dtypes) if dtypes else pieces
        return self._start(GATHERING, pieces, shapes, doing, GATHER, 1.0) or super().all_gather(pieces, shapes, doing)

    def _reduce_scatter(
        self, wholes: Sequence[T], shapes: Sequence[Shape], doing: str, op: ReduceOp, scale: float
    ) -> Callable[[], list[T]]:
        wait = self._start(SCATTERING, wholes, shapes, doing, OPS[op], scale)
        return wait or super()._reduce_scatter(wholes, shapes, doing, op, scale)

    def _all_reduce(self, tensors: Sequence[T], doing: str, op: ReduceOp, scale: float) -> Callable[[], list[T]]:
        return self._start(REDUCING, tensors, (), doing, OPS[op], scale) or super()._all_reduce(
            tensors, doing, op, scale
        )

    def barrier(self, doing: str) -> None:
        self._check_inputs((), doing)
        assert self._barrier
        call = self._barrier.call(self._barrier.address, self._ledger.note(doing), GATHER, 1.0)
        self._slots.finish(call, self._slots.start(call, 0, doing), POOL.take(0), doing)

    def _start(
        self, kind: int, tensors: Sequence[Any], shapes: Sequence[Shape], doing: str, op: int, scale: float
    ) -> Callable[[], list[T]] | None:
        key: list[Hashable] = [kind, *map(tuple, shapes)]
        addresses = self._memory.host_addresses(tensors) if self._open else None
        if addresses is None:
            arrays = self._arrays(tensors, doing)  # it raises for what is wrong, and not just unusual
            addresses = list(map(address_of, arrays))
            key += [(self._memory.shape_of(tensor), array.dtype) for tensor, array in zip(tensors, arrays)]
        else:
            for tensor in tensors:
                key += tensor.shape, id(tensor.dtype)  # MindSpore's are slow to hash
        route = self._routes.get(known := tuple(key)) or self._add_route(known, kind, tensors, shapes, doing)
        layout, digest, bytes_sent, result_bytes, places, is_simple, _ = route
        if layout is None or not (scale == 1.0 or layout.can_scale):
            return None
        slots = self._slots
        call = layout.call(layout.address, self._ledger.note(doing, digest), op, scale, *addresses)
        block = slots.start(call, layout.nbytes, doing)
        # The rest is done while the data travels.
        self._world.bytes_sent[self.name] += bytes_sent
        if is_simple:
            shape, dtype, _ = places[0]
            results = [self._memory.host_tensor(memory := np.empty(shape, dtype))]
        else:
            results = self._tensors(places, memory := POOL.take(result_bytes))
        in_flight = [(memory, results, layout)]  # the call points into its layout

        def wait() -> list[T]:
            memory, results, _layout = in_flight.pop()
            slots.finish(call, block, memory, doing)
            return results

        return wait

    def _add_route(
        self, key: Hashable, kind: int, tensors: Sequence[Any], shapes: Sequence[Shape], doing: str
    ) -> _Route:
        shapes = [tensor.shape for tensor in tensors] if kind == REDUCING else shapes
        make = {GATHERING: self._plan_gather, SCATTERING: self._plan_scatter, REDUCING: self._plan_whole}[kind]
        plan = self._plan(make, self._arrays(tensors, doing), shapes, doing)
        if len(self._routes) >= MOST_PLANS:
            self._routes.clear()
        layout, bytes_sent = describe_plan(plan, self._slots.group), self._bytes_sent(plan, kind)
        places, nbytes, dtypes = plan.results, plan.result_bytes, [tensor.dtype for tensor in tensors]
        is_simple = len(places) == 1 and nbytes < SMALLEST_LOAN and places[0][1].isbuiltin == 1
        self._routes[key] = route = _Route(layout, plan.digest + kind, bytes_sent, nbytes, places, is_simple, dtypes)
        return route
