"""Which optimizers may step shards, and what they may step beside them."""

import warnings

import pytest

import hyper_parallel as hp
from hyper_parallel.core.optimizer import step_optimizer
from hyper_parallel.platform.common.transfers import finish_checks
from tests.fsdp.twins import *


def optimizer_class(name, update):
    """`update(weight, grad, state)` returns the step. The state is shared by all weights."""
    if is_torch():

        class Own(framework().optim.Optimizer):
            def __init__(self, parameters):
                super().__init__(parameters, {"lr": 0.1})
                self.shared = {}

            @framework().no_grad()
            def step(self):
                for p in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
                    p.sub_(update(p, p.grad, self.shared) * self.param_groups[0]["lr"])
    else:

        class Own(framework().nn.Optimizer):
            def __init__(self, parameters):
                super().__init__(0.1, parameters)
                self.shared = {}

            def construct(self, grads):
                for p, grad in zip(self.parameters, grads):
                    framework().ops.assign(p, p - update(p, grad, self.shared) * 0.1)

    return type(name, (Own,), {})


def growing_step_size(weight, grad, state):
    """As Prodigy: one size for all weights, which starts to move after some steps."""
    state["calls"], state["total"] = state.get("calls", 0) + 1, state.get("total", 0) + float((grad * grad).sum())
    return grad * (1 if state["calls"] < 20 else 1 + state["total"])


def train(twins, kind):
    models = twins.sharded, twins.plain
    own = [list(parameters_of(model).values()) for model in models]
    optimizers = list(map(kind, own))
    for step in range(3):
        _, grads = gradients(twins.sharded, lambda model, step=step: energy(model(batch(hp.get_rank(), step))))
        twins.check(grads, expected := twins.expected(lambda model, rank, step=step: energy(model(batch(rank, step)))))
        for optimizer, parameters, found in zip(optimizers, own, (grads, expected)):
            step_optimizer(optimizer, parameters, list(found.values()))
    twins.check_weights()


@pytest.mark.ranks(1, 3)
def test_an_optimizer_is_judged_by_its_update_and_not_by_its_name():
    for name in ("RegularSGD", "Lamb"):
        train(Twins(), optimizer_class(name, lambda weight, grad, state: grad + weight * 0.1))
    # Its rows are whole on each rank.
    train(Twins(), optimizer_class("Centred", lambda w, g, s: g - g.mean(-1)[:, None] if g.ndim == 2 else g))
    updates = [
        lambda weight, grad, state: grad / (1 + (grad * grad).mean(0)),
        lambda weight, grad, state: grad * (weight * weight).sum(),
        lambda weight, grad, state: grad / max(1.0, float(grad.abs().max())),
        lambda weight, grad, state: grad / grad.shape[0],
        growing_step_size,
    ]
    for update in updates:
        if hp.get_world_size() == 1:
            train(Twins(), optimizer_class("SGD", update))
            continue
        with pytest.raises(TypeError, match="SGD looks at a weight as a whole"):
            train(Twins(), optimizer_class("SGD", update))


@pytest.mark.ranks(3, backends=("torch",), links=("default", "simulated"))
def test_an_optimizer_may_take_norms_of_gradients_and_draw_noise():
    torch = framework()
    train(Twins(), optimizer_class("Normalised", lambda weight, grad, state: grad / (1 + (grad * 2).norm())))
    twins = Twins()
    torch.manual_seed(0)
    train(twins, optimizer_class("Noisy", lambda weight, grad, state: grad + 1e-7 * torch.randn(()).item()))
    drawn = torch.rand(())
    torch.manual_seed(0)
    close(drawn, [torch.randn(()) for _ in range(2 * 3 * 10)] and torch.rand(()))  # the trial has drawn nothing


