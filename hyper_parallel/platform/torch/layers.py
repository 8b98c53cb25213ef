"""torch's own layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.platform.api import Module
from hyper_parallel.platform.api.layers import LayerFacts, SavingNode

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


class HyperParallelLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: SavingNode[Tensor], *inputs: Tensor) -> Tensor:
        output, saved = node.forward(*inputs)
        ctx.node = node
        ctx.save_for_backward(*saved)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph=True cannot pass through a layer that communicates in its backward.")
        return None, *ctx.node.backward(grads[0], ctx.saved_tensors)


class TorchLayers:
    def apply_saving(self, node: SavingNode[Tensor], inputs: Sequence[Tensor]) -> Tensor:
        output: Tensor = HyperParallelLayer.apply(node, *inputs)  # type: ignore[no-untyped-call]
        return output

    def facts(self, module: Module) -> LayerFacts[Tensor] | None:
        if isinstance(module, nn.Linear):
            return LayerFacts("linear", nn.Linear)
        if isinstance(module, nn.Embedding):
            options = [name for name in ("max_norm", "scale_grad_by_freq", "sparse") if getattr(module, name)]
            return LayerFacts("embedding", nn.Embedding, frozen_row=module.padding_idx, obstacle=", ".join(options))
        if isinstance(module, _DROPOUTS):
            return LayerFacts("dropout", next(kind for kind in _DROPOUTS if isinstance(module, kind)), rate=module.p)
        return None
