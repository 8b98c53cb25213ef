"""No signal, crash or closed pipe costs a run more than the steps since its last checkpoint."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc
import warnings

import pytest

from benchmarks import restarts
from hyper_parallel import get_rank
from hyper_parallel.checkpoint import Checkpoint, DamagedCheckpointError
from hyper_parallel.cli import main
from hyper_parallel.runtime.launcher import launch
from hyper_parallel.runtime.restarts import with_restarts
from hyper_parallel.trainer import Config, Trainer
from hyper_parallel.trainer.interruptions import RUNNING, Interruptions
from hyper_parallel.trainer.metrics import MetricsProcessor
from hyper_parallel.trainer.run_files import check_files_are_ours, read_metrics
from tests.harness.pool import clean_environment
from tests.trainer.runs import TEXT, refusal, small_config, train
from tests.trainer.test_best import crash_after
from tests.trainer.test_resume import ROW, SIX, curve, saved_steps


def refusal_to_start(config):
    with warnings.catch_warnings(), pytest.raises(DamagedCheckpointError) as caught:
        warnings.simplefilter("ignore")
        train(config)
    return str(caught.value)


def test_unreadable_checkpoints_are_refused_and_nothing_is_changed(on_all_ranks, tmp_path, backend):
    config, run = small_config(tmp_path, SIX | {"train.checkpoint.save_steps": 1}), tmp_path / "run"
    on_all_ranks(backend, 2, train, config, 2)
    for shard in run.glob("step-*/shard-*-00001.safetensors"):
        shard.rename(shard.with_suffix(".away"))
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    (message,) = set(on_all_ranks(backend, 2, refusal_to_start, config))
    assert "none can be read" in message and "step-00000002" in message and "is missing" in message
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def refusal_after_a_crash(config, step):
    crash_after(config, step)
    for folder in config.train.checkpoint.folder.glob("step-*"):
        shutil.rmtree(folder)
    return refusal(config)


@pytest.mark.parametrize("backend", ["torch"])
@pytest.mark.parametrize("background, step", [(False, 3), (True, 5)])
def test_a_crashed_run_whose_first_checkpoints_are_gone_is_refused(on_ranks, tmp_path, backend, background, step):
    config = small_config(tmp_path, SIX | {"train.checkpoint": {"save_steps": 2, "background": background}})
    assert "had saved, but its checkpoints are gone" in on_ranks(backend, 1, refusal_after_a_crash, config, step)


def signal_in_evaluation(config, step, number):
    """Returns the signal that stopped the run, and the held-out batches that it had begun at that step."""
    trainer, begun = Trainer(config), []
    signal.signal(number, signal.SIG_DFL)  # the tests may run under nohup

    def signal_one_rank(module, *_):
        if trainer.steps_done == step:
            begun.append(step)
            if get_rank() == 1:
                signal.raise_signal(number)

    trainer.parts[0].model.layers[0].mlp.register_forward_hook(signal_one_rank)
    trainer.run()
    assert trainer.terminated and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
    return trainer.stopped_by, len(begun)


def test_a_signal_cuts_an_evaluation_short_and_the_next_run_makes_up_for_it(on_all_ranks, tmp_path, backend):
    (tmp_path / "held.txt").write_text(TEXT, encoding="utf-8")
    changes = {"data.eval_path": str(tmp_path / "held.txt"), "train.logging.eval_steps": 2}
    config = small_config(tmp_path, SIX | changes | {"train.global_batch_size": 4, "train.checkpoint.keep_best": True})
    run, straight = tmp_path / "run", tmp_path / "straight"
    on_all_ranks(backend, 2, train, config.with_values({"train.checkpoint.output_dir": str(straight)}))
    for step, number in (2, signal.SIGTERM), (4, signal.SIGUSR1), (6, signal.SIGHUP):
        assert on_all_ranks(backend, 2, signal_in_evaluation, config, step, number) == [(number, 1)] * 2
        assert saved_steps(run)[-1] == step and curve(run)[-1]["eval_pending"]
    for (row,) in on_all_ranks(backend, 2, train, config):
        assert row["step"] == 6 and "eval_loss" in row
    assert curve(run) == curve(straight)
    assert Checkpoint(run / "best").extra["eval_loss"] == Checkpoint(straight / "best").extra["eval_loss"]
    assert json.loads((run / "run.json").read_text())["lost"] == {"interruptions": 0, "steps": 0, "seconds": 0}


def train_with_a_fast_clock(config, step):
    """Only rank 1's clock jumps, by an hour."""
    trainer, clock = Trainer(config), time.monotonic
    with pytest.MonkeyPatch.context() as patch:
        fast = type(
            "time", (), {"monotonic": lambda: clock() + 3600 * (get_rank() == 1 and trainer.steps_done >= step)}
        )
        patch.setattr("hyper_parallel.trainer.checkpointer.time", fast)
        trainer.run()


