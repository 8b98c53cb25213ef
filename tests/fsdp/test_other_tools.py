"""Optimizers, wrappers, compilers and late additions, each of which once took a shard for the whole."""

import copy
import os
import warnings

import numpy as np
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


@pytest.mark.ranks(2, backends=("mindspore",), fresh=True)
def test_gradients_that_may_be_of_a_whole_net_are_left_alone():
    ops, sharded, plain = framework().ops, hp.fully_shard(seeded(linear(4, 8))), seeded(linear(4, 4))
    grads = [g * 2 for g in gradients(plain, lambda model: energy(model(batch(hp.get_rank()))))[1].values()]
    gradients(sharded, lambda model: energy(model(batch(0))))
    with pytest.warns(UserWarning, match="cannot tell"):
        clipped = ops.clip_by_global_norm(grads, 0.01)
    close(sum(ops.sum(g * g) for g in clipped) * 1e4, np.ones(()))


@pytest.mark.ranks(2, backends=("mindspore",))
def test_the_cell_that_scales_the_loss_sees_an_overflow_on_any_rank():
    ms, model = framework(), Twins().sharded

    class Step(ms.nn.TrainOneStepWithLossScaleCell):
        def _get_ascend_overflow_status_on_saturation_mode(self, status, output):  # the CPU has no such kernel
            return ~ms.ops.isfinite(output).all()

    step = Step(model, ms.nn.SGD(model.trainable_params()), tensor(8))
    assert not step.get_overflow_status(None, tensor([1]))
    assert step.get_overflow_status(None, tensor([np.inf if hp.get_rank() else 1]))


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
def test_a_split_weight_is_whole_to_a_module_outside_its_plan(device):
    plain, split = seeded(block()), seeded(block())
    hp.parallelize_module(
        split, hp.init_device_mesh(device, (2,)), {"up": hp.ColwiseParallel(), "down": hp.RowwiseParallel()}
    )
    penalised = [
        net(lambda self, x: energy(self.inner(x)) + self.inner.up.weight.mean() ** 2, inner=m) for m in (split, plain)
    ]
    (found, grads), (expected, wholes) = (gradients(model, lambda model: model(batch(0))) for model in penalised)
    close(found, expected)
    close(hp.full_grad(split.up.weight, grads["inner.up.weight"]), wholes["inner.up.weight"])


@pytest.mark.ranks(2)
def test_our_adamw_does_not_step_while_gradients_are_held_back():
    twins = Twins()
    twins.sharded.set_requires_gradient_sync(False)
    grads = gradients(twins.sharded, lambda model: energy(model(batch(0))))[1]
    with pytest.raises(RuntimeError, match="still holds gradients back"):
        hp.AdamW(parameters_of(twins.sharded).values()).step(list(grads.values()))
    twins.sharded.discard_deferred_gradients()


@pytest.mark.ranks(4, backends=("torch",), fresh=True)
def test_ddp_and_collectives_are_refused_only_across_shards(tmp_path):
    import torch
    from torch.nn.parallel import DistributedDataParallel

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=hp.get_rank(), world_size=4)
    twins, mesh = Twins(), hp.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for mix in (DistributedDataParallel, lambda model: torch.distributed.broadcast(model.a.up.weight.data, 0)):
        with pytest.raises(RuntimeError, match="would mix this rank's shard with that of rank"):
            mix(twins.sharded)
    twins.train(steps=1)
    with pytest.raises(RuntimeError, match="all_reduce would mix"):
        torch.distributed.all_reduce(twins.sharded.a.up.weight.grad)
    plain = seeded(block())
    split = hp.parallelize_module(
        copy.deepcopy(plain), mesh["tp"], {"up": hp.ColwiseParallel(), "down": hp.RowwiseParallel()}
    )
    replicas = torch.distributed.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0]
    wrapped = DistributedDataParallel(split, process_group=replicas)
    energy(wrapped(batch(mesh.get_local_rank("dp")))).backward()
    (sum(energy(plain(batch(rank))) for rank in range(2)) / 2).backward()
    close(hp.full_grad(split.up.weight), plain.up.weight.grad)


