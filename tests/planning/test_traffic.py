"""The planned bytes and parameters are those of real runs."""

import json
import os
import random
import subprocess
import sys

import pytest

from hyper_parallel.cli import main
from hyper_parallel.errors import UsageError
from hyper_parallel.models.spec import get_model_spec
from hyper_parallel.planner.traffic import bytes_sent
from hyper_parallel.trainer import Trainer
from hyper_parallel.trainer.checks import fit_to_ranks
from hyper_parallel.trainer.memory.share import Share
from hyper_parallel.trainer.metrics import count_parameters as count_held
from tests.trainer.runs import TEXT, small_config, train


def drawn(rng, base, ranks):
    """A possible config with uneven sizes, and any of the options that change what is sent."""
    while True:
        sizes = dict.fromkeys(("dp_replicate", "dp_shard", "tp", "cp", "pp"), 1)
        for factor in {2: [2], 3: [3], 4: [2, 2]}[ranks]:
            sizes[rng.choice(list(sizes))] *= factor
        flags = ["tie_word_embeddings", "qkv_bias", "o_bias", "qk_norm"]
        if is_moe := rng.random() < 0.3:
            model = {"name": "moe", "num_experts": 6, "shared_expert_intermediate_size": rng.choice([0, 7])}
            sizes["ep"] = rng.choice([1, sizes["dp_shard"], 2])
        else:
            model, flags = {}, [*flags, "mlp_bias"]
        model |= {flag: rng.random() < 0.3 for flag in flags}
        model |= {"num_attention_heads": 12, "num_key_value_heads": rng.choice([1, 2, 3, 12]), "head_dim": 2}
        model |= {"num_hidden_layers": rng.choice([2, 4 if is_moe else 5]), "vocab_size": 257}
        options = {
            key: rng.random() < 0.6
            for key in ("sequence_parallel", "reshard_after_forward", "reduce_every_micro_batch")
        }
        options |= {"cp_mode": rng.choice(["ring", "ulysses", "gather"])}
        options |= {"pp_schedule": rng.choice(["gpipe", "1f1b", "interleaved", "zero_bubble"])}
        precision = {
            "param_dtype": "float16",
            "reduce_dtype": rng.choice(["float16", "float32"]),
            "initial_loss_scale": 1,
        }
        changes = {
            "model": model,
            "data.max_seq_len": rng.choice([11, 12]),
            "train.accelerator": sizes | options,
            "train.global_batch_size": 2 * sizes["dp_shard"] * sizes["dp_replicate"] * rng.choice([1, 2]),
            "train.mixed_precision": {"enabled": rng.random() < 0.3, **precision},
            "train.gradient_checkpointing.activation_checkpoint": rng.choice(["off", "full", "selective"]),
        }
        try:
            return fit_to_ranks(base.with_values(changes), ranks)
        except UsageError:
            continue


def second_step(config):
    trainer = Trainer(config, resume=False)
    trainer.step()
    trainer.meshes.forget_traffic()
    trainer.step()
    sent = trainer.meshes.bytes_sent()
    counts = count_held((p for _, p in trainer.named_parameters), trainer.meshes.everyone)
    return sent, counts["parameters"]


DRAWS = {"torch": 12, "mindspore": 2}


@pytest.mark.parametrize(("ranks", "link"), [(2, "default"), (3, "gloo"), (4, "default")])
def test_the_bytes_on_every_axis_are_exact(pool, backend, ranks, link, tmp_path):
    rng, base = random.Random(f"{backend}{ranks}"), small_config(tmp_path)
    (tmp_path / "corpus.txt").write_text(TEXT * 50, encoding="utf-8")  # far from its end, whose padding is not routed
    for _ in range(DRAWS[backend]):
        config = drawn(rng, base, ranks)
        sent, parameters = pool.shared(backend, ranks, link).run(second_step, config)[0]
        planned = bytes_sent(Share(config, "shm" if link == "default" else link))
        assert planned.pop("ep") == pytest.approx(sent.pop("ep"), rel=0.35)  # the router decides
        assert (planned, get_model_spec(config.model.name).parameter_count(config.model)) == (sent, parameters), (
            config.model_dump(exclude_unset=True)
        )


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("backend", ["torch"])
def test_on_a_device_they_are_exact_but_for_padding(pool, backend, ranks, tmp_path):
    rng, base = random.Random(ranks), small_config(tmp_path, {"train.device": "npu"})
    (tmp_path / "corpus.txt").write_text(TEXT * 50, encoding="utf-8")
    for _ in range(6 - ranks):
        config = drawn(rng, base, ranks)
        sent, _ = pool.shared(backend, ranks, "simulated").run(second_step, config)[0]
        planned = bytes_sent(Share(config, "hccl"))
        assert planned.pop("ep") == pytest.approx(sent.pop("ep"), rel=0.35)
        assert planned.pop("dp_shard") == pytest.approx(sent.pop("dp_shard"), rel=0.01), config.train.accelerator
        assert planned == sent, config.model_dump(exclude_unset=True)


@pytest.mark.parametrize("backend", ["torch"])
def test_muons_bytes_are_near(pool, backend, tmp_path):
    base = small_config(tmp_path, {"train.optimizer.name": "muon", "model.num_hidden_layers": 4})
    base = base.with_values({"train.global_batch_size": 4, "train.micro_batch_size": 1})
    (tmp_path / "corpus.txt").write_text(TEXT * 50, encoding="utf-8")
    for model, layout in ({}, {"tp": 2}), ({}, {"dp_replicate": 2}), ({"name": "moe", "num_experts": 4}, {}):
        config = fit_to_ranks(base.with_values({"model": model, "train.accelerator": layout}), 4)
        sent, _ = pool.shared(backend, 4).run(second_step, config)[0]
        others = bytes_sent(Share(config.with_values({"train.optimizer.name": "adamw"}), "shm"))
        for axis, planned in bytes_sent(Share(config, "shm")).items():
            assert planned - others[axis] == pytest.approx(sent[axis] - others[axis], rel=0.15), (layout, axis)


def test_a_command_whose_reader_has_left_ends_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "hyper_parallel", "plan", "demo", "--world-size=2"]
    with os.fdopen(writing, "w") as output:
        ended = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, check=False)
    assert (ended.returncode, ended.stderr) == (141, b"")


def test_the_command_gives_the_bytes_of_run_json(pool, backend, tmp_path, capsys):
    config = small_config(tmp_path, {"train.max_steps": 2, "train.accelerator.tp": 2})
    (tmp_path / "corpus.txt").write_text(TEXT * 50, encoding="utf-8")  # so that every token has a label
    (tmp_path / "run.yaml").write_text(config.model_dump_json(exclude_unset=True))
    pool.shared(backend, 4).run(train, config)
    assert main(["plan", str(tmp_path / "run.yaml"), "--world-size=4", "--json"]) == 0
    planned, run = json.loads(capsys.readouterr().out), json.loads((tmp_path / "run" / "run.json").read_text())
    assert (planned["bytes_sent"], planned["parameters"]) == (run["bytes_sent"], run["parameters"])
