"""The device's attention kernels. Each refuses what the real one refuses, or would silently misread.

CUDA's follow aten/src/ATen/native/transformers/cuda, and Ascend's the schemas and the manual in torch_npu's wheel.
"""

import math

import torch

from tests.simulator.journal import warn
from tests.simulator.kernels import composite, kernel
from tests.simulator.session import settings

HALVES = (torch.float16, torch.bfloat16)
NO_BOUND = 2**31 - 1
FUSION_ATTENTION = (
    "npu::npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, "
    "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1., "
    "int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, int[]? prefix=None, "
    "int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, "
    "bool sync=False) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)"
)
FUSION_ATTENTION_GRAD = (
    "npu::npu_fusion_attention_grad(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, "
    "str input_layout, *, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, "
    "Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None, Tensor? attention_in=None, "
    "float scale_value=1., float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, "
    "int inner_precise=0, int seed=0, int offset=0, int numels=0, int[]? prefix=None, int[]? actual_seq_qlen=None, "
    "int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)


def register(flavour):
    composite("aten::scaled_dot_product_attention")(_attention)
    if flavour == "cuda":
        kernels = {
            "aten::_flash_attention_forward": _flash,
            "aten::_flash_attention_backward": _flash_backward,
            "aten::_scaled_dot_product_efficient_attention": _efficient,
            "aten::_scaled_dot_product_efficient_attention_backward": _efficient_backward,
        }
        torch._C._can_use_flash_attention = _asked(_suits_flash)
        torch._C._can_use_mem_efficient_attention = _asked(_suits_efficient)
    else:
        kernels = {FUSION_ATTENTION: _fusion, FUSION_ATTENTION_GRAD: _fusion_backward}
    for op, function in kernels.items():
        kernel(op, flops=lambda *_, **__: _Scores.flops_of_the_last)(function)


def _attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    if settings.flavour == "cuda" and q.numel() and k.numel():
        if not any(suits(q, k, v, attn_mask, is_causal) for suits in (_suits_flash, _suits_efficient)):
            warn("attention that neither fused kernel takes: CUDA stores all its scores")
    elif enable_gqa and q.shape[1] != k.shape[1] and (attn_mask is not None or q.dtype == torch.float32):
        warn(f"grouped-query attention {'in float32' if attn_mask is None else 'with a mask'}: no flash kernel on CUDA")
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=q.dtype).masked_fill_(~attn_mask, -torch.inf)
    if q.shape[-1] != v.shape[-1] or not (q.numel() and k.numel()):  # the CPU's flash kernel takes neither
        composed = torch.ops.aten._scaled_dot_product_attention_math
        return composed(q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return flash(q, k, v, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]


def _asked(suits):
    return lambda case, debug=False: suits(case.query, case.key, case.value, case.attn_mask, case.is_causal)


def _suits_flash(q, k, v, mask, is_causal):
    fits = q.dtype in HALVES and q.shape[3] == v.shape[3] <= 256 and (q.shape[2] == k.shape[2] or not is_causal)
    return fits and mask is None and torch.backends.cuda.flash_sdp_enabled()


def _suits_efficient(q, k, v, mask, is_causal):
    is_aligned = all(tensor.shape[3] * q.itemsize % 16 == 0 for tensor in (q, v))
    fits = q.dtype in (*HALVES, torch.float32) and q.shape[1] == k.shape[1] and is_aligned
    return fits and torch.backends.cuda.mem_efficient_sdp_enabled()


class _Scores:
    """Of [batch, heads, seq, head_dim], in float32. Query i sees key j if low <= j - i <= high."""

    flops_of_the_last = 0

    def __init__(self, q, k, v, scale, low=-NO_BOUND, high=NO_BOUND, bias=None):
        _require(q.dtype == k.dtype == v.dtype, "query, key and value must have the same dtype")
        _require(q.numel() and k.numel(), "the tensors must have elements")
        _require(q.shape[1] % k.shape[1] == 0, "the key heads must divide the query heads")
        self.dtype, self.key_heads, self.scale = q.dtype, k.shape[1], q.shape[3] ** -0.5 if scale is None else scale
        self.q, self.k, self.v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
        rows, keys = torch.arange(q.shape[2]), k.shape[2]
        pairs = ((rows + high + 1).clamp(0, keys) - (rows + low).clamp(0, keys)).clamp(min=0).sum()
        self.flops = int(pairs) * q.shape[0] * q.shape[1] * (q.shape[3] + v.shape[3])
        distance = torch.arange(keys, device=q.device) - rows.to(q.device)[:, None]
        scores = self.q @ self.k.mT * self.scale + (0 if bias is None else bias)
        self.scores = scores.masked_fill((distance < low) | (distance > high), -math.inf)

    def forward(self):
        """The output, and each query's largest score and sum of weights. All are NaN for one that sees nothing."""
        _Scores.flops_of_the_last = 2 * self.flops
        peak = self.scores.amax(3, keepdim=True)
        weights = (self.scores - peak).exp()
        total = weights.sum(3, keepdim=True)
        return (self._rounded(weights) @ self.v / total).to(self.dtype), peak, total

    def backward(self, grad, output, peak, total=1):
        _require(grad.dtype == output.dtype == self.dtype, "the output and its gradient must have the query's dtype")
        _require(peak.dtype == torch.float32, "the statistics must be float32")
        _Scores.flops_of_the_last = 5 * self.flops
        grad, weights = grad.float(), (self.scores - peak).exp() / total
        scores = self._rounded(weights * (grad @ self.v.mT - (grad * output).sum(3, keepdim=True))) * self.scale
        shared = [self._rounded(x) for x in (scores.mT @ self.q, self._rounded(weights).mT @ grad)]
        grads = scores @ self.k, *[x.unflatten(1, (self.key_heads, -1)).sum(2) for x in shared]
        return [x.to(self.dtype) for x in grads]

    def _rounded(self, tensor):
        """Tensor cores take 16-bit operands."""
        return tensor.to(self.dtype).float()


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _require_aligned(*tensors):
    for tensor in tensors:
        _require(tensor.stride(-1) == 1, "the last dimension must be contiguous")
        steps = [step for step, size in zip(tensor.stride()[:-1], tensor.shape) if size > 1]
        _require(all(n * tensor.itemsize % 16 == 0 for n in (*steps, tensor.storage_offset())), "misaligned rows")


def _flash_scores(q, k, v, cum_seq_q, dropout_p, is_causal, scale=None, window_size_left=None, window_size_right=None):
    """Tokens come before heads, and the last query lies on the last key."""
    _require(q.dtype in HALVES, "FlashAttention only supports fp16 and bf16")
    _require(q.shape[3] % 8 == 0 and q.shape[3] <= 256, "the head size must be a multiple of 8, up to 256")
    _require(q.shape[3] == k.shape[3] == v.shape[3], "query, key and value must have one head size")
    _require(cum_seq_q is None and not dropout_p, "packed sequences and dropout are not simulated")
    _require_aligned(q, k, v)
    keys, own = k.shape[1], k.shape[1] - q.shape[1]
    left, right = (n if n is not None and 0 <= n < keys else None for n in (window_size_left, window_size_right))
    right = 0 if is_causal else right
    unbounded = NO_BOUND if left is None and right is None else keys  # as the real one, even where that binds
    left, right = (unbounded if n is None else n for n in (left, right))
    return _Scores(*[x.transpose(1, 2) for x in (q, k, v)], scale, own - left, own + right)


def _flash(q, k, v, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, return_debug_mask, **options):
    output, peak, total = _flash_scores(q, k, v, cum_seq_q, dropout_p, is_causal, **options).forward()
    draws = [q.new_zeros(shape, dtype=torch.uint64) for shape in ((2,), ())]
    return output.transpose(1, 2).contiguous(), (peak + total.log()).squeeze(3), *draws, q.new_empty(0)


def _flash_backward(grad, q, k, v, out, lse, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, *_, **options):
    _require(lse.is_contiguous() and lse.shape == (q.shape[0], q.shape[2], q.shape[1]), "it misreads this logsumexp")
    scores = _flash_scores(q, k, v, cum_seq_q, dropout_p, is_causal, **options)
    grads = scores.backward(grad.transpose(1, 2), out.transpose(1, 2), lse[..., None])
    return tuple(x.transpose(1, 2).contiguous() for x in grads)


def _efficient_scores(q, k, v, bias, dropout_p, is_causal, scale):
    _require(q.dtype in (*HALVES, torch.float32), "no kernel found to launch")
    _require(q.shape[1] == k.shape[1] == v.shape[1], "query, key and value must have as many heads")
    _require(not dropout_p, "dropout is not simulated")
    _require_aligned(q, k, v)
    if bias is not None:
        _require(bias.dtype == q.dtype, "invalid dtype for bias - should match query's dtype")
        _require(bias.shape == (*q.shape[:3], k.shape[2]), "attn_bias: wrong shape")
        _require_aligned(bias)
    return _Scores(q, k, v, scale, high=0 if is_causal else NO_BOUND, bias=bias)


def _efficient(q, k, v, bias, compute_log_sumexp, dropout_p=0.0, is_causal=False, *, scale=None):
    output, peak, total = _efficient_scores(q, k, v, bias, dropout_p, is_causal, scale).forward()
    lse = torch.nn.functional.pad((peak + total.log()).squeeze(3), (0, -q.shape[2] % 32), value=math.inf)
    draws = [q.new_zeros((), dtype=torch.int64) for _ in range(2)]
    return _tokens_first(output), lse if compute_log_sumexp else lse[..., :0], *draws


def _efficient_backward(grad, q, k, v, bias, out, lse, seed, offset, dropout_p, wanted, is_causal=False, *, scale=None):
    queries = q.shape[2]
    _require(lse.is_contiguous() and lse.shape[2] == queries + -queries % 32, "LSE is not correctly aligned")
    _require(queries == 1 or out.stride(2) == out.shape[1] * out.shape[3], "it misreads an output with heads first")
    _require(not wanted[3], "the gradient of a bias is not simulated")
    _require_aligned(out)
    grads = _efficient_scores(q, k, v, bias, dropout_p, is_causal, scale).backward(grad, out, lse[..., :queries, None])
    return *map(_tokens_first, grads), None


def _tokens_first(tensor):
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def _fusion_scores(q, k, v, heads, layout, mask, scale, before, after, mode):
    _require(layout == "BNSD" and heads == q.shape[1], "only the layout BNSD is simulated, with head_num query heads")
    _require(q.dtype in (*HALVES, torch.float32), "the dtype must be float16, bfloat16 or float32")
    _require(k.shape == v.shape and q.shape[3] == k.shape[3] <= 768, "key and value must have one shape")
    if mask is None:
        return _Scores(q, k, v, scale)
    _require(mask.dtype in (torch.bool, torch.uint8), "atten_mask must be bool or uint8")
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    if mode in (0, 1):
        shapes = [(*leading, queries, keys) for leading in ((), (1, 1), (batch, 1), (batch, heads))]
        _require(mask.shape in shapes, f"atten_mask must have one of the shapes {shapes}")
        bounds = (-before, after) if mode == 0 else ()
        return _Scores(q, k, v, scale, *bounds, bias=mask * torch.finfo(torch.float32).min)
    _require(mode in (2, 3, 4), f"sparse_mode {mode} is not simulated")
    _require(mask.shape == (2048, 2048), "this sparse_mode takes the compressed mask of 2048 by 2048")
    _require(mask.is_meta or mask[:64, :64].bool().equal(torch.ones(64, 64).bool().triu(1)), "it must be a triangle")
    own = 0 if mode == 2 else keys - queries
    return _Scores(q, k, v, scale, *((own - before, own + after) if mode == 4 else (-NO_BOUND, own)))


def _fusion(
    q, k, v, heads, layout, pse=None, padding_mask=None, mask=None, scale=1.0, keep_prob=1.0,
    before=NO_BOUND, after=NO_BOUND, inner_precise=0, prefix=None, q_lengths=None, k_lengths=None, mode=0,
):  # fmt: skip
    _require(keep_prob == 1 and all(x is None for x in (pse, padding_mask, prefix, q_lengths)), "not simulated")
    output, *statistics = _fusion_scores(q, k, v, heads, layout, mask, scale, before, after, mode).forward()
    return output, *[x.repeat(1, 1, 1, 8) for x in statistics], q.new_empty(0), 0, 0, 0


def _fusion_backward(
    q, k, v, grad, heads, layout, *, softmax_max, softmax_sum, attention_in, atten_mask=None, scale_value=1.0,
    pre_tockens=NO_BOUND, next_tockens=NO_BOUND, sparse_mode=0,
):  # fmt: skip
    _require(softmax_max.shape == softmax_sum.shape == (*q.shape[:3], 8), "the statistics must be [B, N, S, 8]")
    scores = _fusion_scores(q, k, v, heads, layout, atten_mask, scale_value, pre_tockens, next_tockens, sparse_mode)
    grads = scores.backward(grad, attention_in, softmax_max[..., 7:], softmax_sum[..., 7:])
    return *grads, q.new_empty(0), q.new_empty(0)
