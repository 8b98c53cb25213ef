"""Each op's forward and backward as calls into the C library. `cpu.py` has checked the arguments."""

from __future__ import annotations

import ctypes
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hyper_parallel.custom_ops import library, recorded
from hyper_parallel.platform import Platform, SavingNode, Shape, Tensor
from hyper_parallel.platform.api.ops import AdamWStep
from hyper_parallel.platform.common.strided import strided_array
from hyper_parallel.transport.arrays import Array


class Host:
    """The library, and what its calls need from the platform."""

    def __init__(self, platform: Platform, opened: library.Library) -> None:
        self.functions = opened.functions
        self.memory, self.ops = platform.memory, platform.ops
        self._own = threading.local()

    def matmul_scratch(self) -> int:
        """One for each thread, since a call lets go of the GIL. It is kept, and so stays in the cache."""
        if not hasattr(self._own, "address"):
            self._own.array = np.empty(self.functions["matmul_scratch"](), np.float32)
            self._own.address = self._own.array.ctypes.data
        return int(self._own.address)

    def is_token_major(self, tensor: Tensor) -> bool:
        """Whether it is [batch, heads, rows, width] over memory that is [batch, rows, heads, width], as projected."""
        if tensor.ndim != 4:
            return False
        _, head, row, column = self.memory.strides(tensor)
        return column == 1 and head < row and not self.memory.is_contiguous(tensor)


class Call:
    """Turns tensors into addresses, and keeps any copy made for that alive until the function returns."""

    __slots__ = ("_alive", "_host", "results")

    def __init__(self, host: Host) -> None:
        self._host = host
        self._alive: list[object] = []
        self.results: list[Any] = []

    def read(self, tensor: Tensor) -> int:
        if not self._host.memory.is_contiguous(tensor):
            tensor = self._host.memory.contiguous(tensor)
        self._alive.append(tensor)
        return self._host.memory.address(tensor)

    def grad(self, tensor: Tensor) -> Tensor:
        """MindSpore does not cast a gradient to its output's dtype."""
        return self._host.ops.cast(tensor, "float32")

    def array(self, tensor: Tensor) -> Array:
        self._alive.append(tensor)
        return strided_array(self._host.memory, tensor)

    def matrix(self, tensor: Tensor, transposed: bool = False) -> tuple[int, int, int]:
        """An address and two strides, so that no view needs a copy."""
        self._alive.append(tensor)
        row, column = self._host.memory.strides(tensor)[:: -1 if transposed else 1]
        return self._host.memory.address(tensor), row, column

    def heads(self, tensor: Tensor) -> library.Heads:
        """An address and three strides, so that a view with its heads transposed needs no copy."""
        memory = self._host.memory
        if (strides := memory.strides(tensor))[3] == 1:
            self._alive.append(tensor)
            return library.Heads(memory.address(tensor), *strides[:3])
        _, heads, rows, width = tensor.shape
        return library.Heads(self.read(tensor), heads * rows * width, rows * width, width)

    def result(self, shape: Shape, needed: bool = True) -> int | None:
        array = np.empty(shape, np.float32) if needed else None
        self.results.append(None if array is None else self._host.memory.host_tensor(array))
        return None if array is None else array.ctypes.data

    def result_array(self, shape: Shape, token_major: bool = False) -> Array:
        """A gradient that lies in memory as its input did passes back through `transpose` and `reshape` uncopied."""
        array = np.empty((shape[0], shape[2], shape[1], shape[3]) if token_major else shape, np.float32)
        tensor = self._host.memory.host_tensor(array)
        self.results.append(self._host.ops.transpose(tensor, 1, 2) if token_major else tensor)
        return array.swapaxes(1, 2) if token_major else array

    def scratch(self, count: int) -> int:
        array = np.empty(count, np.float32)
        self._alive.append(array)
        return array.ctypes.data

    def run(self, name: str, *arguments: object) -> Any:
        return self._host.functions[name](*arguments)


