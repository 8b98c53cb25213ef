import json

import numpy as np
import pytest

from hyper_parallel import get_rank, get_world_size
from hyper_parallel.errors import UsageError
from hyper_parallel.models import Llama
from hyper_parallel.trainer import Config, Trainer
from hyper_parallel.trainer.metrics import read_metrics
from tests.trainer.runs import assert_same_curves, assert_same_gradients, every_gradient, refusal, small_config, train

# With a tiny eps, AdamW's first step is the gradient's sign, which rounding decides for those near zero.
SHORT = {"train.max_steps": 3, "train.optimizer.eps": 1e-3}
FLOAT16 = {"train.mixed_precision": {"enabled": True, "param_dtype": "float16", "initial_loss_scale": 256}}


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
def test_options_change_no_gradient(on_all_ranks, plainly, tmp_path, backend, ranks, changes):
    config = small_config(tmp_path, {**SHORT, **changes})
    assert_same_gradients(on_all_ranks(backend, ranks, every_gradient, config), plainly(config))


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, {"tp": 2, "sequence_parallel": False}),
        (3, {"cp": 3}),
        (4, {"tp": 2, "cp": 2, "cp_mode": "ulysses"}),
        (4, {"tp": 2, "pp": 2}),
        (4, {"cp": 2, "dp_shard": 2, "cp_mode": "gather"}),
    ],
    ids=str,
)
def test_splitting_layers_and_sequences_changes_no_gradient(on_all_ranks, plainly, tmp_path, backend, ranks, layout):
    model = {"hidden_dropout": 0.1, "tie_word_embeddings": True, "vocab_size": 257}
    changes = {"model": model, "train.accelerator": layout, "data.max_seq_len": 13, "train.micro_batch_size": 6}
    config = small_config(tmp_path, {**SHORT, **changes})
    assert_same_gradients(on_all_ranks(backend, ranks, every_gradient, config), plainly(config))


def held_names(config):
    return [name for name, _ in Trainer(config).named_parameters]


@pytest.mark.parametrize(
    ("schedule", "layers"),
    [
        ("gpipe", ["012", "34"]),
        ("1f1b", ["012", "34"]),
        ("interleaved", ["013", "24"]),
        ("zero_bubble", ["012", "34"]),
        ("zbv_zero_bubble", ["014", "23"]),
    ],
)
def test_a_pipeline_balances_its_layers_and_keeps_the_tie(on_all_ranks, plainly, tmp_path, backend, schedule, layers):
    model = {"num_hidden_layers": 5, "tie_word_embeddings": True}
    layout = {"train.accelerator": {"pp": 2, "pp_schedule": schedule}, "train.micro_batch_size": 4}
    config = small_config(tmp_path, {**SHORT, "model": model, **layout})
    for names, expected in zip(on_all_ranks(backend, 2, held_names, config), layers):
        assert {name.split(".")[2] for name in names if ".layers." in name} == set(expected)
    assert_same_gradients(on_all_ranks(backend, 2, every_gradient, config), plainly(config))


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


def test_bfloat16_trains_or_is_refused_by_name(on_ranks, plainly, tmp_path, backend):
    config = small_config(tmp_path, {**SHORT, "train.mixed_precision.enabled": True})
    if backend == "torch":
        assert_same_curves(on_ranks(backend, 2, train, config), plainly(config), 5e-2)
    else:
        assert "cannot compute in bfloat16 on cpu" in on_ranks(backend, 2, refusal, config)


def test_divergence_stops_all_ranks(on_all_ranks, tmp_path, backend):
    (message,) = set(on_all_ranks(backend, 2, refusal, small_config(tmp_path, {"train.optimizer.lr": 1e30})))
    assert "diverged at step" in message


def train_with_bad_steps(config, bad_steps):
    """The last rank alone makes NaN. Returns the rows or the error, and the updates that the optimizer made."""
    trainer = Trainer(config)

    def spoil(module, inputs, output):
        is_bad = trainer.steps_done + 1 in bad_steps and get_rank() == get_world_size() - 1
        return output * (float("nan") if is_bad else 1.0)

    trainer.parts[-1].model.layers[-1].mlp.register_forward_hook(spoil)
    try:
        outcome = [(row["step"], row.get("skipped", False), np.isfinite(row["loss"])) for row in trainer.run()]
    except UsageError as error:
        outcome = str(error)
    return outcome, {state["step"] for state in trainer.optimizer.state.values()}


@pytest.mark.parametrize("axis", ["dp_shard", "pp"])
def test_all_ranks_skip_a_step_that_is_not_finite_but_not_for_ever(on_all_ranks, tmp_path, backend, axis):
    skipping = {"on_non_finite": "skip", "max_skipped_steps": 1}
    changes = {f"train.accelerator.{axis}": 2, "train.optimizer": skipping, "train.micro_batch_size": 6}
    config = small_config(tmp_path, {**changes, "train.max_steps": 5})
    rows = [(step, step in (2, 4), step not in (2, 4)) for step in range(1, 6)]
    assert on_all_ranks(backend, 2, train_with_bad_steps, config, (2, 4)) == [(rows, {3})] * 2
    config = config.with_values({"train.checkpoint.output_dir": str(tmp_path / "other")})
    for message, updates in on_all_ranks(backend, 2, train_with_bad_steps, config, (2, 3)):
        assert "diverged at step 3, after 1 skipped" in message and updates == {1}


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
