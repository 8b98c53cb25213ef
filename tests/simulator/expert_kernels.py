"""The device's grouped matmuls, which refuse what the real ones refuse.

`_grouped_mm` follows torch's GroupedMMUtils.h, GroupedBlas.cpp and GroupMMCommon.cuh. `npu_grouped_matmul` has the
schema in the wheel of torch_npu 2.13.0, and the limits in its manual and in that of MindSpore's `gmm`, which calls the
same kernel. Like the real one, it has no gradient.
"""

import itertools

import torch

from tests.simulator.journal import sync
from tests.simulator.kernels import kernel

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
NPU_SCHEMA = (
    "npu::npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None, "
    "Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None, "
    "Tensor[]? per_token_scale=None, Tensor? group_list=None, Tensor[]? activation_input=None, "
    "Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None, int? split_item=0, "
    "int? group_type=None, int? group_list_type=0, int? act_type=0, int[]? tuning_config=None, int? output_dtype=None, "
    "int? x_dtype=None, int? weight_dtype=None, int? scale_dtype=None, int? per_token_scale_dtype=None) -> Tensor[]"
)


def register(flavour):
    kernel("aten::histc")(_histc)
    if flavour == "cuda":
        kernel("aten::_grouped_mm", flops=lambda a, b, *_, **__: _flops(a, b))(_grouped_mm)
    else:
        kernel(NPU_SCHEMA, flops=lambda x, weight, **_: _flops(x[0], weight[0]))(_npu_grouped_matmul)


def _histc(values, bins=100, min=0, max=0):
    """Unlike the CPU's, it takes integers."""
    return torch.histc(values.double(), bins, min, max).to(values.dtype)


def _grouped_mm(a, b, offs=None, bias=None, out_dtype=None):
    if a.ndim != 2 or b.ndim not in (2, 3):
        raise NotImplementedError("the simulated _grouped_mm has only the forms that experts use")
    _require(a.dtype in FLOATS and b.dtype == a.dtype, f"Expected float matrices of one dtype: {a.dtype}, {b.dtype}")
    _require(out_dtype in (None, a.dtype), "Grouped gemm output dtype must match `mat_a` dtype")
    _require(bias is None, "Bias not supported yet")
    _require(offs is not None and offs.ndim == 1, "Have to provide 1D offsets if there is a 2d matrix")
    _require(offs.dtype == torch.int32, "Offsets have to be int32")
    _require(len(offs) < 1024, "Can't process more than 1024 groups")
    for matrix in (a, b):
        _require(_is_transposed(matrix) or _is_row_major(matrix), f"Invalid strides/sizes, got {matrix.stride()}")
        _require(max(matrix.stride()[-2:]) * matrix.itemsize % 16 == 0, "strides should be multiple of 16 bytes")
        _require(matrix.storage_offset() * matrix.itemsize % 16 == 0, "expected data_ptr to be aligned to 16 bytes")
    generation = torch.cuda.get_device_capability()[0]
    if a.dtype != torch.bfloat16 or generation not in (9, 10):
        sync("_grouped_mm")  # it reads the offsets on the host, and loops
    elif not a.is_meta:
        # A group that starts along the inner dim of a matrix must start on 16 bytes.
        cuts_inner = _is_transposed(a) if b.ndim == 3 else _is_transposed(b) or not _is_transposed(a)
        is_aligned = not (cuts_inner and (offs[:-1] * a.itemsize % 16).any())
        _require(is_aligned, "expected input tensor dynamic dimension byte size to be non-negative multiple of 16")
    return _products(a, b, offs, zeroes_empty_groups=generation != 10)


def _npu_grouped_matmul(x, weight, *, group_list=None, split_item=0, group_type=None, group_list_type=0, **others):
    _require(group_type is not None, "Requires manual passing group_type, current is None.")
    if others or len(x) != 1 or len(weight) != 1 or group_type not in (0, 2):
        raise NotImplementedError("the simulated npu_grouped_matmul has only the forms that experts use")
    (a,), (b,) = x, weight
    _require(split_item in (2, 3), "one result needs split_item 2 or 3")
    _require(a.dtype in FLOATS and b.dtype == a.dtype, f"x and weight need one float dtype: {a.dtype}, {b.dtype}")
    _require(group_list is not None and group_list.dtype == torch.int64, "group_list must be an int64 tensor")
    _require(group_list.ndim == 1 and 1 < len(group_list) <= 1024, "group_list must have from 2 to 1024 groups")
    _require((a.ndim, b.ndim) == (2, 2 if group_type else 3), "x has 2 dims, and weight 3, or 2 if group_type is 2")
    if group_type:
        _require(_is_transposed(a) and _is_row_major(b), "if group_type is 2, x must be transposed and weight not")
    else:
        _require(_is_row_major(a), "if group_type is 0, x must not be transposed")
    for matrix in (a, b):
        _require(matrix.shape[-2 if _is_transposed(matrix) else -1] < 65536, "the inner dim must be below 65536")
    ends = group_list.cumsum(0) if group_list_type else group_list
    _require(a.is_meta or ends[-1] == a.shape[group_type // 2], "the groups must cover the dim that they split")
    return [_products(a, b, ends, zeroes_empty_groups=False)]


def _products(a, b, ends, zeroes_empty_groups):
    """What the kernel does not write is NaN: the rows after the last group, and perhaps an empty group's matrix."""
    _require(a.shape[1] == b.shape[-2], "contraction dimension of mat_a and mat_b must match")
    _require(b.ndim == 2 or len(b) == len(ends), "matrix batch sizes have to match")
    shape = (len(a), b.shape[2]) if b.ndim == 3 else (len(ends), len(a), b.shape[1])
    products = a.new_full(shape, torch.nan)
    for group, (start, stop) in enumerate(itertools.pairwise([] if a.is_meta else [0, *ends.tolist()])):
        _require(start <= stop <= a.shape[b.ndim == 2], "expected ascending offsets within the tensor")
        if b.ndim == 3:
            products[start:stop] = a[start:stop] @ b[group]
        elif stop > start or zeroes_empty_groups:
            products[group] = a[:, start:stop] @ b[start:stop]
    return products


def _is_transposed(matrix):
    return matrix.stride(-2) == 1 and matrix.stride(-1) >= max(1, matrix.shape[-2])


def _is_row_major(matrix):
    return matrix.stride(-1) == 1 and matrix.stride(-2) >= max(1, matrix.shape[-1])


def _flops(a, b):
    return 2 * a.numel() * b.shape[-1]


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)
