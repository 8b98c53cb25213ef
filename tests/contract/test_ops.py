"""Each op against numpy: its value directly, and its gradients by differences along a random direction."""

import numpy as np
import pytest

from hyper_parallel import custom_ops
from hyper_parallel.custom_ops.cpu import OPS
from hyper_parallel.platform.api.ops import AdamWStep

from .support import assert_equal, covers, leaf, on_one_rank, require, verifies

CONTRACT = "ops.as-defined"
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def logsumexp(x, dim, keepdim=False):
    return np.log(np.exp(x).sum(dim, keepdims=keepdim))


def softmax(x, dim):
    return np.exp(x - logsumexp(x, dim, True))


def index_add(x, indices, rows):
    x = x.copy()
    np.add.at(x, indices, rows)
    return x


def rotary(x, cos, sin):
    first, second = np.split(x, 2, -1)
    return x * cos + np.concatenate((-second, first), -1) * sin


def attention(q, k, v, mask=None, causal=False, scale=None):
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    weights = np.exp(q @ k.swapaxes(2, 3) * (scale or q.shape[-1] ** -0.5))
    weights = weights * (True if mask is None else mask) * (np.tri(*weights.shape[2:]) if causal else 1)
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v


def cross_entropy(logits, labels, ignore_index=-100):
    counted = labels != ignore_index
    return (logsumexp(logits[counted], -1) - logits[counted][np.arange(counted.sum()), labels[counted]]).sum()


def reduction(function):
    return lambda x, dim=None, keepdim=False: function(x, dim, keepdims=keepdim)


