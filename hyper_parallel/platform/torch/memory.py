"""Memory on torch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from hyper_parallel.platform.api import DTypeLike, Shape
from hyper_parallel.platform.api.tensor import Location
from hyper_parallel.platform.common.backend import unknown_dtype
from hyper_parallel.platform.torch import private
from hyper_parallel.platform.torch.autograd import refuse_transforms
from hyper_parallel.platform.torch.device import upload
from hyper_parallel.transport.arrays import DTYPES, Array

NATIVE_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPES}
_NAMES: dict[object, str] = {key: name for name, native in NATIVE_DTYPES.items() for key in (name, native)}
_BFLOAT16 = DTYPES["bfloat16"]
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class TorchMemory:
    def is_tensor(self, value: object) -> TypeGuard[Tensor]:
        return isinstance(value, Tensor)

    def dtype_name(self, of: Tensor | DTypeLike) -> str:
        dtype = of.dtype if isinstance(of, Tensor) else of
        try:
            return _NAMES[dtype]
        except (KeyError, TypeError):
            raise unknown_dtype(dtype, "torch") from None

    def device_of(self, tensor: Tensor) -> str:
        return "cpu" if tensor.is_cpu else tensor.device.type

    def shape_of(self, tensor: Tensor) -> Shape:
        with private.disable_subclasses():
            return tuple(tensor.shape)

    def pinned(self, tensor: Tensor) -> Tensor:
        return self.alias(tensor).pin_memory() if torch.accelerator.is_available() else tensor

    def zeros(self, shape: Shape, dtype: str, device: str) -> Tensor:
        return torch.zeros(shape, dtype=NATIVE_DTYPES[dtype], device=device)

    def empty(self, shape: Shape, dtype: str, device: str, *, pinned: bool = False) -> Tensor:
        pinned = pinned and torch.accelerator.is_available()
        return torch.empty(shape, dtype=NATIVE_DTYPES[dtype], device=device, pin_memory=pinned)

    def arange(self, start: int, stop: int, device: str) -> Tensor:
        return torch.arange(start, stop, device=device)

    def from_numpy(self, array: Array, device: str) -> Tensor:
        tensor = self.host_tensor(np.require(array, requirements=["C", "W"]))
        return self.copy(tensor, device) if device in ("cpu", "meta") else upload(tensor, device)

    def to_numpy(self, tensor: Tensor) -> Array:
        copy = self.copy(tensor, "cpu")
        return self.host_array(copy).reshape(copy.shape)

    def copy(self, tensor: Tensor, device: str | None = None) -> Tensor:
        with private.disable_subclasses():
            return tensor.detach().to(device or tensor.device, copy=True, memory_format=torch.contiguous_format)

    def alias(self, tensor: Tensor, shape: Shape | None = None) -> Tensor:
        if shape is None and type(tensor) is Tensor:
            return tensor.detach()
        alias = _plain(tensor)
        if shape is None or shape == alias.shape:
            return alias
        return alias.view(-1)[: math.prod(shape)].view(shape).detach()

    def is_contiguous(self, tensor: Tensor) -> bool:
        return tensor.is_contiguous()

    def contiguous(self, tensor: Tensor) -> Tensor:
        if type(tensor) is not Tensor or tensor.requires_grad:
            tensor = _plain(tensor)
        return tensor.to_dense() if tensor.is_sparse else tensor.contiguous()

    def write(self, target: Tensor, source: Tensor, start: int = 0) -> None:
        with private.disable_subclasses():
            target.detach().view(-1).narrow(0, start, source.numel()).view(source.shape).copy_(source.detach())

    def add(self, targets: Sequence[Tensor], terms: Sequence[Tensor]) -> None:
        with torch.no_grad(), private.disable_subclasses():
            for target, term in zip(targets, terms):
                target.add_(term)

    def scale(self, tensors: Sequence[Tensor], factor: Tensor) -> None:
        by_device: dict[torch.device, list[Tensor]] = {}
        with torch.no_grad(), private.disable_subclasses():
            for tensor in tensors:
                by_device.setdefault(tensor.device, []).append(tensor)
            for device, group in by_device.items():
                private.foreach_mul_(group, factor.to(device))

    def host_array(self, tensor: Tensor) -> Array:
        if type(tensor) not in _PLAIN_TYPES:
            tensor = _plain(tensor)
        try:
            if tensor.dtype is torch.bfloat16:
                return tensor.detach().view(torch.int16).numpy().ravel().view(_BFLOAT16)
            return tensor.numpy(force=True).ravel()
        except RuntimeError:
            refuse_transforms()
            raise

    def host_addresses(self, tensors: Sequence[Tensor]) -> list[int] | None:
        addresses = []
        try:
            for t in tensors:
                if type(t) not in _PLAIN_TYPES or not (t.is_cpu and t.is_contiguous()) or t.is_neg() or t.is_conj():
                    return None
                addresses.append(t.data_ptr())
        except RuntimeError:  # a transform's wrapper has no memory
            return None
        return None if 0 in addresses else addresses

    def host_tensor(self, array: Array) -> Tensor:
        if array.dtype is _BFLOAT16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    def storage_key(self, tensor: Tensor) -> int:
        try:
            return tensor.untyped_storage().data_ptr()
        except RuntimeError:  # sparse tensors and wrappers have no storage
            return 0

    def locate(self, view: Tensor) -> Location:
        return view.dtype, view.shape, view.stride(), view.storage_offset()

    def view_at(self, base: Tensor, location: Any) -> Tensor:
        dtype, shape, stride, offset = location
        base = base.detach() if base.requires_grad else base
        return (base if dtype is base.dtype else base.view(-1).view(dtype)).as_strided(shape, stride, offset)

    def version(self, tensor: Tensor) -> int:
        return 0 if tensor.is_inference() else int(private.version(tensor))

    def versions(self, tensors: Sequence[Tensor]) -> list[int]:
        try:
            return list(map(private.version, tensors))
        except RuntimeError:  # inference tensors have none
            return list(map(self.version, tensors))

    def is_plain(self, tensors: Sequence[Tensor], dtype: str) -> bool:
        if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu") or private.functorch_is_active():
            return False
        if private.dispatch_mode_count() or private.is_tracing() or private.is_in_forward_mode():
            return False
        native = NATIVE_DTYPES[dtype]
        return all(type(t) in _PLAIN_TYPES and t.dtype is native and t.is_cpu and _is_dense(t) for t in tensors)

    def address(self, tensor: Tensor) -> int:
        return tensor.data_ptr()

    def strides(self, tensor: Tensor) -> Sequence[int]:
        return tensor.stride()

    def mark_changed(self, tensors: Sequence[Tensor]) -> None:
        torch.autograd.graph.increment_version(list(tensors))


def _plain(tensor: Tensor) -> Tensor:
    """Detached, and without the behaviour of a guard's subclass."""
    if type(tensor) in _PLAIN_TYPES:
        return tensor.detach()
    with private.disable_subclasses():
        return tensor.detach()


def _is_dense(tensor: Tensor) -> bool:
    """Whether its memory holds its values: `x.conj().imag` has the other sign there, and some gradients have none."""
    if tensor.layout is not torch.strided or tensor.is_neg() or tensor.is_nested or not private.has_storage(tensor):
        return False
    return tensor.numel() > 0 and tensor.data_ptr() != 0
