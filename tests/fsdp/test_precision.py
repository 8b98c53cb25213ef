"""Mixed precision, float32 main gradients and loss scaling. MindSpore computes in no bfloat16 on the CPU."""

import numpy as np
import pytest

import hyper_parallel as hp
from tests.fsdp.twins import *


def dtype_of(x):
    return hp.get_platform().memory.dtype_name(x)


def cast(x, dtype):
    return hp.get_platform().ops.cast(x, dtype)


def half_parameter(*shape):
    return hp.get_platform().modules.new_parameter(tensor(np.ones(shape), "float16"))


@pytest.mark.ranks(1, 3, links=LINKS)
@pytest.mark.parametrize("reduce_dtype", [None, "float32"])
def test_computing_in_half_precision_keeps_float32_shards(reduce_dtype):
    seen = []

    def forward(self, x):
        seen.append((dtype_of(x), dtype_of(self.head.weight)))
        return self.head(self.b(self.a(x)))

    policy = hp.MixedPrecisionPolicy(framework().float16, reduce_dtype)
    twins = Twins(lambda: stack(forward), mp_policy=policy, tolerance=2e-2).train()
    assert seen[0] == ("float16", "float16")
    _, grads = gradients(twins.sharded, lambda model: energy(model(batch(0))))
    assert {dtype_of(x) for x in (*grads.values(), *parameters_of(twins.sharded).values())} == {"float32"}


@pytest.mark.ranks(2, backends=("torch",), links=LINKS)
def test_bfloat16_gives_the_gradients_of_a_model_cast_by_hand():
    twins = Twins(mp_policy=hp.MixedPrecisionPolicy("bfloat16", "float32"))
    twins.plain.bfloat16()
    each = [gradients(twins.plain, lambda model, r=rank: energy(model(batch(r).bfloat16())))[1] for rank in range(2)]
    _, grads = gradients(twins.sharded, lambda model: energy(model(batch(hp.get_rank()))))
    twins.check(grads, {name: (each[0][name].float() + each[1][name].float()) / 2 for name in grads})


@pytest.mark.ranks(2)
def test_inputs_and_outputs_are_cast_as_asked(platform):
    def forward(self, x, extras):
        return {"seen": [dtype_of(x), dtype_of(extras["mask"]), dtype_of(extras["ids"])], "out": self.gain * 1}

    extras = {"mask": batch(0), "ids": platform.memory.from_numpy(np.arange(3), "cpu")}
    for casts, expected in ((True, "float16"), (False, "float32")):
        policy = hp.MixedPrecisionPolicy("float16", output_dtype="float32", cast_forward_inputs=casts)
        output = hp.fully_shard(net(forward, gain=parameter(3)), mp_policy=policy)(batch(0), extras=extras)
        assert output["seen"] == [expected, expected, "int64"]
        assert dtype_of(output["out"]) == dtype_of(extras["mask"]) == "float32"


@pytest.mark.ranks(1, 3, links=LINKS)
def test_one_unit_with_several_dtypes(platform):
    def forward(self, x):
        return self.layer(x) * cast(self.narrow, "float32") + cast(self.wide, "float32") + cast(self.count, "float32")

    def build():
        new = platform.modules.new_parameter
        wide, count = new(tensor(np.ones(4), "float64")), new(tensor(np.ones(4), "int32"), False)
        return net(forward, layer=block(), narrow=half_parameter(4), wide=wide, count=count)

    twins = Twins(build, [], tolerance=5e-3)
    loss, grads = gradients(twins.sharded, lambda model: energy(model(batch(hp.get_rank()))))
    close(loss, energy(twins.plain(batch(hp.get_rank()))))
    twins.check(grads, twins.expected(lambda model, rank: energy(model(batch(rank)))))
    assert [dtype_of(grads[name]) for name in ("narrow", "wide", "layer.up.bias")] == ["float16", "float64", "float32"]


