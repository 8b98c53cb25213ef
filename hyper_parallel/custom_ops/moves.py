"""The ops that only move values. `cpu.py` has checked the arguments."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from hyper_parallel.custom_ops.kernels import Call, Host, Kernel
from hyper_parallel.platform import Tensor, autograd
from hyper_parallel.transport.arrays import Array


class Move(Kernel):
    def saves(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return ()


class Rows(Move):
    """`table[indices]`."""

    def __init__(self, host: Host, indices: Array) -> None:
        self.host, self.indices = host, indices

    def compute(self, *inputs: Tensor) -> Sequence[Tensor]:
        call, self.shape = Call(self.host), inputs[0].shape
        rows = call.array(inputs[0])[self.indices.ravel()].reshape((*self.indices.shape, *self.shape[1:]))
        return [self.host.memory.host_tensor(np.ascontiguousarray(rows))]

    def gradients(self, grad: Tensor, saved: Sequence[Tensor]) -> Sequence[Tensor | None]:
        call, table = Call(self.host), np.zeros(self.shape, np.float32)
        rows, width = call.read(call.grad(grad)), math.prod(self.shape[1:])
        call.run("add_rows", table.ctypes.data, rows, self.indices.ctypes.data, self.indices.size, width)
        return [self.host.memory.host_tensor(table)]


class Split(Move):
    """It copies. The backward of each view would fill a whole tensor, and all of those would then be added up."""

    def __init__(self, host: Host, sizes: Sequence[int], dim: int) -> None:
        self.host, self.edges, self.dim = host, list(itertools.accumulate(sizes[:-1])), dim

    def compute(self, *inputs: Tensor) -> Sequence[Tensor]:
        call, self.shape, self.token_major = Call(self.host), inputs[0].shape, self.host.is_token_major(inputs[0])
        for part in np.split(call.array(inputs[0]), self.edges, self.dim):
            call.result_array(part.shape)[...] = part
        return call.results

    def backward(self, *grads: Tensor | None) -> Sequence[Tensor | None]:
        call = Call(self.host)
        parts = [call.grad(cast(Tensor, grad)) for grad in grads]
        if autograd.is_recording() or not self.host.memory.is_plain(parts, "float32"):
            return [self.host.ops.cat(parts, self.dim)]
        np.concatenate(list(map(call.array, parts)), self.dim, out=call.result_array(self.shape, self.token_major))
        return call.results


class Cat(Move):
    def __init__(self, host: Host, dim: int) -> None:
        self.host, self.dim = host, dim

    def compute(self, *inputs: Tensor) -> Sequence[Tensor]:
        call, dim, shape = Call(self.host), self.dim, inputs[0].shape
        self.sizes = [tensor.shape[dim] for tensor in inputs]
        whole = call.result_array((*shape[:dim], sum(self.sizes), *shape[dim + 1 :]))
        np.concatenate(list(map(call.array, inputs)), dim, out=whole)
        return call.results

    def gradients(self, grad: Tensor, saved: Sequence[Tensor]) -> Sequence[Tensor | None]:
        runs = zip(itertools.accumulate(self.sizes, initial=0), self.sizes, self.needed)
        return [self.host.ops.narrow(grad, self.dim, start, size) if needed else None for start, size, needed in runs]
