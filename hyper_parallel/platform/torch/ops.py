"""Maths on torch. `torch.ops.npu` holds Ascend's kernels once torch_npu is loaded."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from hyper_parallel.platform.api.ops import AdamWStep
from hyper_parallel.platform.torch import lean, private, products
from hyper_parallel.platform.torch.memory import NATIVE_DTYPES
from hyper_parallel.platform.torch.ops_attention import TorchAttentionOps
from hyper_parallel.platform.torch.ops_experts import TorchExpertOps


class TorchOps(TorchAttentionOps, TorchExpertOps):
    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.to(NATIVE_DTYPES[dtype])

    def cat(self, tensors: Sequence[Tensor], dim: int) -> Tensor:
        return torch.cat(list(tensors), dim)

    def narrow(self, tensor: Tensor, dim: int, start: int, length: int) -> Tensor:
        return tensor.narrow(dim, start, length)

    def transpose(self, tensor: Tensor, first: int, second: int) -> Tensor:
        return tensor.transpose(first, second)

    def norm(self, tensors: Sequence[Tensor], order: float) -> Tensor:
        with torch.no_grad(), private.disable_subclasses():
            filled = [tensor for tensor in tensors if tensor.numel()] or [tensors[0].new_zeros(1)]
            narrow = [tensor for tensor in filled if tensor.element_size() < 4]
            wide = [tensor for tensor in filled if tensor.element_size() >= 4]
            norms = [*(private.foreach_norm(narrow, order, dtype=torch.float32) if narrow else ())]
            norms += private.foreach_norm(wide, order) if wide else ()
            total: Tensor = torch.linalg.vector_norm(torch.stack(norms), order)
            return total.float()

    def clamp_max(self, tensor: Tensor, limit: float) -> Tensor:
        return tensor.clamp(max=limit)

    def split(self, tensor: Tensor, sizes: Sequence[int], dim: int) -> Sequence[Tensor]:
        return torch.split(tensor, list(sizes), dim)

    def pad(self, tensor: Tensor, dim: int, before: int, after: int, value: float = 0) -> Tensor:
        later_dims = tensor.ndim - 1 - dim % tensor.ndim
        return torch.nn.functional.pad(tensor, (0, 0) * later_dims + (before, after), value=value)

    def sum(self, tensor: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return tensor.sum(dim, keepdim)

    def mean(self, tensor: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return tensor.mean(dim, keepdim)

    def max(self, tensor: Tensor, dim: int, keepdim: bool = False) -> Tensor:
        return tensor.amax(dim, keepdim)

    def exp(self, tensor: Tensor) -> Tensor:
        return tensor.exp()

    def log(self, tensor: Tensor) -> Tensor:
        return tensor.log()

    def cos(self, tensor: Tensor) -> Tensor:
        return torch.cos(tensor)

    def sin(self, tensor: Tensor) -> Tensor:
        return torch.sin(tensor)

    def sigmoid(self, tensor: Tensor) -> Tensor:
        return tensor.sigmoid()

    def tanh(self, tensor: Tensor) -> Tensor:
        return tensor.tanh()

    def softmax(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor.softmax(dim)

    def logsumexp(self, tensor: Tensor, dim: int, keepdim: bool = False) -> Tensor:
        return tensor.logsumexp(dim, keepdim)

    def equal(self, tensor: Tensor, other: Tensor | float) -> Tensor:
        return tensor == other

    def where(self, condition: Tensor, chosen: Tensor, otherwise: Tensor | float) -> Tensor:
        return torch.where(condition, chosen, otherwise).to(chosen.dtype)

    def matmul(self, left: Tensor, right: Tensor, transpose_right: bool = False) -> Tensor:
        if right.ndim == 2 and products.takes(left, weight := right if transpose_right else right.T):
            return products.linear(left, weight)
        return left @ (right.mT if transpose_right else right)

    def index_select(self, tensor: Tensor, dim: int, indices: Tensor) -> Tensor:
        return tensor.index_select(dim, indices)

    def take_along_dim(self, tensor: Tensor, indices: Tensor, dim: int) -> Tensor:
        return tensor.gather(dim, indices)

    def index_add(self, tensor: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
        return tensor.index_add(0, indices, rows)

    def linear(self, tensor: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if products.takes(tensor, weight, *() if bias is None else [bias]):
            return products.linear(tensor, weight, bias)
        return functional.linear(tensor, weight, bias)

    def embedding(self, ids: Tensor, weight: Tensor) -> Tensor:
        return functional.embedding(ids, weight, sparse=lean.takes_sparse_gradient(weight))

    def rms_norm(self, tensor: Tensor, weight: Tensor, eps: float) -> Tensor:
        if _on_npu(tensor):
            normed: Tensor = torch.ops.npu.npu_rms_norm(tensor, weight, epsilon=eps)[0]
            return normed
        if tensor.is_cpu and weight.ndim == 1 and lean.pays(tensor, weight):  # CUDA has a fused kernel
            normed = lean.RMSNorm.apply(tensor, weight, eps)  # type: ignore[no-untyped-call]
            return normed
        return functional.rms_norm(tensor, weight.shape, weight, eps)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        if _on_npu(gate):
            gated: Tensor = torch.ops.npu.npu_swiglu(torch.cat((gate, up), -1), dim=-1)
            return gated
        if gate.shape == up.shape and lean.pays(gate, up):
            gated = lean.SwiGLU.apply(gate, up)  # type: ignore[no-untyped-call]
            return gated
        return functional.silu(gate) * up

    def rotary(self, tensor: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if _on_npu(tensor):
            rotated: Tensor = torch.ops.npu.npu_rotary_mul(tensor, cos, sin)
            return rotated
        first, second = tensor.chunk(2, -1)
        return torch.addcmul(tensor * cos, torch.cat((-second, first), -1), sin)

    def cross_entropy(self, logits: Tensor, labels: Tensor, ignore_index: int = -100) -> Tensor:
        rows = logits.reshape(-1, logits.shape[-1]).float()
        return functional.cross_entropy(rows, labels.reshape(-1), ignore_index=ignore_index, reduction="sum")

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
                update = _fused if _has_fused_adamw(values[0]) else _unfused
                update(values, gradients, firsts, seconds, step)
                for original, value in zip(originals, values):
                    if value is not original:
                        original.copy_(value)
            torch.autograd.graph.increment_version(list(parameters))  # the fused kernel does not

    @property
    def slow_on_host(self) -> tuple[str, ...]:
        # torch's own take more passes, but spread each over its threads.
        return ("attention", "rms_norm", "rotary", "swiglu") if torch.get_num_threads() == 1 else ()


def _on_npu(tensor: Tensor) -> bool:
    return not tensor.is_cpu and tensor.device.type == "npu" and tensor.numel() > 0


def _like(tensor: Tensor, moment: Tensor) -> Tensor:
    return (tensor.to_dense() if tensor.is_sparse else tensor).to(moment).contiguous()


def _has_fused_adamw(value: Tensor) -> bool:
    if value.device.type == "npu":
        return value.dtype is torch.float32 and bool(private.has_kernel("aten::_fused_adamw_", "PrivateUse1"))
    return value.device.type in ("cpu", "cuda")


def _fused(
    values: list[Tensor], grads: list[Tensor], firsts: list[Tensor], seconds: list[Tensor], step: AdamWStep
) -> None:
    if values[0].device.type == "npu":  # its kernel takes 1 to 8 dims, and some elements
        values, grads, firsts, seconds = (
            [tensor.view(-1) for tensor in tensors if tensor.numel()] for tensors in (values, grads, firsts, seconds)
        )
        if not values:
            return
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
