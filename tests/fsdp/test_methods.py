"""The options of `fully_shard`, and the methods that it adds."""

import pytest

import hyper_parallel as hp
from hyper_parallel.runtime.process_group import current_world
from tests.fsdp.twins import *


@pytest.mark.ranks(1, 3, links=LINKS)
def test_inside_gathered_ranks_run_different_numbers_of_forwards():
    twins = Twins()
    for _ in range(2):
        with hp.gathered(twins.sharded), no_grad():
            close(twins.sharded.a.up.weight, twins.plain.a.up.weight)
            for number in range(hp.get_rank()):
                close(twins.sharded(batch(number)), twins.plain(batch(number)))
        assert tuple(twins.sharded.b.up.weight.shape) == (-(-7 // hp.get_world_size()), 4)
        twins.train(steps=1)


@pytest.mark.ranks(1, 3, links=LINKS)
def test_training_inside_gathered():
    def loss_of(model, x, rank):
        return sum(energy(model(x / number)) for number in range(1, rank + 2)) / 8 + energy(x @ model.a.down.weight)

    twins = Twins()
    with hp.gathered(twins.sharded):
        twins.train(loss_of)
    twins.train()


@pytest.mark.ranks(1, 2, links=LINKS)
@pytest.mark.parametrize("async_op", [False, True])
def test_unshard_and_reshard(async_op):
    twins = Twins()
    for _ in range(2):
        handle = twins.sharded.a.unshard(async_op)
        if async_op:
            handle.wait()
        close(twins.sharded.a.up.weight, twins.plain.a.up.weight)
        twins.sharded.a.reshard()
        assert twins.sharded.a.up.weight is parameters_of(twins.sharded)["a.up.weight"]
        twins.sharded.b.unshard(async_op)
        twins.sharded.unshard(async_op)
        twins.train(steps=2)


@pytest.mark.ranks(2, links=LINKS)
def test_explicit_prefetching_even_of_a_unit_that_does_not_run():
    def build():
        model = stack()
        model.idle = block()
        return model

    twins = Twins(build, ("a", "b", "idle"))
    model = twins.sharded
    model.set_modules_to_forward_prefetch([model.a, model.b, model.idle])
    model.b.set_modules_to_backward_prefetch([model.a, model.idle])
    twins.train()
    with pytest.raises(TypeError, match="is not sharded"):
        model.set_modules_to_forward_prefetch([model.head])


@pytest.mark.ranks(2, links=("gloo",))
def test_switching_resharding_saves_the_second_gather():
    twins, sent, costs = Twins(), current_world().bytes_sent, []
    for reshard in (True, False, True):
        twins.sharded.set_reshard_after_forward(reshard)
        before = sent.total()
        gradients(twins.sharded, lambda model: energy(model(batch(0))))
        costs.append(sent.total() - before)
        twins.train(steps=1)
    assert costs[0] == costs[2] > costs[1]


@pytest.mark.ranks(1, 2, links=LINKS)
def test_another_method_as_a_forward():
    def build():
        model = stack()
        type(model).score = lambda self, x: self.head(self.a(x)) * 2
        return model

    twins = Twins(build)
    for model in (twins.plain, twins.sharded):
        hp.register_fsdp_forward_method(model, "score")
    twins.train(lambda model, x, rank: energy(model.score(x)) + energy(model(x)))
    with pytest.raises(ValueError, match="no method named 'generate'"):
        hp.register_fsdp_forward_method(twins.sharded, "generate")


@pytest.mark.ranks(1, 3, links=LINKS)
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_offloading(dtype):
    policy = hp.MixedPrecisionPolicy(dtype)
    Twins(offload_policy=hp.CPUOffloadPolicy(), mp_policy=policy, tolerance=2e-2 if dtype else 1e-5).train()


@pytest.mark.ranks(2, links=LINKS)
def test_ignored_parameters_stay_whole_and_local():
    twins = Twins(units=("a",), root=False)
    bias = twins.sharded.b.up.bias
    hp.fully_shard(twins.sharded, ignored_params={bias} if is_torch() else [bias])
    assert twins.sharded.b.up.bias is bias
    _, grads = gradients(twins.sharded, lambda model: energy(model(batch(hp.get_rank()))))
    own = gradients(twins.plain, lambda model: energy(model(batch(hp.get_rank()))))[1]["b.up.bias"]
    twins.check(grads, twins.expected(lambda model, rank: energy(model(batch(rank)))) | {"b.up.bias": own})


@pytest.mark.ranks(2)
def test_the_divide_factor():
    twins = Twins()
    twins.sharded.set_gradient_divide_factor(8)
    _, grads = gradients(twins.sharded, lambda model: energy(model(batch(hp.get_rank()))))
    twins.check(grads, twins.expected(lambda model, rank: energy(model(batch(rank))) / 4))
    with pytest.raises(ValueError, match="positive number"):
        twins.sharded.set_gradient_divide_factor(0)
