"""Checkpoints of what is trained, and the adapters that go to PEFT and come from it."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import models
from hyper_parallel.checkpoint import Checkpoint, CheckpointMismatchError
from hyper_parallel.checkpoint.base import fingerprint
from hyper_parallel.checkpoint.boxes import Box
from hyper_parallel.cli import main
from hyper_parallel.core.params import load_value
from hyper_parallel.platform import autograd, memory, modules
from hyper_parallel.platform.common.walk import named_parameters
from hyper_parallel.trainer import Config, Trainer, load_config
from hyper_parallel.trainer.checks import checked
from hyper_parallel.trainer.export import TrainedModel, export_run, find_checkpoint
from hyper_parallel.trainer.memory.estimate import memory_of
from hyper_parallel.trainer.memory.share import Share
from tests.families.compare import mesh_of
from tests.huggingface.support import IDS, edit_json, our_logits, reference_logits
from tests.lora.support import assert_near, peft_logits
from tests.trainer.runs import SMALL, TEXT, assert_same_curves, command, refusal, train

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(tie_word_embeddings|save_embedding_layers|_pattern keys|AutoTokenizer|fan_in_fan_out)"
)
on_torch = pytest.mark.parametrize(["backend"], [["torch"]])


def tuning(folder, weights, **changes):
    (folder / "corpus.txt").write_text(TEXT, encoding="utf-8")
    values = {key: value for key, value in SMALL.items() if not key.startswith("model.")}
    values |= {"data.train_path": str(folder / "corpus.txt"), "train.checkpoint.output_dir": str(folder / "run")}
    values |= {"model.weights_path": str(weights), "train.max_steps": 3, "train.global_batch_size": 4}
    return Config().with_values(values | {"train.logging.log_steps": 1, "train.optimizer.eps": 1e-4} | changes)


def trained_logits(config, stop_after=None):
    rows = (trainer := Trainer(config)).run(stop_after)
    with autograd.no_grad():
        output = trainer.parts[0](memory.from_numpy(IDS, "cpu"))
    return rows, memory.to_numpy(getattr(output, "logits", output))


def nudge_a_weight(base, layer="layers.1.self_attn.o_proj"):
    from safetensors.numpy import load_file, save_file

    tensors = load_file(base / "model.safetensors")
    tensors[next(key for key in tensors if key.endswith(f".{layer}.weight"))].view(np.uint32)[3, 5] ^= 1 << 16
    save_file(tensors, base / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_a_run_from_start_to_export(on_ranks, bases, tmp_path, backend, family, capsys):
    base = shutil.copytree(bases / family, tmp_path / "base")
    lora = {
        "r": 2,
        "target_modules": ["q_proj", "lm_head", "down_proj", "experts", "gate"][: 3 + 2 * (family != "qwen2")],
    }
    config = tuning(tmp_path, base, **{"model.lora": lora})
    rows = on_ranks(backend, 2, train, config.with_values({"train.accelerator.pp": 2}), 1)
    rows += on_ranks(backend, 2, train, config.with_values({"train.accelerator.tp": 2}), 2)
    last, logits = on_ranks(backend, 1, trained_logits, config)
    unbroken = config.with_values({"train.checkpoint.output_dir": str(tmp_path / "unbroken")})
    assert_same_curves(rows + last, on_ranks(backend, 2, train, unbroken))
    assert np.abs(logits - reference_logits(base)).max() > 0.1
    saved = Checkpoint(tmp_path / "run" / "step-00000003")
    assert all(".lora_" in key for key in saved.manifest.tensors) and len(saved.manifest.base) > 20

    command("export", tmp_path / "run", tmp_path / "adapter")
    assert_near(peft_logits(tmp_path / "adapter"), logits)
    moved = base.rename(tmp_path / "moved")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "merged"), "--merge"]) == 2
    assert "Say where it is with --base" in capsys.readouterr().err
    command("export", tmp_path / "run", tmp_path / "merged", "--merge", "--base", moved)
    assert_near(reference_logits(tmp_path / "merged"), logits)
    moved.rename(base)
    greedy = "--prompt=Hi", "--temperature=0", "--max-new-tokens=2"
    assert len({on_ranks(backend, 1, command, "generate", tmp_path / s, *greedy) for s in ("run", "adapter")}) == 1

    original = (base / "config.json").read_text()
    edit_json(base / "config.json", rms_norm_eps=0.5)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "other")]) == 2
    assert "has changed since this run trained on it: rms_norm_eps from" in capsys.readouterr().err
    (base / "config.json").write_text(original)
    renamed = config.with_values({"model.weights_path": str(shutil.copytree(base, tmp_path / "renamed"))})
    assert on_ranks(backend, 1, train, renamed) == []
    nudge_a_weight(base)
    changed = "the base has changed since: 1 of its"
    assert changed in (said := on_ranks(backend, 2, refusal, config)) and "layers.1.self_attn.o_proj.weight" in said
    for flags in [], ["--merge"]:
        assert main(["export", str(tmp_path / "run"), str(tmp_path / "other"), *flags]) == 2
        assert changed in capsys.readouterr().err and not (tmp_path / "other").exists()


def test_an_adapter_brings_the_biases_that_its_routers_have_learnt(on_ranks, first_backend, bases, tmp_path):
    config = tuning(tmp_path, bases / "deepseek", **{"model.lora.r": 2, "model.router_bias_update_rate": 0.1})
    _, logits = on_ranks(first_backend, 2, trained_logits, config)
    command("export", tmp_path / "run", tmp_path / "adapter")
    command("export", tmp_path / "run", tmp_path / "merged", "--merge")
    assert b"e_score_correction_bias" in (tmp_path / "adapter" / "adapter_model.safetensors").read_bytes()
    assert_near(peft_logits(tmp_path / "adapter"), logits)
    assert_near(reference_logits(tmp_path / "merged"), logits)


@on_torch
@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_peft_on_transformers_model_gives_the_same_run(on_ranks, bases, tmp_path, backend, family):
    base = shutil.copytree(bases / family, tmp_path / "base")
    config = tuning(tmp_path, base, **{"model.lora": {"r": 2, "base_dtype": "bfloat16"}})
    ours = on_ranks(backend, 1, train, config.with_values({"train.checkpoint.output_dir": str(tmp_path / "ours")}))
    config = config.with_values({"model.name": "hf"})
    rows = on_ranks(backend, 2, train, config.with_values({"train.accelerator.pp": 2}), 1)
    rows += on_ranks(backend, 2, train, config.with_values({"train.accelerator.tp": 2}), 2)
    last, logits = on_ranks(backend, 2, trained_logits, config)
    assert_same_curves(rows + last, ours)
    assert all(".lora_" in key for key in Checkpoint(tmp_path / "run" / "step-00000003").manifest.tensors)
    command("export", tmp_path / "run", tmp_path / "merged", "--merge")
    assert_near(reference_logits(tmp_path / "merged"), logits)
    assert_near(on_ranks(backend, 1, sampled_logits, tmp_path / "run"), logits)
    with pytest.warns(UserWarning, match="trained on its base rounded to bfloat16"):
        export_run(find_checkpoint(str(tmp_path / "run")), str(tmp_path / "adapter"), None, None)
    edit_json(base / "config.json", transformers_version="4.0", hidden_act="gelu")
    assert "trained on it: hidden_act from silu to gelu." in on_ranks(backend, 1, refusal, config)
    shutil.copy(bases / family / "config.json", base)
    nudge_a_weight(base, "w2" if family == "mixtral" else "down_proj")
    with pytest.raises(CheckpointMismatchError, match="the base has changed"):
        export_run(find_checkpoint(str(tmp_path / "run")), str(tmp_path / "other"), None, None)


def sampled_logits(run):
    with autograd.no_grad():
        return memory.to_numpy(TrainedModel(str(run)).load("auto", "cpu")(memory.from_numpy(IDS, "cpu")).logits)


@on_torch
@pytest.mark.parametrize("kind", ["turned layers", "experts", "activated"])
def test_merging_gives_pefts_logits_or_refuses(on_ranks, bases, tmp_path, backend, kind):
    import peft
    import transformers

    start, options = tmp_path / "start", {"r": 2, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    gpt2 = transformers.GPT2Config(vocab_size=257, n_embd=16, n_layer=1, n_head=2, initializer_range=0.2)
    transformers.GPT2LMHeadModel(gpt2).save_pretrained(tmp_path / "gpt2")
    options |= (
        {"target_modules": ["c_proj", "lm_head", "wpe"]} if kind != "activated" else {"alora_invocation_tokens": [3]}
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "gpt2")
    peft.get_peft_model(base, peft.LoraConfig(**options)).save_pretrained(start, save_embedding_layers=False)
    start = bases / "mixtral-adapter" if kind == "experts" else start
    on_ranks(backend, 1, train, tuning(tmp_path, start, **{"model.name": "hf", "train.optimizer.lr": 0}), 1)
    status = main(["export", str(tmp_path / "run"), str(tmp_path / "merged"), "--merge"])
    assert status == (2 if kind == "activated" else 0)
    if not status:
        assert_near(reference_logits(tmp_path / "merged"), peft_logits(start))


@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_an_adapter_of_pefts_is_a_starting_point(on_ranks, bases, tmp_path, backend, family):
    adapter = shutil.copytree(bases / f"{family}-adapter", tmp_path / "start")
    config = tuning(tmp_path, adapter)
    still = config.with_values({"train.optimizer.lr": 0, "train.checkpoint.output_dir": str(tmp_path / "still")})
    assert_near(on_ranks(backend, 2, trained_logits, still, 1)[1], peft_logits(adapter))
    on_ranks(backend, 2, train, config.with_values({"train.accelerator.tp": 2}), 1)
    _, logits = on_ranks(backend, 1, trained_logits, config)
    command("export", tmp_path / "run", tmp_path / "adapter")
    assert_near(peft_logits(tmp_path / "adapter"), logits)
    edit_json(adapter / "adapter_config.json", alpha_pattern={"v_proj|q_proj": 1})
    assert "has changed since this run trained on it: alpha_pattern" in on_ranks(backend, 1, refusal, config)


@on_torch
def test_all_kinds_of_lora_start_a_transformers_model(on_ranks, bases, tmp_path, backend):
    import peft
    import transformers

    options = {"r": 2, "target_modules": ["q_proj"], "use_dora": True, "modules_to_save": ["norm"], "bias": "lora_only"}
    base = transformers.AutoModelForCausalLM.from_pretrained(bases / "qwen2")
    peft.get_peft_model(base, peft.LoraConfig(**options, init_lora_weights=False)).save_pretrained(tmp_path / "dora")
    config = tuning(tmp_path, bases / "qwen2", **{"model.lora.adapter_path": str(tmp_path / "dora")})
    assert "plain LoRA only" in on_ranks(backend, 1, refusal, config)
    config = config.with_values({"model.name": "hf"})
    still = config.with_values({"train.optimizer.lr": 0, "train.checkpoint.output_dir": str(tmp_path / "still")})
    assert_near(on_ranks(backend, 2, trained_logits, still, 1)[1], peft_logits(tmp_path / "dora"))
    _, logits = on_ranks(backend, 2, trained_logits, config)
    command("export", tmp_path / "run", tmp_path / "adapter")
    assert_near(peft_logits(tmp_path / "adapter"), logits)


def own_loop(adapter, folder):
    whole = models.from_pretrained(adapter)
    with hp.init_empty_weights():
        model = hp.apply_lora(type(whole)(whole.config), like=adapter)
    hp.parallelize(model, mesh_of(tp=2))
    hp.save_checkpoint(folder / "trained", whole, trained_only=True)
    with pytest.raises(CheckpointMismatchError, match="Load the base first"):
        hp.load_checkpoint(folder / "trained", model)
    models.load_pretrained(model, adapter)
    hp.load_checkpoint(folder / "trained", model)
    assert_near(our_logits(model), first := our_logits(whole))
    norm = dict(named_parameters(modules, model))["model.norm.weight"]
    load_value(norm, memory.from_numpy(np.linspace(0, 1, 32, dtype=np.float32), "cpu"))
    with pytest.raises(CheckpointMismatchError, match=r"base has changed.*model\.norm\.weight"):
        hp.load_checkpoint(folder / "trained", model)
    models.save_pretrained(model, folder / "adapter")
    models.save_pretrained(model, folder / "merged", merge=True)
    assert_near(our_logits(models.from_pretrained(folder / "adapter")), our_logits(model))
    return first, our_logits(model)


@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_an_own_loop(on_ranks, bases, tmp_path, backend, family):
    first, changed = on_ranks(backend, 2, own_loop, bases / f"{family}-adapter", tmp_path)
    assert_near(first, peft_logits(bases / f"{family}-adapter"))
    assert_near(peft_logits(tmp_path / "adapter"), changed)
    assert_near(reference_logits(tmp_path / "merged"), changed)


def refusals(adapter, folder):
    for number, (change, message) in enumerate(
        (
            ({"peft_type": "IA3"}, "only LoRA is read"),
            ({"use_something_new": True}, "use_something_new True"),
            ({"init_lora_weights": "pissa"}, "changes the base too"),
            ({"r": "3"}, "whole numbers over 0, not '3'"),
            ({"target_modules": ["q_proj"]}, "which its config does not target"),
            ({"exclude_modules": ".*down_proj"}, "which its config does not target"),
            ({"layers_to_transform": 0}, "which its config does not target"),
            ({"r": 2}, r"lora_A is \(3, 32\) in the checkpoint but \(2, 32\)"),
            ({"rank_pattern": {"(": 1}}, "no regular expression"),
            ({"base_model_name_or_path": None}, "does not name its base"),
        )
    ):
        edit_json(shutil.copytree(adapter, folder / str(number)) / "adapter_config.json", **change)
        with pytest.raises(ValueError, match=message):
            models.from_pretrained(folder / str(number))


def test_an_adapter_that_would_compute_something_else_is_refused(on_ranks, first_backend, bases, tmp_path):
    on_ranks(first_backend, 1, refusals, bases / "qwen2-adapter", tmp_path)


def test_fingerprints_add_up_over_any_cut_and_notice_any_change():
    generator = np.random.default_rng(0)

    def of(values, box, dtype="float32"):
        return fingerprint(lambda band, out: np.copyto(out, band.of(values), "unsafe"), box, dtype)

    for _ in range(100):
        shape = tuple(generator.integers(2, 9, generator.integers(1, 4)).tolist())
        values = generator.standard_normal(shape).astype(np.float16).astype(np.float32)
        dim, whole = int(generator.integers(len(shape))), Box.whole(shape)
        at = int(generator.integers(shape[dim] + 1))
        before = Box(whole.start, (*shape[:dim], at, *shape[dim + 1 :]))
        after = Box((*whole.start[:dim], at, *whole.start[dim + 1 :]), shape)
        assert (of(values, before) + of(values, after)) % 2**32 == of(values, whole) == of(values, whole, "float16")
        changed = values.copy()
        changed.view(np.uint32).flat[generator.integers(values.size)] ^= np.uint32(1 << int(generator.integers(32)))
        assert len({of(each, whole) for each in (values, changed, np.roll(values, 1, dim), -values)}) == 4
    assert of(np.array(1.5), Box.whole(())) != of(np.array(2.5), Box.whole(()))


def test_the_example(on_ranks, bases, tmp_path, backend):
    config = tuning(tmp_path, bases / "qwen2")
    example = load_config(Path(__file__).parents[2] / "examples" / "smollm2_lora.yaml")
    config = config.with_values({"model.lora": example.model.lora.model_dump(exclude_unset=True)})
    rows = on_ranks(backend, 2, train, config.with_values({"train.max_steps": 8}))
    assert rows[-1]["loss"] < rows[0]["loss"] - 0.3


def test_plan_counts_the_base_once_and_in_its_dtype(bases, tmp_path):
    def planned(**lora):
        config = checked(tuning(tmp_path, bases / "mixtral", **{"model.lora": lora}), 2)
        return memory_of(Share(config, "gloo"))

    full, lora, narrow = planned(), planned(r=1), planned(r=1, base_dtype="bfloat16")
    assert lora.optimizer < full.optimizer / 30 and lora.weights == full.weights + lora.optimizer / 2
    assert narrow.weights == lora.weights - full.weights / 2
