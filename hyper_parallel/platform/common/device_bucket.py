"""Plans the buffers of a device collective, packs tensors into them, and takes the results out.

A large tensor has a buffer to itself, so the library reads it where it lies and writes straight into the result. Small
ones share a bucket, since each collective has a fixed cost. Buffers are allocated at once, on the caller's stream; the
copies come back as jobs, which the group may run on another.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeAlias, cast

from hyper_parallel.platform.api import Device, Memory, Ops, Shape, T
from hyper_parallel.platform.common.device_driver import Driver
from hyper_parallel.transport.arrays import DTYPES

Job: TypeAlias = Callable[[], None]

# What NCCL and HCCL both carry. Anything else, and any mix, travels as bytes.
_PORTABLE = frozenset(("float32", "float16", "bfloat16", "int64", "int32", "int8"))
_BYTES = "int8"
_ALIGNMENT = 16  # bytes. NCCL copies a piece that starts elsewhere in narrower words, and so more slowly
_SHORT = 1024  # bytes of a piece that takes only the latency, aligned or not


class Slot(NamedTuple):
    """One tensor of a call."""

    dtype: str  # that it travels in
    length: int  # of each rank's piece, in elements
    shape: Shape  # of the result

    @property
    def nbytes(self) -> int:
        return self.length * DTYPES[self.dtype].itemsize


class Bucket(NamedTuple):
    """One buffer: a row for each piece, with a run of columns for each tensor."""

    dtype: str
    positions: tuple[int, ...]  # among the slots
    widths: tuple[int, ...]
    padding: int

    @property
    def width(self) -> int:
        return sum(self.widths) + self.padding

    @property
    def nbytes(self) -> int:
        return self.width * DTYPES[self.dtype].itemsize

    @property
    def is_one_tensor(self) -> bool:
        return len(self.positions) == 1 and not self.padding


def carrier_of(slots: Sequence[Slot]) -> str:
    """The dtype of a buffer that is only moved."""
    dtypes = {slot.dtype for slot in slots}
    return dtypes.pop() if len(dtypes) == 1 and dtypes <= _PORTABLE else _BYTES


def moved_width(slot: Slot, carrier: str) -> int:
    return slot.nbytes // DTYPES[carrier].itemsize


@functools.lru_cache(1024)
def plan_buckets(slots: tuple[Slot, ...], large: float, *, reduced: bool, aligned: bool) -> tuple[Bucket, ...]:
    """Pieces of `large` bytes or more go alone. With `aligned`, every rank's piece starts where the library likes."""
    members: dict[object, list[int]] = {}
    for position, slot in enumerate(slots):
        if slot.length:
            is_alone = slot.nbytes >= large and not (aligned and slot.nbytes % _ALIGNMENT)
            members.setdefault(position if is_alone else (reduced and slot.dtype) or None, []).append(position)
    buckets = []
    for positions in members.values():
        chosen = [slots[position] for position in positions]
        dtype, nbytes = chosen[0].dtype if reduced else carrier_of(chosen), sum([slot.nbytes for slot in chosen])
        padding = -nbytes % _ALIGNMENT // DTYPES[dtype].itemsize if aligned and nbytes > _SHORT else 0
        buckets.append(Bucket(dtype, tuple(positions), tuple([moved_width(slot, dtype) for slot in chosen]), padding))
    return tuple(buckets)


