"""The layers that hold parameters."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.nn.layer import Init, Layer
from hyper_parallel.platform import Shape, Tensor, memory, modules, ops
from hyper_parallel.transport.arrays import Array


class WeightedLayer(Layer):
    """A layer that can draw its parameters again at any time: after deferred building, and after sharding."""

    def __init__(self, init: Init | None = None) -> None:
        super().__init__()
        self.init = init or Init.unnamed()
        self._draws: dict[str, Callable[[], Array]] = {}

    def add_parameter(self, name: str, shape: Shape, fill: float | None = None) -> None:
        """Normally distributed, unless it is filled with one value."""
        draw = partial((self.init / name).normal, shape) if fill is None else partial(np.full, shape, fill, np.float32)
        self._draws[name] = draw
        parameter, initialized = modules.lazy_parameter(shape, self.init.dtype, draw)
        setattr(self, name, parameter)
        if not initialized:
            self._reset(name)

    def reset_parameters(self) -> None:
        for name in self._draws:
            self._reset(name)

    def _reset(self, name: str) -> None:
        parameter = modules.parameter_table(self)[name]
        if parameter is None or memory.device_of(parameter) == "meta":
            return
        values, layout = self._draws[name](), layout_of(parameter)
        part = values if layout is None else values[layout.box]
        if part.size:
            memory.write(parameter, memory.host_tensor(np.ascontiguousarray(part)))


class Linear(WeightedLayer):
    weight: Tensor
    bias: Tensor | None

    def __init__(self, in_features: int, out_features: int, bias: bool = False, *, init: Init | None = None) -> None:
        super().__init__(init)
        self.in_features, self.out_features = in_features, out_features
        self.add_parameter("weight", (out_features, in_features))
        if bias:
            self.add_parameter("bias", (out_features,), fill=0)
        else:
            self.bias = None

    def forward(self, input: Tensor) -> Tensor:
        return ops.linear(input, self.weight, self.bias)


class Embedding(WeightedLayer):
    weight: Tensor

    def __init__(self, num_embeddings: int, embedding_dim: int, *, init: Init | None = None) -> None:
        super().__init__(init)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.add_parameter("weight", (num_embeddings, embedding_dim))

    def forward(self, input: Tensor) -> Tensor:
        return ops.embedding(input, self.weight)


class RMSNorm(WeightedLayer):
    weight: Tensor

    def __init__(self, size: int, eps: float = 1e-6, *, init: Init | None = None) -> None:
        super().__init__(init)
        self.eps = eps
        self.add_parameter("weight", (size,), fill=1)

    def forward(self, input: Tensor) -> Tensor:
        return ops.rms_norm(input, self.weight, self.eps)