REFERENCES = {
    "narrow": lambda x, dim, start, length: np.take(x, range(start, start + length), dim),
    "transpose": np.swapaxes,
    "clamp_max": np.minimum,
    "split": lambda x, sizes, dim: np.split(x, np.cumsum(sizes)[:-1], dim),
    "pad": lambda x, dim, a, b, value=0: np.pad(
        x, [(a, b) if d == dim % x.ndim else (0, 0) for d in range(x.ndim)], constant_values=value
    ),
    "sum": reduction(np.sum),
    "mean": reduction(np.mean),
    "max": reduction(np.max),
    "exp": np.exp,
    "log": np.log,
    "cos": np.cos,
    "sin": np.sin,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "softmax": softmax,
    "logsumexp": logsumexp,
    "equal": np.equal,
    "where": np.where,
    "matmul": lambda a, b, transpose=False: a @ (b.swapaxes(-1, -2) if transpose else b),
    "index_select": lambda x, dim, indices: np.take(x, indices, dim),
    "take_along_dim": np.take_along_axis,
    "index_add": index_add,
    "topk": lambda x, k: [-np.sort(-x)[..., :k], np.argsort(-x)[..., :k]],
    "argsort": lambda x: np.argsort(x, kind="stable"),
    "linear": lambda x, w, b=0: x @ w.T + b,
    "embedding": lambda ids, w: w[ids],
    "rms_norm": lambda x, w, eps: x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * w,
    "swiglu": lambda gate, up: gate / (1 + np.exp(-gate)) * up,
    "rotary": rotary,
    "attention": attention,
    "cross_entropy": cross_entropy,
}
X, NONE, CUBE = floats(5, 4), floats(0, 4), floats(2, 3, 4)
Q, K, V = floats(2, 4, 5, 6), floats(2, 2, 5, 6), floats(2, 2, 5, 6)
ANGLES = np.tile(floats(2, 1, 5, 3), 2)
SOME_BLIND = (floats(2, 1, 5, 5) > 0) & (np.arange(5) != 2)[:, None]
CASES = {
    "narrow": [(X, 0, 1, 3), (CUBE, -1, 2, 2)],
    "transpose": [(X, 0, 1), (CUBE, -1, 0)],
    "clamp_max": [(X, 0.25)],
    "split": [(X, [2, 0, 3], 0), (X, [1, 3], -1), (NONE, [0, 0], 0)],
    "pad": [(X, 0, 0, 2), (CUBE, -2, 1, 2, 7.0), (NONE, 0, 1, 0), (ints(1, 2), 0, 0, 2, -100), (X > 0, 1, 0, 1)],
    "sum": [(X,), (CUBE, 1), (CUBE, -1, True), (NONE, 0), (NONE, 1), (NONE,), (X > 0, 0)],
    "mean": [(X,), (CUBE, 1), (CUBE, -1, True), (NONE, 1)],
    "max": [(X, 0), (CUBE, -1, True), (NONE, 1)],
    "cos": [(X * 1000,)],
    "sin": [(X * 1000,)],
    "exp": [(X,), (NONE,)],
    "log": [(X * X + 1,), (NONE,)],
    "sigmoid": [(X,), (NONE,)],
    "tanh": [(X,), (X * 4,), (X * 100,), (NONE,)],
    "softmax": [(X, 0), (CUBE, -1), (NONE, -1)],
    "logsumexp": [(X, 0), (CUBE, -1, True), (CUBE, -1), (NONE, 1)],
    "equal": [(ints(1, 2, 1), 1), (ints(1, 2)[:, None], ints(2, 1, 2)), (ints(), 1)],
    "where": [
        (X > 0, X, 0.5),
        (X[0] > 0, X, floats(5, 1)),
        (X > 0, X[0], 0),
        (NONE > 0, NONE, 1),
        (X[0] > 0, ints(1, 2, 3, 4), 0),
    ],
    "matmul": [
        (X, floats(4, 3)),
        (CUBE, floats(2, 5, 4), True),
        (Q, floats(2, 4, 6, 2)),
        (NONE, X, True),
        (floats(4, 0), NONE),
    ],
    "index_select": [
        (X, 0, ints(4, 0, 4)),
        (CUBE, -2, ints(2, 2)),
        (X, 0, ints()),
        (NONE, 0, ints()),
        (ints(5, 6), 0, ints(1)),
    ],
    "take_along_dim": [(X, RANDOM.integers(0, 4, (5, 3)), -1), (NONE, np.zeros((0, 2), np.int64), 1)],
    "index_add": [(X, ints(1, 1, 4), floats(3, 4)), (X, ints(), NONE), (NONE, ints(), NONE)],
    "topk": [(X, 2), (CUBE, 4), (NONE, 2)],
    "argsort": [(RANDOM.integers(0, 3, 100),), (X,), (ints(),)],
    "linear": [
        (CUBE, X),
        (X, floats(3, 4), floats(3)),
        (NONE, X, floats(5)),
        (X, NONE),
        (floats(3, 0), floats(2, 0), floats(2)),
    ],
    "embedding": [(RANDOM.integers(0, 5, (2, 6)), X), (ints(), X)],
    "rms_norm": [(CUBE, floats(4), 1e-2), (NONE, floats(4), 1e-5)],
    "swiglu": [(X, floats(5, 4)), (NONE, NONE)],
    "rotary": [(Q, np.cos(ANGLES), np.sin(ANGLES)), (Q, np.cos(ANGLES[:1]), np.sin(ANGLES[:1]))],
    "attention": [
        (Q, K, V),
        (Q, K, V, None, True),
        (K, V, K, None, True, 0.7),
        (Q, K, V, SOME_BLIND),
        (Q, K, V, SOME_BLIND, True),
        (Q, K, V, floats(2, 4, 5, 5) > 0),
        (Q, K, V, floats(2, 1, 1, 5) > -1, True),
        (Q[:, :, :3], K, V, floats(3, 5) > -1, True),
        (Q[:, :, :0], K, V, None, True),
    ],
    "cross_entropy": [
        (X, ints(0, 3, -100, 1, 1)),
        (CUBE, ints(0, 1, 2, 3, 2, 1).reshape(2, 3), 2),
        (X, ints(*[-100] * 5)),
        (NONE, ints()),
    ],
}
CONSTANT_ARGUMENTS = {"rotary": (1, 2), "argsort": (0,)}


def listed(result):
    return list(result) if isinstance(result, list | tuple) else [result]


def is_float(value):
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "f"


