import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import AdamW
from hyper_parallel.transport.arrays import DTYPES
from tests.contract.support import module_of

SHAPES = [(3, 4), (), (70000,)]
SETTINGS = {"lr": 0.1, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.3}


def draw(seed):
    random = np.random.default_rng(seed)
    return [np.asarray(random.standard_normal(shape), np.float32) for shape in SHAPES]


def gradients(step):
    grads = draw(step)
    return [None, *grads[1:]] if step == 2 else grads


def expected_after(steps):
    """In float64, as the paper has it. The last parameter has no decay."""
    results = []
    for index, value in enumerate(draw(0)):
        value, m, v = value.astype(np.float64), 0, 0
        taken = [grad for step in range(1, steps + 1) if (grad := gradients(step)[index]) is not None]
        for t, grad in enumerate(taken, 1):
            m, v = 0.8 * m + 0.2 * grad, 0.95 * v + 0.05 * grad**2
            decay = 0.3 * value if index < 2 else 0
            value = value - 0.1 * (m / (1 - 0.8**t) / (np.sqrt(v / (1 - 0.95**t)) + 1e-3) + decay)
        results.append(value)
    return results


def train(platform, device, dtype="float32", through="argument"):
    memory = platform.memory
    parameters = [
        platform.modules.new_parameter(platform.ops.cast(memory.from_numpy(a, device), dtype)) for a in draw(0)
    ]
    optimizer = AdamW([{"params": parameters[:2]}, {"params": parameters[2], "weight_decay": 0}], **SETTINGS)
    for step in range(1, 5):
        grads = [None if a is None else memory.from_numpy(a, device) for a in gradients(step)]
        if grads[0] is not None:
            grads[0] = platform.ops.transpose(memory.from_numpy(gradients(step)[0].T, device), 0, 1)
        if through == "argument":
            optimizer.step(grads)
            np.testing.assert_array_equal(memory.to_numpy(grads[2]), gradients(step)[2])
            continue
        for parameter, grad in zip(parameters, grads):
            if grad is not None:
                setattr(parameter, through, grad)
        optimizer.step()
        optimizer.zero_grad()
    assert [optimizer.state[id(parameter)]["step"] for parameter in parameters] == [3, 4, 4]
    return [memory.to_numpy(parameter).astype(np.float64) for parameter in parameters]


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("dtype", "through", "tolerance"),
    [("float32", "argument", 1e-5), ("float32", "main_grad", 1e-5), ("bfloat16", "main_grad", 3e-2)],
)
def test_follows_the_formula(platform, device, dtype, through, tolerance):
    for got, expected in zip(train(platform, device, dtype, through), expected_after(4)):
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.ranks(1)
def test_the_update_for_ascend_gives_the_same(platform, device):
    import importlib

    module = importlib.import_module(
        "hyper_parallel.platform." + {"torch": "torch.ops", "mindspore": "mindspore.ops_layers"}[platform.name]
    )
    usual, other = {"torch": ("_fused", "_unfused"), "mindspore": ("_on_host", "_with_ops")}[platform.name]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, usual, getattr(module, other))
        for got, expected in zip(train(platform, device), expected_after(4)):
            np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.ranks(1, backends=("torch",))
def test_equals_torchs_own(platform, device):
    import torch

    parameters = [torch.nn.Parameter(torch.tensor(a)) for a in draw(0)]
    optimizer = torch.optim.AdamW(
        [{"params": parameters[:2]}, {"params": parameters[2], "weight_decay": 0}], **SETTINGS
    )
    for step in range(1, 5):
        for parameter, grad in zip(parameters, gradients(step)):
            parameter.grad = None if grad is None else torch.tensor(grad)
        optimizer.step()
    for got, expected in zip(train(platform, device, through="grad"), parameters):
        np.testing.assert_allclose(got, expected.detach().numpy(), rtol=1e-5, atol=1e-5)


@pytest.mark.ranks(1)
def test_misuse_is_named_before_anything_moves(platform, device):
    memory = platform.memory
    first, second = (platform.modules.new_parameter(memory.from_numpy(np.ones(n, "f"), device)) for n in (2, 3))
    optimizer = AdamW([first, second])
    for attempt, message in [
        (lambda: AdamW(iter([])), "no parameters"),
        (lambda: AdamW([first, first]), "twice"),
        (lambda: AdamW([(first, second)]), "got a tuple"),
        (lambda: AdamW([first], lr=float("nan")), "lr must be"),
        (lambda: AdamW([first], betas=(0.9, 1)), "betas must be"),
        (lambda: optimizer.step([first]), "2 parameters but got 1"),
        (lambda: optimizer.step([first, first]), r"Parameter 1 has shape \(3,\)"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            attempt()
    if not platform.modules.stores_gradients:
        with pytest.raises(ValueError, match=r"optimizer.step\(grads\)"):
            optimizer.step()
    assert not optimizer.state


@pytest.mark.ranks(1, 2, links=("default", "simulated"))
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_steps_too_small_for_16_bits_add_up_and_survive_a_checkpoint(platform, device, dtype, tmp_path):
    def started(dtype):
        weight = platform.modules.new_parameter(platform.ops.cast(platform.memory.from_numpy(ones, device), dtype))
        model = hp.fully_shard(module_of(platform, lambda self: None, weight=weight))
        return model, AdamW([model.weight], lr=1e-4, weight_decay=0)

    def stepped(model, optimizer, count):
        for _ in range(count):
            optimizer.step([platform.memory.from_numpy(ones[: model.weight.shape[0]], device)])
        return platform.memory.to_numpy(hp.full_tensor(model.weight)).astype(np.float32)

    ones = np.ones((3, 2), np.float32)
    stepped(*(first := started(dtype)), 15)
    hp.save_checkpoint(tmp_path / "step", *first)
    for resumed_as in (dtype, "float32"):
        hp.load_checkpoint(tmp_path / "step", *(resumed := started(resumed_as)))
        found = stepped(*resumed, 15)
        assert (found < 1).all()  # 15 steps alone would be rounded away in bfloat16
    np.testing.assert_array_equal(stepped(*first, 15), np.full((3, 2), 1 - 30e-4).astype(DTYPES[dtype]).astype("f"))
