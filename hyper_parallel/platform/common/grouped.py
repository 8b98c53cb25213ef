"""Products of groups of rows: their gradients, and the loop that serves where a backend has no kernel."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Generic, cast

import numpy as np

from hyper_parallel.platform import platform_of
from hyper_parallel.platform.api import Platform, SavingNode, Shape, T
from hyper_parallel.transport.arrays import Array

ASCEND_MOST_GROUPS, ASCEND_WIDEST = 1024, 65535


class GroupedProducts(ABC, Generic[T]):
    """A backend gives the bare kernels, which have no gradients that we can use."""

    @abstractmethod
    def _kernel_takes(self, like: T, dtype: str, shape: Shape) -> bool:
        """Matrices of this dtype and shape, on the device of `like`."""

    @abstractmethod
    def _matmul_kernel(self, rows: T, matrices: T, ends: T, transpose_right: bool) -> T: ...

    @abstractmethod
    def _outer_kernel(self, left: T, right: T, ends: T, filled: bool) -> T: ...

    def _product_dtype(self, tensor: T) -> str:
        return _platform(tensor).memory.dtype_name(tensor)

    def has_grouped_kernel(self, matrices: T) -> bool:
        return self._kernel_takes(matrices, self._product_dtype(matrices), matrices.shape)

    def grouped_matmul(self, rows: T, matrices: T, ends: T, transpose_right: bool = False, filled: bool = False) -> T:
        if rows.ndim != 2 or matrices.ndim != 3 or rows.shape[1] != matrices.shape[1 + transpose_right]:
            raise ValueError(f"Rows of shape {tuple(rows.shape)} do not fit matrices of shape {tuple(matrices.shape)}.")
        if tuple(ends.shape) != (matrices.shape[0],):
            raise ValueError(f"{matrices.shape[0]} matrices need as many ends, not shape {tuple(ends.shape)}.")
        platform = _platform(rows)
        alias, apply = platform.memory.alias, platform.autograd.apply
        rows, matrices = (platform.ops.cast(tensor, self._product_dtype(tensor)) for tensor in (rows, matrices))
        if not platform.autograd.is_recording():
            return self._matmul(alias(rows), alias(matrices), ends, transpose_right)

        def of_matrices(grad: T, rows: T) -> T:
            return self.grouped_outer(*((grad, rows) if transpose_right else (rows, grad)), ends, filled)

        def of_rows(grad: T, matrices: T) -> T:
            return self._matmul(grad, matrices, ends, not transpose_right)

        # A node for each factor, so that a pipeline can put off the gradient of the matrices.
        with platform.autograd.no_grad():
            product = self._matmul(alias(rows), alias(matrices), ends, transpose_right)
        for factor, other, gradient in (matrices, rows, of_matrices), (rows, matrices, of_rows):
            if platform.autograd.requires_grad(factor):
                (product,) = apply(_Factor(alias(other), gradient), [product, factor])
        return product

    def grouped_outer(self, left: T, right: T, ends: T, filled: bool = False) -> T:
        platform, shape = _platform(left), (ends.shape[0], left.shape[1], right.shape[1])
        ops, memory = platform.ops, platform.memory
        left, right, dtype = memory.alias(left), memory.alias(right), memory.dtype_name(left)
        if not left.shape[0]:
            return memory.zeros(shape, dtype, memory.device_of(left))
        if self._kernel_takes(left, dtype, shape):
            return self._outer_kernel(left, right, ends, filled)
        sizes = _sizes(memory.to_numpy(ends), left.shape[0])
        pairs = zip(ops.split(left, sizes, 0), ops.split(right, sizes, 0))
        return cast(T, ops.cat([ops.matmul(ops.transpose(a, 0, 1), b) for a, b in pairs], 0).reshape(shape))

    def _matmul(self, rows: T, matrices: T, ends: T, transpose_right: bool) -> T:
        platform = _platform(rows)
        ops, memory = platform.ops, platform.memory
        if not rows.shape[0]:
            shape = 0, matrices.shape[2 - transpose_right]
            return memory.zeros(shape, memory.dtype_name(rows), memory.device_of(rows))
        if self._kernel_takes(matrices, memory.dtype_name(matrices), matrices.shape):
            return self._matmul_kernel(rows, matrices, ends, transpose_right)
        runs = enumerate(ops.split(rows, _sizes(memory.to_numpy(ends), rows.shape[0]), 0))
        return ops.cat([ops.matmul(run, cast(T, matrices[i]), transpose_right) for i, run in runs if run.shape[0]], 0)


class _Factor(SavingNode[T]):
    """Makes a product that is already computed depend on one of its factors."""

    def __init__(self, other: T, gradient: Callable[[T, T], T]) -> None:
        self.saved, self._gradient = (other,), gradient

    def forward(self, *inputs: T) -> Sequence[T]:
        return (_platform(inputs[0]).memory.alias(inputs[0]),)

    def backward(self, *grads: T | None) -> Sequence[T | None]:
        grad = cast(T, grads[0])
        return grad if self.needed[0] else None, self._gradient(grad, self.saved[0]) if self.needed[1] else None


def ascend_takes(dtype: str, shape: Shape) -> bool:
    """The limits of CANN's GroupedMatmul, which is behind the kernels of both frameworks."""
    is_float = dtype in ("float16", "bfloat16", "float32")
    return is_float and 1 < shape[0] <= ASCEND_MOST_GROUPS and all(0 < width <= ASCEND_WIDEST for width in shape[1:])


def group_on_host(keys: Array, groups: int) -> tuple[Array, Array, Array]:
    """`group_by`. numpy sorts narrow keys by radix, which neither framework's CPU beats."""
    order = np.argsort(keys.astype(np.min_scalar_type(groups)), kind="stable")
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return order, inverse, np.bincount(keys, minlength=groups).cumsum()


def _sizes(ends: Array, rows: int) -> list[int]:
    sizes = [stop - start for start, stop in itertools.pairwise([0, *ends.tolist()])]
    if min(sizes) < 0 or sum(sizes) != rows:
        raise ValueError(f"The ends of groups must ascend to the number of rows, {rows}, not {ends.tolist()}.")
    return sizes


def _platform(tensor: T) -> Platform[T]:
    return cast("Platform[T]", platform_of(tensor))
