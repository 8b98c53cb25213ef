import json

import numpy as np
import pytest

from hyper_parallel import full_grad
from hyper_parallel.errors import UsageError
from hyper_parallel.models import Llama
from hyper_parallel.platform import get_platform
from hyper_parallel.trainer import Config, Trainer
from hyper_parallel.trainer.metrics import read_metrics
from tests.trainer.runs import assert_same_curves, small_config, train, train_plainly

SHORT = {"train.max_steps": 3}
FLOAT16 = {"train.mixed_precision": {"enabled": True, "param_dtype": "float16", "initial_loss_scale": 256}}


@pytest.fixture
def on_ranks(pool, pytestconfig):
    def run(backend, size, function, *args):
        return pool.shared(backend, size, pytestconfig.getoption("link")).run(function, *args)[0]

    return run


@pytest.fixture
def plainly(on_ranks, pytestconfig):
    """One unsharded process, on one backend for all tests: so the backends are compared with each other too."""
    return lambda config: on_ranks((pytestconfig.getoption("backend") or ["torch"])[0], 1, train_plainly, config)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_one_config_gives_one_run(on_ranks, plainly, tmp_path, backend, ranks):
    config = small_config(tmp_path)
    on_ranks(backend, ranks, train, config)
    rows, expected = read_metrics(tmp_path / "run"), plainly(config)
    assert_same_curves(rows, expected)
    assert [row["step"] for row in rows] == list(range(1, 11))
    assert len({row["tokens"] for row in rows}) > 1 and all(row["tokens_per_s"] > 0 for row in rows)
    assert rows[-1]["loss"] < rows[0]["loss"] - 1

    summary = json.loads((tmp_path / "run" / "run.json").read_text())
    resolved = Config.model_validate(summary["config"]).train
    assert (resolved.backend, resolved.accelerator.dp_shard) == (backend, ranks)
    assert summary["parameters"] == sum(grad.size for grad in expected[0]["grads"].values())
    assert len(summary["local_parameters"]) == ranks and sum(summary["local_parameters"]) == summary["parameters"]
    assert set(summary["bytes_sent"]) == {"dp_shard", "dp_replicate", "tp", "cp", "pp", "ep"}
    assert [axis for axis, sent in summary["bytes_sent"].items() if sent] == ["dp_shard"] * (ranks > 1)


def every_gradient(config):
    trainer, rows = Trainer(config), []
    for step in range(1, config.train.max_steps + 1):
        _, grads = trainer.gradients(trainer.batches.at(step))
        wholes = {name: full_grad(p, grad) for (name, p), grad in zip(trainer.named_parameters, grads)}
        arrays = {name: get_platform().memory.to_numpy(whole) for name, whole in wholes.items()}
        rows.append({**trainer.step(), "grads": arrays})
    return rows


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (3, {"model.tie_word_embeddings": True, "model.qkv_bias": True, "train.optimizer.max_grad_norm": None}),
        (2, {"train.accelerator.dp_replicate": 2}),
        (4, {"train.accelerator.dp_replicate": 2, "train.micro_batch_size": 1}),
        (2, {"train.accelerator": {"reduce_every_micro_batch": False, "reshard_after_forward": False}}),
        (2, {"train.gradient_checkpointing.activation_checkpoint": "selective"}),
        (
            3,
            {
                "train.gradient_checkpointing": {"activation_checkpoint": "full", "swap_inputs": True},
                "model.hidden_dropout": 0.2,
            },
        ),
    ],
    ids=["tied", "replicas", "hybrid", "one-reduction", "selective", "recomputed-dropout"],
)
def test_options_change_no_gradient(on_ranks, plainly, tmp_path, backend, ranks, changes):
    config = small_config(tmp_path, {**SHORT, **changes})
    rows, expected = on_ranks(backend, ranks, every_gradient, config), plainly(config)
    assert_same_curves(rows, expected)
    for row, reference in zip(rows, expected):
        for name, grad in reference["grads"].items():
            np.testing.assert_allclose(row["grads"][name], grad, rtol=1e-3, atol=1e-5, err_msg=name)


def count_layer_runs(config):
    trainer, calls = Trainer(config), []
    trainer.parts[0].model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(1))
    trainer.step()
    return len(calls)


def test_recompute_runs_each_layer_again(on_ranks, tmp_path, backend):
    changes = {"train.micro_batch_size": None, "train.gradient_checkpointing.activation_checkpoint": "full"}
    assert on_ranks(backend, 2, count_layer_runs, small_config(tmp_path, changes)) == 2


def test_float16_follows_float32(on_ranks, plainly, tmp_path, backend):
    config = small_config(tmp_path, {**SHORT, **FLOAT16})
    rows, expected = on_ranks(backend, 2, train, config), plainly(config)
    assert_same_curves(rows, expected, 1e-2)
    assert rows[0]["loss"] != pytest.approx(expected[0]["loss"], rel=1e-7)
    assert {(row["loss_scale"], row["skipped"]) for row in rows} == {(256, False)}


def test_an_overflow_skips_the_step_and_lowers_the_scale(on_ranks, tmp_path, backend):
    changes = {**FLOAT16, "train.mixed_precision.initial_loss_scale": 2**22, "train.micro_batch_size": None}
    on_ranks(backend, 2, train, small_config(tmp_path, changes))
    rows = read_metrics(tmp_path / "run")
    assert rows[0]["skipped"] and rows[0]["grad_norm"] is None and rows[1]["loss_scale"] == 2**21
    assert not rows[-1]["skipped"] and np.isfinite([row["loss"] for row in rows]).all()


def refusal(config):
    with pytest.raises(UsageError) as caught:
        train(config)
    return str(caught.value)


def test_bfloat16_trains_or_is_refused_by_name(on_ranks, plainly, tmp_path, backend):
    config = small_config(tmp_path, {**SHORT, "train.mixed_precision.enabled": True})
    if backend == "torch":
        assert_same_curves(on_ranks(backend, 2, train, config), plainly(config), 5e-2)
    else:
        assert "cannot compute in bfloat16 on cpu" in on_ranks(backend, 2, refusal, config)


def test_divergence_stops_all_ranks(on_ranks, tmp_path, backend):
    assert "diverged at step" in on_ranks(backend, 2, refusal, small_config(tmp_path, {"train.optimizer.lr": 1e30}))


def test_stopping_early_keeps_the_schedule(on_ranks, plainly, tmp_path, backend):
    config = small_config(tmp_path, {"train.logging.log_steps": 3})
    rows, expected = on_ranks(backend, 1, train, config, 4), plainly(config)
    assert [row["step"] for row in rows] == [3, 4]
    assert_same_curves(rows, expected[2:4])


@pytest.mark.ranks(1, 2, backends=("torch",))
def test_to_empty_and_reset_give_the_seeded_weights(platform):
    import torch

    from hyper_parallel import full_tensor, fully_shard

    config = Config().with_values({"model": {"hidden_size": 8, "intermediate_size": 5, "tie_word_embeddings": True}})
    with torch.device("meta"):
        model = Llama(config.model)
    fully_shard(model).to_empty(device="cpu")
    for layer in model.modules():
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()
    for parameter, expected in zip(model.parameters(), Llama(config.model).parameters(), strict=True):
        assert torch.equal(full_tensor(parameter), expected)
