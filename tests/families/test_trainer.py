"""`model.name: hf` in every layout, against the same run in plain transformers."""

import json
import subprocess
import sys

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.errors import UsageError
from hyper_parallel.platform import memory
from hyper_parallel.trainer import Config, Trainer
from tests.families.compare import on_all_ranks, relative
from tests.families.tiny import config_of, model_of
from tests.harness.pool import clean_environment

pytestmark = pytest.mark.slow
ROUTER_LOSS = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
CHANGES = {"vocab_size": 257, "num_hidden_layers": 4}


def config_for(whole, folder, device, layout, **more):
    own = folder / str(hp.get_rank())
    whole.save_pretrained(own)
    texts = ["The quick brown fox"[: 2 + 5 * n % 17] + str(n) for n in range(60)]
    (own / "rows.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    hp.barrier()
    values = {
        "model": {"name": "hf", "weights_path": str(folder / "0")},
        "data": {"train_path": str(folder / "0" / "rows.jsonl"), "max_seq_len": 27, "packing": "whole"},
        "train": {"device": device, "max_steps": 3, "global_batch_size": 8, "micro_batch_size": 2},
        "train.optimizer": {"lr": 0.01, "eps": 1e-3},
        "train.accelerator": layout,
        "train.checkpoint.output_dir": str(folder / "run"),
    }
    return Config().with_values(values).with_values(more)


def expected_gradients(whole, trainer, step):
    """Each document alone. A router loss is that of its micro-batch."""
    import torch

    samples, size = trainer.batches.samples, trainer.config.train.global_batch_size
    chosen = samples.chosen(np.arange((step - 1) * size, step * size), trainer.config.train.seed)
    total, count, extra = 0, 0, 0
    for rows in chosen.reshape(-1, 2):
        runs = [
            torch.from_numpy(np.where(run < 0, ~run, run).astype(np.int64))
            for row in rows
            for run in samples.runs(int(row))
        ]
        outputs = [whole(run[None, :-1], use_cache=False) for run in runs]
        total += sum(
            torch.nn.functional.cross_entropy(o.logits[0], run[1:], reduction="sum") for o, run in zip(outputs, runs)
        )
        count += sum(len(run) - 1 for run in runs)
        if getattr(whole.config, "output_router_logits", False):
            balance = sys.modules[type(whole).__module__].load_balancing_loss_func
            logits = tuple(map(torch.cat, zip(*(output.router_logits for output in outputs))))
            extra += whole.router_aux_loss_coef * balance(logits, whole.num_experts, whole.num_experts_per_tok)
    loss = total / count + extra / (size // 2)
    weights = list(whole.parameters())
    grads = dict(zip(map(id, weights), torch.autograd.grad(loss, weights)))
    return loss.item(), {name: grads[id(weight)] for name, weight in whole.named_parameters(remove_duplicate=False)}


def assert_trains_alike(whole, config):
    trainer = Trainer(config, resume=False)
    for step in (1, 2, 3):
        weights = {name: memory.to_numpy(hp.full_tensor(weight)).tolist() for name, weight in trainer.named_parameters}
        for name, values in (pair for each in on_all_ranks(weights) for pair in each.items()):
            whole.get_parameter(name).data.copy_(memory.from_numpy(np.float32(values), "cpu"))
        wanted, right = expected_gradients(whole, trainer, step)
        loss, grads = trainer.gradients(trainer.batches.at(step))
        assert loss == pytest.approx(wanted, rel=1e-4)
        floor = 1e-4 * max(grad.norm() for grad in right.values())
        for (name, weight), grad in zip(trainer.named_parameters, grads, strict=True):
            assert relative(hp.full_grad(weight, grad).cpu(), right[name], floor) < 2e-3, name
        trainer.step()
    return trainer


@pytest.mark.ranks(2, backends=("torch",))
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *[("mixtral", {axis: 2}) for axis in ("dp_shard", "tp", "cp", "ep", "pp")],
        ("gemma2", {"cp": 2}),
        ("gemma2", {"pp": 2, "pp_schedule": "zbv_zero_bubble"}),
        ("gpt2", {"tp": 2}),
        ("gpt2", {"pp": 2, "pp_schedule": "interleaved"}),
    ],
    ids=str,
)
def test_packed_documents_on_one_axis(family, layout, tmp_path, device):
    changes = {"vocab_size": 257, "n_layer": 4} if family == "gpt2" else CHANGES
    whole = model_of(family, **changes, **ROUTER_LOSS if family == "mixtral" else {})
    assert assert_trains_alike(whole, config_for(whole, tmp_path, device, layout)).batches.samples.is_packed


