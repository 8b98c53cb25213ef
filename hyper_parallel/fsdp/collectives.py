"""Turns the gradients of a unit's whole weights into those of its shards."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable

import numpy as np

from hyper_parallel.core.grads import Totals, accumulate
from hyper_parallel.fsdp.param import FSDPParam, ParamGrads
from hyper_parallel.fsdp.param_group import FSDPParamGroup
from hyper_parallel.platform import Tensor, get_platform, memory, ops
from hyper_parallel.platform.common.streams import SideCopy
from hyper_parallel.transport.arrays import HALF_DTYPES

# Units that hold gradients back. A dict, because ranks must go through them in the same order.
DEFERRING: dict[FSDPParamGroup, None] = {}


class Reductions:
    """The reductions of one backward pass. Each overlaps with the computation up to the next one."""

    def __init__(self) -> None:
        self.results: ParamGrads = {}  # in the dtype they were reduced or summed in
        self.flushed: dict[FSDPParamGroup, None] = {}  # the units whose held-back gradients went into `results`
        self._scattering: tuple[FSDPParamGroup, Callable[[], ParamGrads]] | None = None
        self._replicating: Callable[[], ParamGrads] | None = None
        self._downloads: list[tuple[list[FSDPParam], SideCopy[Tensor]]] = []

    def add(self, unit: FSDPParamGroup, grads: ParamGrads) -> None:
        """`grads` has the same keys on all ranks, with None for a weight that this rank did not use."""
        if not unit.options.syncs_gradients:
            accumulate(unit.params.unsharded_accumulated_grads, grads)
            DEFERRING[unit] = None
            return
        widen = bool(unit.params.unsharded_accumulated_grads)
        if widen:
            grads = accumulate(unit.params.unsharded_accumulated_grads, grads)
            unit.params.unsharded_accumulated_grads = Totals()
            self.flushed[unit] = None
        if unit.options.shard_group.queues_messages:  # it would only queue, and hold a second unit's buffers meanwhile
            self._follow(None)
        self._follow((unit, _scatter(unit, grads, widen)))

    def flush(self, unit: FSDPParamGroup) -> None:
        """Reduce what a unit holds back, if it may: it has sat out the last micro-batch."""
        if unit.params.unsharded_accumulated_grads and unit.options.syncs_gradients:
            self.add(unit, {})
        elif unit.params.partial_reduce_outputs and unit.options.all_reduces and unit.options.syncs_gradients:
            self._replicate(unit, {})

    def finish(self) -> None:
        self._follow(None)
        self._collect(None)
        downloads, self._downloads = self._downloads, []
        if downloads:
            downloads[-1][1].done.synchronize()
        for parameters, download in downloads:
            accumulate(self.results, dict(zip(parameters, download.join())))
        for unit in [unit for unit in DEFERRING if not unit.params.holds_gradients]:
            del DEFERRING[unit]

    def abandon(self) -> None:
        for wait in (self._scattering and self._scattering[1], self._replicating):
            if wait:
                wait()

    def _follow(self, following: tuple[FSDPParamGroup, Callable[[], ParamGrads]] | None) -> None:
        previous, self._scattering = self._scattering, following
        if previous:
            self._replicate(previous[0], previous[1]())

    def _replicate(self, unit: FSDPParamGroup, grads: ParamGrads) -> None:
        if unit.options.replicate_group is None:
            self._keep(grads)
        elif not unit.options.all_reduces:
            accumulate(unit.params.partial_reduce_outputs, grads)
            DEFERRING[unit] = None
        else:
            widen = bool(unit.params.partial_reduce_outputs)
            if widen:
                grads = accumulate(unit.params.partial_reduce_outputs, grads)
                unit.params.partial_reduce_outputs = Totals()
                self.flushed[unit] = None
            self._collect(_all_reduce(unit, grads, widen))

    def _collect(self, following: Callable[[], ParamGrads] | None) -> None:
        previous, self._replicating = self._replicating, following
        if previous:
            self._keep(previous())

    def _keep(self, grads: ParamGrads) -> None:
        if grads and (hook := next(iter(grads)).options.all_reduce_hook):
            grads = _hooked(grads, hook)
        if grads and next(iter(grads)).options.offloads:
            self._download({parameter: grad for parameter, grad in grads.items() if grad is not None})
        elif self.results.keys().isdisjoint(grads):
            self.results.update(grads)
        else:
            accumulate(self.results, grads)

    def _download(self, grads: dict[FSDPParam, Tensor]) -> None:
        """Beside the rest of backward. Only one unit's gradients stay on the device."""
        if not grads:
            return
        if self._downloads:
            self._downloads[-1][1].join()
        options, sources = next(iter(grads)).options, list(grads.values())
        hosts = [memory.empty(g.shape, memory.dtype_name(g), "cpu", pinned=options.pins_shards) for g in sources]
        copy = SideCopy(get_platform().device, options.device, "download", hosts, sources)
        self._downloads.append((list(grads), copy))


def _scatter(unit: FSDPParamGroup, grads: ParamGrads, widen: bool) -> Callable[[], ParamGrads]:
    options, (wholes, dtypes, unused) = unit.options, _filled(unit, grads, widen, whole=True)
    if unit.params.stacks:
        wholes = [parameter.stacked(whole) for parameter, whole in zip(grads, wholes)]
    shapes, result_dtypes = [parameter.shard_shape for parameter in grads], _widened(unit, grads, wholes, dtypes)
    if options.shard_group.size > 1:
        wholes.append(_usage(unit, wholes, unused, options.shard_group.size))
        shapes.append((len(grads),))
        dtypes, result_dtypes = dtypes + dtypes[:1], result_dtypes + result_dtypes[:1]
    doing, scale = f"reducing the gradients of {_naming(unit, grads)}", 1 / options.divide_factor
    wait = options.shard_group.reduce_scatter(wholes, shapes, doing, "sum", scale, dtypes, result_dtypes)
    return _unless_unused(wait, grads, unused)


