"""Each kernel against the portable op, forward and backward, for each instruction set that this processor has."""

import functools
import os
from unittest import mock

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import custom_ops
from hyper_parallel.custom_ops.cpu import OPS, CpuOps
from hyper_parallel.custom_ops.library import Library
from hyper_parallel.models.config import LlamaConfig
from hyper_parallel.models.llama import Llama
from hyper_parallel.nn import AttentionCore, AttentionMask
from hyper_parallel.platform.api.ops import AdamWStep
from hyper_parallel.platform.common.walk import named_parameters
from tests.custom_ops.support import nothing_loaded

SIZES = (1, 2, 7, 16, 33, 70, 200)  # around the kernels' vectors, tiles and panels


def _variants(platform, built):
    return [CpuOps(platform, Library(built, variant)) for variant in Library(built).variants]


def _portable(platform, op):
    return functools.partial(getattr(type(platform.ops), op), platform.ops)


def _tensor(array):
    return hp.get_platform().memory.from_numpy(np.asarray(array, "f" if array.dtype.kind == "f" else None), "cpu")


def _linear(rng, size):
    rows, inputs, outputs = rng.choice((*SIZES, 500)), size(), size()
    shapes = [(*[2][: rng.integers(2)], rows, inputs), (outputs, inputs), (outputs,)][: rng.integers(2, 4)]
    return shapes, lambda op, *inputs: op(*inputs)


def _matmul(rng, size):
    rows, terms, columns = rng.choice((size(), size(), 600), 3, replace=False)
    left_is_view, right_is_view, transpose_right = map(bool, rng.integers(2, size=3))
    ops, right_shape = hp.get_platform().ops, (terms, columns)[:: -1 if transpose_right != right_is_view else 1]

    def call(op, left, right):
        left = ops.narrow(ops.transpose(left, 0, 1) if left_is_view else left, 1, 1, int(terms))
        return op(left, ops.transpose(right, 0, 1) if right_is_view else right, transpose_right)

    return [(rows, terms + 1)[:: -1 if left_is_view else 1], right_shape], call


def _embedding(rng, size):
    ids = _tensor(rng.integers(rows := size(), size=(2, size())))
    return [(rows, size())], lambda op, weight: op(ids, weight)


def _index_select(rng, size):
    indices, ops = _tensor(rng.integers(rows := size(), size=size())), hp.get_platform().ops
    return [(3, rows, size())], lambda op, x: op(ops.transpose(x, 0, 1), 0, indices)


def _runs(rng, size):
    """Shapes that differ along one dim, that dim after `view`, and `view`, which may swap heads and tokens."""
    shape, dim, swaps, ops = [2, 3, size(), 5], int(rng.integers(4)), rng.integers(2), hp.get_platform().ops
    shapes = [(*shape[:dim], int(length), *shape[dim + 1 :]) for length in rng.integers(1, 5, rng.integers(1, 4))]
    seen = ((0, 2, 1, 3)[dim] if swaps else dim) - 4 * int(rng.integers(2))
    return shapes, dim, seen, lambda x: ops.transpose(x, 1, 2) if swaps else x * 1


def _cat(rng, size):
    shapes, _, seen, view = _runs(rng, size)
    return shapes, lambda op, *inputs: op(list(map(view, inputs)), seen)


def _split(rng, size):
    (shapes, dim, seen, view), ops = _runs(rng, size), hp.get_platform().ops
    sizes = [shape[dim] for shape in shapes]

    def call(op, x):
        first, *others = op(view(x), sizes, seen)
        return ops.cat([*others[1:], first * 2], seen)  # the second part is unused

    return [(*shapes[0][:dim], sum(sizes), *shapes[0][dim + 1 :])], call


def _rms_norm(rng, size):
    width = rng.choice((*SIZES[1:], 2500))
    return [(2, size(), width), (width,)], lambda op, x, weight: op(x, weight, 1e-3)


def _swiglu(rng, size):
    return [(size(), size())] * 2, lambda op, gate, up: op(gate * 30, up)


def _rotary(rng, size):
    length, half = size(), size()
    angles = np.tile(rng.normal(size=(rng.integers(1, 3), 1, length, half)), 2)
    cos, sin, ops = _tensor(np.cos(angles)), _tensor(np.sin(angles)), hp.get_platform().ops
    return [(2, length, 3, 2 * half)], lambda op, x: op(ops.transpose(x, 1, 2), cos, sin)


def _attention(rng, size):
    key_heads, queries, keys, width, wide = rng.choice((1, 2, 4)), size(), size(), size(), size()
    layout = [None, (queries, keys), (2, 1, 1, keys), (2, 4, queries, keys), (1, 1, queries, 1)][rng.integers(5)]
    mask = layout and _tensor(rng.random(layout) < 0.6)
    causal, scale, ops = bool(rng.integers(2)), (None, 0.1)[rng.integers(2)], hp.get_platform().ops

    def call(op, query, key, value):
        return op(ops.transpose(query, 1, 2), key, ops.transpose(value, 2, 3), mask, causal, scale)

    return [(2, queries, 4, width), (2, key_heads, keys, width), (2, key_heads, wide, keys)], call


