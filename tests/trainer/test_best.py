"""The checkpoint with the lowest held-out loss."""

import json
import os
import shutil
import warnings

import numpy as np
import pytest

from hyper_parallel.checkpoint import Checkpoint
from hyper_parallel.errors import UsageError
from hyper_parallel.trainer import Trainer
from hyper_parallel.trainer.checks import checked
from hyper_parallel.trainer.metrics import read_metrics
from tests.trainer.runs import command, small_config, train


@pytest.fixture
def config(tmp_path):
    """The held-out loss falls, and rises again as the few samples are learned by heart."""
    (tmp_path / "held.txt").write_text("One whole run differs; the seed may be on a framework.")
    changes = {
        "model.num_hidden_layers": 1,
        "data.eval_path": str(tmp_path / "held.txt"),
        "train": {"max_steps": 12, "micro_batch_size": None, "logging": {"eval_steps": 1}},
        "train.optimizer": {"lr": 0.1, "lr_decay_style": "constant"},
        "train.checkpoint": {"keep_best": True, "save_steps": 10, "keep_last": 1},
    }
    return small_config(tmp_path, changes)


def lowest(folder):
    row = min(read_metrics(folder), key=lambda row: row["eval_loss"])
    return {"step": row["step"], "eval_loss": row["eval_loss"]}


def kept(folder):
    (best := Checkpoint(folder / "best")).verify()
    return {key: best.extra[key] for key in ("step", "eval_loss")}


def crash_after(config, step):
    def fail(*_):
        if trainer.steps_done == step:
            raise ZeroDivisionError

    trainer = Trainer(config)
    trainer.parts[0].register_forward_pre_hook(fail)
    with pytest.raises(ZeroDivisionError):
        trainer.run()


def warned(config, stop_after=None):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rows = train(config, stop_after)
    return rows[0]["step"], " ".join(str(w.message) for w in caught if w.category is UserWarning)


def test_it_outlives_pruning_and_a_resume_and_is_exported(on_ranks, tmp_path, backend, config):
    run = tmp_path / "run"
    on_ranks(backend, 2, train, config, 11)
    assert on_ranks(backend, 2, warned, config) == (12, "")
    best = lowest(run)
    assert 1 < best["step"] < 10 and kept(run) == best == json.loads((run / "run.json").read_text())["best"]
    assert sorted(os.listdir(run)) == ["best", "metrics.jsonl", "run.json", "step-00000012"]

    plain = config.with_values({"train.checkpoint": {"output_dir": str(tmp_path / "plain"), "keep_best": False}})
    on_ranks(backend, 2, train, plain, best["step"])
    ours, theirs = Checkpoint(run / "best"), Checkpoint(tmp_path / "plain" / f"step-{best['step']:08d}")
    for name in theirs.shapes:
        np.testing.assert_array_equal(ours.tensor(name), theirs.tensor(name), err_msg=name)
    command("export", run / "best", tmp_path / "exported")
    assert (tmp_path / "exported" / "config.json").exists()
    greedy = "--temperature=0", "--max-new-tokens=8", "--device=cpu"
    texts = [on_ranks(backend, 1, command, "generate", each.path, *greedy) for each in (ours, theirs)]
    assert texts[0] == texts[1]


@pytest.mark.parametrize("background", [True, False])
def test_a_crash_or_damage_loses_nothing(on_ranks, first_backend, tmp_path, config, background):
    run, config = tmp_path / "run", config.with_values({"train.checkpoint.background": background})
    on_ranks(first_backend, 1, train, config, 1)
    on_ranks(first_backend, 1, crash_after, config, 4)  # in the evaluation, so the best is ahead of the newest
    assert on_ranks(first_backend, 1, warned, config, 2) == (2, "") and kept(run)["step"] == 3
    (shard,) = (run / "best").glob("shard-*")
    shard.write_bytes((content := shard.read_bytes())[:-1] + bytes([content[-1] ^ 1]))
    step, text = on_ranks(first_backend, 1, warned, config)
    assert step == 3 and "damaged checkpoint best" in text and kept(run) == lowest(run)


def test_a_loss_on_other_data_is_no_rival(on_ranks, first_backend, tmp_path, config):
    on_ranks(first_backend, 1, train, config, 3)
    before = kept(run := tmp_path / "run")
    (tmp_path / "held.txt").write_text("0123456789" * 5)
    _, text = on_ranks(first_backend, 1, warned, config, 4)
    assert "best-step-00000003" in text and Checkpoint(run / "best-step-00000003").extra["step"] == before["step"]
    assert kept(run)["step"] == 4 and kept(run)["eval_loss"] > before["eval_loss"]


def test_what_is_in_the_way_is_kept_or_named(on_ranks, first_backend, tmp_path, config):
    on_ranks(first_backend, 1, train, config.with_values({"train.checkpoint.keep_best": False}), 1)
    run = tmp_path / "run"
    (run / "best").mkdir()
    (run / "best" / "config.json").write_text("{}")
    with pytest.raises(UsageError, match="best' is not a checkpoint"):
        checked(config, 1)
    shutil.rmtree(run / "best")
    shutil.copytree(run / "step-00000001", run / "best")  # the user's own choice
    on_ranks(first_backend, 1, train, config, 2)
    assert kept(run)["step"] == 2 and Checkpoint(run / "best-step-00000001").extra["step"] == 1
    shutil.rmtree(run / "step-00000002")
    with pytest.raises(UsageError, match="a different model"):
        checked(config.with_values({"model.rope_theta": 500}), 1)
    with pytest.raises(UsageError, match="keep_best needs a held-out loss"):
        checked(config.with_values({"data.eval_path": None, "train.logging.eval_steps": 0}), 1)