def check(platform, device, name, arguments, dtype, tolerance):
    ops, memory, op = platform.ops, platform.memory, getattr(platform.ops, name)
    arguments = [a.astype(dtype) if is_float(a) else a for a in arguments]
    exact = [a.astype(np.float64) if is_float(a) else a for a in arguments]
    tensors = [memory.from_numpy(a, device) if isinstance(a, np.ndarray) else a for a in arguments]
    expected = [np.asarray(value) for value in listed(REFERENCES[name](*exact))]
    for result, value in zip(listed(op(*tensors)), expected, strict=True):
        assert tuple(result.shape) == value.shape
        assert memory.dtype_name(result) == (
            "float32" if name == "cross_entropy" else dtype if is_float(value) else value.dtype.name
        )
        assert_equal(platform, result, value, CONTRACT, tolerance)

    varied = [i for i, a in enumerate(arguments) if is_float(a) and i not in CONSTANT_ARGUMENTS.get(name, ())]
    if not varied:
        return
    weights = {i: np.asarray(floats(*value.shape)) for i, value in enumerate(expected) if is_float(value)}
    for i in varied:
        tensors[i] = platform.modules.new_parameter(tensors[i])

    def loss():
        results = listed(op(*tensors))
        for result, value in zip(results, expected):  # a recorded op may take another path
            assert_equal(platform, result, value, CONTRACT, tolerance)
        return sum(weighted(ops.cast(results[i], "float32"), w) for i, w in weights.items())

    def weighted(result, weight):
        if result.ndim:  # `cat` hands back a gradient that is a view, which some kernels misread
            result = ops.cat([memory.from_numpy(weight * 0, device), result], -1)
            weight = np.concatenate([weight + 1, weight], -1)
        return ops.sum(result * memory.from_numpy(weight, device))

    def reference_loss(position, shift):
        results = listed(REFERENCES[name](*exact[:position], exact[position] + shift, *exact[position + 1 :]))
        return sum((results[i] * w).sum() for i, w in weights.items())

    _, grads = platform.autograd.value_and_grad(loss, [tensors[i] for i in varied])
    for i, grad in zip(varied, grads):
        direction = floats(*exact[i].shape).astype(np.float64)
        slope = (reference_loss(i, direction * 1e-6) - reference_loss(i, direction * -1e-6)) / 2e-6
        found = (memory.to_numpy(grad) * direction).sum()
        is_close = found == pytest.approx(slope, rel=tolerance, abs=10 * tolerance)
        require(is_close, CONTRACT, f"the slope along argument {i} is {found}, not {slope}")
        assert_equal(platform, tensors[i], arguments[i], "layout.no-alias")


@covers(*[f"ops.{name}" for name in CASES])
@verifies(CONTRACT)
@on_one_rank
@pytest.mark.parametrize("name", CASES)
def test_op_matches_numpy(platform, device, name):
    for number, arguments in enumerate(CASES[name]):
        for dtype, tolerance in (("float32", 1e-5), ("float16", 1e-2)):
            try:
                check(platform, device, name, arguments, dtype, tolerance)
            except Exception as error:
                error.args = (f"{error}\n(case {number} in {dtype})",)
                raise


@verifies(CONTRACT)
@pytest.mark.ranks(1, fresh=True)
def test_a_first_call_on_one_element_does_not_spoil_later_ones(platform, device):
    """A framework may keep the backward that it has simplified for the first shapes it met."""
    custom_ops.unload()
    names = "sum", "mean", "max", "softmax", "logsumexp", "matmul", "linear", "rms_norm", "attention", "cross_entropy"
    cases = [(name, arguments) for name in names for arguments in CASES[name]]

    def smallest(value):
        if not isinstance(value, np.ndarray):
            return value
        return value[(slice(1),) * value.ndim] * (value.dtype.kind != "i")

    for name, arguments in [*((name, list(map(smallest, given))) for name, given in cases), *cases]:
        check(platform, device, name, arguments, "float32", 1e-4)


@on_one_rank
def test_operators(platform, device):
    x = platform.memory.from_numpy(X, device)
    for function in (lambda x: (x > 0) & ~(x >= 1) | (x < -1) & (x <= 0), lambda x: 1 + 2 * (3 - 1 / x)):
        np.testing.assert_allclose(platform.memory.to_numpy(function(x)), function(X), rtol=1e-5)