def _cross_entropy(rng, size):
    rows, classes = size(), rng.choice((*SIZES, 2500))
    labels = _tensor(np.where(rng.random((2, rows)) < 0.3, -7, rng.integers(classes, size=(2, rows))))
    return [(2, rows, classes)], lambda op, logits: op(logits * 20, labels, -7)


def _results(platform, call, op, arrays, transposed):
    leaves, outputs = [platform.modules.new_parameter(_tensor(array)) for array in arrays], []

    def loss():
        outputs.append(call(op, *leaves))
        assert outputs[0] is not NotImplemented
        # An axis swap before a weighted sum makes the incoming gradient non-contiguous.
        output = platform.ops.transpose(outputs[0], 0, 1) if transposed and outputs[0].ndim > 1 else outputs[0]
        return platform.ops.sum(output * _tensor(np.random.default_rng(0).normal(size=tuple(output.shape))))

    _, grads = platform.autograd.value_and_grad(loss, leaves)
    return [platform.memory.to_numpy(tensor) for tensor in (*outputs, *grads)]


@pytest.mark.ranks(1)
@pytest.mark.parametrize("op", [op for op in OPS if op != "adamw"])
def test_matches_the_portable_op(platform, built, op):
    rng, variants = np.random.default_rng(len(op)), _variants(platform, built)
    for trial in range(16):
        shapes, call = globals()[f"_{op}"](rng, lambda: int(rng.choice(SIZES)))
        arrays = [rng.normal(size=shape) for shape in shapes]
        expected = _results(platform, call, _portable(platform, op), arrays, trial % 2)
        for kernels in variants:
            found = _results(platform, call, getattr(kernels, op), arrays, trial % 2)
            for ours, theirs in zip(found, expected, strict=True):
                assert ours.shape == theirs.shape
                np.testing.assert_allclose(ours, theirs, atol=2e-5 * max(1, abs(theirs).max()), err_msg=str(shapes))


@pytest.mark.ranks(1)
def test_adamw_matches_the_portable_op(platform, built):
    def run(adamw):
        rng, shapes = np.random.default_rng(0), [(1,), (7, 33), (70, 200)]
        parameters = [platform.modules.new_parameter(_tensor(rng.normal(size=shape))) for shape in shapes]
        moments = [[_tensor(np.zeros(shape)) for shape in shapes] for _ in range(2)]
        for step in range(1, 5):
            grads = [platform.ops.transpose(_tensor(rng.normal(size=shape[::-1])), 0, -1) for shape in shapes]
            assert adamw(parameters, grads, *moments, AdamWStep(step, 0.1, 0.8, 0.999, 1e-3, 0.2)) is None
        return [platform.memory.to_numpy(tensor) for tensor in (*parameters, *moments[0], *moments[1])]

    expected = run(_portable(platform, "adamw"))
    for kernels in _variants(platform, built):
        for ours, theirs in zip(run(kernels.adamw), expected):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.ranks(1)
def test_overflow_reaches_the_result(platform, built):
    """Loss scaling finds an overflow by its NaN."""
    for kernels in _variants(platform, built):
        for bad in (np.nan, np.inf):
            values = np.ones((1, 1, 3, 40))
            values[0, 0, 1, 5] = bad
            x, ones = _tensor(values), _tensor(np.ones(40))
            results = kernels.swiglu(x, x), kernels.rms_norm(x, ones, 1e-6), kernels.attention(x, x, x, causal=True)
            for result in (*results, kernels.cross_entropy(x, _tensor(np.zeros((1, 1, 3), np.int64)))):
                assert not np.isfinite(platform.memory.to_numpy(result)).all()
        masked = _tensor(np.array([[0, -np.inf, 0]]))
        assert float(kernels.cross_entropy(masked, _tensor(np.array([0])))) == pytest.approx(np.log(2))


