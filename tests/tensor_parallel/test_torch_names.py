"""distribute_module, PrepareModuleInputOutput, loss_parallel and DTensor.backward, against one process."""

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import Partial, Replicate, Shard
from hyper_parallel.platform.common.collectives import chunk_ranges
from tests import simulator

from . import native
from .compare import assert_near, assert_trains_alike, randomize, to_numpy

on_devices = pytest.mark.ranks(1, 3, links=("simulated",))
on_torch = pytest.mark.ranks(1, 3, backends=("torch",), links=("simulated",))


def mlps(device):
    def build():
        layers = {"up": native.linear(4, 7), "down": native.linear(7, 5)}
        forward = lambda self, x: self.down(hp.get_platform().ops.sigmoid(self.up(x)))  # noqa: E731
        return native.placed(randomize(native.module(forward, **layers)), device)

    return build(), build(), hp.init_device_mesh(device, (hp.get_world_size(),))


def batch(step, device, *shape):
    return hp.get_platform().memory.from_numpy(np.float32(np.random.default_rng(step).normal(size=shape)), device)


def squares(x):
    return hp.get_platform().ops.sum(x * x)


def shard_up(name, module, mesh):
    """As torch's users write it."""
    modules = hp.get_platform().modules
    for key, parameter in list(modules.parameter_table(module).items()) if name == "up" else ():
        setattr(module, key, modules.new_parameter(hp.distribute_tensor(parameter, mesh, [Shard(0)])))


@on_devices
@pytest.mark.parametrize("partition", [None, shard_up])
def test_a_distributed_module_trains_as_one_process(platform, device, partition):
    whole, model, mesh = mlps(device)
    own, seen = chunk_ranges(5, mesh.size())[mesh.get_local_rank()], []

    def take_in(module, args, mesh):
        return hp.DTensor.from_local(args[0], mesh, [Shard(0)], shape=(5, 4))

    def give_out(module, output, mesh):
        seen.append(output.placements)
        return output.full_tensor()

    assert hp.distribute_module(model, mesh, partition, take_in, give_out) is model
    rows = platform.memory.shape_of(platform.modules.parameter_table(model.up)["weight"])[0]
    assert rows == (len(chunk_ranges(7, mesh.size())[mesh.get_local_rank()]) if partition else 7)
    parts = [platform.ops.narrow(batch(step, device, 5, 4), 0, own.start, len(own)) for step in range(3)]
    assert_trains_alike(
        whole, model, lambda step: squares(whole(batch(step, device, 5, 4))), lambda step: squares(model(parts[step]))
    )
    assert set(seen) == {(Replicate() if partition else Shard(0),)}
    if platform.name == "torch":
        assert not simulator.measure(lambda: squares(model(parts[0])).backward()).syncs
    with pytest.raises(RuntimeError, match="Call it once"):
        hp.distribute_module(model, mesh)


@pytest.mark.ranks(2)
def test_a_distributed_module_can_be_sharded_again(device):
    whole, model, _ = mlps(device)
    mesh = hp.init_device_mesh(device, (1, 2), mesh_dim_names=("dp", "tp"))
    hp.distribute_module(model, mesh["tp"], shard_up, lambda _, args, mesh: hp.DTensor.from_local(args[0], mesh))
    for each in model.up, model:
        hp.fully_shard(each, mesh=mesh["dp"])
    assert_trains_alike(
        whole,
        model,
        lambda step: squares(whole(batch(step, device, 5, 4))),
        lambda step: squares(model(batch(step, device, 5, 4)).to_local()),
    )


@pytest.mark.ranks(2)
def test_with_plain_inputs_a_distributed_module_takes_its_own_parts(platform, device):
    whole, _, mesh = mlps(device)
    x, expected = batch(0, device, 2, 4), to_numpy(whole.up.weight)
    model = native.module(lambda self, x: platform.ops.linear(x, self.up.weight.to_local()), up=whole.up)
    with pytest.raises(ValueError, match="input_fn must take three arguments"):
        hp.distribute_module(model, mesh, shard_up, lambda inputs: inputs)
    hp.distribute_module(model, mesh, shard_up)
    assert_near(to_numpy(model(x)), to_numpy(x) @ np.array_split(expected, 2)[hp.get_rank()].T, "this rank's columns")


@on_devices
def test_inputs_and_outputs_are_prepared_by_one_style(device):
    whole, model, mesh = mlps(device)
    plan = {
        "up": hp.ColwiseParallel(),
        "down": hp.PrepareModuleInputOutput(
            input_layouts=Shard(-1),
            desired_input_layouts=Replicate(),
            output_layouts=Replicate(),
            desired_output_layouts=Shard(0),
            use_local_output=False,
        ),
    }
    hp.parallelize_module(model, mesh, plan)
    assert model(batch(0, device, 5, 4)).placements == (Shard(0),)
    assert_trains_alike(
        whole,
        model,
        lambda step: squares(whole(batch(step, device, 5, 4))),
        lambda step: squares(model(batch(step, device, 5, 4)).full_tensor()),
    )