@pytest.mark.ranks(2)
def test_the_frameworks_own_optimizers_are_all_judged():
    twins, space, refused = Twins(), framework().optim if is_torch() else framework().nn, set()
    parameters = [p for p in parameters_of(twins.sharded).values() if p.ndim == 2]
    if is_torch():
        names = {name for name in space.__all__ if name[0].isupper()} - {"Optimizer", "SparseAdam"}
        uses = {name: lambda name=name: getattr(space, name)(parameters).step(lambda: 0.0) for name in names}
    else:
        uses = {name: lambda name=name: getattr(space, name)(parameters) for name in ("Adam", "AdaFactor", "RMSProp")}
        uses["LARS"] = lambda: space.LARS(space.Momentum(parameters, 0.1, 0.9))
    for name, use in sorted(uses.items()):
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*could not be tried")
                use()
        except TypeError:
            refused.add(name)
    assert refused == ({"Adafactor", "LBFGS", "Muon"} if is_torch() else {"AdaFactor", "LARS"})


@pytest.mark.ranks(2, backends=("torch",))
def test_the_trial_touches_nothing_that_a_step_can_reach_and_hooks_are_guarded():
    torch, twins, runs = framework(), Twins(), []

    def built(parameters):
        averages, calls, norms = [p.detach().clone() for p in parameters], [], []

        class Own(torch.optim.SGD):
            def step(self):
                hp.clip_grad_norm_(parameters, 0.5)
                super().step()
                self.after()
                calls.append(None)
                for average, p in zip(averages, parameters):
                    average.lerp_(p.detach(), 0.5)

        optimizer = Own(parameters, 0.5)
        optimizer.after = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9).step
        optimizer.register_step_pre_hook(lambda *_: norms.append(torch.nn.utils.clip_grad_norm_(parameters, 1.0)))
        optimizer.register_step_post_hook(lambda *_: norms.append(parameters[0].detach().std()))
        runs.append((averages[0], calls, norms))
        return optimizer

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*could not be tried")
        train(twins, built)
    (average, calls, norms), (expected, _, whole_norms) = runs
    close(hp.full_tensor(average), expected)
    close(torch.stack(norms), torch.stack(whole_norms))
    assert len(calls) == 3


@pytest.mark.ranks(2, backends=("mindspore",))
def test_the_trial_of_an_optimizer_touches_nothing_and_needs_no_learning_rate():
    ms, twins = framework(), Twins()
    parameters = twins.sharded.trainable_params()

    class Counting(ms.nn.learning_rate_schedule.LearningRateSchedule):
        def __init__(self):
            super().__init__()
            self.calls = ms.Parameter(tensor(0), "calls")

        def construct(self, step):
            return ms.ops.assign_add(self.calls, tensor(1)) * 0 + 0.1

    class OfNet(ms.nn.SGD):
        def __init__(self, net):
            super().__init__(net.trainable_params(), 0.1)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*could not be tried")
        OfNet(twins.sharded), ms.nn.SGD(parameters, schedule := Counting())
        ms.nn.Adam(twins.sharded.get_parameters(), (rate for rate in (0.1, 0.2)))
        ms.nn.Momentum([{"params": parameters[:1], "lr": [0.1]}, {"params": parameters[1:]}], 0.0, 0.9)
    assert schedule.calls == 0
    twins.check_weights()
    with pytest.raises(TypeError, match="AdaFactor looks at a weight as a whole"):
        ms.nn.AdaFactor(parameters, 0.0, relative_step=False, scale_parameter=False)


@pytest.mark.ranks(2)
def test_a_head_on_a_frozen_sharded_backbone_must_stay_equal():
    model = Twins(root=False).sharded
    freeze(model.a), freeze(model.b)
    optimizer = hp.AdamW(head := list(parameters_of(model.head).values()))
    with pytest.raises(hp.RankDivergenceError, match="has moved apart"):
        for _ in range(2):
            step_optimizer(
                optimizer, head, list(gradients(model, lambda m: energy(m(batch(hp.get_rank()))))[1].values())
            )


@pytest.mark.ranks(2)
def test_our_adamw_does_not_step_while_gradients_are_held_back():
    twins = Twins()
    twins.sharded.set_requires_gradient_sync(False)
    grads = gradients(twins.sharded, lambda model: energy(model(batch(0))))[1]
    with pytest.raises(RuntimeError, match="still holds gradients back"):
        hp.AdamW(parameters_of(twins.sharded).values()).step(list(grads.values()))
    twins.sharded.discard_deferred_gradients()


