"""Writes to gathered weights, which no version counter sees if they go through `.data` or `ops.assign`.

One by the user is carried back to the shards. One by a forward raises, since each rank would write other values.
"""

from __future__ import annotations

import math
import warnings
import weakref
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from hyper_parallel.core.params import write_part
from hyper_parallel.dtensor.parts import PENDING
from hyper_parallel.fsdp.param import FSDPParam, FSDPParams
from hyper_parallel.platform import Group, Tensor, autograd, guards, memory, ops
from hyper_parallel.platform.common.transfers import check_later
from hyper_parallel.transport.arrays import FLOAT_DTYPES, Array

_LARGEST_CAST = 1 << 22  # elements at a time
_ROUNDING = {"bfloat16": 2.0**-7, "float16": 2.0**-10}
_DOING = "leaving `gathered`"


def digest(weight: Tensor, *, is_rough: bool = False) -> Tensor:
    """A few numbers that change with its values. A device does not make the host wait, nor for a rough one allocate."""
    weight, count = memory.contiguous(weight), math.prod(weight.shape)
    if (device := memory.device_of(weight)) == "cpu" or not count:
        checksum = zlib.crc32(memory.host_array(weight).view(np.uint8).data) if count else 0
        return memory.host_tensor(np.array([checksum], np.int64))
    if is_rough and memory.dtype_name(weight) in FLOAT_DTYPES:
        return ops.norm([weight], 1)
    if len(weight.shape) < 2 or memory.dtype_name(weight) not in FLOAT_DTYPES:
        return memory.copy(weight)
    rows = weight.reshape((weight.shape[0], -1))
    pattern = ops.cos(ops.cast(memory.arange(0, rows.shape[1], device), "float32")) + 2
    step = max(1, _LARGEST_CAST // rows.shape[1])
    runs = (ops.narrow(rows, 0, at, min(step, rows.shape[0] - at)) for at in range(0, rows.shape[0], step))
    return ops.cat([ops.sum(ops.cast(run, "float32") * pattern, 1) for run in runs], 0)


def rough_digests(weights: Sequence[Tensor]) -> list[Tensor]:
    return [digest(weight, is_rough=True) for weight in weights]


def refuse_changed(params: FSDPParams, before: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
    """After a forward, given the digests from before it."""

    def compare(*digests: Array) -> None:
        for parameter, old, new in zip(params.parameters, digests, digests[len(before) :]):
            if old.tobytes() != new.tobytes():
                raise written(parameter)

    check_later(compare, [*before, *rough_digests(weights)])


def written(parameter: FSDPParam) -> RuntimeError:
    return RuntimeError(
        f"'{parameter.name}' of {parameter.options.label} was changed in place while it was gathered for a forward, "
        "and such a change does not reach the shards. Make it a buffer, pass it in ignored_params, or change it "
        "between steps."
    )


def refuse_repeated_rows(params: FSDPParams, weights: Sequence[Tensor]) -> None:
    """Once for each shard that was overwritten with values of its own shape, which may have been meant as the whole."""
    for parameter, weight in zip(params.parameters, weights):
        if params.overwritten.get(id(parameter.shard)) and parameter.shape:
            params.overwritten[id(parameter.shard)] = False
            dim, length = parameter.dim, parameter.shard_shape[parameter.dim]
            if (count := min(length, parameter.shape[dim] - length, 8)) > 0:
                runs = [memory.contiguous(ops.narrow(memory.alias(weight), dim, at, count)) for at in (0, length)]
                check_later(partial(_refuse_repeated, parameter), runs)


def _refuse_repeated(parameter: FSDPParam, first: Array, second: Array) -> None:
    rows = np.moveaxis(first.astype(np.complex128), parameter.dim, 0)
    if np.array_equal(first, second) and (rows != (rows[0] if len(rows) > 1 else rows.flat[0])).any():
        raise RuntimeError(
            f"'{parameter.name}' of {parameter.options.label} repeats its rows: each rank has written the same values "
            f"to its shard. `shape` is that of the shard, {parameter.shard_shape}. Assign a tensor of the whole shape, "
            f"{parameter.layout.shape}, or use the framework's own initializers."
        )


class Loans:
    """The weights of one hold that the user has looked up outside any forward."""

    def __init__(
        self, params: FSDPParams, weights: list[Tensor], on_write: Callable[[Callable[[], None]], None]
    ) -> None:
        self._params, self._weights, self._on_write = params, weights, on_write
        self._digests: dict[int, Tensor] = {}
        self._stand_ins: dict[int, tuple[Tensor, int]] = {}  # with history; each with the storage that it started on
        self.changed: set[int] = set()

    def __contains__(self, index: object) -> bool:
        return index in self._digests

    def lend(self, index: int, shown: Tensor) -> None:
        if index not in self._digests:
            self._digests[index], self._params.has_lent = digest(self._weights[index]), True
            vars(self._params.shards[index])[PENDING] = partial(self._settle, index)
        if hasattr(self._params.shards[index], "set_data"):  # it stands in for a MindSpore Parameter
            vars(shown)["set_data"] = partial(_set_data, weakref.ref(shown))
        if shown is not self._weights[index] and self._stand_ins.get(index, (None,))[0] is not shown:
            self._settle(index)
            self._stand_ins[index] = shown, memory.storage_key(shown)

    def close(self) -> None:
        """Write this rank's rows of all that has changed."""
        try:
            for index in self._digests:
                self._settle(index)
        finally:
            for index in self._digests:
                vars(self._params.shards[index]).pop(PENDING, None)

    def store(self, index: int, whole: Tensor) -> None:
        parameter, state = self._params.parameters[index], vars(self._params.shards[index])
        pending = state.pop(PENDING, None)
        try:
            with guards.unguarded(), autograd.no_grad():
                if (part := _new_part(parameter, whole)) is not None:
                    self._on_write(partial(write_part, parameter.shard, part))
        finally:
            state.update({PENDING: pending} if pending else {})

    def _settle(self, index: int) -> None:
        parameter, weight = self._params.parameters[index], self._weights[index]
        shown, key = self._stand_ins.get(index, (weight, None))
        if tuple(shown.shape) != parameter.shape:
            raise RuntimeError(
                f"'{parameter.name}' of {parameter.options.label} was given data of shape {tuple(shown.shape)} while "
                f"it was gathered, but it is sharded as {parameter.shape}. Resize it before fully_shard."
            )
        if key not in (None, memory.storage_key(shown)):  # `.data = `
            memory.write(weight, shown)
        now = digest(weight)
        if memory.to_numpy(now).tobytes() != memory.to_numpy(self._digests[index]).tobytes():
            self._digests[index] = now
            self.changed.add(index)
            self.store(index, weight)


def _set_data(weight: weakref.ref[Tensor], data: Any) -> Tensor:
    target, values = cast(Tensor, weight()), data.init_data() if data.has_init else data
    if values.shape != target.shape:
        raise ValueError(f"A gathered weight of shape {target.shape} cannot take data of shape {values.shape}.")
    memory.write(target, values)
    return target


def _new_part(parameter: FSDPParam, whole: Tensor) -> Tensor | None:
    """Where the weight was gathered in a narrower dtype, only the elements that have changed lose their precision."""
    part, dtype = memory.copy(parameter.own.cut(whole), parameter.options.shard_device), memory.dtype_name(whole)
    if dtype == parameter.dtype or dtype not in _ROUNDING or not parameter.own.local_count:
        return part
    old = parameter.own.trim(parameter.shard)
    rounded = memory.to_numpy(ops.cast(old, dtype)).astype(np.float32)
    new = memory.to_numpy(part).astype(np.float32)
    if (np.abs(new - rounded) <= _ROUNDING[dtype] * np.maximum(np.abs(rounded), np.sqrt(np.mean(rounded**2)))).all():
        return None  # a change that was undone, as by unmerging an adapter
    warnings.warn(
        f"A weight was changed inside `gathered`, where it is {dtype}, so its new values are rounded to that. To keep "
        f"{parameter.dtype}, change it outside `gathered`.",
        stacklevel=2,
    )
    return memory.from_numpy(np.where(new == rounded, memory.to_numpy(old), new), "cpu")


def share_changes(loans: Sequence[tuple[FSDPParams, Loans, list[Tensor]]]) -> None:
    """Each rank has written its own rows. One may also write for all, and replicas take the first writer's values."""
    for across_replicas in (False, True):
        alike: dict[Group, list[tuple[FSDPParams, Loans, list[Tensor], int]]] = {}
        for params, loan, weights in loans:
            group = params.options.replicate_group if across_replicas else params.options.shard_group
            if group and group.size > 1:
                alike.setdefault(group, []).extend((params, loan, weights, index) for index in range(len(weights)))
        for group, places in alike.items():
            own = memory.from_numpy(
                np.array([i in loan.changed for _, loan, _, i in places], np.float32), group.device_type
            )
            (table,) = group.all_gather([own], [(group.size, len(places))], _DOING)()
            for (params, loan, weights, index), writers in zip(places, memory.to_numpy(table).T):
                if writers.any() and across_replicas:
                    write_part(params.shards[index], _from(group, writers, params.shards[index]))
                elif writers.any() and not writers.all():
                    loan.store(index, _from(group, writers, weights[index]))
                    loan.changed.add(index)


def _from(group: Group, writers: Array, tensor: Tensor) -> Tensor:
    return group.broadcast([memory.copy(tensor, group.device_type)], int(writers.argmax()), _DOING)()[0]