@on_torch
def test_loss_parallel_gives_the_cross_entropy_of_the_whole(device):
    import torch
    from torch.nn import functional

    whole, model, mesh = mlps(device)
    hp.parallelize_module(model, mesh, {"down": hp.ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)})
    labels, weight = torch.tensor([[0, 4, -100], [2, 3, 1]]).to(device), torch.arange(1.0, 6.0).to(device)
    losses = [
        lambda pred: functional.cross_entropy(pred.flatten(0, 1).float(), labels.flatten(0, 1)),
        lambda pred: torch.nn.CrossEntropyLoss(reduction="sum")(pred.view(-1, 5), labels.view(-1)),
        lambda pred: functional.cross_entropy(pred.transpose(1, 2), labels, weight),
    ]
    inputs = [batch(step, device, 2, 3, 4) for step in range(3)]

    def expected(step):
        return losses[step](whole(inputs[step]))

    with hp.loss_parallel():
        assert_trains_alike(whole, model, expected, lambda step: losses[step](model(inputs[step])))
        report = simulator.measure(lambda: losses[0](model(inputs[0])).backward())
        assert not report.syncs and not report.faults, report
        with pytest.raises(ValueError, match="no label_smoothing"):
            functional.cross_entropy(model(inputs[0]).flatten(0, 1), labels.flatten(), label_smoothing=0.1)
    with pytest.raises(TypeError, match="loss_parallel"):
        losses[0](model(inputs[0]))
    with pytest.raises(ValueError, match="merges or cuts dimension 2"):
        model(inputs[0]).flatten(1, 2)


@pytest.mark.ranks(1, 3, backends=("mindspore",))
def test_loss_parallel_takes_mindspore_s_losses(device):
    from mindspore import Tensor, jit, mint, nn, ops

    whole, model, mesh = mlps(device)
    hp.parallelize_module(model, mesh, {"down": hp.ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)})
    labels, weight = Tensor(np.int32([0, 4, -100, 2, 3, 1])), Tensor(np.arange(1, 6, dtype=np.float32))
    losses = [
        lambda pred: ops.cross_entropy(pred, labels),
        lambda pred: nn.CrossEntropyLoss(weight, reduction="sum")(pred, labels),
        lambda pred: ops.cross_entropy(input=pred, target=labels, weight=weight, reduction="none").mean(),
    ]
    inputs = [batch(step, device, 6, 4) for step in range(3)]
    with hp.loss_parallel():
        assert_trains_alike(whole, model, *[lambda i, net=net: losses[i](net(inputs[i])) for net in (whole, model)])
        expected = to_numpy(losses[0](logits := whole(inputs[0])))
        assert_near(to_numpy(mint.nn.CrossEntropyLoss()(model(inputs[0]), labels)), expected, "mint's")
    with pytest.raises(TypeError, match="loss_parallel"):
        losses[0](model(inputs[0]))
    criterion = nn.CrossEntropyLoss()

    @jit
    def compiled(logits, labels):
        return ops.cross_entropy(logits, labels) + criterion(logits, labels)

    assert_near(to_numpy(compiled(logits, labels)), 2 * expected, "under jit")


@on_devices
def test_backward_starts_from_the_whole_value(platform, device):
    mesh = hp.init_device_mesh(device, (size := hp.get_world_size(),))
    if platform.name != "torch":
        with pytest.raises(TypeError, match="value_and_grad"):
            hp.DTensor.from_local(batch(0, device, 1), mesh, [Partial()]).backward()
        return
    three, ramp = batch(0, device, 1)[0] * 0 + 3, batch(1, device, 2, 5)
    shares = {"sum": 1, "avg": 1 / size, "max": hp.get_rank() == size - 1}
    for op, share in shares.items():
        for gradient, factor in (None, 1), (three, 3), (hp.DTensor.from_local(three, mesh, [Partial()]), 3 * size):
            leaf = (three + hp.get_rank()).requires_grad_()
            hp.DTensor.from_local(leaf * 2, mesh, [Partial(op)]).backward(gradient)
            assert float(leaf.grad) == pytest.approx(2 * factor * share)
    assert hp.DTensor.from_local(three, mesh, [Partial()]).item() == 3 * size
    leaf = batch(2, device, 2, 5).requires_grad_()
    spread = hp.distribute_tensor(leaf, mesh, [Shard(1)])
    with pytest.raises(ValueError, match="needs a `gradient`"):
        spread.backward()
    spread.backward(ramp)
    assert_near(to_numpy(leaf.grad), to_numpy(ramp), "the gradient")
