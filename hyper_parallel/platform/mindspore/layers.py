"""MindSpore's own layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mindspore import Tensor, mint, nn

from hyper_parallel.platform.api import Module
from hyper_parallel.platform.api.layers import LayerFacts, SavingNode
from hyper_parallel.platform.mindspore import private

# Cells and primitives share these names.
_ELEMENTWISE = {
    *("celu", "elu", "fastgelu", "gelu", "hshrink", "hsigmoid", "hswish", "leakyrelu", "logsigmoid", "mish", "relu"),
    *("relu6", "selu", "sigmoid", "silu", "softplus", "softshrink", "softsign", "tanh"),
}


class HyperParallelLayer(private.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, node: SavingNode[Tensor], *inputs: Tensor) -> Tensor:
        output, saved = node.forward(*inputs)
        ctx.node = node
        ctx.save_for_backward(*saved)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.node.backward(grad, ctx.saved_tensors)


class MindSporeLayers:
    def apply_saving(self, node: SavingNode[Tensor], inputs: Sequence[Tensor]) -> Tensor:
        output: Tensor = HyperParallelLayer.apply(node, *inputs) if private.is_recording() else node.forward(*inputs)[0]
        return output

    def facts(self, module: Module) -> LayerFacts[Tensor] | None:
        cell: Any = module
        if isinstance(module, nn.Dense):
            mixes = cell.activation is not None and type(cell.activation).__name__.lower() not in _ELEMENTWISE
            return LayerFacts("linear", nn.Dense, activation=cell.activation, mixes_features=mixes)
        if isinstance(module, mint.nn.Linear):
            return LayerFacts("linear", mint.nn.Linear)
        if isinstance(module, nn.Embedding):  # its padding_idx only sets the initial value
            return LayerFacts("embedding", nn.Embedding, "embedding_table")
        if isinstance(module, mint.nn.Embedding):
            options = [name for name in ("max_norm", "scale_grad_by_freq") if getattr(cell, name)]
            row = None if cell.padding_idx is None else cell.padding_idx % cell.num_embeddings
            return LayerFacts("embedding", mint.nn.Embedding, frozen_row=row, obstacle=", ".join(options))
        if isinstance(module, nn.Dropout):
            return LayerFacts("dropout", nn.Dropout, rate=1 - cell.keep_prob if cell.p is None else cell.p)
        if isinstance(module, mint.nn.Dropout):
            return LayerFacts("dropout", mint.nn.Dropout, rate=cell.p)
        return None
