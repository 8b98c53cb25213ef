"""N steps, a resume and N more equal 2N steps."""

import math
import random
from collections import Counter

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.checkpoint import Checkpoint, CheckpointMismatchError
from tests.checkpoint.support import FLOAT32, assert_holds, build, local_values, make_optimizer, parameters, train

OPTIMIZERS = {
    "torch": [
        *[(name, {}) for name in ("ours", "AdamW", "SGD", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "ASGD")],
        *[("Adam", {"amsgrad": True}), ("AdamW", {"fused": True}), ("SGD", {"momentum": 0.9, "dampening": 0.5})],
        *[("RMSprop", {"momentum": 0.5, "centered": True}), ("Rprop", {})],
    ],
    "mindspore": [
        *[(name, {}) for name in ("ours", "AdamW", "nn.Adam", "nn.AdamWeightDecay", "nn.Adagrad", "nn.RMSProp")],
        *[("nn.Momentum", {"momentum": 0.9}), ("nn.SGD", {"momentum": 0.9, "dampening": 0.5})],
        *[("SGD", {"momentum": 0.9}), ("nn.Adam", {"learning_rate": [0.1, 0.2, 0.3, 0.4]})],
    ],
}


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_a_fresh_optimizer_goes_on_bit_for_bit(tmp_path, platform):
    for name, options in OPTIMIZERS[platform.name]:
        model, resumed = build("rows", 1, FLOAT32), build("rows", 2, FLOAT32)
        train(model, optimizer := make_optimizer(name, model, **options), range(2))
        hp.save_checkpoint(tmp_path, model, optimizer)
        train(model, optimizer, range(2, 4))
        hp.load_checkpoint(tmp_path, resumed, fresh := make_optimizer(name, resumed, **options))
        train(resumed, fresh, range(2, 4))
        np.testing.assert_equal(local_values(resumed), local_values(model), f"{name} {options}")


@pytest.mark.ranks(1)
def test_a_used_optimizer_goes_back_to_before_its_first_step(tmp_path, platform):
    for name, options in (("ours", {}), ("AdamW", {}), ("SGD", {"momentum": 0.9})):
        model = build("plain", 1, FLOAT32)
        hp.save_checkpoint(tmp_path, model, optimizer := make_optimizer(name, model, **options))
        train(model, optimizer, range(2))
        expected = local_values(model)
        hp.load_checkpoint(tmp_path, model, optimizer)
        train(model, optimizer, range(2))
        np.testing.assert_equal(local_values(model), expected, name)


def run_leg(folder, style, name, options, first, last):
    model = build(style, 1 + first, FLOAT32)
    optimizer = make_optimizer(name, model, **options)
    if first:
        assert hp.load_checkpoint(folder, model, optimizer).extra == {"step": first}
    train(model, optimizer, range(first, last))
    hp.save_checkpoint(folder, model, optimizer, extra={"step": last})


@pytest.mark.parametrize(
    ("on_torch", "on_mindspore", "options"),
    [
        ("AdamW", "AdamW", {"weight_decay": 0.1}),
        ("ours", "AdamW", {"weight_decay": 0.1}),
        ("AdamW", "ours", {"weight_decay": 0.1}),
        ("Adam", "nn.Adam", {}),
        ("SGD", "nn.Momentum", {"momentum": 0.9}),
    ],
)
def test_from_torch_to_mindspore_and_back(pool, tmp_path, on_torch, on_mindspore, options):
    pool.shared("torch", 1).run(run_leg, tmp_path / "straight", "plain", on_torch, options, 0, 9)
    pool.shared("torch", 2).run(run_leg, tmp_path / "moved", "columns", on_torch, options, 0, 3)
    pool.shared("mindspore", 3).run(run_leg, tmp_path / "moved", "rows", on_mindspore, options, 3, 6)
    pool.shared("torch", 2).run(run_leg, tmp_path / "moved", "columns", on_torch, options, 6, 9)
    straight, moved = Checkpoint(tmp_path / "straight"), Checkpoint(tmp_path / "moved")
    for name in FLOAT32:
        np.testing.assert_allclose(moved.tensor(name), straight.tensor(name), atol=1e-4, err_msg=name)


