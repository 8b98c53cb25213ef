"""`hyper-parallel verify` passes the trainer's layouts, and shrinks what is too large."""

import json
import subprocess
import sys

import pytest

from hyper_parallel.cli import main
from hyper_parallel.fsdp import FSDPModule
from hyper_parallel.models.spec import get_model_spec
from hyper_parallel.trainer import load_config
from hyper_parallel.trainer.verify import MOST_PARAMETERS, Verification, record
from tests.harness.pool import ROOT, clean_environment
from tests.trainer.runs import small_config

_RECOMPUTE = "train.gradient_checkpointing.activation_checkpoint"
LAYOUTS = {
    "hybrid": (4, {"train.accelerator.dp_replicate": 2, "train.micro_batch_size": 3, _RECOMPUTE: "full"}),
    "tp cp": (4, {"train.accelerator": {"tp": 2, "cp": 2}, "model.hidden_dropout": 0.1, "train.global_batch_size": 2}),
    "pp": (2, {"train.accelerator": {"pp": 2, "pp_schedule": "zero_bubble"}, "model.tie_word_embeddings": True}),
    "pp ep": (4, {"train.accelerator": {"pp": 2, "ep": 2}, "model": {"name": "moe", "num_experts": 4}}),
    "16 bits": (2, {"train.accelerator.tp": 2, "train.mixed_precision.enabled": True, _RECOMPUTE: "selective"}),
}


def report_of(pool, verification, parallel=record):
    (reference,) = pool.shared(verification.reference.train.backend, 1).run(record, verification.reference, True)
    ranks = pool.shared(verification.parallel.train.backend, verification.ranks).run(parallel, verification.parallel)
    return verification.report(reference, ranks)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_passes(pool, backend, name, tmp_path):
    ranks, changes = LAYOUTS[name]
    config = small_config(
        tmp_path, {"train.backend": backend, "train.global_batch_size": 12 if name == "hybrid" else 4, **changes}
    )
    report = report_of(pool, Verification(config, ranks, 2))
    assert report.passed, str(report)
    assert {check.kind for check in report.checks} == {"weight", "output", "loss", "gradient", "gradient norm"}
    assert not (tmp_path / "run").exists()


def test_the_two_frameworks_agree(pool, backend, tmp_path):
    config = small_config(tmp_path, {"train.backend": backend, "train.global_batch_size": 4})
    report = report_of(pool, Verification(config, 2, 3, across_backends=True))
    assert report.passed and "torch" in report.title and "mindspore" in report.title, str(report)


def record_without_the_sum(config):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FSDPModule, "set_gradient_divide_factor", lambda *_: None)
        return record(config)


def test_a_fault_in_the_trainer_is_named(pool, backend, tmp_path):
    config = small_config(tmp_path, {"train.backend": backend, "train.global_batch_size": 4})
    report = report_of(pool, Verification(config, 2, 1), record_without_the_sum)
    assert report.departure.name == "lm_head.weight"
    assert "0.5 times the reference: 1 over the size of 'dp_shard'" in report.departure.cause


def test_a_large_run_is_shrunk_and_says_so():
    config = load_config(ROOT / "examples" / "llama3_405b.yaml", ["--model.vocab_size=128257"])
    verification = Verification(config, None, 3)
    model, sizes = verification.parallel.model, verification.parallel.train.accelerator
    assert (verification.ranks, sizes.dp_shard, sizes.tp, sizes.pp) == (8, 2, 2, 2)
    assert get_model_spec(model.name).parameter_count(model) < MOST_PARAMETERS and (
        model.num_attention_heads,
        model.kv_heads,
    ) == (128, 8)
    assert model.vocab_size % 2 == 1 and model.num_hidden_layers % 8 == 126 % 8
    said = " ".join(verification.notes)
    assert all(word in said for word in ("mesh is shrunk", "model is shrunk", "sequence is", "batch is", "bfloat16"))


@pytest.mark.slow
def test_the_command_reports_in_json_and_by_its_status(capsys):
    arguments = ["verify", "demo", "--nproc=2", "--steps=1", "--train.global_batch_size=2", "--json"]
    assert main([*arguments, "--tolerance=1e-12"]) == 1  # not even rounding is allowed
    result = json.loads(capsys.readouterr().out)
    assert not result["passed"] and result["departure"]["error"] < 1e-4 and result["departure"]["cause"]


@pytest.mark.parametrize(
    ("argument", "message"),
    [("--nproc=0", "1 to 32 ranks"), ("--steps=0", "--steps must"), ("--x=1", "x")],
)
def test_bad_input_is_named_before_ranks_start(argument, message, capsys):
    assert main(["verify", "demo", argument]) == 2
    assert message in capsys.readouterr().err


def test_a_transformers_model_is_shrunk_too(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_layer": 3, "n_head": 2, "n_embd": 128}')
    model = ["--model.name=hf", f"--model.weights_path={tmp_path}", "--model.lora.r=2", "--train.global_batch_size=2"]
    (tmp_path / "run.yaml").write_text("{}")
    command = [sys.executable, "-m", "hyper_parallel", "verify", str(tmp_path / "run.yaml"), "--steps=2", *model]
    done = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    assert done.returncode == 0 and "n_layer 2" in done.stdout and "n_embd 16" in done.stdout, done.stdout + done.stderr