def test_a_save_falls_due_on_all_ranks_by_the_clock_of_any(on_all_ranks, tmp_path, backend):
    config = small_config(tmp_path, SIX | {"train.checkpoint": {"save_minutes": 30, "keep_last": 0}})
    on_all_ranks(backend, 2, train_with_a_fast_clock, config, 3)
    assert saved_steps(tmp_path / "run") == [3, 6]


def test_lost_steps_add_up_though_they_were_never_logged(on_ranks, first_backend, tmp_path):
    changes = {"train.checkpoint": {"save_steps": 3, "background": False}, "train.logging.log_steps": 100}
    config, run = small_config(tmp_path, changes), tmp_path / "run"
    for step in 2, 5:
        on_ranks(first_backend, 1, crash_after, config, step)
    on_ranks(first_backend, 1, train, config, 6)
    on_ranks(first_backend, 1, crash_after, config, 7)
    on_ranks(first_backend, 1, train, config)
    lost = json.loads((run / "run.json").read_text())["lost"]
    assert (lost["interruptions"], lost["steps"]) == (3, 2 + 2 + 1) and not (run / RUNNING).exists()


def test_lost_time_runs_from_the_step_that_was_saved(tmp_path):
    """This is version 1 of the file. One that is not ours is left alone."""
    path, times = tmp_path / RUNNING, {"0": time.time() - 9000, "10": time.time() - 5000, "20": time.time() - 1000}
    before = {"interruptions": 1, "steps": 1, "seconds": 2000}
    path.write_text(json.dumps({"version": 1, "lost": before, "step": 23, "times": times}))
    total = Interruptions(tmp_path, tmp_path / "run.json", 10).total
    assert (total.interruptions, total.steps, total.seconds // 1000) == (2, 14, 7)
    path.write_text("mine")
    (other := Interruptions(tmp_path, tmp_path / "run.json", 10)).note(11)
    other.end_in_order()
    assert path.read_text() == "mine" and not other.total.interruptions


@pytest.mark.ranks(1, backends=("torch",))
def test_rows_are_not_held_while_a_run_starts_or_trains(tmp_path):
    config = Config().with_values({"train.checkpoint.output_dir": str(tmp_path)})
    row = ROW | {"tokens": 1, "flops": 1, "grad_norm": float("inf"), "expert_load": ["x" * 20_000]}
    tracemalloc.start()
    try:
        for first in 1, 301:
            check_files_are_ours(tmp_path)
            with MetricsProcessor(config, first - 1, True, None, keeps_rows=True) as record:
                for step in range(first, first + 300):
                    record.count(row, 0)
                    record.log(json.loads(json.dumps(row | {"step": step})), durably=False)
                peak = tracemalloc.get_traced_memory()[1]
                rows = record.rows() if first > 1 else None
    finally:
        tracemalloc.stop()
    assert peak < 3e6 and [(r["step"], r["grad_norm"]) for r in rows] == [(n, float("inf")) for n in range(301, 601)]


def test_the_command_outlives_its_reader_and_saves_on_sigusr1(first_backend, tmp_path):
    config = small_config(tmp_path, {"train.max_steps": 10**6, "train.backend": first_backend})
    (tmp_path / "run.yaml").write_text(config.model_dump_json())
    command = [sys.executable, "-m", "hyper_parallel", "train", "run.yaml", "--max-restarts=1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, env=clean_environment(), **pipes) as job:
        try:
            restarts.read_until(job, "step")
            job.stdout.close()
            wanted = len(read_metrics(tmp_path / "run")) + 5
            while len(read_metrics(tmp_path / "run")) < wanted and job.poll() is None:
                time.sleep(0.02)
        finally:
            job.send_signal(signal.SIGUSR1)
        assert job.stderr.read() == "Rank 0 got SIGUSR1, and will save if all ranks finish this step.\n"
        assert job.wait() == 128 + signal.SIGUSR1
    assert saved_steps(tmp_path / "run")[-1] == len(curve(tmp_path / "run")) >= wanted


def test_killed_ranks_are_restarted_on_the_same_curve(on_ranks, first_backend, tmp_path):
    small = "--model.hidden_size=16", "--model.intermediate_size=16", "--data.max_seq_len=8"
    outcome = restarts.run_with_kills(run := tmp_path / "run", 2, 2, 0, *small, f"--train.backend={first_backend}")
    summary = json.loads((run / "run.json").read_text())
    unbroken = Config.model_validate(summary["config"]).with_values({"train.checkpoint.output_dir": str(tmp_path)})
    on_ranks(first_backend, 2, train, unbroken, outcome.steps)
    assert sorted(outcome.victims) == [0, 1] and restarts.differences(run, tmp_path) == (0, 0, 0)
    assert summary["lost"]["interruptions"] == 2 and summary["lost"]["seconds"] > 0


TELL_THE_LAUNCHER = "signal.signal(signal.{0}, lambda *_: {1}); os.kill(os.getppid(), signal.{0}); time.sleep(60)"


@pytest.mark.parametrize(
    ("end", "status", "tries", "words"),
    [
        ("sys.exit(1)", 1, 3, "giving up, since --max-restarts is 2"),
        ("os.kill(os.getpid(), 9) if len(open(sys.argv[1]).read()) < 2 else 0", 0, 2, "restart 1 of 2"),
        ("sys.exit(2)", 2, 1, "status 2"),  # as a bad config or a diverged loss does
        (TELL_THE_LAUNCHER.format("SIGUSR1", "sys.exit(1)"), 1, 1, "status 1"),
        (TELL_THE_LAUNCHER.format("SIGHUP", "None"), 129, 1, "killed 0.1 s after SIGHUP. Nothing was saved"),
        (TELL_THE_LAUNCHER.format("SIGTERM", "None"), 143, 1, "killed 0.1 s after SIGTERM. Nothing was saved"),
    ],
    ids=["always", "once", "usage", "after-a-signal", "SIGHUP", "SIGTERM"],
)
def test_what_is_tried_again(tmp_path, monkeypatch, capfd, end, status, tries, words):
    monkeypatch.setenv("HYPER_PARALLEL_GRACE", "0.1")
    script = f"import os, signal, sys, time\nwith open(sys.argv[1], 'a') as file: file.write('.')\n{end}"
    command, before = [sys.executable, "-S", "-c", script, str(tmp_path / "tries")], signal.getsignal(signal.SIGHUP)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    try:
        assert with_restarts(lambda: launch(command, 1), 2) == status
    finally:
        signal.signal(signal.SIGHUP, before)
    assert os.path.getsize(tmp_path / "tries") == tries and words in capfd.readouterr().err


def test_restarts_are_left_to_a_launcher_that_has_started_the_ranks(monkeypatch, capfd):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    assert main(["train", "demo", "--max-restarts=1"]) == 2
    said = capfd.readouterr().err
    assert "torchrun's own" in said and "joining 127.0.0.1:1 as rank 0 of 2, since RANK" in said