@pytest.mark.ranks(2)
def test_the_state_of_a_weight_frozen_later_survives(tmp_path, platform):
    model = build("rows", 1, FLOAT32)
    train(model, optimizer := make_optimizer("ours", model), range(2))
    platform.modules.set_requires_grad(model.embed.weight, False)
    hp.save_checkpoint(tmp_path, model, optimizer)

    frozen = build("columns", 2, FLOAT32)  # its optimizer does not even have that weight
    platform.modules.set_requires_grad(frozen.embed.weight, False)
    hp.load_checkpoint(tmp_path, frozen, without := make_optimizer("ours", frozen))
    hp.save_checkpoint(tmp_path, frozen, without)

    thawed = build("rows", 3, FLOAT32)
    hp.load_checkpoint(tmp_path, thawed, fresh := make_optimizer("ours", thawed))
    platform.modules.set_requires_grad(model.embed.weight, True)
    train(model, optimizer, [2])
    train(thawed, fresh, [2])
    np.testing.assert_equal(local_values(thawed), local_values(model))


@pytest.mark.ranks(2)
def test_optimizers_that_do_not_fit_are_refused(tmp_path):
    model, other = build("rows", 1, FLOAT32), build("rows", 2, FLOAT32)
    hp.save_checkpoint(tmp_path, model)
    with pytest.raises(CheckpointMismatchError, match=r"Missing from it \(5\):\n  optimizer state of embed\.weight"):
        hp.load_checkpoint(tmp_path, other, make_optimizer("ours", other))
    train(model, optimizer := make_optimizer("ours", model), [0])
    hp.save_checkpoint(tmp_path, model, optimizer)
    with pytest.raises(CheckpointMismatchError, match="adam in the checkpoint but sgd here"):
        hp.load_checkpoint(tmp_path, other, make_optimizer("SGD", other))
    with pytest.raises(CheckpointMismatchError, match="max_exp_avg_sq"):
        hp.load_checkpoint(tmp_path, other, make_optimizer("AdamW", other, amsgrad=True))
    with pytest.raises(CheckpointMismatchError, match=r"Extra in it \(4\):\n  optimizer state of block\.weight"):
        hp.load_checkpoint(tmp_path, other, hp.AdamW([other.embed.weight]))
    with pytest.raises(ValueError, match="not in the model"):
        hp.load_checkpoint(tmp_path, other, optimizer)
    with pytest.raises(TypeError, match=r"optimizer.*not builtins\.dict"):
        hp.save_checkpoint(tmp_path, model, {})
    assert_holds(other, 2)


@pytest.mark.ranks(1)
def test_hyperparameters_follow_their_weights(tmp_path):
    model = build("plain", 1, FLOAT32)
    first, *rest = parameters(model).values()
    hp.save_checkpoint(tmp_path, model, hp.AdamW([{"params": [first], "lr": 0.5}, {"params": rest}], betas=(0.1, 0.2)))
    hp.load_checkpoint(tmp_path, model, swapped := hp.AdamW([{"params": rest}, {"params": [first]}], lr=7))
    assert [(group["lr"], group["betas"]) for group in swapped.param_groups] == [(1e-3, (0.1, 0.2)), (0.5, (0.1, 0.2))]
    with pytest.raises(CheckpointMismatchError, match="hyperparameters=False"):
        hp.load_checkpoint(tmp_path, model, joined := hp.AdamW([first, *rest], lr=7))
    hp.load_checkpoint(tmp_path, model, joined, hyperparameters=False)
    assert joined.param_groups[0]["lr"] == 7


def make_scheduler(name, optimizer):
    if hp.get_platform().name == "torch":
        from torch.optim import lr_scheduler as native
    else:
        from mindspore.experimental.optim import lr_scheduler as native
    if name == "sequential":
        parts = [native.LinearLR(optimizer, 0.1, total_iters=2), native.ExponentialLR(optimizer, 0.5)]
        return native.SequentialLR(optimizer, parts, milestones=[2])
    if name == "lambda":
        return native.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    return native.MultiStepLR(optimizer, [2, 4], 0.5)


