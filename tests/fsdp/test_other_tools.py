"""Wrappers, compilers, scalers and late additions must not take a shard for the whole."""

import copy
import os

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.platform.common.transfers import finish_checks
from tests.fsdp.twins import *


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


@pytest.mark.ranks(1, 2, links=("default", "simulated"))
def test_a_head_added_after_sharding_is_moved_and_cast_like_the_others():
    policy = hp.MixedPrecisionPolicy(param_dtype=framework().float16)
    twins = Twins(mp_policy=policy, tolerance=2e-2)
    twins.plain.head, twins.sharded.head = seeded(linear(4, 3)), seeded(linear(4, 3))
    if is_torch():
        twins.sharded.head.cpu()
    with framework().inference_mode() if is_torch() else no_grad():
        assert twins.sharded(batch(0)).dtype == framework().float16
    twins.train()
    assert twins.sharded.head.weight.dtype == framework().float32


@pytest.mark.ranks(2, backends=("torch",))
def test_prompt_tuning_that_is_added_after_sharding():
    import peft
    import torch
    import transformers

    def build(shard):
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = shard(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=11, **sizes)))
        return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))

    def loss(model, rank):
        return model(ids := torch.arange(4)[None] + rank, labels=ids).loss

    twins = Twins()
    twins.plain, twins.sharded = build(lambda model: model), build(hp.fully_shard)
    with pytest.raises(RuntimeError, match="or to the module that calls it, such as PEFT's wrapper"):
        loss(twins.sharded, 0)
    hp.fully_shard(twins.sharded)
    for _ in range(3):
        twins.step(loss)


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
    weight = twins.sharded.a.up.weight

    @jit
    def total():
        return weight.sum()

    with pytest.warns(UserWarning, match="only this rank's part"):
        total()


@pytest.mark.ranks(3, backends=("mindspore",))
def test_all_finite_covers_all_ranks():
    amp, twins = framework().amp, Twins()
    grads = list(gradients(twins.sharded, lambda model: energy(model(batch(0))))[1].values())
    assert amp.all_finite(tuple(grads))
    if hp.get_rank() == 1:
        grads[0] = grads[0] * np.inf
    assert not amp.all_finite(amp.StaticLossScaler(2).unscale(tuple(grads)))
    for some in (grads[1] * 2, framework().ops.cat([grad.reshape(-1) for grad in grads])):
        with pytest.warns(UserWarning, match="cannot tell whether these are gradients of shards"):
            amp.all_finite((some,))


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


@pytest.mark.ranks(3, links=("default", "simulated"))
def test_stages_may_check_for_overflow_unequally_often(device):
    rank, part = hp.get_rank(), seeded(block())
    stage = hp.PipelineStage(part, rank, 3, device)
    schedule = hp.Schedule1F1B(stage, 3, lambda y, _: energy(y))

    def step(frozen, spoilt=None):
        freeze(part, rank == frozen)
        schedule.step(batch(0), target=batch(0))
        own = stage.parameters()
        grads = [p.grad for p in own] if is_torch() else list(stage.take_gradients())
        if rank == spoilt:
            hp.get_platform().memory.write(grads[-1], tensor([np.inf]))
        pairs = list(zip(own, grads))
        return [run for run in ([pairs[:2], pairs[2:]] if rank == 1 else [pairs]) if run]

    def is_finite(pairs):
        own, grads = zip(*pairs)
        if not is_torch():
            return bool(framework().amp.all_finite(grads))
        scaler, optimizer = framework().amp.GradScaler(device, 8.0), framework().optim.SGD(own)
        scaler.scale(tensor(1))
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        return scaler.get_scale() == 8

    for frozen, spoilt in [(0, 1), (0, None), (0, 2), (None, 0), (None, 1), (2, None), (2, 1)]:
        for pairs in step(frozen, spoilt):
            assert is_finite(pairs) == (spoilt is None)

    first, *others = step(None)
    assert is_finite(first)
    for pairs in others:
        hp.get_platform().memory.write(pairs[0][1], tensor([np.inf]))
        with pytest.raises(RuntimeError, match="only this stage would skip"):
            is_finite(pairs), finish_checks()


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
