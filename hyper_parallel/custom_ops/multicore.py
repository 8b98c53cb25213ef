"""The threaded kernels of csrc/multicore, which take tokens to their experts and back.

They trust the shapes, so a call that does not fit goes to the portable op. The indices they check themselves.
"""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from hyper_parallel import native
from hyper_parallel.custom_ops import recorded
from hyper_parallel.custom_ops.library import ExtensionLoadError, ExtensionMissingError
from hyper_parallel.custom_ops.registry import Registry
from hyper_parallel.platform import SavingNode, Shape, Tensor, autograd, memory, ops
from hyper_parallel.transport.arrays import DTYPES
from hyper_parallel.transport.pool import POOL

_VERSION = 1
_FLOAT32 = DTYPES["float32"]
_SIGNATURES = {"permute": ("ppp", "i"), "combine": ("pppp", "i"), "combine_backward": ("pppppp", "i")}
_REBUILD = "Run `bash build.sh --multicore all --strict on` in the source tree, and install the wheel from dist/."


def open_library() -> dict[str, Any]:
    path = native.path_of("multicore")
    try:
        return native.open_component("multicore", _VERSION, _SIGNATURES)
    except FileNotFoundError as error:
        raise ExtensionMissingError(f"The multicore ops are not built: there is no {path}. {_REBUILD}") from error
    except OSError as error:
        raise ExtensionLoadError(f"The multicore ops in {path} do not load: {error}. {_REBUILD}") from error


class MulticoreOps:
    def __init__(self, functions: dict[str, Any]) -> None:
        self._functions = functions

    def add(self, registry: Registry) -> None:
        registry.add("permute_tokens", self.permute_tokens)
        registry.add("unpermute_tokens", self.unpermute_tokens)

    def permute_tokens(self, tokens: Tensor, order: Tensor, inverse: Tensor, top_k: int) -> object:
        if not (_are_matrices(tokens) and _can_route(order, inverse, tokens.shape[0] * top_k)):
            return NotImplemented
        routing = _Routing(self._functions, order, inverse, tokens.shape[0], top_k, tokens.shape[1])
        return autograd.apply(Permute(routing), (tokens,))[0]

    def unpermute_tokens(self, rows: Tensor, weights: Tensor, order: Tensor, inverse: Tensor) -> object:
        if not (_are_matrices(rows, weights) and _can_route(order, inverse, rows.shape[0])):
            return NotImplemented
        if rows.shape[0] != weights.shape[0] * weights.shape[1]:
            return NotImplemented
        routing = _Routing(self._functions, order, inverse, weights.shape[0], weights.shape[1], rows.shape[1])
        return autograd.apply(Unpermute(routing), (rows, weights))[0]


def _are_matrices(*tensors: Tensor) -> bool:
    return memory.is_plain(tensors, "float32") and all(tensor.ndim == 2 for tensor in tensors)


def _can_route(order: Tensor, inverse: Tensor, choices: int) -> bool:
    return memory.is_plain((order, inverse), "int64") and order.shape == inverse.shape == (choices,)


class _Routing(NamedTuple):
    functions: dict[str, Any]
    order: Tensor
    inverse: Tensor
    tokens: int
    top_k: int
    width: int

    def run(self, name: str, shapes: Sequence[Shape], *inputs: Tensor | None) -> list[Tensor]:
        given = self.order, self.inverse, *inputs
        held = [t if t is None or memory.is_contiguous(t) else memory.contiguous(t) for t in given]
        order, inverse, *addresses = [None if tensor is None else memory.address(tensor) for tensor in held]
        routing = struct.pack("6q", order, inverse, self.tokens, self.top_k, self.width, ops.host_threads)
        results = [POOL.take_arrays([shape], [_FLOAT32])[0] for shape in shapes]  # page faults would take longer
        if not self.functions[name](routing, *[result.ctypes.data for result in results], *addresses):
            raise ValueError("`order` and `inverse` must be a permutation and its inverse, as `group_by` gives them.")
        return list(map(memory.host_tensor, results))


class _Move(SavingNode[Tensor], ABC):
    records_backward = True

    def __init__(self, routing: _Routing) -> None:
        self.routing = routing
        self.by_token, self.by_row = (routing.tokens, routing.width), (routing.tokens * routing.top_k, routing.width)

    def backward(self, *grads: Tensor | None) -> Sequence[Tensor | None]:
        grad = cast(Tensor, grads[0])
        return recorded.gradients(self, grad) if recorded.is_needed(self, grad) else self.gradients(grad)

    @abstractmethod
    def gradients(self, grad: Tensor) -> Sequence[Tensor]: ...


class Permute(_Move):
    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.routing.run("permute", [self.by_row], *inputs)

    def gradients(self, grad: Tensor) -> Sequence[Tensor]:
        return self.routing.run("combine", [self.by_token], grad, None)


class Unpermute(_Move):
    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        self.saved = inputs
        return self.routing.run("combine", [self.by_token], *inputs)

    def gradients(self, grad: Tensor) -> Sequence[Tensor]:
        shapes = [self.by_row, (self.routing.tokens, self.routing.top_k)]
        return self.routing.run("combine_backward", shapes, grad, *self.saved)
