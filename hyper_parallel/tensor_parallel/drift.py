"""Notices replicated parameters that move apart, which is how most gaps in a plan show."""

from __future__ import annotations

import math
import weakref
from functools import partial

import numpy as np

from hyper_parallel.core.replicas import fingerprint
from hyper_parallel.core.wrap import Method
from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.dtensor.mesh import DeviceMesh
from hyper_parallel.errors import RankDivergenceError
from hyper_parallel.platform import Module, Tensor, autograd, get_platform, memory, modules, ops
from hyper_parallel.platform.common.replay import is_replaying
from hyper_parallel.platform.common.transfers import check_later
from hyper_parallel.platform.common.walk import named_parameters
from hyper_parallel.transport.arrays import FLOAT_DTYPES, Array

SAMPLE = 1024  # elements of each parameter
TOLERANCE = 1e-5  # of their mean size. Only kernels that sum in no fixed order need any


class DriftWatch:
    """Goes around one module of a plan. It compares the ranks in its calls 1, 2, 4, 8 and so on."""

    def __init__(self, root: Module, mesh: DeviceMesh) -> None:
        self._root, self._mesh, self._calls = weakref.ref(root), mesh, 0

    def __deepcopy__(self, memo: dict[int, object]) -> DriftWatch:
        root = self._root()
        return DriftWatch(memo[id(root)], self._mesh) if id(root) in memo else self

    def __call__(self, module: Module, call: Method, /, *args: object, **kwargs: object) -> object:
        autograd.untraced(self._count)
        return call(*args, **kwargs)

    def _count(self) -> None:
        if not is_replaying() and autograd.backward_id() is None:
            self._calls += 1
            if self._calls.bit_count() == 1 and (root := self._root()) is not None:
                self._compare(root)

    def _compare(self, root: Module) -> None:
        ranks, device = self._mesh.get_group().ranks, self._mesh.device_type
        samples = {name: _sample(p, device) for name, p in named_parameters(modules, root) if self._is_replica(p)}
        if not samples:
            return
        ends = np.cumsum([sample.shape[0] for sample in samples.values()])
        group, own = get_platform().comm.group(ranks, device, "checks"), ops.cat(list(samples.values()), 0)
        tables = group.all_gather([own], [(len(ranks), own.shape[0])], "comparing replicated parameters")()
        check_later(partial(_check, list(samples), ends, ranks), tables)

    def _is_replica(self, parameter: Tensor) -> bool:
        layout = layout_of(parameter)
        if layout is None or not layout.local_count or memory.device_of(parameter) == "meta":
            return False
        return any(split.dim is None and split.mesh == self._mesh for split in layout.splits)


def _sample(parameter: Tensor, device: str) -> Tensor:
    count = min(SAMPLE, math.prod(memory.shape_of(parameter)))
    if memory.device_of(parameter) == "cpu" or memory.dtype_name(parameter) not in FLOAT_DTYPES:
        return memory.from_numpy(fingerprint(parameter, count, count).astype(np.float32), device)
    return ops.cast(memory.alias(memory.contiguous(parameter), (count,)), "float32")


def _check(names: list[str], ends: Array, ranks: tuple[int, ...], table: Array) -> None:
    for name, values in zip(names, np.split(table, ends[:-1], 1)):
        if np.isfinite(values).all() and np.ptp(values, 0).sum() > TOLERANCE * np.abs(values[0]).sum():
            raise RankDivergenceError(
                f"'{name}' should be the same on the tensor-parallel ranks {list(ranks)}, but it differs. Give "
                "them the same samples. If its module sees only a rank's tokens or heads, as a norm after a "
                "column-wise layer does, give that module SequenceParallel, which sums its gradients."
            )
