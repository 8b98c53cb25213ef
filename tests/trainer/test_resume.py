import json
import os
import shutil
import signal
import subprocess
import sys
import warnings

import numpy as np
import pytest

from hyper_parallel import get_rank
from hyper_parallel.checkpoint import Checkpoint, CheckpointError
from hyper_parallel.cli import main
from hyper_parallel.errors import UsageError
from hyper_parallel.trainer import Trainer
from hyper_parallel.trainer.run_files import TIMINGS, RunFiles, check_files_are_ours, claim, read_metrics
from tests.harness.pool import clean_environment
from tests.trainer.runs import assert_same_curves, refusal, small_config, train

SIX = {"train.max_steps": 6, "train.micro_batch_size": None}
ROW = {"step": 1, "loss": 1.0, "grad_norm": 1.0, "lr": 1.0, "tokens_per_s": 1.0}


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-????????"))


def curve(folder):
    return [{key: value for key, value in row.items() if key not in TIMINGS} for row in read_metrics(folder)]


def train_with_warnings(config, stop_after=None):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rows = train(config, stop_after)
    return [row["step"] for row in rows], " ".join(str(w.message) for w in caught if w.category is UserWarning)


@pytest.mark.parametrize(
    "changes",
    [
        {"model.hidden_dropout": 0.2},
        {"model.tie_word_embeddings": True, "train.accelerator.pp": 2, "train.micro_batch_size": 6},
        {"train.mixed_precision": {"enabled": True, "param_dtype": "float16", "initial_loss_scale": 2**20}},
    ],
    ids=["dropout", "pipeline", "float16"],
)
def test_a_resumed_run_has_the_same_bits(on_ranks, tmp_path, backend, changes):
    config, folders = small_config(tmp_path, SIX | changes), (tmp_path / "run", tmp_path / "straight")
    on_ranks(backend, 2, train, config.with_values({"train.checkpoint.output_dir": str(folders[1])}))
    assert on_ranks(backend, 2, train_with_warnings, config, 3) == ([1, 2, 3], "")
    assert on_ranks(backend, 2, train_with_warnings, config) == ([4, 5, 6], "")
    assert curve(folders[0]) == curve(folders[1]) and not curve(folders[0])[-1].get("skipped")
    resumed, straight = (Checkpoint(folder / "step-00000006") for folder in folders)
    for name in straight.shapes:
        np.testing.assert_array_equal(resumed.tensor(name), straight.tensor(name), err_msg=name)


def test_a_run_moves_between_pipeline_sizes(on_ranks, plainly, tmp_path, backend):
    config = small_config(tmp_path, SIX | {"model": {"num_hidden_layers": 3, "tie_word_embeddings": True}})
    for ranks, pp, stop_after in (2, 2, 2), (3, 3, 3), (2, 1, 4), (2, 2, 6):
        layout = {"train.accelerator.pp": pp, "train.micro_batch_size": 6}
        on_ranks(backend, ranks, train, config.with_values(layout), stop_after)
    assert_same_curves(read_metrics(tmp_path / "run"), plainly(config))


def test_a_run_moves_between_frameworks_and_layouts_and_back(on_ranks, plainly, tmp_path, pytestconfig):
    backends = pytestconfig.getoption("backend") or ["torch", "mindspore"]
    config = small_config(tmp_path, SIX | {"model": {"tie_word_embeddings": True, "hidden_dropout": 0.1}})
    for backend, ranks, tp, stop_after in (backends[0], 2, 2, 2), (backends[-1], 3, 1, 4), (backends[0], 2, 2, 6):
        on_ranks(backend, ranks, train, config.with_values({"train.accelerator.tp": tp}), stop_after)
    assert_same_curves(read_metrics(tmp_path / "run"), plainly(config))
    sent = json.loads((tmp_path / "run" / "run.json").read_text())["bytes_sent"]
    assert [axis for axis in sent if sent[axis]] == ["tp"]


def test_it_keeps_the_last_few_and_all_that_is_not_its_own(on_ranks, tmp_path, backend):
    config, run = (
        small_config(tmp_path, SIX | {"train.checkpoint": {"save_steps": 1, "keep_last": 2}}),
        tmp_path / "run",
    )
    on_ranks(backend, 2, train, config, 2)
    shutil.copytree(run / "step-00000001", run / "step-00000001-best")
    (run / "step-00000000").mkdir()
    theirs = [run / "notes.txt", run / "step-00000000" / "manifest.json", run / "step-00000002" / "notes.txt"]
    for path in theirs:
        path.write_text("{}")
    on_ranks(backend, 2, train, config)
    assert saved_steps(run) == [0, 2, 5, 6] and os.listdir(run / "step-00000002") == ["notes.txt"]
    assert all(path.read_text() == "{}" for path in theirs)
    Checkpoint(run / "step-00000001-best").verify()

    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert on_ranks(backend, 2, train, config) == []
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_it_passes_over_damage_and_logs_each_step_once(on_ranks, tmp_path, backend):
    config, run = small_config(tmp_path, SIX | {"train.checkpoint.save_steps": 2}), tmp_path / "run"
    on_ranks(backend, 2, train, config)
    expected = curve(run)
    (run / "step-00000006" / "manifest.json").unlink()
    shard = max((run / "step-00000004").glob("shard-*"))
    shard.write_bytes((content := shard.read_bytes())[:-1] + bytes([content[-1] ^ 1]))
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    steps, warned = on_ranks(backend, 2, train_with_warnings, config)
    assert steps == [3, 4, 5, 6] and "step-00000006" in warned and shard.name in warned
    assert curve(run) == expected and len((run / "metrics.jsonl").read_text().splitlines()) == 6
    Checkpoint(run / "step-00000004").verify()


