"""`plan` sizes a transformers model from its config alone."""

import contextlib
import io
import json

import pytest

from hyper_parallel.cli import main
from hyper_parallel.models.huggingface.architecture import decoder_layers
from hyper_parallel.models.huggingface.outline import Outline
from hyper_parallel.planner.search import fitted
from hyper_parallel.trainer import Config
from hyper_parallel.trainer.checks import with_model_shape
from hyper_parallel.trainer.memory.transformers_share import TransformersShare
from tests.families.tiny import config_of, model_of
from tests.trainer.runs import command

pytestmark = [pytest.mark.slow, pytest.mark.ranks(1, backends=("torch",))]


def planned(folder, *arguments, ranks=2):
    return json.loads(command("plan", folder, f"--world-size={ranks}", "--transport=nccl", "--json", *arguments))


def test_the_weights_of_a_llama_are_as_for_our_own_in_every_layout(tmp_path):
    config_of("llama", tie_word_embeddings=True, num_hidden_layers=3).save_pretrained(tmp_path)
    for axis in ("dp_shard", "tp", "cp", "pp"):
        ours, theirs = (planned(tmp_path, f"--train.accelerator.{axis}=2", *name) for name in ([], ["--model.name=hf"]))
        assert "modelled" not in ours and "activations" in theirs["modelled"]
        assert ours["parameters"] == theirs["parameters"]
        assert all(ours["memory"][part] == theirs["memory"][part] for part in ("weights", "gradients", "optimizer"))
    bound, lora = (planned(tmp_path, "--model.lora.r=2", *name, ranks=1) for name in ([], ["--model.name=hf"]))
    assert bound["memory"]["optimizer"] >= lora["memory"]["optimizer"]
    assert lora["memory"]["optimizer"] == 8 * (lora["parameters"] - ours["parameters"]) > 0


def test_experts_and_what_cannot_be_split(tmp_path):
    (model := model_of("qwen3_moe")).config.save_pretrained(tmp_path / "moe")
    moe = tmp_path / "moe", "--model.name=hf"
    sizes = {name: weight.numel() for name, weight in model.named_parameters()}
    alone, by_tp = planned(*moe, ranks=1), planned(*moe, "--train.accelerator.tp=2")
    assert alone["memory"]["weights"] == 4 * alone["parameters"] == 4 * sum(sizes.values())
    split = sum(size for name, size in sizes.items() if "_proj" in name) // 2 + 2 * 48 * 32
    assert by_tp["memory"]["weights"] == 4 * (alone["parameters"] - split)
    best = planned(*moe, "--memory=1GiB", "--top=99")["best"]
    for axis in ("tp", "cp", "pp", "ep"):
        assert any(each["overrides"][f"train.accelerator.{axis}"] == 2 and each["bytes_sent"][axis] for each in best)
    assert "modelled" in command("plan", *moe, "--world-size=2")

    config_of("mamba2").save_pretrained(tmp_path / "mamba")
    for axis, cause in {"tp": "no linear layers", "cp": "is a recurrent layer", "ep": "no experts"}.items():
        with contextlib.redirect_stderr(io.StringIO()) as error:
            assert main(["plan", str(tmp_path / "mamba"), "--world-size=2", f"--train.accelerator.{axis}=2"]) == 2
        assert cause in error.getvalue()


def test_a_layer_keeps_about_what_is_planned(platform, tmp_path):
    import torch

    for family in ("llama", "mistral", "gpt2", "bloom", "gemma3_text", "mixtral", "deepseek_v3"):
        (model := model_of(family)).config.save_pretrained(tmp_path)
        values = {"model": {"name": "hf", "weights_path": str(tmp_path)}, "data.max_seq_len": 48}
        outline = Outline((config := with_model_shape(Config().with_values(values))).model)
        share, saved, marks = TransformersShare(fitted(config, 1, outline), "gloo", 0, outline), [], []
        first, last = decoder_layers(model)[1]
        for register in first.register_forward_pre_hook, last.register_forward_hook:
            register(lambda *_, marks=marks, saved=saved: marks.append(len(saved)))
        with platform.autograd.swap_saved(saved.append):
            model(torch.randint(97, (1, 48)), use_cache=False)
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in saved[slice(*marks)]}
        weights = {weight.data_ptr() for weight in model.parameters()}
        measured = sum(size for address, size in storages.items() if address not in weights)
        assert 2 * share.saved_by_a_layer == pytest.approx(measured, rel=0.15), family