@pytest.mark.ranks(1, 3, links=(*LINKS, "simulated"))
def test_parameters_added_after_sharding_are_trained_like_the_others():
    twins = Twins().train(steps=1)
    for model, seed in ((twins.plain, 0), (twins.sharded, hp.get_rank())):
        old = model.a.up
        adapter = seeded(net(lambda self, x: self.extra(x), extra=linear(4, 5)), seed)
        model.a.up = net(lambda self, x: self.base(x) + self.adapter(x), base=old, adapter=adapter)
        model.b.last = seeded(linear(4, 4), seed)
        freeze(model.b.last)
        type(model.b).forward = lambda self, x: self.last(x + self.down(squash(self.up(x))))
        if not is_torch():
            model.update_parameters_name("net.")
    hp.load_full_state_dict(twins.sharded.b.last, hp.full_state_dict(twins.plain.b.last))
    twins.train()
    for model in (twins.plain, twins.sharded):
        freeze(model.b.last, False)
    twins.train()
    losses = [lambda model, step=step: energy(model(batch(hp.get_rank(), step))) for step in range(2)]
    found = accumulated(twins.sharded, losses, lambda number: twins.sharded.set_requires_gradient_sync(number == 1))
    twins.check(found, twins.expected(lambda model, rank: sum(energy(model(batch(rank, s))) for s in range(2))))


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
    with warnings.catch_warnings(action="error"):
        stepped(Twins(root=False).sharded, lambda grad: group.all_reduce([grad + 0], "reducing by hand")()[0] / 2)
        model = Twins(root=False).sharded
        stepped(hp.fully_shard(model, ignored_params=parameters_of(model.head).values()), lambda grad: grad)
    with pytest.warns(UserWarning, match="differs between the ranks"):
        stepped(Twins(root=False, seed=hp.get_rank()).sharded, lambda grad: grad)


@pytest.mark.ranks(1, 2, backends=("mindspore",), links=LINKS)
def test_recompute_on_a_parent_of_sharded_cells():
    def build():
        model = stack()
        model.a.recompute()
        return model

    Twins(build, ["a.up", "a.down", "b", "head"], root=False).train()


@pytest.mark.ranks(2, backends=("mindspore",), fresh=True)
@pytest.mark.parametrize("way", ["method", "closure", "child", "earlier", "outside", "argument"])
def test_jit_on_a_gathered_weight(way):
    import mindspore

    @mindspore.jit
    def product(x, weight):
        return x @ weight

    class Scale(mindspore.nn.Cell):
        def __init__(self):
            super().__init__()
            self.dense = linear()

        @mindspore.jit
        def helper(self, x):
            return self.dense(x)

        def construct(self, x):
            weight = self.dense.weight

            def closure(x):
                return x @ weight

            if way == "closure":
                return mindspore.jit(closure)(x)
            return product(x, weight) if way == "argument" else self.helper(x)

    model = net(lambda self, x: self.inner(x), inner=Scale())
    if way == "argument":
        Twins(lambda: net(lambda self, x: self.inner(x), inner=Scale()), ()).train()
        return
    if way == "earlier":
        model(batch(0))
    hp.fully_shard(model.inner.dense if way == "child" else model)
    with pytest.raises(RuntimeError, match=r"jit.*sharded Cell|sharded Cell.*jit"):
        model.inner.helper(batch(0)[:, :4]) if way == "outside" else gradients(model, lambda m: energy(m(batch(0))))


@pytest.mark.ranks(2, backends=("mindspore",), fresh=True)
def test_clipping_under_jit_is_refused():
    from mindspore import jit, ops

    @jit
    def clipped(grads):
        return ops.clip_by_global_norm(grads, 0.01)

    twins = Twins()
    with pytest.raises(RuntimeError, match="clip_by_global_norm would answer for this rank's shards alone"):
        clipped(tuple(gradients(twins.sharded, lambda model: energy(model(batch(0))))[1].values()))
    whole = tuple(gradients(twins.plain, lambda model: energy(model(batch(0))))[1].values())
    close(clipped(whole)[0], ops.clip_by_global_norm(whole, 0.01)[0])


@pytest.mark.ranks(3, backends=("mindspore",))
def test_all_finite_covers_all_ranks():
    amp, twins = framework().amp, Twins()
    grads = list(gradients(twins.sharded, lambda model: energy(model(batch(0))))[1].values())
    assert amp.all_finite(tuple(grads))
    if hp.get_rank() == 1:
        grads[0] = grads[0] * np.inf
    assert not amp.all_finite(amp.StaticLossScaler(2).unscale(tuple(grads)))
    with pytest.warns(UserWarning, match="cannot tell whether these are gradients of shards"):
        amp.all_finite((grads[1] * 2,))


