"""Packs the tensors of one call into the one buffer that a device collective moves, and takes them out again."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Generic, NamedTuple, cast

from hyper_parallel.platform.api import Memory, Ops, Shape, T
from hyper_parallel.platform.common.device_driver import Driver
from hyper_parallel.transport.arrays import DTYPES

# What NCCL and HCCL both carry. Anything else, and any mix, travels as bytes.
_PORTABLE = frozenset(("float32", "float16", "bfloat16", "int64", "int32", "int8"))
_BYTES = "int8"
_COMPLEX_PARTS = {"complex64": "float32", "complex128": "float64"}
# These would lose bits in float32. All others are reduced in it, so that 16-bit sums neither overflow nor drift.
_REDUCED_IN = {"float64": "float64", "complex128": "float64", "int64": "int64", "int32": "int32"}


class Slot(NamedTuple):
    """One tensor's place in a bucket."""

    dtype: str
    length: int  # elements of `dtype` in each row
    shape: Shape  # of the result


def carrier_of(slots: Sequence[Slot]) -> str:
    """The dtype of a bucket that is only moved."""
    dtypes = {slot.dtype for slot in slots}
    return dtypes.pop() if len(dtypes) == 1 and dtypes <= _PORTABLE else _BYTES


def moved_width(slot: Slot, carrier: str) -> int:
    return slot.length * DTYPES[slot.dtype].itemsize // DTYPES[carrier].itemsize


def reduced_width(slot: Slot) -> int:
    return slot.length * (2 if slot.dtype in _COMPLEX_PARTS else 1)


def reduction_buckets(slots: Sequence[Slot]) -> dict[str, list[int]]:
    """The positions of the slots by the dtype they are reduced in. Only wide integers need a bucket of their own."""
    buckets: dict[str, list[int]] = {}
    floats = "float64" if any(_REDUCED_IN.get(slot.dtype) == "float64" for slot in slots) else "float32"
    for position, slot in enumerate(slots):
        if slot.length:
            buckets.setdefault(_REDUCED_IN.get(slot.dtype, floats), []).append(position)
    return buckets


class Packer(Generic[T]):
    def __init__(self, driver: Driver[T], memory: Memory[T], ops: Ops[T]) -> None:
        self._driver, self._memory, self._ops = driver, memory, ops

    def slots(self, tensors: Sequence[T], sized_by: Sequence[Shape], shapes: Sequence[Shape]) -> list[Slot]:
        return [
            Slot(self._memory.dtype_name(tensor), math.prod(size), tuple(shape))
            for tensor, size, shape in zip(tensors, sized_by, shapes)
        ]

    def nothing(self, slot: Slot) -> T:
        return self._memory.zeros(slot.shape, slot.dtype, self._driver.device_type)

    def flat(self, tensor: T, dtype: str) -> T:
        """The same bytes in one dimension, with no history."""
        flat = _reshaped(self._memory.alias(tensor), -1)
        return flat if self._memory.dtype_name(flat) == dtype else self._driver.reinterpret(flat, dtype)

    def pack(self, tensors: Sequence[T], carrier: str) -> T:
        """It may be the caller's own memory."""
        return self._join([self.flat(tensor, carrier) for tensor in tensors if math.prod(tensor.shape)], 0)

    def unpack(self, bucket: T, slots: Sequence[Slot], carrier: str, rows: int = 1) -> list[T]:
        parts = iter(self._split(bucket, rows, [moved_width(slot, carrier) for slot in slots if slot.length]))
        return [
            self._driver.shaped(self.flat(next(parts), slot.dtype), slot.shape) if slot.length else self.nothing(slot)
            for slot in slots
        ]

    def pack_reduced(self, tensors: Sequence[T], slots: Sequence[Slot], dtype: str, rows: int, *, own: bool) -> T:
        """One row per receiver. With `own` it is never the caller's memory."""
        parts = []
        for tensor, slot in zip(tensors, slots):
            real, width = _COMPLEX_PARTS.get(slot.dtype, slot.dtype), reduced_width(slot)
            runs = [self.flat(tensor, real)] if math.prod(tensor.shape) else []
            if missing := rows * width - (runs[0].shape[0] if runs else 0):
                runs.append(self._memory.zeros((missing,), real, self._driver.device_type))
            parts.append(_reshaped(self._join(runs, 0), rows, width))
        if len({slot.dtype for slot in slots}) > 1:
            parts = [self._ops.cast(part, dtype) for part in parts]
        bucket = self._join(parts, 1)
        if own and len(parts) == 1 and self._memory.dtype_name(bucket) == dtype:
            bucket = self._memory.copy(bucket)
        return _reshaped(self._ops.cast(bucket, dtype), -1)

    def unpack_reduced(self, bucket: T, slots: Sequence[Slot], scale: float) -> list[T]:
        if scale != 1.0:
            bucket = cast(T, bucket * scale)
        reals = [_COMPLEX_PARTS.get(slot.dtype, slot.dtype) for slot in slots]
        if len(set(reals)) == 1:
            bucket = self._ops.cast(bucket, reals[0])
        parts = self._split(bucket, 1, [reduced_width(slot) for slot in slots])
        return [
            self._driver.shaped(self.flat(self._ops.cast(part, real), slot.dtype), slot.shape)
            for part, real, slot in zip(parts, reals, slots)
        ]

    def nan_marks(self, tensor: T, mark: float) -> T:
        """`mark` where the tensor is NaN and 0 elsewhere, in float32."""
        if not math.prod(tensor.shape):
            return self._driver.empty(0, "float32")
        wide = self._ops.cast(_reshaped(self._memory.alias(tensor), -1), "float32")
        return cast(T, self._ops.cast(cast(T, wide != wide), "float32") * mark)

    def nan_where(self, tensor: T, marks: T) -> T:
        dtype = self._memory.dtype_name(tensor)
        wide = _REDUCED_IN.get(dtype, "float32")
        sound = self._ops.cast(self._ops.equal(marks, 0), wide)
        return self._ops.cast(cast(T, self._ops.cast(tensor, wide) * (sound / sound)), dtype)  # 0 / 0 is NaN

    def reorder(self, bucket: T, lengths: Sequence[int], order: Sequence[int]) -> T:
        """The runs of these lengths, taken in `order`."""
        if list(order) == sorted(order) or not sum(lengths):
            return bucket
        starts = list(itertools.accumulate(lengths, initial=0))
        return self._join([self._ops.narrow(bucket, 0, starts[run], lengths[run]) for run in order if lengths[run]], 0)

    def _join(self, parts: Sequence[T], dim: int) -> T:
        return parts[0] if len(parts) == 1 else self._ops.cat(parts, dim)

    def _split(self, bucket: T, rows: int, widths: Sequence[int]) -> Sequence[T]:
        return [bucket] if len(widths) < 2 else self._driver.split_columns(_reshaped(bucket, rows, -1), widths)


def _reshaped(tensor: T, *shape: int) -> T:
    return cast(T, tensor.reshape(shape))