@on_one_rank
def test_extreme_values_stay_finite(platform, device):
    ops, memory = platform.ops, platform.memory
    x = memory.from_numpy(np.array([[1000, 1000], [-np.inf, -np.inf]], np.float32), device)
    np.testing.assert_allclose(memory.to_numpy(ops.logsumexp(x, 1)), [1000 + np.log(2), -np.inf])
    assert float(ops.cross_entropy(x[:1], memory.from_numpy(ints(0), device))) == pytest.approx(np.log(2), rel=1e-4)
    large = memory.from_numpy(np.full((1, 4), 1000, np.float16), device)
    np.testing.assert_allclose(memory.to_numpy(ops.rms_norm(large, large[0] / 1000, 1e-5)), 1, rtol=1e-3)


@covers("ops.cast", "ops.cat")
@on_one_rank
def test_cast_and_cat_carry_values_and_gradients(platform, device):
    ops, memory, weights = platform.ops, platform.memory, floats(5, 7).astype(np.float16)
    left, right, results = leaf(platform, X, device), leaf(platform, X[:, :3] + 1, device), []

    def loss():
        results.append(ops.cat([left, right], -1))
        results.append(ops.cast(results[0], "float16"))
        return ops.sum(results[1] * memory.from_numpy(weights, device))

    _, grads = platform.autograd.value_and_grad(loss, [left, right])
    joined = np.concatenate([X, X[:, :3] + 1], -1)
    for tensor, expected in zip([*results, *grads], [joined, joined.astype(np.float16), *np.split(weights, [4], -1)]):
        assert_equal(platform, tensor, expected, CONTRACT)
    assert list(map(memory.dtype_name, [*results, *grads])) == ["float32", "float16", "float32", "float32"]
    assert_equal(platform, ops.cast(memory.from_numpy(ints(1, -2), device), "float32") / 4, [0.25, -0.5], CONTRACT)


@covers("ops.norm", "ops.clamp_max")
@on_one_rank
def test_a_norm_covers_all_elements_and_nan_spreads(platform, device):
    ops, memory = platform.ops, platform.memory
    arrays = [X, NONE, (CUBE * 300).astype(np.float16)]  # its squares overflow in float16
    tensors = [memory.from_numpy(array, device) for array in arrays]
    tensors[0], spoilt = ops.transpose(tensors[0], 0, 1), memory.from_numpy(np.float32([1, np.nan]), device)
    for order in (1, 2, 3, np.inf):
        expected = np.linalg.norm(np.concatenate([array.ravel().astype(np.float64) for array in arrays]), order)
        assert_equal(platform, norm := ops.norm(tensors, order), expected, CONTRACT, 1e-5)
        assert memory.dtype_name(norm) == "float32" and np.isnan(float(ops.norm([*tensors, spoilt], order)))
    np.testing.assert_array_equal(memory.to_numpy(ops.clamp_max(spoilt, 0.5)), [0.5, np.nan])


@covers("ops.adamw")
@verifies(CONTRACT)
@on_one_rank
def test_adamw_follows_its_formula_in_place(platform, device):
    memory, starts = platform.memory, [X, CUBE.astype(np.float16)]
    parameters = [leaf(platform, start, device) for start in starts]
    moments = [[memory.zeros(start.shape, "float32", device) for start in starts] for _ in range(2)]
    expected = [(start.astype(np.float64), 0, 0) for start in starts]
    for step in (1, 2, 3):
        arrays = [floats(*start.shape).astype(start.dtype) for start in starts]
        grads = [memory.from_numpy(array, device) for array in arrays]
        platform.ops.adamw(parameters, grads, *moments, AdamWStep(step, 0.1, 0.8, 0.9, 1e-2, 0.3))
        for i, (p, m, v) in enumerate(expected):
            g = arrays[i].astype(np.float64)
            m, v = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g * g
            p = p * (1 - 0.1 * 0.3) - 0.1 * m / (1 - 0.8**step) / (np.sqrt(v / (1 - 0.9**step)) + 1e-2)
            expected[i] = p, m, v
            assert_equal(platform, parameters[i], p, CONTRACT, 2e-3 if i else 1e-5)
            assert_equal(platform, moments[0][i], m, CONTRACT, 1e-5)
            assert_equal(platform, moments[1][i], v, CONTRACT, 1e-5)
            assert_equal(platform, grads[i], arrays[i], "layout.no-alias")


@covers("ops.slow_on_host")
@on_one_rank
def test_the_slow_ops_are_among_those_with_kernels(platform):
    assert set(platform.ops.slow_on_host) <= set(OPS)