def _heads_of(array: Array) -> object:
    batch, head, row, _ = array.strides
    return ctypes.byref(library.Heads(array.ctypes.data, batch // 4, head // 4, row // 4))


class Kernel(SavingNode[Tensor]):
    compute: Callable[..., Sequence[Tensor]]
    gradients: Callable[..., Sequence[Tensor | None]]
    records_backward = True

    def __init__(self, host: Host) -> None:
        self.host = host

    def saves(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return inputs

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        self.saved = self.saves(inputs)
        return self.compute(*inputs)

    def backward(self, *grads: Tensor | None) -> Sequence[Tensor | None]:
        if grads[0] is not None and recorded.is_needed(self, grads[0]):
            return recorded.gradients(self, grads[0])
        return self.gradients(grads[0], self.saved)


class Linear(Kernel):
    def saves(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return inputs[:2]

    def compute(self, *inputs: Tensor) -> Sequence[Tensor]:
        call, (x, weight, *bias) = Call(self.host), inputs
        leading, (outputs, width) = x.shape[:-1], weight.shape
        operands = call.read(x), call.read(weight), call.read(bias[0]) if bias else None
        result, scratch = call.result((*leading, outputs)), self.host.matmul_scratch()
        call.run("linear", result, scratch, *operands, math.prod(leading), width, outputs)
        return call.results

    def gradients(self, grad: Tensor, saved: Sequence[Tensor]) -> Sequence[Tensor | None]:
        call, (x, weight) = Call(self.host), saved
        shape, (outputs, width) = x.shape, weight.shape
        results = map(call.result, (shape, (outputs, width), (outputs,)), (*self.needed, False))
        operands = self.host.matmul_scratch(), *map(call.read, (call.grad(grad), x, weight))
        call.run("linear_backward", *results, *operands, math.prod(shape[:-1]), width, outputs)
        return call.results[: len(self.needed)]


class Matmul(Kernel):
    def __init__(self, host: Host, transpose_right: bool) -> None:
        self.host, self.transposed = host, transpose_right

    def compute(self, *inputs: Tensor) -> Sequence[Tensor]:
        return [self._product(inputs[0], False, inputs[1], self.transposed)]

    def gradients(self, grad: Tensor, saved: Sequence[Tensor]) -> Sequence[Tensor | None]:
        grad, (left, right) = Call(self.host).grad(grad), saved
        first, second = (grad, left) if self.transposed else (left, grad)
        return (
            self._product(grad, False, right, not self.transposed) if self.needed[0] else None,
            self._product(first, True, second, False) if self.needed[1] else None,
        )

    def _product(self, left: Tensor, transpose_left: bool, right: Tensor, transpose_right: bool) -> Tensor:
        call, (rows, terms) = Call(self.host), left.shape[:: -1 if transpose_left else 1]
        columns = right.shape[0 if transpose_right else 1]
        operands = *call.matrix(left, transpose_left), *call.matrix(right, transpose_right)
        call.run("matmul", call.result((rows, columns)), self.host.matmul_scratch(), *operands, rows, columns, terms)
        product: Tensor = call.results[0]
        return product


class RMSNorm(Kernel):
    def __init__(self, host: Host, eps: float) -> None:
        self.host, self.eps = host, eps

    def compute(self, *inputs: Tensor) -> Sequence[Tensor]:
        call, shape = Call(self.host), inputs[0].shape
        call.run("rms_norm", call.result(shape), *map(call.read, inputs), math.prod(shape[:-1]), shape[-1], self.eps)
        return call.results

    def gradients(self, grad: Tensor, saved: Sequence[Tensor]) -> Sequence[Tensor | None]:
        call, shape = Call(self.host), saved[0].shape
        buffers = call.result(shape), call.result(shape[-1:]), *map(call.read, (call.grad(grad), *saved))
        call.run("rms_norm_backward", *buffers, math.prod(shape[:-1]), shape[-1], self.eps)
        return call.results


class SwiGLU(Kernel):
    def compute(self, *inputs: Tensor) -> Sequence[Tensor]:
        call, shape = Call(self.host), inputs[0].shape
        call.run("swiglu", call.result(shape), *map(call.read, inputs), math.prod(shape))
        return call.results

    def gradients(self, grad: Tensor, saved: Sequence[Tensor]) -> Sequence[Tensor | None]:
        call, shape = Call(self.host), saved[0].shape
        buffers = call.result(shape), call.result(shape), *map(call.read, (call.grad(grad), *saved))
        call.run("swiglu_backward", *buffers, math.prod(shape))
        return call.results


class Rotary(Kernel):
    def saves(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return inputs[1:]

    def compute(self, *inputs: Tensor) -> Sequence[Tensor]:
        self.token_major = self.host.is_token_major(inputs[0])
        return self._rotate(Call(self.host), inputs[0], inputs[1:], transposed=False)

    def gradients(self, grad: Tensor, saved: Sequence[Tensor]) -> Sequence[Tensor | None]:
        call = Call(self.host)
        return *self._rotate(call, call.grad(grad), saved, transposed=True), None, None

    def _rotate(self, call: Call, x: Tensor, tables: Sequence[Tensor], transposed: bool) -> Sequence[Tensor]:
        shape = x.shape
        stride = shape[2] * shape[3] if tables[0].shape[0] > 1 else 0
        result = _heads_of(call.result_array(shape, transposed and self.token_major))
        call.run("rotary", result, ctypes.byref(call.heads(x)), *map(call.read, tables), stride, *shape, transposed)
        return call.results


class Attention(Kernel):
    """Its output is [batch, queries, heads, width], in which order the next projection reads it."""

    def __init__(self, host: Host, causal: bool, scale: float) -> None:
        self.host, self.causal, self.scale = host, bool(causal), scale

    def compute(self, *inputs: Tensor) -> Sequence[Tensor]:
        call = Call(self.host)
        problem, scratch = self._describe(call, inputs)
        batch, heads, queries, _ = inputs[0].shape
        result = call.result_array((batch, queries, heads, inputs[2].shape[3]))
        call.run("attention", _heads_of(result.swapaxes(1, 2)), scratch, problem)
        return call.results

    def gradients(self, grad: Tensor, saved: Sequence[Tensor]) -> Sequence[Tensor | None]:
        call = Call(self.host)
        problem, scratch = self._describe(call, saved)
        results = [_heads_of(call.result_array(x.shape, self.host.is_token_major(x))) for x in saved[:3]]
        incoming = call.heads(call.grad(grad))
        incoming.head, incoming.row = incoming.row, incoming.head
        call.run("attention_backward", *results, scratch, ctypes.byref(incoming), problem)
        return [*call.results, None][: len(saved)]

    def _describe(self, call: Call, inputs: Sequence[Tensor]) -> tuple[object, int]:
        (batch, heads, queries, width), (_, key_heads, keys, value_width) = inputs[0].shape, inputs[2].shape
        mask: tuple[int | None, ...] = (None, 0, 0, 0, 0)
        if len(inputs) > 3:
            sizes = (1, 1, 1, 1, *inputs[3].shape)[-4:]
            mask = call.read(inputs[3]), *(math.prod(sizes[dim + 1 :]) * (sizes[dim] > 1) for dim in range(4))
        counts = batch, heads, key_heads, queries, keys, width, value_width
        problem = ctypes.byref(library.Attention(*map(call.heads, inputs[:3]), *mask, *counts, self.causal, self.scale))
        return problem, call.scratch(call.run("attention_scratch", problem))


class CrossEntropy(Kernel):
    def __init__(self, host: Host, ignored: int) -> None:
        self.host, self.ignored = host, ignored

    def compute(self, *inputs: Tensor) -> Sequence[Tensor]:
        call = Call(self.host)
        self._run(call, "cross_entropy", call.result(()), call.scratch(inputs[0].shape[-1]), inputs)
        return call.results

    def gradients(self, grad: Tensor, saved: Sequence[Tensor]) -> Sequence[Tensor | None]:
        call = Call(self.host)
        self._run(call, "cross_entropy_backward", call.result(saved[0].shape), call.read(call.grad(grad)), saved)
        return call.results[0], None

    def _run(self, call: Call, name: str, result: int | None, other: int, inputs: Sequence[Tensor]) -> None:
        *leading, classes = inputs[0].shape
        row = call.run(name, result, other, *map(call.read, inputs), math.prod(leading), classes, self.ignored)
        if row >= 0:
            raise IndexError(
                f"Label {self.host.memory.to_numpy(inputs[1]).flat[row]} is out of bounds for {classes} classes. "
                f"Check the vocabulary's size, and mark a token to ignore with {self.ignored}."
            )


def adamw(host: Host, parameter: Tensor, grad: Tensor, first: Tensor, second: Tensor, step: AdamWStep) -> None:
    call, correction = Call(host), math.sqrt(1 - step.beta2**step.step)
    buffers = map(call.read, (parameter, grad, first, second))
    decay, size = 1 - step.lr * step.weight_decay, step.lr * correction / (1 - step.beta1**step.step)
    rates = 1 - step.beta1, 1 - step.beta2
    call.run("adamw", *buffers, math.prod(parameter.shape), *rates, decay, size, step.eps * correction)
