"""The device's fused optimizers."""

import torch

from tests.simulator.kernels import kernel, use_cpu_kernel


def register(flavour):
    if flavour == "cuda":
        use_cpu_kernel("_fused_adamw_", "_fused_adamw_.tensor_lr")
        return

    @kernel("aten::_fused_adamw_")
    def fused_adamw(parameters, grads, firsts, seconds, largest, steps, **settings):
        """torch_npu launches aclnnApplyAdamWV2 for each parameter, which counts as one kernel here."""
        for row in zip(parameters, grads, firsts, seconds, strict=True):
            if len({(tensor.dtype, tensor.shape) for tensor in row}) > 1:
                raise RuntimeError("aclnnApplyAdamWV2 takes tensors of one shape and dtype")
            if row[0].dtype is torch.float64 or not 1 <= row[0].ndim <= 8:
                raise RuntimeError("aclnnApplyAdamWV2 takes 16 or 32 bits, in 1 to 8 dims")
        if not parameters[0].is_meta:
            torch._fused_adamw_(parameters, grads, firsts, seconds, largest, steps, **settings)