@pytest.mark.ranks(1, 2, links=("default", "stand-in"))
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_batch_norm_keeps_each_ranks_statistics_in_float32(platform, dtype):
    def build():
        model = net(
            lambda self, x: self.b(self.norm(self.a(x))), a=block(), norm=framework().nn.BatchNorm1d(4), b=block()
        )
        return model.train() if is_torch() else model.set_train()

    policy = hp.MixedPrecisionPolicy(dtype)
    twins, alone = Twins(build, mp_policy=policy, tolerance=5e-2 if dtype else 1e-4), seeded(build())
    alone(batch(hp.get_rank(), 0, 8))
    twins.step(lambda model, rank: energy(model(batch(rank, 0, 8))))
    mean = "running_mean" if is_torch() else "moving_mean"
    assert dtype_of(getattr(twins.sharded.norm, mean)) == "float32"
    close(getattr(twins.sharded.norm, mean), getattr(alone.norm, mean), tolerance=2e-3)


def summing_model(**options):
    """Its gradient is its input."""
    model = net(lambda self, x: hp.get_platform().ops.sum(self.weight * x), weight=half_parameter(5))
    return hp.fully_shard(model, mp_policy=hp.MixedPrecisionPolicy(apply_grad_on_fp32_main_grad=True), **options)


def backward(model, value):
    x = tensor(np.full(5, value), "float16")
    if is_torch():
        return model(x).backward()
    return gradients(model, lambda model: model(x))[1]["weight"]


@pytest.mark.ranks(1, 2, links=LINKS)
def test_main_grad_keeps_what_float16_would_round_away():
    model = summing_model()
    optimizer = hp.AdamW(list(parameters_of(model).values()), lr=0.25, weight_decay=0)
    for step in range(3):
        last = [backward(model, value) for value in (2048, 1, 1, 1)][-1]
        assert dtype_of(model.weight.main_grad) == "float32"
        close(hp.full_grad(model.weight), np.full(5, 2051.0), tolerance=0)
        if last is not None:
            close(hp.full_grad(model.weight, last), np.ones(5))
        close(hp.clip_grad_norm_([model.weight], 1.0), np.array(2051 * 5**0.5))
        close(hp.full_grad(model.weight), np.full(5, 5**-0.5))
        optimizer.step()
        optimizer.zero_grad()
        assert model.weight.main_grad is None
        close(hp.full_tensor(model.weight), np.full(5, 0.75 - 0.25 * step), tolerance=1e-3)


@pytest.mark.ranks(2, backends=("torch",))  # MindSpore's optimizers step on what they are given
def test_a_native_optimizer_steps_on_the_main_grad():
    model = summing_model()
    optimizer = framework().optim.SGD(model.parameters(), lr=1.0)
    for value in (2048, 1, 1, 1, 1, -2048):
        backward(model, value)
    optimizer.step()
    close(hp.full_tensor(model.weight), np.full(5, -3.0), tolerance=0)
    optimizer.zero_grad(set_to_none=False)
    backward(model, 1)
    close(hp.full_grad(model.weight), np.ones(5), tolerance=0)


@pytest.mark.ranks(1, 2, links=("default", "stand-in"))
def test_loss_scaling_rescues_small_gradients_and_backs_off_on_all_ranks():
    twins = Twins(mp_policy=hp.MixedPrecisionPolicy("float16", "float32"), tolerance=2e-2)
    scaler, shards = hp.LossScaler(2.0**50, backoff_factor=2.0**-24, growth_interval=2), parameters_of(twins.sharded)
    expected, stepped = twins.expected(lambda model, rank: energy(model(batch(rank)))), []
    for _ in range(3):
        _, grads = gradients(twins.sharded, lambda model: scaler.scale(energy(model(batch(hp.get_rank()))) * 1e-8))
        stepped.append(scaler.unscale_(shards.values(), grads=list(grads.values())))
    assert stepped == [False, True, True]
    twins.check({name: grad * 1e8 for name, grad in grads.items()}, expected)
    restored = hp.LossScaler()
    restored.load_state_dict(scaler.state_dict())
    assert restored.get_scale() == 2.0**27


@pytest.mark.ranks(2, backends=("torch",), links=LINKS)
def test_autocast():
    def loss_of(model, x, rank):
        with framework().autocast("cpu", framework().bfloat16):
            return energy(model(x) + model(x * 2))

    Twins(tolerance=2e-2).train(loss_of, steps=1)
