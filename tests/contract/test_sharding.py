"""`fully_shard` on the framework's own layers, optimizers and recompute, against one unsharded model."""

import numpy as np

import hyper_parallel as hp
from hyper_parallel.nn import Dropout, Init, Layer, dropout_keys
from hyper_parallel.platform.common.walk import named_parameters
from tests.native import native

from .support import assert_equal, blaming, covers, leaf, noise, on_every_link, on_one_rank, require, verifies

WIDTH, ROWS, STEPS = 5, 4, 3  # the width divides by no group size but 1


class Block(Layer):
    def __init__(self, platform, dropout):
        super().__init__()
        self.norm, self.up = native(platform).norm(WIDTH), native(platform).linear(WIDTH, WIDTH)
        self.dropout, self.passes = Dropout(dropout, init=Init(0)), _Log()

    def forward(self, x, keys):
        self.passes.weights.append(self.up.weight)
        return x + self.dropout(hp.get_platform().ops.sigmoid(self.up(self.norm(x))), keys)


class _Log:
    def __init__(self):
        self.weights = []


class Net(Layer):
    def __init__(self, platform, *, recompute=False, tied=False, dropout=0.0):
        super().__init__()
        self.first, self.block = native(platform).linear(WIDTH, WIDTH), Block(platform, dropout)
        self.last, self.recompute = native(platform).linear(WIDTH, WIDTH), recompute
        if tied:
            self.last.weight = self.first.weight

    def forward(self, x, keys):
        block = native(hp.get_platform()).recomputed(self.block) if self.recompute else self.block
        return self.last(block(self.first(x), keys))


def parameters_of(platform, model):
    return dict(named_parameters(platform.modules, model))


def filled(platform, device, model, values=None):
    for number, (name, parameter) in enumerate(parameters_of(platform, model).items()):
        array = noise(number, shape=tuple(parameter.shape)) / 2 if values is None else values[name]
        platform.modules.set_data(parameter, platform.memory.from_numpy(array, device))
    return model


def sharded(device, model, inner=("block",)):
    mesh = hp.init_device_mesh(device, (hp.get_world_size(),))
    for path in inner:
        hp.fully_shard(model.block.norm if path == "norm" else getattr(model, path), mesh=mesh)
    return hp.fully_shard(model, mesh=mesh)


def wholes(platform, model):
    return {name: platform.memory.to_numpy(hp.full_tensor(p)) for name, p in parameters_of(platform, model).items()}


def train(platform, device, model, ranks, optimizer=0):
    """For each step on the batches of `ranks`: each one's loss, and the whole gradients."""
    memory, ops, steps = platform.memory, platform.ops, []
    trained = {name: p for name, p in parameters_of(platform, model).items() if platform.autograd.requires_grad(p)}
    take_step = native(platform).trainer(list(trained.values()), native(platform).optimizers()[optimizer])
    for step in range(STEPS):
        x = memory.from_numpy(np.stack([noise(step, rank, shape=(ROWS, WIDTH)) for rank in ranks]), device)
        keys, outputs = memory.from_numpy(dropout_keys(step, np.array(ranks), ROWS), device), []

        def loss(x=x, keys=keys, outputs=outputs):
            outputs.append(model(x, keys))
            return ops.mean(outputs[0] * outputs[0])

        _, grads = take_step(loss)
        losses = dict(zip(ranks, (memory.to_numpy(outputs[0]) ** 2).mean((1, 2))))
        whole = [grad if grad is None else hp.full_tensor(grad, like=p) for grad, p in zip(grads, trained.values())]
        steps.append((losses, dict(zip(trained, whole))))
    return steps


def check_training(platform, device, model, plain, contract, optimizer=0):
    rank, everyone = hp.get_rank(), list(range(hp.get_world_size()))
    ours, theirs = (
        train(platform, device, model, [rank], optimizer),
        train(platform, device, plain, everyone, optimizer),
    )
    for (losses, grads), (plain_losses, plain_grads) in zip(ours, theirs):
        require(grads.keys() == plain_grads.keys(), "autograd.keeps-requires-grad", f"it trains {list(grads)}")
        for name, grad in grads.items():
            assert_equal(platform, grad, platform.memory.to_numpy(plain_grads[name]), contract, 1e-4)
        require(np.isclose(losses[rank], plain_losses[rank], 1e-4), contract, f"losses {losses} and {plain_losses}")
    for name, values in wholes(platform, model).items():
        assert_equal(platform, parameters_of(platform, plain)[name], values, contract, 1e-3)


@verifies("leaf.optimizable")
@on_every_link
def test_native_optimizers_train_the_shards(platform, device):
    for optimizer in range(len(native(platform).optimizers())):
        model, plain = sharded(device, filled(platform, device, Net(platform))), filled(platform, device, Net(platform))
        leaves = map(native(platform).is_leaf_parameter, native(platform).parameters(model).values())
        require(all(leaves), "leaf.optimizable", "a shard is not a leaf parameter")
        check_training(platform, device, model, plain, "leaf.optimizable", optimizer)


