"""Memory on MindSpore.

On the CPU we work on raw memory. That is faster than an op, and in-place ops there often miss their target:
`mul_` makes a new tensor, and `copy_` into a view never reaches the base.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeGuard

import mindspore
import numpy as np
from mindspore import Tensor, mint

from hyper_parallel.platform.api import DTypeLike, Shape
from hyper_parallel.platform.api.tensor import Location
from hyper_parallel.platform.common.backend import unknown_dtype
from hyper_parallel.platform.common.strided import strided_array
from hyper_parallel.platform.mindspore import private
from hyper_parallel.platform.mindspore.placement import is_bound_for_npu, keep_on_host, on_ascend, settled, uploaded
from hyper_parallel.transport.arrays import DTYPES, Array, array_at

NATIVE_DTYPES: dict[str, Any] = {name: getattr(mindspore, name) for name in DTYPES}
_NAMES: dict[object, str] = {key: name for name, native in NATIVE_DTYPES.items() for key in (name, native)}


class MindSporeMemory:
    def is_tensor(self, value: object) -> TypeGuard[Tensor]:
        return isinstance(value, Tensor)

    def dtype_name(self, of: Tensor | DTypeLike) -> str:
        dtype = of.dtype if isinstance(of, Tensor) else of
        try:
            return _NAMES[dtype]
        except (KeyError, TypeError):
            raise unknown_dtype(dtype, "MindSpore") from None

    def device_of(self, tensor: Tensor) -> str:
        if isinstance(tensor, mindspore.Parameter) and tensor.has_init:
            return "meta"  # its initializer has not run
        device = tensor.device
        if device == "CPU":
            return "npu" if is_bound_for_npu(tensor) else "cpu"
        return "npu" if device.startswith("Ascend") else device

    def shape_of(self, tensor: Tensor) -> Shape:
        shape: Shape = private.stored_shape(tensor)
        return shape

    def pinned(self, tensor: Tensor) -> Tensor:
        return tensor.data.pin_memory() if on_ascend() else tensor

    def zeros(self, shape: Shape, dtype: str, device: str) -> Tensor:
        if device == "cpu":
            return self.host_tensor(np.zeros(shape, DTYPES[dtype]))
        if device == "meta":
            with mindspore.DeviceCtx("meta"):
                return mint.empty(tuple(shape), dtype=NATIVE_DTYPES[dtype])
        return mint.zeros(tuple(shape), dtype=NATIVE_DTYPES[dtype])

    def empty(self, shape: Shape, dtype: str, device: str, *, pinned: bool = False) -> Tensor:
        if device == "npu":
            return mint.empty(tuple(shape), dtype=NATIVE_DTYPES[dtype])
        if pinned and on_ascend():
            return mint.empty(tuple(shape), dtype=NATIVE_DTYPES[dtype], device="CPU", pin_memory=True)
        return self.zeros(shape, dtype, device)

    def arange(self, start: int, stop: int, device: str) -> Tensor:
        if device == "cpu":
            return self.host_tensor(np.arange(start, stop, dtype=np.int64))
        return mint.arange(start, stop, dtype=mindspore.int64)

    def from_numpy(self, array: Array, device: str) -> Tensor:
        tensor = self.host_tensor(np.array(array, order="C"))
        return tensor if device == "cpu" else self._moved(tensor, device)

    def to_numpy(self, tensor: Tensor) -> Array:
        if self._is_strided_host(tensor):
            return np.array(strided_array(self, tensor), order="C")
        # MindSpore has a bfloat16 of its own for numpy; ours is that of ml_dtypes.
        return np.array(tensor.data.asnumpy().view(DTYPES[self.dtype_name(tensor)]), order="C")

    def copy(self, tensor: Tensor, device: str | None = None) -> Tensor:
        if on_ascend():
            device = device or self.device_of(tensor)
            if device == "npu" and tensor.device != "CPU":
                return mint.clone(tensor.data) if tensor.is_contiguous() else tensor.data.contiguous()
        copy = self.host_tensor(self.to_numpy(tensor))
        return copy if device in (None, "cpu") else self._moved(copy, device)

    def _moved(self, own: Tensor, device: str | None) -> Tensor:
        if device != "npu":
            raise ValueError(f"MindSpore cannot copy a tensor to {device!r}. Use 'npu' or 'cpu'.")
        return uploaded(own)

    def alias(self, tensor: Tensor, shape: Shape | None = None) -> Tensor:
        alias = settled(tensor).data
        if shape is None or shape == alias.shape:
            return alias
        if alias.device == "meta":
            return self.zeros(shape, self.dtype_name(alias), "meta")
        count = math.prod(shape)
        if on_ascend() and alias.device == "CPU":  # a view would move it
            return self.host_tensor(alias.asnumpy().reshape(-1)[:count].reshape(shape))
        return (alias if count == alias.size else alias.reshape((-1,))[:count]).reshape(shape)

    def is_contiguous(self, tensor: Tensor) -> bool:
        return tensor.is_contiguous()

    def contiguous(self, tensor: Tensor) -> Tensor:
        alias = settled(tensor).data
        if alias.is_contiguous():  # it would copy a run of rows too
            return alias
        return self.host_tensor(self.to_numpy(alias)) if self._is_strided_host(alias) else alias.contiguous()

    def write(self, target: Tensor, source: Tensor, start: int = 0) -> None:
        if target.device == "CPU":
            values = self.host_array(source) if self._is_plain_host(source) else self.to_numpy(source).ravel()
            self.host_array(target)[start : start + values.size] = values
        elif source.size:
            # Only between tensors on the NPU does `copy_` take another dtype or order.
            moved = self.copy(source, "npu") if source.device == "CPU" else source.data
            target.data.view(-1).narrow(0, start, source.size).view(source.shape).copy_(moved)

    def add(self, targets: Sequence[Tensor], terms: Sequence[Tensor]) -> None:
        for target, term in zip(targets, terms):
            if self.device_of(target) == "cpu":
                array, term = self.host_array(target), self.contiguous(term)
                with np.errstate(all="ignore"):
                    np.add(array, self.host_array(term), out=array, casting="unsafe")
            else:
                self.alias(target).add_(self.alias(term).to(target.dtype))

    def scale(self, tensors: Sequence[Tensor], factor: Tensor) -> None:
        on_host = [tensor for tensor in tensors if self.device_of(tensor) == "cpu"]
        number = np.float32(float(factor) if on_host else 1)  # reading it would make a device wait
        with np.errstate(all="ignore"):
            for tensor in on_host:
                if tensor.is_contiguous():
                    array = self.host_array(tensor)
                    np.multiply(array, number, out=array, casting="unsafe")
                else:
                    array = self.to_numpy(tensor)
                    tensor.data = self.host_tensor(np.multiply(array, number, out=array, casting="unsafe"))
        if len(on_host) < len(tensors):
            factor = self.copy(factor, "npu") if factor.device == "CPU" else factor.data
            factors = {dtype: factor.to(dtype) for dtype in {tensor.dtype for tensor in tensors}}
            for tensor in tensors:
                if self.device_of(tensor) != "cpu":
                    self.alias(tensor).mul_(factors[tensor.dtype])

    def host_array(self, tensor: Tensor) -> Array:
        # `data_ptr` waits for pending ops, and unlike `asnumpy` it does not copy a view.
        return array_at(tensor.data_ptr(), math.prod(private.stored_shape(tensor)), DTYPES[_NAMES[tensor.dtype]])

    def host_addresses(self, tensors: Sequence[Tensor]) -> list[int] | None:
        addresses = []
        for tensor in tensors:
            if type(tensor) is not Tensor or tensor.device != "CPU" or not tensor.is_contiguous():
                return None
            addresses.append(tensor.data_ptr())
        return None if 0 in addresses or (on_ascend() and any(map(is_bound_for_npu, tensors))) else addresses

    def host_tensor(self, array: Array) -> Tensor:
        tensor = mindspore.from_numpy(array)
        if on_ascend():
            keep_on_host(tensor, array)
        return tensor

    def storage_key(self, tensor: Tensor) -> int:
        try:
            return tensor.untyped_storage().data_ptr()
        except RuntimeError:  # it has no memory yet
            return 0

    def locate(self, view: Tensor) -> Location:
        return view.shape, tuple(view.stride()), view.storage_offset()

    def view_at(self, base: Tensor, location: Any) -> Tensor:
        view: Tensor = base.data if location == self.locate(base) else private.as_strided(base.data, *location)
        return view

    def version(self, tensor: Tensor) -> int:
        return int(private.version(tensor))

    def versions(self, tensors: Sequence[Tensor]) -> list[int]:
        return list(map(private.version, tensors))

    def _is_plain_host(self, tensor: Tensor) -> bool:
        return tensor.device == "CPU" and tensor.is_contiguous()

    def _is_strided_host(self, tensor: Tensor) -> bool:
        """MindSpore copies such a view element by element, at a twentieth of numpy's speed."""
        return not tensor.is_contiguous() and tensor.device == "CPU" and tensor.size > 0 and not on_ascend()

    def is_plain(self, tensors: Sequence[Tensor], dtype: str) -> bool:
        if private.trace_context():
            return False
        native = NATIVE_DTYPES[dtype]
        if private.amp_strategy() or (
            on_ascend() and any(isinstance(t, Tensor) and is_bound_for_npu(t) for t in tensors)
        ):
            return False
        return all(
            isinstance(t, Tensor) and t.dtype == native and not t.has_init and t.device == "CPU" and 0 not in t.shape
            for t in tensors
        )

    def address(self, tensor: Tensor) -> int:
        return tensor.data_ptr()

    def strides(self, tensor: Tensor) -> Sequence[int]:
        return tensor.stride()

    def mark_changed(self, tensors: Sequence[Tensor]) -> None:
        pass  # its own optimizers do not either