@pytest.mark.ranks(2, links=("default", "simulated"))
def test_parameters_outside_every_sharded_module_must_stay_equal(device):
    def stepped(model, reduce):
        own = list(parameters_of(model).values())
        optimizer = hp.AdamW(own) if reduce else optimizer_class("Plain", lambda weight, grad, state: grad)(own)
        for _ in range(2):
            grads = gradients(model, lambda model: energy(model(batch(hp.get_rank()))))[1]
            step_optimizer(optimizer, own, [reduce(g) if reduce and "head" in n else g for n, g in grads.items()])
        finish_checks()

    group = hp.init_device_mesh(device, (2,)).get_group()
    with pytest.raises(hp.RankDivergenceError, match=r"parameter 8, of shape \(1, 4\), has moved apart.*fully_shard"):
        stepped(Twins(root=False).sharded, None)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        stepped(Twins(root=False).sharded, lambda grad: group.all_reduce([grad + 0], "reducing by hand")()[0] / 2)
        model = Twins(root=False).sharded
        stepped(hp.fully_shard(model, ignored_params=parameters_of(model.head).values()), lambda grad: grad)
    with pytest.warns(UserWarning, match="differs between the ranks"):
        stepped(Twins(root=False, seed=hp.get_rank()).sharded, lambda grad: grad)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("way", ["ignored", "alone", "dp"])
def test_experts_whose_replicas_nobody_reduces_are_noticed(way, device):
    mesh = hp.init_device_mesh(device, (1, 2, 2), mesh_dim_names=("alone", "dp", "ep"))
    model = seeded(net(lambda self, x: self.layer(x), layer=hp.MixtureOfExperts(4, 6, 4)))
    hp.parallelize_module(model.layer, mesh["ep"], hp.ExpertParallel())
    ignored = list(parameters_of(model.layer.experts).values()) if way == "ignored" else None
    if way != "ignored":
        hp.fully_shard(model.layer.experts, mesh=mesh[way])
    hp.fully_shard(model, mesh=mesh.flatten(), ignored_params=ignored)
    optimizer = hp.AdamW(experts := list(parameters_of(model.layer.experts).values()))
    refusal = pytest.raises(hp.RankDivergenceError, match=r"has moved apart.*ignored_params.*data-parallel")
    with refusal if way != "dp" else warnings.catch_warnings():
        if way == "dp":
            warnings.simplefilter("error", UserWarning)
        for _ in range(2):
            grads = gradients(model, lambda m: energy(m(random((1, 8, 4), hp.get_rank()))))[1]
            step_optimizer(optimizer, experts, [grad for name, grad in grads.items() if "experts" in name])


@pytest.mark.ranks(2, backends=("torch",))
def test_a_step_that_raises_leaves_the_guards_on():
    class Failing(framework().optim.SGD):
        def step(self):
            if getattr(self, "fails", False):
                raise MemoryError
            super().step()

    twins = Twins()
    expected = twins.expected(lambda model, rank: energy(model(batch(rank))))["a.up.weight"]
    gradients(twins.sharded, lambda model: energy(model(batch(hp.get_rank()))))
    weight, optimizer = twins.sharded.a.up.weight, Failing(twins.sharded.parameters(), 0.0)
    framework().optim.lr_scheduler.StepLR(optimizer, 1)
    for _ in range(2):
        optimizer.fails = True
        with pytest.raises(MemoryError):
            optimizer.step()
        close(weight.std(), twins.plain.a.up.weight.std())
        close(weight.grad.std(), expected.std())
        optimizer.fails = False
        optimizer.step()


@pytest.mark.ranks(2, backends=("torch",))
def test_an_optimizer_that_draws_for_its_shards_warns():
    noisy = optimizer_class("Noisy", lambda weight, grad, state: grad + framework().randn_like(weight))
    own = list(parameters_of(model := Twins().sharded).values())
    with pytest.warns(UserWarning, match="Noisy draws random numbers"):
        step_optimizer(noisy(own), own, list(gradients(model, lambda m: energy(m(batch(0))))[1].values()))