@verifies("leaf.stable-identity")
@on_every_link
def test_parameters_stay_the_same_objects_and_ties_stay_tied(platform, device):
    contract = "leaf.stable-identity"
    model = sharded(device, filled(platform, device, Net(platform, tied=True)), inner=("first", "block"))
    before = native(platform).parameters(model)

    def check(*_):
        now = native(platform).parameters(model)
        require(now.keys() == before.keys() and all(now[n] is before[n] for n in now), contract, "they were replaced")

    require(model.last.weight is model.first.weight, contract, "the tie is broken")
    hook = model.block.up.register_forward_pre_hook(check)
    check_training(platform, device, model, filled(platform, device, Net(platform, tied=True)), contract)
    hook.remove()
    check()
    require(model.last.weight is model.first.weight, contract, "the tie is broken")


@verifies("autograd.recompute-invisible", "autograd.views-unrecorded", "autograd.keeps-requires-grad")
@on_every_link
def test_a_norm_sharded_on_its_own_inside_a_recomputed_layer(platform, device):
    for inner in (("norm",), ("norm", "block")):
        model, plain = (filled(platform, device, Net(platform, recompute=on, dropout=0.3)) for on in (True, False))
        for net in (model, plain):
            platform.modules.set_requires_grad(net.block.up.bias, False)
        sharded(device, model, inner)
        with blaming("autograd.views-unrecorded", native(platform).recompute_mismatch):
            check_training(platform, device, model, plain, "autograd.recompute-invisible", optimizer=1)
        passes = len(model.block.passes.weights)
        require(passes == 2 * STEPS, "autograd.recompute-invisible", f"{passes} passes in {STEPS} steps")
        frozen = [name for name, p in parameters_of(platform, model).items() if not platform.autograd.requires_grad(p)]
        require(frozen == ["block.up.bias"], "autograd.keeps-requires-grad", f"{frozen} are frozen")


@covers("device.repeatable_draws")
@verifies("autograd.recompute-invisible")
@on_one_rank
def test_native_dropout_draws_the_same_mask_when_recomputed(platform, device):
    class Noisy(Layer):
        def __init__(self):
            super().__init__()
            self.dropout = native(platform).dropout(0.5)

        def forward(self, x):
            dropped = self.dropout(x)
            return dropped * dropped

    layer, outputs = hp.checkpoint_wrapper(Noisy()), []
    x = leaf(platform, np.ones((8, 32), np.float32), device)
    _, (grad,) = platform.autograd.value_and_grad(lambda: outputs.append(layer(x)) or platform.ops.sum(outputs[0]), [x])
    squares = platform.memory.to_numpy(outputs[0])
    assert set(squares.ravel()) == {0, 4}
    assert_equal(platform, grad, 2 * squares, "autograd.recompute-invisible")


@covers("modules.call_name")
@verifies("autograd.call-recorded")
@on_every_link
def test_a_module_with_hooks_as_the_function_to_differentiate(platform, device):
    contract, x = "autograd.call-recorded", platform.memory.from_numpy(noise(0, shape=(ROWS, WIDTH)), device)
    for has_hook in (False, True):
        model, plain = (filled(platform, device, native(platform).linear(WIDTH, WIDTH)) for _ in range(2))
        sharded(device, model, inner=())

        def hook(module, inputs, output):
            require(tuple(module.bias.shape) == (WIDTH,), contract, "a hook saw a shard")
            return output * module.bias

        for module in (model, plain) if has_hook else ():
            module.register_forward_hook(hook)
        ours, theirs = (native(platform).differentiate(module, x) for module in (model, plain))
        for shard, grad, expected in zip(parameters_of(platform, model).values(), ours, theirs):
            assert_equal(platform, hp.full_tensor(grad, like=shard), platform.memory.to_numpy(expected), contract, 1e-5)


def check_deferred_training(platform, device, contract):
    model = sharded(device, native(platform).build_deferred(lambda: Net(platform)))
    native(platform).fill_deferred(model, device)
    for name, shard in native(platform).parameters(model).items():
        require(platform.memory.device_of(shard) == device, "leaf.materialized", f"{name} is still on meta")
        require(native(platform).is_leaf_parameter(shard), "leaf.optimizable", f"{name} is not a leaf parameter")
    values = wholes(platform, model)
    rows = values["first.weight"]
    require(len(np.unique(rows, axis=0)) == WIDTH, "leaf.materialized", f"rows repeat or were never set:\n{rows}")
    with blaming("leaf.materialized", "meta"):
        check_training(platform, device, model, filled(platform, device, Net(platform), values), contract)
    for weight in model.block.passes.weights:
        is_whole = native(platform).is_plain(weight) and tuple(weight.shape) == (WIDTH, WIDTH)
        require(is_whole, contract, f"forward saw a {type(weight).__name__} of shape {weight.shape}")


@verifies("leaf.materialized")
@on_every_link
def test_a_model_built_without_memory_trains_like_a_plain_one(platform, device):
    check_deferred_training(platform, device, "leaf.materialized")


@verifies("leaf.size-one")
@on_one_rank
def test_a_group_of_one_takes_every_step(platform, device):
    check_deferred_training(platform, device, "leaf.size-one")