class Packer(Generic[T]):
    def __init__(self, driver: Driver[T], memory: Memory[T], ops: Ops[T], device: Device[T]) -> None:
        self._driver, self._memory, self._ops, self._device = driver, memory, ops, device

    def nothing(self, shape: Shape, dtype: str) -> T:
        return self._memory.zeros(shape, dtype, self._driver.device_type)

    def flat(self, tensor: T, dtype: str | None = None) -> T:
        """The same bytes in one dimension, with no history."""
        flat = _reshaped(self._memory.alias(tensor), -1)
        return flat if dtype in (None, self._memory.dtype_name(flat)) else self._driver.reinterpret(flat, str(dtype))

    def shaped(self, flat: T, shape: Shape, dtype: str) -> T:
        return self._driver.shaped(self.flat(flat, dtype), shape) if flat.shape[0] else self.nothing(shape, dtype)

    def pack(
        self,
        tensors: Sequence[T],
        slots: Sequence[Slot],
        bucket: Bucket,
        order: Sequence[int],
        *,
        own: bool = False,
        room: T | None = None,
    ) -> tuple[T, list[Job]]:
        """A buffer with the rows taken in `order`, and what fills it.

        Unless `own`, it may be the caller's memory. Otherwise it is `room`, or a new one.
        """
        tensor, slot = tensors[bucket.positions[0]], slots[bucket.positions[0]]
        is_ready = self._is_as(tensor, slot.dtype) and math.prod(tensor.shape) == len(order) * slot.length
        if is_ready and bucket.is_one_tensor and _is_sorted(order) and not own:
            return self.flat(tensor, bucket.dtype), []
        buffer = self._driver.empty(len(order) * bucket.width, bucket.dtype) if room is None else room
        return buffer, [partial(self._fill, buffer, list(tensors), slots, bucket, order)]

    def unpack(
        self, buffer: T, bucket: Bucket, order: Sequence[int], dtypes: Sequence[str] = ()
    ) -> tuple[list[T], list[Job]]:
        """A flat tensor for each of the bucket's, and what fills them. With `dtypes`, a single row is cast."""
        kinds = [dtypes[position] if dtypes else bucket.dtype for position in bucket.positions]
        if bucket.is_one_tensor and _is_sorted(order) and kinds == [bucket.dtype]:
            return [buffer], []
        parts = [self._driver.empty(len(order) * width, kind) for width, kind in zip(bucket.widths, kinds)]
        return parts, [partial(self._empty, buffer, parts, bucket, order)]

    def nan_marks(self, tensor: T, mark: float) -> T:
        """`mark` where the tensor is NaN and 0 elsewhere, in float32."""
        if not math.prod(tensor.shape):
            return self._driver.empty(0, "float32")
        wide = self._ops.cast(self.flat(tensor), "float32")
        return cast(T, self._ops.cast(cast(T, wide != wide), "float32") * mark)

    def nan_where(self, tensor: T, marks: T) -> T:
        dtype = self._memory.dtype_name(tensor)
        wide = "float64" if dtype == "float64" else "float32"
        sound = self._ops.cast(self._ops.equal(self._ops.cast(marks, "float32"), 0), wide)
        return self._ops.cast(cast(T, self._ops.cast(tensor, wide) * (sound / sound)), dtype)  # 0 / 0 is NaN

    def reorder(self, buffer: T, lengths: Sequence[int], order: Sequence[int]) -> T:
        """The runs of these lengths, taken in `order`."""
        if _is_sorted(order) or not sum(lengths):
            return buffer
        starts = list(itertools.accumulate(lengths, initial=0))
        runs = [self._ops.narrow(buffer, 0, starts[run], lengths[run]) for run in order if lengths[run]]
        return self._ops.cat(runs, 0)

    def _fill(self, buffer: T, tensors: list[T], slots: Sequence[Slot], bucket: Bucket, order: Sequence[int]) -> None:
        rows, parts = len(order), []
        for position, width in zip(bucket.positions, bucket.widths):
            runs = self._runs(tensors[position], slots[position].dtype, bucket.dtype, rows * width)
            if bucket.is_one_tensor and _is_sorted(order):
                return self._driver.join_columns(_reshaped(buffer, 1, -1), [_reshaped(run, 1, -1) for run in runs])
            part = runs[0] if len(runs) == 1 else self._ops.cat(runs, 0)
            parts.append(_reshaped(self.reorder(part, [width] * rows, order), rows, width))
        if bucket.padding:
            parts.append(self.nothing((rows, bucket.padding), self._memory.dtype_name(parts[0])))
        return self._driver.join_columns(_reshaped(buffer, rows, -1), parts)

    def _runs(self, tensor: T, dtype: str, carrier: str, count: int) -> list[T]:
        """The tensor on the device, then any zeros that it lacks. Joining them casts, so only bytes are cast here."""
        if not math.prod(tensor.shape):
            return [self.nothing((count,), carrier)]
        needed = self._memory.dtype_name(tensor) if dtype == carrier else dtype
        if not self._is_as(tensor, needed):
            tensor, source = self._memory.empty(tuple(tensor.shape), needed, self._driver.device_type), tensor
            self._device.copy_async([tensor], [source])
        run = self.flat(tensor, None if dtype == carrier else carrier)
        missing = count - run.shape[0]
        return [run, self.nothing((missing,), self._memory.dtype_name(run))] if missing else [run]

    def _empty(self, buffer: T, parts: list[T], bucket: Bucket, order: Sequence[int]) -> None:
        rows = len(order)
        spare = [self._driver.empty(rows * bucket.padding, bucket.dtype)] if bucket.padding else []
        matrix = _reshaped(self.reorder(buffer, [bucket.width] * rows, order), rows, -1)
        self._driver.split_columns(matrix, [*parts, *spare])

    def _is_as(self, tensor: T, dtype: str) -> bool:
        return self._memory.dtype_name(tensor) == dtype and self._memory.device_of(tensor) == self._driver.device_type


def _is_sorted(order: Sequence[int]) -> bool:
    return list(order) == sorted(order)


def _reshaped(tensor: T, *shape: int) -> T:
    return cast(T, tensor.reshape(shape))