def _all_reduce(unit: FSDPParamGroup, grads: ParamGrads, widen: bool) -> Callable[[], ParamGrads]:
    assert unit.options.replicate_group
    pieces, dtypes, unused = _filled(unit, grads, widen, whole=False)
    pieces = list(map(ops.cast, pieces, dtypes)) or pieces
    pieces.append(_usage(unit, pieces, unused, 1))
    doing = f"summing the gradients of {_naming(unit, grads)} over its replicas"
    return _unless_unused(unit.options.replicate_group.all_reduce(pieces, doing), grads, unused)


def _hooked(grads: ParamGrads, hook: Callable[[Tensor], object]) -> ParamGrads:
    """The hook gets one flat tensor, and changes it in place. It may communicate, so unused weights count as zeros."""
    device = next(iter(grads)).options.device
    dtype = next((memory.dtype_name(grad) for grad in grads.values() if grad is not None), "float32")
    pieces = [memory.zeros(p.shard_shape, dtype, device) if g is None else ops.cast(g, dtype) for p, g in grads.items()]
    hook(flat := memory.copy(ops.cat([piece.reshape((-1,)) for piece in pieces], 0)))
    runs = ops.split(flat, [math.prod(parameter.shard_shape) for parameter in grads], 0)
    return {p: g if g is None else memory.copy(run.reshape(p.shard_shape)) for (p, g), run in zip(grads.items(), runs)}


def _widened(unit: FSDPParamGroup, grads: ParamGrads, wholes: list[Tensor], dtypes: list[str]) -> list[str]:
    """The dtypes of the results, if a device can widen some to their float32 shards now, beside its computation."""
    if unit.options.device == "cpu" or unit.options.replicate_group:
        return []
    dtypes = dtypes or list(map(memory.dtype_name, wholes))
    wide = ["float32" if d in HALF_DTYPES and p.dtype == "float32" else d for p, d in zip(grads, dtypes)]
    return wide if wide != dtypes else []


def _naming(unit: FSDPParamGroup, grads: ParamGrads) -> str:
    """Ranks that have frozen different weights of one size must not agree on it."""
    if len(grads) == len(unit.parameters):
        return unit.options.label
    names = [parameter.name for parameter in grads]
    more = f" and {len(names) - 3} more, checksum {zlib.crc32(str(names).encode()):x}" if names[3:] else ""
    return f"{unit.options.label} (training {', '.join(names[:3])}{more})"


def _filled(
    unit: FSDPParamGroup, grads: ParamGrads, widen: bool, *, whole: bool
) -> tuple[list[Tensor], list[str], tuple[int, ...]]:
    """Contiguous gradients with zeros at the unused positions, any other dtypes to reduce in, and those positions."""
    used = [memory.contiguous(grad) for grad in grads.values() if grad is not None]
    if len(used) == len(grads) and not (unit.options.reduce_dtype or widen):
        return used, [], ()
    tensors, dtypes, following = [], [_reduce_dtype(unit, parameter, widen) for parameter in grads], iter(used)
    for (parameter, grad), dtype in zip(grads.items(), dtypes):
        shape = parameter.shape if whole else parameter.shard_shape
        tensors.append(memory.zeros(shape, dtype, unit.options.device) if grad is None else next(following))
    return tensors, dtypes, tuple(i for i, grad in enumerate(grads.values()) if grad is None)


def _reduce_dtype(unit: FSDPParamGroup, parameter: FSDPParam, widen: bool) -> str:
    dtype = unit.params.compute_dtypes[unit.parameters.index(parameter)]
    if dtype.startswith("complex"):
        return dtype
    return unit.options.reduce_dtype or ("float32" if widen and dtype in HALF_DTYPES else dtype)


def _usage(unit: FSDPParamGroup, tensors: list[Tensor], unused: tuple[int, ...], copies: int) -> Tensor:
    """A flag for each weight, which rides along with the gradients. Its sum says whether any rank used it."""
    dtype = memory.dtype_name(tensors[0])
    return _flags(len(tensors), unused, copies, dtype, unit.options.device, unit.options.divide_factor)


@functools.lru_cache(maxsize=1024)
def _flags(count: int, unused: tuple[int, ...], copies: int, dtype: str, device: str, factor: float) -> Tensor:
    flags = np.full((copies, count), max(1.0, factor), np.float32)  # so that the division cannot round it to zero
    flags[:, list(unused)] = 0
    return ops.cast(memory.from_numpy(flags.ravel(), device), dtype)


def _unless_unused(
    wait: Callable[[], list[Tensor]], grads: ParamGrads, unused: tuple[int, ...]
) -> Callable[[], ParamGrads]:
    parameters = list(grads)

    def finish() -> ParamGrads:
        tensors = wait()
        results: ParamGrads = dict(zip(parameters, tensors))
        if unused:  # reading the flags stalls a device, so only then
            has_flags = len(tensors) > len(parameters)
            usage = memory.to_numpy(tensors[-1]) if has_flags else np.zeros(len(parameters))
            results.update({parameters[i]: None for i in unused if not usage[i]})
        return results

    return finish
