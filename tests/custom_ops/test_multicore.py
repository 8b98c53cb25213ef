"""The kernels that take tokens to experts and back, against the portable ops."""

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import custom_ops
from hyper_parallel.custom_ops import multicore
from hyper_parallel.platform.common.walk import named_parameters
from tests.custom_ops.support import nothing_loaded
from tests.custom_ops.test_by_default import _check_second_derivative
from tests.custom_ops.test_kernels import _portable, _results, _tensor

OPS = ("permute_tokens", "unpermute_tokens")


def _indices(rng, count):
    order = rng.permutation(count)
    return _tensor(order), _tensor(np.argsort(order))


def _case(op, rng, tokens, top_k, width):
    indices, transpose = _indices(rng, tokens * top_k), hp.get_platform().ops.transpose
    if op == "permute_tokens":
        return [(width, tokens)], lambda op, x: op(transpose(x, 0, 1), *indices, top_k)
    return [(tokens * top_k, width), (top_k, tokens)], lambda op, rows, w: op(rows, transpose(w, 0, 1), *indices)


def _counting(used):
    """The kernels, with the threads that each call used."""

    def counted(function):
        return lambda *arguments: used.append(function(*arguments)) or used[-1]

    return multicore.MulticoreOps({name: counted(function) for name, function in multicore.open_library().items()})


@pytest.mark.ranks(1)
@pytest.mark.parametrize("op", OPS)
def test_matches_the_portable_op(platform, components, op):
    rng, used = np.random.default_rng(len(op)), []
    with nothing_loaded(components):
        for trial in range(12):
            shapes, call = _case(op, rng, *map(int, (rng.choice((1, 2, 37)), rng.integers(1, 9), rng.integers(1, 70))))
            arrays = [rng.normal(size=shape) for shape in shapes]
            expected = _results(platform, call, _portable(platform, op), arrays, trial % 2)
            found = _results(platform, call, getattr(_counting(used), op), arrays, trial % 2)
            for ours, theirs in zip(found, expected, strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=1e-5, err_msg=str(shapes))
        assert used == [1] * 24
        shapes, call = _case(op, rng, 5, 3, 4)
        _check_second_derivative(platform, lambda *x: call(getattr(_counting(used), op), *x), shapes, rng)


@pytest.mark.ranks(1, joined=False)
def test_they_use_the_threads_of_the_rank_and_give_the_bits_of_one(platform, components):
    def compute(tokens):
        rng, used, results = np.random.default_rng(0), [], []
        for op in OPS:
            shapes, call = _case(op, rng, tokens, 3, 333)
            arrays = [rng.normal(size=shape) for shape in shapes]
            results += _results(platform, call, getattr(_counting(used), op), arrays, False)
        return set(used), [result.tobytes() for result in results]

    framework = __import__(platform.name)
    with nothing_loaded(components):
        used, expected = compute(1001)
        assert used == {1}
        (framework.set_num_threads if platform.name == "torch" else framework.device_context.cpu.op_tuning.threads_num)(
            3
        )
        assert compute(1001) == ({3}, expected)
        assert compute(20)[0] == {1}  # too small to share


@pytest.mark.ranks(1)
def test_what_does_not_fit_is_refused_or_left_to_the_portable_op(platform, components):
    ops, rows, weights = platform.ops, _tensor(np.ones((4, 3))), _tensor(np.ones((2, 2)))
    order, inverse = _indices(np.random.default_rng(0), 4)
    with nothing_loaded(components):
        assert custom_ops.load("multicore") == OPS
        for bad in ([0, 1, 2, 4], [0, 1, 2, -1], [0, 0, 1, 2], [1, 2, 0, 3]):
            with pytest.raises(ValueError, match="a permutation and its inverse"):
                ops.unpermute_tokens(rows, weights, *[_tensor(np.array(bad))] * 2)
        with pytest.raises(ValueError, match="8 choices need an order"):
            ops.permute_tokens(rows, order, inverse, 2)
        with pytest.raises(ValueError, match="do not fit weights"):
            ops.unpermute_tokens(rows, rows, order, inverse)
        halves = ops.unpermute_tokens(ops.cast(rows, "float16"), ops.cast(weights, "float16"), order, inverse)
        assert platform.memory.to_numpy(halves).tobytes() == np.full((2, 3), 2, "float16").tobytes()
    with nothing_loaded(), pytest.raises(custom_ops.ExtensionMissingError, match="--multicore all"):
        custom_ops.load("multicore")


@pytest.mark.ranks(2)
def test_split_experts_give_the_same_where_only_one_rank_has_the_kernels(platform, components):
    layer = hp.MixtureOfExperts(8, 6, 4, init=hp.nn.Init(1, std=0.5))
    hp.parallelize_module(layer, hp.init_device_mesh("cpu", (2,)), hp.ExpertParallel())
    parameters = [parameter for _, parameter in named_parameters(platform.modules, layer)]
    hidden = _tensor(np.random.default_rng(hp.get_rank()).normal(size=(2, 5, 8)))

    def step():
        loss, grads = platform.autograd.value_and_grad(lambda: platform.ops.sum(layer(hidden) * hidden), parameters)
        return [platform.memory.to_numpy(tensor) for tensor in (loss, *map(hp.full_grad, parameters, grads))]

    with nothing_loaded(components):
        expected = step()
        if hp.get_rank():
            custom_ops.load("multicore")
        for ours, theirs in zip(step(), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
