"""The kernels that every model needs, and torch_npu's for a transformer's layers."""

import torch
from torch.nn import functional

from tests.simulator.kernels import autocast, composite, kernel, use_cpu_kernel

# One kernel on hardware, where torch's default is a loop of them.
_FUSED = ("_chunk_cat", "_chunk_cat.out", "split_with_sizes_copy.out", "native_layer_norm", "convolution")


def register(flavour):
    names = [name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names()]
    use_cpu_kernel(*(name for name in names if name.startswith("_foreach_") and not name.endswith("out")))
    use_cpu_kernel(*_FUSED, "convolution_backward", "index.Tensor")

    @kernel("aten::native_dropout")
    def dropout(x, p, train):
        generator = None if x.is_meta else getattr(torch, torch.accelerator.current_accelerator().type).generator
        kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p, generator=generator)
        return x * kept / (1 - p), kept

    if flavour == "ascend":
        _register_torch_npu()


def _register_torch_npu():
    """The three layers are composed of other ops, as "cuda" runs them, so both flavours model the same time."""
    autocast("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "scaled_dot_product_attention")

    @composite("aten::_has_compatible_shallow_copy_type")
    def may_replace_data(tensor, other):
        return not (tensor.is_meta or other.is_meta)

    @composite("npu::npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
    def rms_norm(x, gamma, epsilon=1e-6):
        return functional.rms_norm(x, gamma.shape, gamma, epsilon), x.new_empty(0)

    @composite("npu::npu_swiglu(Tensor self, int dim=-1) -> Tensor")
    def swiglu(x, dim=-1):
        gate, up = x.chunk(2, dim)
        return functional.silu(gate) * up

    @composite("npu::npu_rotary_mul(Tensor self, Tensor r1, Tensor r2) -> Tensor")
    def rotary_mul(x, cos, sin):
        first, second = x.chunk(2, -1)
        return torch.addcmul(x * cos, torch.cat((-second, first), -1), sin)
