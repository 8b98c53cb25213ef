"""Parameter updates on torch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from hyper_parallel.platform.api.ops_optimizer import AdamWStep
from hyper_parallel.platform.torch import private


class TorchOptimizerOps:
    def adamw(
        self,
        parameters: Sequence[Tensor],
        grads: Sequence[Tensor],
        exp_avgs: Sequence[Tensor],
        exp_avg_sqs: Sequence[Tensor],
        step: AdamWStep,
    ) -> None:
        by_dtype: dict[torch.dtype, list[tuple[Tensor, ...]]] = {}
        with torch.no_grad(), private.disable_subclasses():
            for parameter, grad, first, second in zip(parameters, grads, exp_avgs, exp_avg_sqs):
                # The fused kernel walks raw memory, so all four must agree in dtype and order.
                row = _like(parameter, first), _like(grad, first), first, second, parameter
                by_dtype.setdefault(first.dtype, []).append(row)
            for rows in by_dtype.values():
                values, gradients, firsts, seconds, originals = map(list, zip(*rows))
                update = _fused if values[0].device.type in ("cpu", "cuda") else _unfused
                update(values, gradients, firsts, seconds, step)
                for original, value in zip(originals, values):
                    if value is not original:
                        original.copy_(value)
            torch.autograd.graph.increment_version(list(parameters))  # the fused kernel does not


def _like(tensor: Tensor, moment: Tensor) -> Tensor:
    return (tensor.to_dense() if tensor.is_sparse else tensor).to(moment).contiguous()


def _fused(
    values: list[Tensor], grads: list[Tensor], firsts: list[Tensor], seconds: list[Tensor], step: AdamWStep
) -> None:
    counts = [torch.full((), step.step, dtype=torch.float32, device=values[0].device)] * len(values)
    settings = {name: float(value) for name, value in step._asdict().items() if name != "step"}
    private.fused_adamw_(values, grads, firsts, seconds, [], counts, **settings, amsgrad=False, maximize=False)


def _unfused(
    values: list[Tensor], grads: list[Tensor], firsts: list[Tensor], seconds: list[Tensor], step: AdamWStep
) -> None:
    from torch.optim.adamw import adamw

    counts = [torch.tensor(step.step - 1.0) for _ in values]  # it counts this step itself
    settings = {name: value for name, value in step._asdict().items() if name != "step"}
    adamw(values, grads, firsts, seconds, [], counts, foreach=True, **settings, amsgrad=False, maximize=False)
