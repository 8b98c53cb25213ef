"""The state of the framework's own optimizers and schedulers, against their formulas."""

import numpy as np
import pytest

from hyper_parallel.platform.api.training_state import ADAM_KEYS, ParameterState
from tests.native import native

from .support import assert_equal, covers, leaf, noise, on_one_rank, require, verifies

CONTRACT = "state.round-trip"
VALUES, SLOPES = noise(0, shape=(3, 4)), [noise(step, shape=(3, 4)) for step in (1, 2, 3)]


class Run:
    """One weight, whose gradient in step i is `SLOPES[i]`."""

    def __init__(self, platform, device, kind, values=VALUES):
        self.platform, self.device, self.weight = platform, device, leaf(platform, values, device)
        optim, _ = native(platform).scheduled_optimizers()
        options = {"betas": (0.8, 0.9)} if kind == "adam" else {"momentum": 0.5}
        self.optimizer = (optim.AdamW if kind == "adam" else optim.SGD)([self.weight], lr=0.1, **options)
        self._step = native(platform).trainer([self.weight], lambda _: self.optimizer)

    @property
    def access(self):
        return self.platform.training_state.optimizer(self.optimizer)

    def step(self, *numbers):
        for number in numbers:
            slope = self.platform.memory.from_numpy(SLOPES[number], self.device)
            self._step(lambda slope=slope: self.platform.ops.sum(self.weight * slope))
        return self.platform.memory.to_numpy(self.weight)


@covers("training_state.optimizer", "OptimizerAccess.kind", "OptimizerAccess.groups", "OptimizerAccess.state_dtype")
@on_one_rank
def test_an_optimizer_says_what_it_is_and_what_it_keeps(platform, device):
    assert platform.training_state.optimizer(object()) is None
    for kind, keys in (("adam", ADAM_KEYS), ("sgd", {"momentum_buffer"})):
        run = Run(platform, device, kind)
        (((weight,), info),) = run.access.groups()
        assert (run.access.kind, info.tensor_keys, run.access.state_dtype(weight)) == (kind, keys, "float32")
        assert weight is run.weight and info.options["lr"] == pytest.approx(0.1)
        assert kind == "sgd" or info.options["betas"] == pytest.approx((0.8, 0.9))


@covers("OptimizerAccess.set_options")
@on_one_rank
def test_a_new_learning_rate_takes_effect(platform, device):
    run = Run(platform, device, "sgd")
    run.access.set_options(0, {"lr": 0.5})
    np.testing.assert_allclose(run.step(0), VALUES - 0.5 * SLOPES[0], atol=1e-6)


@covers("OptimizerAccess.state")
@on_one_rank
def test_the_state_holds_the_moments_of_the_formula(platform, device):
    first, second, _ = SLOPES
    adam = {"exp_avg": 0.2 * (0.8 * first + second), "exp_avg_sq": 0.1 * (0.9 * first**2 + second**2)}
    for kind, expected in (("adam", adam), ("sgd", {"momentum_buffer": 0.5 * first + second})):
        run = Run(platform, device, kind)
        run.step(0, 1)
        state = run.access.state(run.weight)
        assert state.tensors.keys() == expected.keys() and (kind == "sgd" or state.scalars["step"] == 2)
        for key, values in expected.items():
            assert_equal(platform, state.tensors[key], values, CONTRACT, 1e-5)


@covers("OptimizerAccess.restore")
@verifies(CONTRACT)
@on_one_rank
def test_a_restored_optimizer_takes_the_same_next_step(platform, device):
    for kind in ("adam", "sgd"):
        original = Run(platform, device, kind)
        resumed = Run(platform, device, kind, original.step(0, 1))
        state = original.access.state(original.weight)
        copies = {key: platform.memory.copy(tensor) for key, tensor in state.tensors.items()}
        resumed.access.restore([(resumed.weight, ParameterState(copies, state.scalars))])
        new = Run(platform, device, kind, resumed.step(2))
        assert_equal(platform, resumed.weight, original.step(2), CONTRACT, 1e-6)
        resumed.access.restore([(resumed.weight, ParameterState())])  # it starts afresh
        resumed.step(0)
        assert_equal(platform, resumed.weight, new.step(0), CONTRACT, 1e-6)


@covers("training_state.scheduler_state", "training_state.restore_scheduler")
@verifies(CONTRACT)
@on_one_rank
def test_a_restored_scheduler_goes_on_from_its_step(platform, device):
    role, (_, schedulers) = platform.training_state, native(platform).scheduled_optimizers()
    runs = [Run(platform, device, "sgd") for _ in range(2)]
    original, resumed = (schedulers.LambdaLR(run.optimizer, lambda step: 0.5**step) for run in runs)
    runs[0].step(0)
    for _ in range(3):
        original.step()
    state = role.scheduler_state(original)
    assert state["last_epoch"] == 3 and "base_lrs" not in state and role.scheduler_state(object()) is None
    runs[1].step(0)
    runs[1].access.set_options(0, runs[0].access.groups()[0][1].options)
    role.restore_scheduler(resumed, state)
    resumed.step()
    rate = runs[1].access.groups()[0][1].options["lr"]
    require(rate == pytest.approx(0.1 * 0.5**4), CONTRACT, f"the learning rate is {rate}")
