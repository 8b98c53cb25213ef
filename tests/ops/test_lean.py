"""torch's ops that we compute another way: equal to its own to the second derivative, and saving no more."""

from unittest import mock

import pytest

import hyper_parallel as hp
from hyper_parallel import custom_ops

on_torch = pytest.mark.ranks(1, backends=("torch",))


def derivatives(function, inputs):
    import torch

    output = function(*inputs)
    leaves = [each for each in inputs if each.requires_grad]
    plain = torch.autograd.grad(output.sin().sum(), leaves, retain_graph=True)
    first = torch.autograd.grad(output.sin().sum(), leaves, create_graph=True)
    batch = torch.stack([output, output.cos()]).detach()
    batched = torch.autograd.grad(output, leaves, batch, retain_graph=True, is_grads_batched=True)
    return output, plain, batched, first, torch.autograd.grad(sum(each.square().sum() for each in first), leaves)


def as_on_amd():
    from hyper_parallel.platform.torch import products

    return mock.patch.multiple(products, SMALLEST=1, _STEP=2, is_faster=lambda: True)


@on_torch
def test_they_equal_torchs_own_and_save_only_their_inputs(platform):
    import torch
    from torch.nn import functional

    custom_ops.unload()
    ops = platform.ops
    cases = [
        (ops.swiglu, lambda gate, up: functional.silu(gate) * up, [(2, 3, 5)] * 2),
        (lambda x, w: ops.rms_norm(x, w, 0.1), lambda x, w: functional.rms_norm(x, [5], w, 0.1), [(2, 3, 5), (5,)]),
        (ops.linear, functional.linear, [(2, 3, 5), (4, 5), (4,)]),
        (lambda x, w: ops.linear(x.T, w[:, ::2]), lambda x, w: x.T @ w[:, ::2].T, [(5, 3), (4, 10)]),
        (ops.matmul, torch.matmul, [(3, 5), (5, 4)]),
    ]
    for ours, theirs, shapes in cases:
        for frozen in (None, 0, 1):
            inputs = [torch.randn(shape, requires_grad=index != frozen) for index, shape in enumerate(shapes)]
            with as_on_amd():
                torch.testing.assert_close(derivatives(ours, inputs), derivatives(theirs, inputs), rtol=1e-4, atol=1e-4)
        saved = []
        with as_on_amd(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            ours(*(each.requires_grad_() for each in inputs))
        assert sorted(each.data_ptr() for each in saved) == sorted(each.data_ptr() for each in inputs[:2])


@on_torch
def test_a_products_weight_gradient_can_be_put_off(platform):
    import torch

    x, weight = torch.randn(3, 5, requires_grad=True), torch.randn(4, 5, requires_grad=True)

    def products_in(function):
        with torch.profiler.profile() as profile:
            result = function()
        return result, sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events())

    with as_on_amd():
        y = platform.ops.linear(x * 1, weight)
        rest, early = products_in(lambda: platform.autograd.backward_inputs([y], [torch.ones(3, 4)], x, [weight]))
        assert (early, products_in(rest)[1]) == (1, 1)
    torch.testing.assert_close(weight.grad, x.sum(0).expand(4, 5))


@on_torch
def test_counts_of_tokens_that_vary_need_few_kernels(platform):
    import torch

    from hyper_parallel.platform.torch import products

    weight = torch.randn(8, 12, requires_grad=True)
    with as_on_amd(), mock.patch.object(products, "_STEP", 4), torch.profiler.profile(record_shapes=True) as profile:
        for count in range(1, 12):
            x, grad = torch.randn(count, 12, requires_grad=True), torch.randn(count, 8)
            ours, theirs = platform.ops.linear(x, weight), x @ weight.T
            found, expected = ((y, *torch.autograd.grad(y, [x, weight], grad)) for y in (ours, theirs))
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    calls = [event.input_shapes[:2] for event in profile.events() if event.name == "mkldnn::_linear_pointwise"]
    assert {size for call in calls for shape in call for size in shape} == {4, 8, 12}


@pytest.mark.ranks(2, backends=("torch",))
@pytest.mark.parametrize("tied", [False, True])
def test_a_large_tables_gradient_goes_sparse_only_into_our_own_nodes(platform, tied):
    import torch

    from hyper_parallel.platform.torch import lean

    config = hp.models.LlamaConfig(hidden_size=16, intermediate_size=16, num_hidden_layers=1, tie_word_embeddings=tied)
    whole, sharded, ids = hp.models.Llama(config), hp.fully_shard(hp.models.Llama(config)), torch.tensor([[3, 7, 3, 9]])
    with mock.patch.object(lean, "LARGE_TABLE", 0):
        for model in whole, sharded, sharded, whole:
            model(ids, labels=ids).loss.backward()
    for plain, shard in zip(whole.parameters(), sharded.parameters()):
        torch.testing.assert_close(hp.full_grad(shard), plain.grad)


@on_torch
def test_nobody_else_sees_a_sparse_gradient(platform):
    import torch

    from hyper_parallel.platform.torch import lean

    ops, ids, table = platform.ops, torch.tensor([1, 2, 2]), torch.randn(9, 4, requires_grad=True)
    split, seen = hp.DTensor.from_local(table, hp.init_device_mesh("cpu", (1,)), [hp.Shard(0)]), []
    layer = hp.fully_shard(hp.nn.Embedding(9, 4))
    layer.register_forward_pre_hook(lambda module, _: module.weight.register_hook(seen.append) and None)
    with mock.patch.object(lean, "LARGE_TABLE", 0):
        for computed in split.full_tensor(), ops.rms_norm(table, torch.ones(4), 0.1):
            seen += torch.autograd.grad(ops.embedding(ids, computed).sum(), table)
        layer(ids).sum().backward()
    assert [grad.layout for grad in seen] == [torch.strided] * 3


@on_torch
def test_a_tied_table_has_one_dense_gradient():
    import torch

    sizes = {"vocab_size": 20_000, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1}
    model = hp.parallelize(hp.models.Llama(hp.models.LlamaConfig(**sizes, tie_word_embeddings=True)), fused_loss=True)
    loss = model(ids := torch.randint(100, (1, 200)), labels=ids).loss
    with torch.profiler.profile(profile_memory=True) as profile:
        torch.autograd.grad(loss, list(model.parameters()))
    assert sum(event.self_cpu_memory_usage == 20_000 * 64 * 4 for event in profile.events()) == 1
