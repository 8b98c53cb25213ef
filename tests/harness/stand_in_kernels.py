"""The kernels that MindSpore has for Ascend alone, made of those for the CPU, with the limits of their manuals.

Each takes its arguments by the signature of the real function that it replaces.
"""

import functools
import inspect

import mindspore
import numpy as np
from mindspore import mint, ops
from mindspore.ops import auto_generate, functional_overload

from hyper_parallel.platform.mindspore import private
from tests.harness.stand_in import Refused
from tests.harness.stand_in_device import device_tensor, kernels, on_device, raw

FLOATS = (mindspore.float16, mindspore.bfloat16, mindspore.float32)
_UNSEEN = np.float32(-3e38)
_KERNELS = []


def install():
    for owner, name, body in _KERNELS:
        setattr(owner, name, _checked(getattr(owner, name), body))


def kernel(owner, name=None):
    def register(body):
        _KERNELS.append((owner, name or body.__name__, body))
        return body

    return register


def require(holds, what):
    if not holds:
        raise Refused(what)


def _checked(real, body):
    try:
        signature = inspect.signature(real)
    except (TypeError, ValueError):  # one written in C++ shows none
        signature = inspect.signature(body)

    @functools.wraps(real, updated=())
    def call(*args, **kwargs):
        signature.bind(*args, **kwargs)
        kernels[body.__name__] += 1
        return body(*args, **kwargs)

    return call


@kernel(mint)
def tanh(input):
    return mint.sigmoid(input * 2) * 2 - 1  # the CPU's own is less exact than Ascend's


@kernel(mint)
def rand(*size, dtype):
    """It follows the default generator."""
    state = mindspore.get_rng_state()
    generator = np.random.default_rng(raw(state).tolist())
    mindspore.manual_seed(int(generator.integers(1 << 62)))
    return device_tensor(generator.random(size, np.float32), dtype)


def _wide(tensor):
    return tensor.to(mindspore.float32)


@kernel(mint)
def clone(input):
    return input * 1 if private.is_recording() and private.requires_grad(input) else device_tensor(raw(input))


@kernel(mint)
def arange(start=0, end=None, step=1, *, dtype=None):
    return device_tensor(np.arange(start, end, step), dtype)


@kernel(mint)
def full(size, fill_value, *, dtype=None):
    return device_tensor(np.full(size, fill_value), dtype)


@kernel(mint)
def stack(tensors, dim=0):
    return ops.stack(list(tensors), dim)


@kernel(mint)
def sort(input, *, dim=-1, descending=False, stable=False):
    values = raw(input)
    order = np.argsort(-values if descending else values, dim, kind="stable")
    return device_tensor(np.take_along_axis(values, order, dim)), device_tensor(order)


@kernel(mint.linalg)
def vector_norm(x, ord=2, *, dtype=None):
    require(x.dtype in FLOATS, "a norm takes 16 or 32 bits")
    require(x.size or np.isfinite(ord), "an empty tensor has no largest element")
    with np.errstate(all="ignore"):
        return device_tensor(np.linalg.norm(raw(x).astype(np.float32).reshape(-1), ord), dtype or x.dtype)


@kernel(ops)
def rms_norm(x, gamma, epsilon=1e-6):
    require(x.dtype in FLOATS and gamma.dtype in (x.dtype, mindspore.float32), "RMS norm takes 16 or 32 bits")
    scale = mint.rsqrt(ops.mean(mint.square(_wide(x)), -1, True) + epsilon)
    return (_wide(x) * scale * _wide(gamma)).to(x.dtype), scale


@kernel(ops)
def swiglu(input, dim=-1):
    half = input.shape[dim] // 2
    require(input.dtype in FLOATS and input.shape[dim] == 2 * half, "SwiGLU takes two halves of 16 or 32 bits")
    return ops.silu(mint.narrow(input, dim, 0, half)) * mint.narrow(input, dim, half, half)