@pytest.mark.ranks(1)
def test_calls_that_do_not_fit_are_left_to_the_portable_op(platform, built):
    kernels = CpuOps(platform, Library(built))

    def ones(*shape, dtype="float32"):
        return platform.memory.zeros(shape, dtype, "cpu")

    heads, step = ones(1, 4, 3, 2), AdamWStep(1, 0.1, 0.9, 0.9, 1e-8, 0)
    for result in (
        kernels.linear(ones(2, 3), ones(4, 5)),
        kernels.linear(ones(2, 3), ones(4, 3), ones(3)),
        kernels.linear(ones(0, 3), ones(4, 3)),
        kernels.linear(ones(2, 3, dtype="float16"), ones(4, 3, dtype="float16")),
        kernels.matmul(ones(2, 3), ones(3, 4), True),
        kernels.matmul(ones(2, 2, 3), ones(2, 3, 4)),
        kernels.embedding(_tensor(np.array([0, 2])), ones(2, 3)),
        kernels.embedding(_tensor(np.array([0, -1])), ones(2, 3)),
        kernels.index_select(ones(2, 3), 1, ones(1, dtype="int64")),
        kernels.cat([ones(2, 3), ones(2, 4)], 0),
        kernels.cat([ones(2, 3), ones(2)], 1),
        kernels.cat([ones(2, 3)], 2),
        kernels.cat([], 0),
        kernels.split(ones(2, 3), [1, 1], 0),
        kernels.rms_norm(ones(2, 3), ones(4), 1e-6),
        kernels.swiglu(ones(2, 3), ones(3)),
        kernels.rotary(heads, ones(1, 1, 2, 2), ones(1, 1, 2, 2)),
        kernels.attention(heads, ones(1, 3, 3, 2), ones(1, 3, 3, 2)),
        kernels.attention(heads, heads, ones(1, 4, 2, 2)),
        kernels.attention(heads, heads, heads, ones(3, 2, dtype="bool")),
        kernels.attention(heads, heads, heads, ones(3, 3)),
        kernels.cross_entropy(ones(2, 3), ones(3, dtype="int64")),
        kernels.cross_entropy(ones(2, 3), ones(2, dtype="int32")),
        kernels.adamw([ones(3)], [ones(2)], [ones(3)], [ones(3)], step),
    ):
        assert result is NotImplemented
    for label in (3, -1):
        with pytest.raises(IndexError, match=f"Label {label} is out of bounds for 3 classes"):
            kernels.cross_entropy(ones(2, 3), _tensor(np.array([0, label])))


@pytest.mark.ranks(1)
def test_a_large_product_is_left_to_a_framework_that_may_have_more_threads(platform, built):
    square = platform.memory.zeros((700, 700), "float32", "cpu")
    for threads in ("1", "2"):
        with mock.patch.dict(os.environ, OMP_NUM_THREADS=threads):
            kernels = CpuOps(platform, Library(built))
        for result in (kernels.linear(square, square), kernels.matmul(square, square)):
            assert (result is not NotImplemented) == (platform.name == "mindspore" and threads == "1")


@pytest.mark.ranks(1)
def test_heads_stay_in_the_order_of_the_projections(platform, built):
    """Otherwise the reshapes around attention would copy, forward and backward."""
    ops, contiguous = platform.ops, []
    x, table = platform.modules.new_parameter(_tensor(np.ones((2, 6, 3, 4)))), _tensor(np.ones((1, 1, 6, 4)))

    class Watch:
        def forward(self, tensor):
            return [tensor * 1]

        def backward(self, grad):
            contiguous.append(platform.memory.is_contiguous(grad))
            return [grad]

    def loss(sizes):
        query, key, value = (ops.transpose(platform.autograd.apply(Watch(), [x])[0], 1, 2) for _ in range(3))
        inputs = ops.rotary(query, table, table), ops.rotary(key, table, table), value
        mask = AttentionMask(document_lengths=sizes)
        output = ops.transpose(AttentionCore()(*inputs, mask), 1, 2)
        contiguous.append(platform.memory.is_contiguous(output))
        return ops.sum(output)

    with nothing_loaded():
        custom_ops.load(path=built, ops=OPS)
        for sizes in (None, [[2, 4], [3]]):
            platform.autograd.value_and_grad(functools.partial(loss, sizes), [x])
    assert contiguous == [True] * 8


def _train(platform, prepare):
    sizes = {"hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 2, "num_key_value_heads": 2}
    model = Llama(LlamaConfig(vocab_size=19, qkv_bias=True, tie_word_embeddings=True, **sizes))
    prepare(model)
    parameters = [parameter for _, parameter in named_parameters(platform.modules, model)]
    optimizer, results = hp.AdamW(parameters, eps=1e-3), []
    for step in range(3):
        ids = _tensor(np.random.default_rng(step).integers(19, size=(2, 9)))
        loss, grads = platform.autograd.value_and_grad(
            lambda ids=ids: platform.ops.cross_entropy(model(ids), ids), parameters
        )
        results += map(platform.memory.to_numpy, (loss, *map(hp.full_grad, parameters, grads)))
        optimizer.step(grads)
    return results


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["off", "full", "selective"])
def test_a_sharded_and_recomputed_llama_trains_the_same(platform, built, mode):
    def prepare(model):
        hp.apply_activation_checkpointing(model, mode)
        for module in (*model.model.layers, model):
            hp.fully_shard(module)

    with nothing_loaded():
        expected = _train(platform, lambda model: None)
        assert custom_ops.load(path=built, ops=OPS) == OPS
        for ours, theirs in zip(_train(platform, prepare), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)


@pytest.mark.ranks(1)
def test_what_a_kernel_saves_is_seen_by_saved_tensor_hooks(platform, built):
    kernels, seen = CpuOps(platform, Library(built)), []
    x, weight = (platform.modules.new_parameter(_tensor(np.ones(shape))) for shape in ((2, 3), (4, 3)))

    def loss():
        with platform.autograd.swap_saved(lambda tensor: seen.append(tuple(tensor.shape))):
            output = kernels.linear(x, weight)
        return platform.ops.sum(output)

    platform.autograd.value_and_grad(loss, [x, weight])
    assert seen == [(2, 3), (4, 3)]
