"""The layers that hold parameters."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.nn.dropout import thinned
from hyper_parallel.nn.layer import Init, Layer
from hyper_parallel.nn.low_rank import DROPOUT_KEYS, LowRank, Term
from hyper_parallel.platform import Shape, Tensor, memory, modules, ops
from hyper_parallel.transport.arrays import Array

RECIPE = "_hyper_parallel_recipe"
_Recipe = tuple[int, str, float, Shape, float | None]  # plain values, since torch saves them with a parameter


def _draw(init: Init, recipe: _Recipe) -> Array:
    seed, name, std, shape, fill = recipe
    return replace(init, seed=seed, name=name, std=std).normal(shape) if fill is None else np.full(shape, fill, "f")


class WeightedLayer(Layer):
    """A layer that can draw its parameters again at any time: after deferred building, and after sharding."""

    def __init__(self, init: Init | None = None) -> None:
        super().__init__()
        self.init = init or Init.unnamed()
        self._recipes: dict[str, _Recipe] = {}

    def add_parameter(self, name: str, shape: Shape, fill: float | None = None) -> None:
        """Normally distributed, unless it is filled with one value."""
        self._add(name, shape, fill, self.init / name)

    def _add(self, name: str, shape: Shape, fill: float | None, init: Init) -> None:
        recipe = self._recipes[name] = (init.seed, init.name, init.std, tuple(shape), fill)
        parameter, initialized = modules.lazy_parameter(shape, init.dtype, partial(_draw, self.init, recipe))
        vars(parameter)[RECIPE] = recipe  # a layer that is tied to it later must draw the same values
        setattr(self, name, parameter)
        if not initialized:
            self._reset(name)

    def reset_parameters(self) -> None:
        for name in self._recipes:
            self._reset(name)

    def _reset(self, name: str) -> None:
        parameter = modules.parameter_table(self)[name]
        if parameter is None or memory.device_of(parameter) == "meta":
            return
        values, layout = _draw(self.init, vars(parameter).get(RECIPE, self._recipes[name])), layout_of(parameter)
        part = values if layout is None else values[layout.box]
        if part.size:
            memory.write(parameter, memory.host_tensor(np.ascontiguousarray(part)))


class Linear(WeightedLayer):
    weight: Tensor
    bias: Tensor | None
    _low_rank: LowRank | None = None  # with it come the parameters `lora_A` and `lora_B`

    def __init__(self, in_features: int, out_features: int, bias: bool = False, *, init: Init | None = None) -> None:
        super().__init__(init)
        self.in_features, self.out_features = in_features, out_features
        self.add_parameter("weight", (out_features, in_features))
        if bias:
            self.add_parameter("bias", (out_features,), fill=0)
        else:
            self.bias = None

    def forward(self, input: Tensor) -> Tensor:
        output = ops.linear(input, self.weight, self.bias)
        return output if self._low_rank is None else self._term(input).added_to(output, input)

    def _term(self, input: Tensor) -> Term:
        assert self._low_rank
        (scale, p, init), keys = self._low_rank, getattr(self, DROPOUT_KEYS, None)
        a, b = (ops.cast(factor, memory.dtype_name(input)) for factor in (self.lora_A, self.lora_B))
        if keys is None:
            return Term(a, b, scale)
        return Term(a, b, scale / (1 - p), partial(thinned, keys=keys, p=p, init=init))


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
