"""The role that makes, inspects and writes tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, TypeGuard

from hyper_parallel.platform.api.tensor import DTypeLike, Location, Shape, T
from hyper_parallel.transport.arrays import Array


class Memory(Protocol[T]):
    """Nothing here is recorded by autograd [autograd.views-unrecorded], and nothing changes the `requires_grad` of
    an argument [autograd.keeps-requires-grad]. A device is a type: "cpu", "cuda", "npu" or "meta"."""

    def is_tensor(self, value: object) -> TypeGuard[T]: ...

    def dtype_name(self, of: T | DTypeLike) -> str:
        """The name of a tensor's dtype, or of a dtype given by name or as the framework's own."""

    def device_of(self, tensor: T) -> str: ...

    def shape_of(self, tensor: T) -> Shape:
        """The shape in memory. While a split parameter is being initialised, its `shape` is that of the whole."""

    def pinned(self, tensor: T) -> T:
        """The values of a CPU tensor in page-locked memory, or the tensor itself where there is no accelerator."""

    def zeros(self, shape: Shape, dtype: str, device: str) -> T: ...

    def empty(self, shape: Shape, dtype: str, device: str, *, pinned: bool = False) -> T:
        """Contiguous, with any values. `pinned` is for the CPU."""

    def arange(self, start: int, stop: int, device: str) -> T:
        """The int64 numbers from `start` up to `stop`, made on the device."""

    def from_numpy(self, array: Array, device: str) -> T:
        """A copy [layout.no-alias]. It does not wait for the device."""

    def to_numpy(self, tensor: T) -> Array:
        """A copy. It waits for the device."""

    def copy(self, tensor: T, device: str | None = None) -> T:
        """A contiguous copy with storage of its own, even on the same device [layout.no-alias]."""

    def alias(self, tensor: T, shape: Shape | None = None) -> T:
        """A tensor with no history over the same memory. With `shape`, over the start of a contiguous tensor."""

    def is_contiguous(self, tensor: T) -> bool: ...

    def contiguous(self, tensor: T) -> T:
        """The values in contiguous memory, with no copy if they already are [layout.forward-contiguous]."""

    def write(self, target: T, source: T, start: int = 0) -> None:
        """Copy `source`, from any dtype or device, into contiguous `target` from flat element `start` on.

        Every later reader of that memory sees it [layout.write-through].
        """

    def add(self, targets: Sequence[T], terms: Sequence[T]) -> None:
        """Add to each contiguous target, in place, a term of its shape in any float dtype [layout.write-through]."""

    def scale(self, tensors: Sequence[T], factor: T) -> None:
        """Multiply each tensor in place by a scalar tensor [layout.write-through]."""

    def host_array(self, tensor: T) -> Array:
        """A flat view of a contiguous CPU tensor, taken after its pending ops [layout.stream-safe]."""

    def host_addresses(self, tensors: Sequence[T]) -> list[int] | None:
        """Where each lies, after its pending ops, or None unless all are ordinary contiguous CPU tensors.

        It takes a fraction of the time of `host_array`, which serves for the others.
        """

    def host_tensor(self, array: Array) -> T:
        """A CPU tensor over the memory of a contiguous array, which it keeps alive [layout.write-through]."""

    def storage_key(self, tensor: T) -> int:
        """Equal for live tensors that start their storage at the same address, such as a tensor and its views."""

    def locate(self, view: T) -> Location:
        """Where a view lies in its storage."""

    def view_at(self, base: T, location: Location) -> T:
        """The view of `base` at a location that `locate` gave for an equal storage."""

    def version(self, tensor: T) -> int:
        """A counter of the in-place ops that the framework has seen."""

    def versions(self, tensors: Sequence[T]) -> list[int]:
        """The same for many, faster."""

    def is_plain(self, tensors: Sequence[T], dtype: str) -> bool:
        """Whether all are ordinary CPU tensors of this dtype with elements, and no cast or compiler is at work."""

    def address(self, tensor: T) -> int:
        """Of a CPU tensor's first element, after its pending ops [layout.stream-safe]."""

    def strides(self, tensor: T) -> Sequence[int]:
        """In elements."""

    def mark_changed(self, tensors: Sequence[T]) -> None:
        """Tell the framework's check against in-place changes, where it can be told, of a write to raw memory."""