@kernel(private)
def rotary(x, cos, sin, mode):
    batch, heads, length, width = x.shape
    require(x.dtype in FLOATS and cos.dtype == sin.dtype == x.dtype, "the tables must have the dtype of the input")
    require(cos.shape in [(b, n, length, width) for b, n in ((1, 1), (batch, 1), (batch, heads))], "a table's shape")
    require(mode == 0 and width % 2 == 0 and width < 896 and max(batch, heads) < 1000, "too large to rotate")
    require(batch * heads <= 8 * length or width * x.itemsize % 32, "too few positions to rotate")
    first, second = (mint.narrow(x, -1, start, width // 2) for start in (0, width // 2))
    return x * cos + ops.cat((-second, first), -1) * sin


@kernel(private)
def adamw(var, m, v, max_v, gradient, step, lr, beta1, beta2, decay, eps, amsgrad=False, maximize=False):
    """`step` is the number of steps before this one."""
    tensors = var, m, v, gradient
    require(all(map(on_device, (var, m, v))), "it would move a host tensor, and miss its memory")
    require(len({(t.dtype, t.shape) for t in tensors}) == 1, "AdamW takes tensors of one shape and dtype")
    require(var.dtype in FLOATS and 1 <= var.ndim <= 8 and var.size and step.size == 1, "AdamW's dtypes or shapes")
    require(all(type(value) is float for value in (lr, beta1, beta2, decay, eps)), "AdamW's settings are floats")
    require(not (amsgrad or maximize), "the stand-in has neither AMSGrad nor maximize")
    (p, first, second, g), count = map(raw, tensors), raw(step).item() + 1
    with np.errstate(all="ignore"):
        first[...] = beta1 * first + (1 - beta1) * g
        second[...] = beta2 * second + (1 - beta2) * g * g
        p[...] = p * (1 - lr * decay) - lr * first / (1 - beta1**count) / (np.sqrt(second / (1 - beta2**count)) + eps)
    return var, m, v


@kernel(mint)
def scatter(input, dim, index, src):
    result = raw(input).copy()
    np.put_along_axis(result, raw(index), raw(src), dim)
    return device_tensor(result)


@kernel(mint)
def scatter_add(input, dim, index, src):
    result, places = raw(input).copy(), list(np.indices(index.shape))
    places[dim] = raw(index)
    np.add.at(result, tuple(places), raw(src))
    return device_tensor(result)


@kernel(functional_overload, "_gmm_instance")
def gmm(x, weight, *, group_list, group_type):
    (left,), (right,), ends = x, weight, raw(group_list)
    require(left.dtype == right.dtype and left.dtype in FLOATS and ends.dtype == np.int64, "a grouped matmul's dtypes")
    require(group_type == 0 or (group_type == 2 and raw(left).T.flags.c_contiguous), "its left must be transposed")
    a, b, runs = raw(left).astype("f"), raw(right).astype("f"), list(map(slice, [0, *ends], ends))
    if group_type == 2:
        return [device_tensor(np.stack([a[:, run] @ b[run] for run in runs]), left.dtype)]
    result = np.full((len(a), b.shape[2]), np.nan, "f")
    for run, matrix in zip(runs, b, strict=True):
        result[run] = a[run] @ matrix
    return [device_tensor(result, left.dtype)]


def _hidden(op, query, key, mask):
    """Where a query may not look, by the op's `sparse_mode`."""
    require(query.dtype == key.dtype in FLOATS[:2] and query.shape[1] == op.head_num, "flash attention takes 16 bits")
    rows, columns = np.indices((query.shape[2], key.shape[2]))
    if op.sparse_mode in (0, 1):
        require(mask is None or mask.shape[-2:] == rows.shape, "a mask must be whole")
        return np.zeros(rows.shape, bool) if mask is None else raw(mask).astype(bool)
    require(mask is not None and np.array_equal(raw(mask), ~np.tri(2048, dtype=bool)), "it needs the fixed triangle")
    ahead = columns - rows - (0 if op.sparse_mode == 2 else key.shape[2] - query.shape[2])
    return (ahead > op.next_tokens) | (-ahead > op.pre_tokens) if op.sparse_mode == 4 else ahead > 0


@kernel(auto_generate.FlashAttentionScore, "__call__")
def flash_attention(op, query, key, value, real_shift=None, drop_mask=None, padding_mask=None, attn_mask=None, *_):
    hidden, share = _hidden(op, query, key, attn_mask), query.shape[1] // key.shape[1]
    heads = device_tensor(np.arange(query.shape[1]) // share)
    keys, values = (ops.gather(_wide(tensor), heads, 1) for tensor in (key, value))
    scores = ops.BatchMatMul(transpose_b=True)(_wide(query), keys) * op.scale_value
    scores = scores + device_tensor(hidden * _UNSEEN)
    peak = raw(scores).max(-1, keepdims=True)
    statistics = (device_tensor(x.repeat(8, -1)) for x in (peak, np.exp(raw(scores) - peak).sum(-1, keepdims=True)))
    return *statistics, None, ops.BatchMatMul()(ops.softmax(scores, -1), values).to(query.dtype)


@kernel(auto_generate.FlashAttentionScoreGrad, "__call__")
def flash_attention_grad(op, query, key, value, dy, *, atten_mask, softmax_max, softmax_sum, attention_in):
    hidden, share = _hidden(op, query, key, atten_mask), query.shape[1] // key.shape[1]
    require(softmax_max.shape == softmax_sum.shape == (*query.shape[:3], 8), "the statistics come eight times over")
    q, grad, output = (raw(tensor).astype("f") for tensor in (query, dy, attention_in))
    k, v = (raw(tensor).astype("f").repeat(share, 1) for tensor in (key, value))
    scores = q @ k.swapaxes(2, 3) * op.scale_value + hidden * _UNSEEN
    weights = np.exp(scores - raw(softmax_max)[..., :1]) / raw(softmax_sum)[..., :1]
    by_score = weights * (grad @ v.swapaxes(2, 3) - (grad * output).sum(-1, keepdims=True)) * op.scale_value
    shared = by_score.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ grad
    grads = by_score @ k, *(x.reshape(*key.shape[:2], share, *x.shape[2:]).sum(2) for x in shared)
    return *(device_tensor(x, query.dtype) for x in grads), None