def scheduled_leg(folder, name, first, last):
    model = build("rows", 1, FLOAT32)
    scheduler = make_scheduler(name, optimizer := make_optimizer("SGD", model))
    if first:
        hp.load_checkpoint(folder, model, optimizer, scheduler=scheduler)
    rates = []
    for step in range(first, last):
        rates.append(float(scheduler.get_last_lr()[0]))
        train(model, optimizer, [step], scheduler=scheduler)
    hp.save_checkpoint(folder, model, optimizer, scheduler=scheduler)
    return rates


@pytest.mark.parametrize("name", ["sequential", "lambda", "milestones"])
def test_schedules_go_on_across_frameworks(pool, tmp_path, name):
    (expected,) = pool.shared("torch", 1).run(scheduled_leg, tmp_path / "straight", name, 0, 7)
    legs = [("torch", 0, 1), ("torch", 1, 2), ("mindspore", 2, 3), ("mindspore", 3, 5), ("torch", 5, 7)]
    rates = [pool.shared(b, 1).run(scheduled_leg, tmp_path / "moved", name, first, last)[0] for b, first, last in legs]
    np.testing.assert_allclose(np.concatenate(rates), expected, rtol=1e-5)


class Stateful:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def draws(platform):
    if platform.name == "torch":
        import torch

        native = torch.rand(3).tolist()
    else:
        import mindspore

        native = mindspore.get_rng_state().asnumpy().tolist()  # no op draws from it on the CPU
        mindspore.manual_seed(random.randrange(1 << 30))
    return native, random.gauss(0, 1), np.random.normal()


@pytest.mark.ranks(1, 2)
def test_plain_state_and_random_generators(tmp_path, platform):
    model, rank = build("rows", 1), hp.get_rank()
    extra = {"step": 3, "best": math.inf, "at": (1, [2.5, None]), "by": {1: "é"}, "$": Counter([4]), "big": 1 << 80}
    draws(platform)
    hp.save_checkpoint(tmp_path, model, scheduler=[Stateful(1), Stateful({"a": 2})], extra=extra, rank_extra=[rank])
    expected, others = draws(platform), [Stateful(0), Stateful(0)]
    assert not hp.load_checkpoint(tmp_path, model, rng=False).rng_restored
    assert draws(platform) != expected
    result = hp.load_checkpoint(tmp_path, model, scheduler=others)
    assert draws(platform) == expected
    assert (result.extra, result.rank_extra, result.rng_restored) == (extra, [rank], True)
    assert [other.state for other in others] == [1, {"a": 2}]
    with pytest.raises(CheckpointMismatchError, match="scheduler Stateful"):
        hp.load_checkpoint(tmp_path, model, scheduler=Stateful(0))  # which of the two?


def save_with_rank_state(folder):
    hp.save_checkpoint(folder, build("rows", 1), rank_extra="own")


def load_rank_state(folder):
    result = hp.load_checkpoint(folder, build("rows", 2))
    return result.rank_extra, result.rng_restored


def test_rank_state_is_left_out_on_another_number_of_ranks(pool, backend, tmp_path):
    pool.shared(backend, 2).run(save_with_rank_state, tmp_path)
    assert pool.shared(backend, 1).run(load_rank_state, tmp_path) == [(None, False)]


@pytest.mark.ranks(2, backends=("torch",))
def test_state_that_is_not_elementwise_needs_whole_weights(tmp_path):
    shapes = {"block.weight": FLOAT32["block.weight"]}
    model, resumed, sharded = (build(style, 1, shapes) for style in ("plain", "plain", "rows"))
    train(model, optimizer := make_optimizer("Adafactor", model), [0])
    hp.save_checkpoint(tmp_path, model, optimizer)
    hp.load_checkpoint(tmp_path, resumed, fresh := make_optimizer("Adafactor", resumed))
    train(model, optimizer, [1])
    train(resumed, fresh, [1])
    np.testing.assert_equal(local_values(resumed), local_values(model))
    with pytest.raises(CheckpointMismatchError, match="not elementwise"):
        hp.load_checkpoint(tmp_path, sharded, make_optimizer("Adafactor", sharded))