@pytest.mark.ranks(2, links=("default", "simulated"))
@pytest.mark.parametrize("scaler", ["ours", "native"])
def test_an_overflow_in_one_stage_stops_all(scaler, device):
    part = seeded(linear())
    schedule = hp.Schedule1F1B(stage := hp.PipelineStage(part, hp.get_rank(), 2, device), 2, lambda y, _: energy(y))
    for overflows in (False, True):
        schedule.step(batch(0, rows=4), target=batch(0, rows=4))
        grads = None if is_torch() else list(stage.take_gradients())
        if overflows and hp.get_rank() == 0:
            hp.get_platform().memory.write(part.weight.grad if is_torch() else grads[0], tensor([np.inf]))
        if scaler == "ours":
            assert hp.LossScaler(8.0).unscale_(stage.parameters(), grads=grads) != overflows
        elif is_torch():
            native = framework().amp.GradScaler(device, 8.0)
            native.scale(tensor(1))
            native.step(framework().optim.SGD(part.parameters())), native.update()
            assert native.get_scale() == (4 if overflows else 8)
        else:
            assert bool(framework().amp.all_finite(tuple(grads))) != overflows
    with pytest.warns(UserWarning, match="this pipeline stage alone"):
        if scaler == "ours":
            hp.clip_grad_norm_(stage.parameters(), 1.0, grads=grads)
        elif is_torch():
            framework().nn.utils.clip_grad_norm_(part.parameters(), 1)
        else:
            framework().ops.clip_by_norm(grads, 1)


@pytest.mark.ranks(1, 2, backends=("torch",), links=LINKS)
def test_sharding_under_inference_mode():
    with framework().inference_mode():
        twins = Twins()
        for _ in range(2):
            close(twins.sharded(batch(0)), twins.plain(batch(0)))
        with hp.gathered(twins.sharded):
            close(twins.sharded.a.up.weight, twins.plain.a.up.weight)
        close(twins.sharded.a.up.weight.sum(), twins.plain.a.up.weight.sum())
        twins.check_weights()


@pytest.mark.ranks(2, backends=("torch",))
def test_full_tensor_after_to_empty():
    with framework().device("meta"):
        layer = hp.fully_shard(linear(4, 5))
    framework().manual_seed(0)
    layer.to_empty(device="cpu").reset_parameters()
    framework().manual_seed(0)
    close(hp.full_tensor(layer.weight), weight := linear(4, 5).weight)
    close(hp.full_state_dict(layer)["weight"], weight)


@pytest.mark.ranks(1, 2, links=(*LINKS, "simulated"))
def test_shard_placement_fn(tmp_path):
    def largest(parameter):
        return hp.Shard(-1) if parameter.shape[-1] == 4 and parameter.ndim == 2 else None

    twins = Twins(shard_placement_fn=largest).train()
    assert tuple(twins.sharded.a.up.weight.shape) == (5, 4 // hp.get_world_size())
    hp.save_checkpoint(tmp_path / "step", twins.sharded)
    hp.load_checkpoint(tmp_path / "step", other := Twins(seed=3).sharded)
    twins.sharded = other
    twins.check_weights()
    for wrong in (hp.Shard(2), hp.Replicate(), hp.Shard(1))[: 1 + hp.get_world_size()]:
        with pytest.raises(ValueError, match=r"shard_placement_fn .* 'weight' of shape \(4, 5\)"):
            hp.fully_shard(linear(5, 4), shard_placement_fn=lambda parameter, wrong=wrong: wrong)


@pytest.mark.ranks(4, links=LINKS)
def test_an_all_reduce_hook_sums_over_replicas(device):
    mesh = hp.init_device_mesh(device, (2, 2), mesh_dim_names=("replicate", "shard"))
    twins, memory = Twins(mesh=mesh["shard"]), hp.get_platform().memory

    def hook(flat):
        memory.write(flat, mesh.get_group("replicate").all_reduce([memory.copy(flat)], "summing")()[0] / 2)

    for module in (twins.sharded, twins.sharded.a, twins.sharded.b):
        module.set_all_reduce_hook(hook)
        module.set_force_sum_reduction_for_comms(True)
    twins.train()


@pytest.mark.ranks(2, backends=("torch",))
def test_torchs_own_policies():
    import torch
    from torch.distributed import fsdp, tensor

    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    options = {"offload_policy": fsdp.CPUOffloadPolicy(), "shard_placement_fn": lambda p: tensor.Shard(0)}
    twins = Twins(mp_policy=policy, tolerance=0.05, **options).train(steps=1)
    with hp.gathered(twins.sharded):
        assert twins.sharded.a.up.weight.dtype == torch.bfloat16
    with pytest.raises(TypeError, match=r"mp_policy must be a hyper_parallel\.MixedPrecisionPolicy"):
        hp.fully_shard(linear(), mp_policy=fsdp.MixedPrecision())