@pytest.mark.ranks(8, backends=("torch",))
@pytest.mark.parametrize(
    "layout", [{"tp": 2, "cp": 2, "pp": 2}, {"ep": 2, "cp": 2, "tp": 2, "cp_mode": "gather"}], ids=str
)
def test_three_axes(layout, tmp_path, device):
    whole = model_of("qwen3_moe", vocab_size=257, tie_word_embeddings=True, **ROUTER_LOSS)
    recompute = {"train.gradient_checkpointing.activation_checkpoint": "full"}
    assert_trains_alike(whole, config_for(whole, tmp_path, device, layout, **recompute))


@pytest.mark.ranks(4, backends=("torch",), links=("simulated-cuda",))
def test_on_an_accelerator(tmp_path, device):
    whole = model_of("mixtral", vocab_size=257, **ROUTER_LOSS)
    for layout in {"tp": 2, "pp": 2}, {"cp": 2, "ep": 2}:
        assert_trains_alike(whole, config_for(whole, tmp_path, device, layout))


@pytest.mark.ranks(2, backends=("torch",))
def test_a_hybrid_takes_a_pipeline_but_no_packing_and_no_cut(tmp_path, device):
    whole = model_of("qwen3_next", vocab_size=257)
    with pytest.raises(UsageError, match=r"in a recurrent layer\. Set data\.packing to none"):
        Trainer(config_for(whole, tmp_path, device, {"pp": 2}))
    with pytest.raises(UsageError, match="is a recurrent layer"):
        Trainer(config_for(whole, tmp_path, device, {"cp": 2}))
    assert_trains_alike(whole, config_for(whole, tmp_path, device, {"pp": 2}, **{"data.packing": "none"}))


@pytest.mark.ranks(2, backends=("torch",))
@pytest.mark.parametrize("lora", [0, 2])
def test_a_run_goes_on_in_another_layout(lora, tmp_path, device):
    whole = model_of("phi3", vocab_size=257, tie_word_embeddings=True)
    more = {"model.lora.r": lora, "train.max_steps": 4, "train.logging.log_steps": 1, "data.eval_ratio": 0.2}
    rows = []
    for step, axis in enumerate(("pp", "tp", "cp", "dp_shard"), 1):
        rows += Trainer(config_for(whole, tmp_path, device, {axis: 2}, **more)).run(step)
    more["train.checkpoint.output_dir"] = str(tmp_path / "unbroken")
    unbroken = Trainer(config_for(whole, tmp_path, device, {"pp": 2}, **more)).run()
    assert [row["loss"] for row in rows] == pytest.approx([row["loss"] for row in unbroken], rel=1e-4)
    assert rows[-1]["eval_loss"] == pytest.approx(unbroken[-1]["eval_loss"], rel=1e-4)


def test_verify_certifies_a_folder_of_any_size(tmp_path):
    sizes = {"vocab_size": 150_000, "hidden_size": 2048, "num_hidden_layers": 28, "intermediate_size": 6144}
    config_of("qwen3", **sizes, num_attention_heads=16, num_key_value_heads=8, head_dim=128).save_pretrained(tmp_path)
    command = [sys.executable, "-m", "hyper_parallel", "verify", str(tmp_path), "--steps=2"]
    done = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    verdicts = dict(line.split()[:2] for line in done.stdout.splitlines()[-7:-2])
    assert done.returncode == 0 and "shrunk from 2,0" in done.stdout, done.stdout + done.stderr
    assert verdicts == {**dict.fromkeys(("dp_shard", "tp", "cp", "pp"), "agrees"), "ep": "refused"}
