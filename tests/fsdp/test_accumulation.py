"""Several micro-batches a step, with and without reducing each."""

import pytest

import hyper_parallel as hp
from tests.fsdp.twins import *

# Which layers each micro-batch runs: unit b sits out the last one, and `extra` all but the first.
ROUTES = (("a", "extra", "b"), ("b",), ("a",))


def routed():
    def forward(self, x, route):
        for name in route:
            x = getattr(self, name)(x)
        return self.head(x)

    return net(forward, a=block(), b=block(7), extra=linear(), head=linear(4, 1))


def micro_losses(rank, step, dtype="float32"):
    """Weighted by rows, which differ between ranks and micro-batches."""
    total = sum(1 + other + number for other in range(hp.get_world_size()) for number in range(len(ROUTES)))

    def loss_of(number):
        rows = 1 + rank + number
        x = hp.get_platform().ops.cast(batch(rank, 10 * step + number, rows), dtype)
        return lambda model: energy(model(x, ROUTES[number])) * (rows / total)

    return [loss_of(number) for number in range(len(ROUTES))]


def train(twins, before=lambda number: None):
    twins.sharded.set_gradient_divide_factor(1)
    for step in range(3):
        everything = [loss for rank in range(hp.get_world_size()) for loss in micro_losses(rank, step)]
        grads = accumulated(twins.sharded, micro_losses(hp.get_rank(), step), before)
        twins.update(grads, accumulated(twins.plain, everything))
    twins.check_weights()


@pytest.mark.ranks(1, 3, links=LINKS)
@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize("low", [False, True])
def test_units_and_weights_that_sit_out(defer, low):
    policy = hp.MixedPrecisionPolicy("float16" if low else None)
    twins = Twins(routed, mp_policy=policy, tolerance=2e-2 if low else 1e-5)
    train(twins, lambda number: twins.sharded.set_requires_gradient_sync(not defer or number == 2))


@pytest.mark.ranks(4, links=("default", "stand-in"))
def test_the_sum_over_replicas_can_wait():
    twins = Twins(routed, mesh=hp.init_device_mesh("cpu", (2, 2)))
    train(twins, lambda number: twins.sharded.set_requires_all_reduce(number == 2))


@pytest.mark.ranks(1, 2, links=LINKS)
@pytest.mark.parametrize("always", [False, True])
def test_weights_kept_after_backward_never_go_stale(always):
    twins = Twins(routed)

    def before(number):
        twins.sharded.set_requires_gradient_sync(number == 2)
        twins.sharded.set_reshard_after_backward(number == 2 and not always)

    train(twins, before)


@pytest.mark.ranks(2)
def test_a_unit_with_no_sharded_parent_sits_out_the_last_micro_batch():
    twins = Twins(routed, ("a", "b", "extra", "head"), root=False)
    units = [twins.at(name) for name in ("a", "b", "extra", "head")]

    def run():
        losses = micro_losses(hp.get_rank(), 0)
        return accumulated(twins.sharded, losses, lambda n: [unit.set_requires_gradient_sync(n == 2) for unit in units])

    if is_torch():
        twins.check(run(), twins.expected(lambda model, rank: sum(loss(model) for loss in micro_losses(rank, 0))))
        return
    with pytest.raises(RuntimeError, match="Apply fully_shard to the whole model too"):
        run()
    for unit in units:
        unit.discard_deferred_gradients()


@pytest.mark.ranks(1, 2)
def test_deferred_gradients_can_be_discarded():
    twins = Twins()
    for discard in ("discard_deferred_gradients", "zero_grad") if is_torch() else ("discard_deferred_gradients",):
        twins.sharded.set_requires_gradient_sync(False)
        gradients(twins.sharded, lambda model: energy(model(batch(5))))
        getattr(twins.sharded, discard)()
        twins.sharded.set_requires_gradient_sync(True)
        twins.train(steps=1)


@pytest.mark.ranks(2, backends=("torch",))  # MindSpore's optimizers have no hook
def test_a_step_with_gradients_held_back_is_refused():
    twins = Twins()
    twins.sharded.set_requires_gradient_sync(False)
    _, grads = gradients(twins.sharded, lambda model: energy(model(batch(5))))
    with pytest.raises(RuntimeError, match=r"set_requires_gradient_sync\(True\)"):
        sgd_step(twins.sharded, grads)
    twins.sharded.discard_deferred_gradients()