def test_a_different_model_is_refused_before_any_rank_starts(on_ranks, first_backend, tmp_path, capfd):
    config = small_config(tmp_path, SIX)
    on_ranks(first_backend, 1, train, config, 1)
    other = config.with_values({"model.rope_theta": 500})  # every shape is the same
    assert "rope_theta is 10000.0 there but 500.0 here" in on_ranks(first_backend, 1, refusal, other)
    (tmp_path / "other.yaml").write_text(other.model_dump_json())
    assert main(["train", str(tmp_path / "other.yaml"), "--nproc=2"]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert "a different model" in line and len(curve(tmp_path / "run")) == 1


def test_another_batch_size_goes_on_from_the_same_sample(on_ranks, first_backend, tmp_path):
    still = SIX | {"train.optimizer.lr": 0, "train.global_batch_size": 2}  # so a loss tells which samples were read
    config = small_config(tmp_path, still)
    expected = on_ranks(first_backend, 1, train, config.with_values({"train.checkpoint.output_dir": str(tmp_path)}))
    on_ranks(first_backend, 1, train, config.with_values({"train.global_batch_size": 6}), 1)
    _, warned = on_ranks(first_backend, 1, train_with_warnings, config, 4)
    assert "train.global_batch_size from 6 to 2" in warned
    assert_same_curves(read_metrics(tmp_path / "run")[1:], expected[3:])


def train_until_signalled(config):
    trainer, handler = Trainer(config), signal.getsignal(signal.SIGTERM)

    def signal_one_rank(*_):
        if trainer.steps_done == 2 and get_rank() == 1:
            signal.raise_signal(signal.SIGTERM)

    trainer.parts[0].model.layers[0].mlp.register_forward_hook(signal_one_rank)
    trainer.run()
    return trainer.terminated, trainer.steps_done, signal.getsignal(signal.SIGTERM) == handler


def test_sigterm_on_one_rank_saves_on_all(on_all_ranks, tmp_path, backend):
    config = small_config(tmp_path, SIX | {"train.checkpoint.save_steps": 2, "train.logging.log_steps": 5})
    assert on_all_ranks(backend, 2, train_until_signalled, config) == [(True, 3, True)] * 2
    assert saved_steps(tmp_path / "run") == [2, 3] and [row["step"] for row in curve(tmp_path / "run")] == [3]


def test_the_command_saves_on_sigterm(first_backend, tmp_path):
    config = small_config(tmp_path, {"train.max_steps": 10**6, "train.backend": first_backend})
    (tmp_path / "run.yaml").write_text(config.model_dump_json())
    command = [sys.executable, "-m", "hyper_parallel", "train", "run.yaml", "--nproc=2"]
    with subprocess.Popen(command, cwd=tmp_path, env=clean_environment(), stdout=subprocess.PIPE, text=True) as job:
        try:
            next(line for line in job.stdout if line.startswith("step"))
        finally:
            job.terminate()
        assert "Stopped by SIGTERM" in job.stdout.read() and job.wait() == 143
    steps = [row["step"] for row in curve(tmp_path / "run")]
    assert steps == list(range(1, len(steps) + 1)) and saved_steps(tmp_path / "run")[-1] == len(steps)


def failed_save(config):
    with pytest.raises((CheckpointError, FileExistsError)) as caught:
        train(config)
    return str(caught.value)


def test_a_save_that_fails_stops_the_run_and_removes_nothing(on_all_ranks, tmp_path, backend):
    config = small_config(tmp_path, SIX | {"train.checkpoint": {"save_steps": 2, "keep_last": 1}})
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "step-00000004").write_text("in the way")
    assert all("step-00000004" in message for message in on_all_ranks(backend, 2, failed_save, config))
    Checkpoint(tmp_path / "run" / "step-00000002").verify()


def test_two_runs_cannot_share_a_folder(on_all_ranks, first_backend, tmp_path):
    config = small_config(tmp_path, SIX)
    on_all_ranks(first_backend, 2, get_rank)  # ranks that start now must not inherit the lock
    with claim(tmp_path / "run"):
        assert all("Another run is writing" in text for text in on_all_ranks(first_backend, 2, refusal, config))


@pytest.mark.parametrize(
    ("name", "text"), [("metrics.jsonl", '{"step": 1, "accuracy": 1}\n'), ("metrics.jsonl", "x"), ("run.json", "{}")]
)
def test_another_program_s_files_are_not_replaced(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match="was not written by the trainer"):
        check_files_are_ours(tmp_path)


@pytest.mark.parametrize("torn", ["{", '{"step": 3, "loss', "\0\0\0", '{"st\0\0'])
def test_rewinding_drops_only_later_rows_and_a_torn_one(tmp_path, torn):
    lines = [json.dumps(ROW), "# changed the data here", json.dumps(ROW | {"step": 2}), torn]
    (tmp_path / "metrics.jsonl").write_text("\n".join(lines))
    check_files_are_ours(tmp_path)
    RunFiles(tmp_path).rewind(1)
    assert (tmp_path / "metrics.jsonl").read_text().splitlines() == lines[:2]


def test_an_idle_key_and_an_odd_folder_are_warned_of_once(on_all_ranks, first_backend, tmp_path):
    (folder := tmp_path / "$SCRATCH" / "run").mkdir(parents=True)
    changes = {"train.mixed_precision.param_dtype": "bfloat16", "train.checkpoint.output_dir": str(folder)}
    (_, first), (_, second) = on_all_ranks(first_backend, 2, train_with_warnings, small_config(tmp_path, changes), 1)
    assert first.count("param_dtype has no effect") == first.count("that very name") == 1 and not second
    assert saved_steps(folder) == [1]
