"""The ops that route tokens and multiply groups of rows, against numpy."""

import itertools

import numpy as np
import pytest

from .support import assert_equal, covers, leaf, noise, on_one_rank, verifies

CONTRACT = "ops.as-defined"
SIZES = [(3, 0, 1, 5), (0, 2, 0), (2, 1), (4,), (0, 0)]
WIDTHS = 8, 16


@covers("ops.bincount", "ops.searchsorted", "ops.group_by")
@verifies(CONTRACT)
@on_one_rank
def test_keys_are_counted_found_and_grouped(platform, device):
    ops, memory, random = platform.ops, platform.memory, np.random.default_rng(0)
    for count, groups in (200, 5), (40, 300), (1, 1), (0, 3):
        keys = random.integers(groups, size=(2, count))
        first = memory.from_numpy(keys[0], device)
        ends = (keys[0] <= np.arange(groups)[:, None]).sum(1)
        order = sorted(range(count), key=keys[0].__getitem__)
        found = [
            *ops.group_by(first, groups),
            ops.bincount(memory.from_numpy(keys, device), groups),
            ops.searchsorted(memory.from_numpy(ends, device), memory.arange(0, count, device)),
        ]
        inverse, counts = list(map(order.index, range(count))), (keys[..., None] == np.arange(groups)).sum(1)
        for tensor, expected in zip(found, [order, inverse, ends, counts, np.sort(keys[0])], strict=True):
            assert memory.dtype_name(tensor) == "int64" and memory.device_of(tensor) == memory.device_of(first)
            assert_equal(platform, tensor, expected, CONTRACT)
        assert_equal(platform, first, keys[0], "layout.no-alias")


@covers("ops.permute_tokens", "ops.unpermute_tokens")
@verifies(CONTRACT)
@on_one_rank
def test_tokens_go_to_their_experts_and_back(platform, device):
    ops, memory = platform.ops, platform.memory
    for count, top_k in (5, 3), (4, 1), (0, 2):
        order = np.random.default_rng(count).permutation(count * top_k)
        indices = [memory.from_numpy(array, device) for array in (order, np.argsort(order))]
        x, w = noise(0, shape=(count, 6)), noise(1, shape=(count, top_k))
        factors, grad = noise(2, shape=(count * top_k, 6)), noise(3, shape=(count, 6))
        leaves, results = [leaf(platform, x, device), leaf(platform, w, device)], []

        def loss(top_k=top_k, indices=indices, factors=factors, grad=grad, leaves=leaves, results=results):
            results.append(ops.permute_tokens(leaves[0], *indices, top_k))
            results.append(ops.unpermute_tokens(results[0] * memory.from_numpy(factors, device), leaves[1], *indices))
            return ops.sum(ops.transpose(results[1], 0, 1) * memory.from_numpy(grad.T, device))

        _, grads = platform.autograd.value_and_grad(loss, leaves)
        by_token = factors[np.argsort(order)].reshape(count, top_k, 6)
        mixed = np.einsum("tk,tkh->th", w, by_token)
        expected = [x[order // top_k], x * mixed, grad * mixed, np.einsum("th,tkh->tk", x * grad, by_token)]
        for tensor, array in zip([*results, *grads], expected, strict=True):
            assert_equal(platform, tensor, array, CONTRACT, 1e-5)


@covers("ops.host_threads")
@on_one_rank
def test_a_rank_of_the_harness_has_one_thread(platform):
    assert platform.ops.host_threads == 1


def check_products(platform, device, dtype="float32", tolerance=1e-5):
    ops, memory = platform.ops, platform.memory

    def rounded(*seed, shape):
        return memory.to_numpy(
            ops.cast(ops.cast(memory.from_numpy(noise(*seed, shape=shape), device), dtype), "float32")
        )

    for sizes, transposed in itertools.product(SIZES, (False, True)):
        owners, (k, n) = np.repeat(np.arange(len(sizes)), sizes), WIDTHS
        x, w = rounded(0, shape=(len(owners), k)), rounded(1, shape=(len(sizes), k, n))
        grad, ends = rounded(2, shape=(len(owners), n)), memory.from_numpy(np.cumsum(sizes), device)
        outer = np.einsum("rg,rk,rn->gkn", np.eye(len(sizes))[owners], x, grad)
        stored = (lambda array: array.swapaxes(1, 2)) if transposed else (lambda array: array)
        leaves, products = [leaf(platform, x, device), leaf(platform, stored(w), device)], []

        def loss():
            factors = [ops.cast(factor, dtype) for factor in leaves]  # noqa: B023
            products.append(ops.grouped_matmul(*factors, ends, transposed, all(sizes)))  # noqa: B023
            turned = ops.transpose(ops.cast(products[0], "float32"), 0, 1)  # noqa: B023  # its gradient is strided
            return ops.sum(turned * memory.from_numpy(grad.T, device))  # noqa: B023

        _, grads = platform.autograd.value_and_grad(loss, leaves)
        products.append(ops.grouped_outer(*[ops.cast(memory.from_numpy(a, device), dtype) for a in (x, grad)], ends))
        assert list(map(memory.dtype_name, products)) == [dtype] * 2
        expected = [np.einsum("rk,rkn->rn", x, w[owners]), outer, np.einsum("rn,rkn->rk", grad, w[owners])]
        for tensor, array in zip([*products, *grads], [*expected, stored(outer)], strict=True):
            assert_equal(platform, ops.cast(tensor, "float32"), array, CONTRACT, tolerance)


@covers("ops.grouped_matmul", "ops.grouped_outer")
@verifies(CONTRACT)
@on_one_rank
def test_grouped_products_and_their_gradients(platform, device):
    check_products(platform, device)
    check_products(platform, device, "float16", 1e-2)


@covers("ops.has_grouped_kernel")
@on_one_rank
def test_no_kernel_takes_float64_or_host_tensors(platform, device):
    for dtype, place in ("float64", device), ("float32", "cpu"):
        assert platform.ops.has_grouped_kernel(platform.memory.zeros((2, *WIDTHS), dtype, place)) is False


@on_one_rank
def test_groups_that_do_not_fit_are_refused(platform):
    memory = platform.memory
    rows, matrices = memory.zeros((3, 4), "float32", "cpu"), memory.zeros((2, 4, 5), "float32", "cpu")
    for message, ends, transposed in [
        ("do not fit matrices", [1, 3], True),
        ("need as many ends", [3], False),
        ("must ascend to the number of rows", [1, 2], False),
        ("must ascend to the number of rows", [4, 3], False),
    ]:
        with pytest.raises(ValueError, match=message):
            platform.ops.grouped_matmul(rows, matrices, memory.from_numpy(np.array(ends), "cpu"), transposed)
