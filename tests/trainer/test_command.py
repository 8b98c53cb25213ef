import os
import pty
import runpy
import subprocess
import sys

import pytest

from hyper_parallel.cli import main
from hyper_parallel.trainer.metrics import read_metrics
from tests.harness.pool import ROOT, clean_environment
from tests.trainer.runs import assert_same_curves, small_config, train_plainly


def run(command, folder):
    done = subprocess.run(command, cwd=folder, env=clean_environment(), capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.yaml", "'absent.yaml' does not exist"),
        (".", "cannot be read"),
        ("demo --train.max_stpes=3", "Did you mean 'train.max_steps'?"),
        ("demo --train.seed", "is not an override"),
        ("demo stray", "is not an override"),
        ("demo --train.accelerator.dp_shard=4", "needs 4 ranks, but the run has 2"),
        ("demo --train.accelerator.dp_replicate=3", "needs a multiple of 3 ranks"),
        ("demo --model.vocab_size=1000000000000 --train.device=cpu", "cannot fit: by the plan, 2 ranks together need"),
        ("demo --train.global_batch_size=16000000 --train.device=cpu", "cannot fit: by the plan"),
        ("demo --max-restarts=-1", "--max-restarts must be"),
        ("demo --train.checkpoint.save_minutes=-1", "save_minutes should be greater"),
        ("demo --train.accelerator.pp=2 --model.num_hidden_layers=1", "Every stage needs a layer"),
        ("demo --train.accelerator.pp=2 --train.accelerator.pp_schedule=interleaved", "makes 4 stages"),
        ("demo --train.accelerator.pp=2 --train.accelerator.pp_stages_per_rank=2", "Use interleaved"),
        ("demo --train.accelerator.tp=3 --nproc=3", "Use a tp of 1, 2 or 4"),
        ("demo --train.accelerator.tp=2 --model.intermediate_size=1", "too small to split"),
        ("demo --train.accelerator.tp=2 --data.max_seq_len=1", "too short to cut among cp 1 x tp 2"),
        ("demo --train.accelerator.cp=3 --train.accelerator.cp_mode=ulysses --nproc=3", "Use cp_mode ring"),
        ("demo --train.accelerator.ep=2", "a llama model has none"),
        ("demo --model.name=moe --train.accelerator.ep=4", "borrows its ranks from dp_shard 2"),
        ("demo --model.name=moe --model.num_experts=3 --train.accelerator.ep=2", "Use an ep of 1 or 3"),
        ("demo --data.train_path=absent.txt", "'absent.txt' does not exist"),
        ("demo --data.train_path=blank.txt", "'blank.txt' is empty"),
        ("demo --data.train_path=latin.txt", "not valid UTF-8 at line 2"),
        ("demo --model.vocab_size=50", "vocab_size is 50"),
        ("demo --model.num_experts=3", "means nothing to a llama"),
        ("demo --train.checkpoint.output_dir=blank.txt/run", "not a writable folder"),
        ("demo --nproc=0", "--nproc must be"),
        ("demo --stop-after=0", "--stop-after must be"),
    ],
)
def test_bad_input_gets_one_line_before_any_rank_starts(tmp_path, monkeypatch, capfd, arguments, message):
    (tmp_path / "blank.txt").write_text(" \n")
    (tmp_path / "latin.txt").write_bytes("a\nné b".encode("latin-1"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hyper_parallel.cli.train.launch", lambda *_: pytest.fail("ranks were started"))
    assert main(["train", "--nproc=2", *arguments.split()]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "runs").exists()


def test_checking_a_config_loads_no_framework(tmp_path):
    script = (
        "import sys; from hyper_parallel.cli import main; main(['train', 'demo', '--data.train_path=absent']); "
        "print({'torch', 'mindspore', 'transformers'} & set(sys.modules))"
    )
    assert run([sys.executable, "-c", script], tmp_path).strip() == "set()"


def test_torchrun_with_one_rank_follows_the_unwrapped_model(pool, tmp_path, backend):
    config = small_config(tmp_path, {"train.backend": backend, "train.accelerator.dp_shard": 1, "train.max_steps": 4})
    (tmp_path / "run.yaml").write_text(config.model_dump_json())
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    output = run([*torchrun, "--nproc_per_node=1", ROOT / "scripts" / "train_lm.py", "run.yaml"], tmp_path)
    assert "step 4/4  loss " in output and "\x1b" not in output
    assert_same_curves(read_metrics(tmp_path / "run"), pool.shared(backend, 1).run(train_plainly, config)[0])


def test_the_demo_agrees_across_backends(tmp_path):
    output = run([sys.executable, ROOT / "scripts" / "demo.py", "--train.max_steps=10"], tmp_path)
    assert "The curves agree:" in output and "torch, 2 x cpu" in output and "mindspore, 2 x cpu" in output
    assert "mindspore</text>" in next(tmp_path.glob("runs/*/loss_curves.svg")).read_text()


def test_the_demo_fails_when_it_should():
    verdict = runpy.run_path(str(ROOT / "scripts" / "demo.py"))["verdict"]
    falling, near, flat = ([{"loss": 5.0}, {"loss": last}] for last in (3.0, 3.001, 5.0))
    assert [verdict(*pair)[0] for pair in [(falling, falling), (falling, near), (flat, flat)]] == [True, False, False]


def test_a_terminal_gets_a_bar(tmp_path):
    ours, theirs = pty.openpty()
    script = (
        "from hyper_parallel.trainer.metrics import show_progress\n"
        "with show_progress(0, 4) as show: show(dict(step=3, loss=1.5, grad_norm=1, lr=1, tokens_per_s=1))"
    )
    subprocess.run([sys.executable, "-c", script], stdout=theirs, env=clean_environment(TERM="xterm"), check=True)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)
    assert "\x1b[" in shown and "3/4" in shown and "1.5000" in shown
