"""Float32 ops on the CPU, composed of those of MindSpore's own that are fast there.

Its kernels broadcast, reduce and copy a strided view element by element, at 5 to 8 ns each. A product, a gather of rows
and arithmetic on equal shapes take 1 or 2.
"""

from __future__ import annotations

import functools

import numpy as np
from mindspore import Tensor, mint, ops

from hyper_parallel.platform.api.ops_attention import UNSEEN
from hyper_parallel.platform.mindspore.memory import MindSporeMemory
from hyper_parallel.platform.mindspore.ops_basic import false_when_compiled, matmul_kernel
from hyper_parallel.platform.mindspore.placement import on_ascend

_MEMORY = MindSporeMemory()


@false_when_compiled
def takes(*tensors: Tensor) -> bool:
    return not on_ascend() and _MEMORY.is_plain(tensors, "float32")


def linear(tensor: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`ops.dense` copies the weight to transpose it."""
    if tensor.ndim != 2:
        return linear(tensor.reshape((-1, tensor.shape[-1])), weight, bias).reshape((*tensor.shape[:-1], -1))
    product = matmul_kernel(False, False, True)(tensor, weight)
    return product if bias is None else product + bias


def matmul(left: Tensor, right: Tensor, transpose_right: bool) -> Tensor:
    """A transposed view is read where it lies."""
    (left, is_left_turned), (right, is_right_turned) = _as_stored(left), _as_stored(right)
    return matmul_kernel(left.ndim > 2, is_left_turned, is_right_turned != bool(transpose_right))(left, right)


def _as_stored(tensor: Tensor) -> tuple[Tensor, bool]:
    if tensor.ndim > 1 and not tensor.is_contiguous() and (turned := mint.transpose(tensor, -1, -2)).is_contiguous():
        return turned, True
    return tensor, False


def rms_norm(tensor: Tensor, weight: Tensor, eps: float) -> Tensor:
    width, product = tensor.shape[-1], matmul_kernel(False, False, False)
    rows = tensor.reshape((-1, width))
    scales = mint.rsqrt(product(rows * rows, _averaging(width)) + eps)
    return (rows * product(scales, weight.reshape((1, width)))).reshape(tensor.shape)


def rotary(tensor: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """It gathers the halves of each head, which also puts a view with its heads transposed in order."""
    shape = batch, heads, length, width = tensor.shape
    places = np.arange(batch * heads * length * 2, dtype=np.int64)
    if not tensor.is_contiguous() and (stored := mint.transpose(tensor, 1, 2)).is_contiguous():
        tensor, places = stored, places.reshape(batch, length, heads, 2).swapaxes(1, 2).ravel()
    halves = tensor.reshape((-1, width // 2))
    own, other = (ops.gather(halves, _MEMORY.host_tensor(each), 0).reshape(shape) for each in (places, places ^ 1))
    return own * cos + other * (sin * _signs(width))


@functools.lru_cache(maxsize=4)
def causal_bias(queries: int, keys: int) -> Tensor:
    return _MEMORY.host_tensor(np.triu(np.full((queries, keys), UNSEEN, np.float32), 1))


@functools.lru_cache(maxsize=8)
def _averaging(width: int) -> Tensor:
    return _MEMORY.host_tensor(np.full((width, 1), 1 / width, np.float32))


@functools.lru_cache(maxsize=8)
def _signs(width: int) -> Tensor:
    return _MEMORY.host_tensor(np.repeat(np.array([-1, 1], np.float32), width // 2))
