"""`model.name: hf` starts from a config as people publish it, and from one that nests its language model."""

import json
import subprocess
import sys
import warnings

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import models
from hyper_parallel.checkpoint import Checkpoint
from hyper_parallel.errors import UsageError
from hyper_parallel.models.config import ModelConfig
from hyper_parallel.models.huggingface.building import new_transformers_model, stored_shape
from hyper_parallel.models.huggingface.source import byte_tokenizer_files
from hyper_parallel.trainer import Config, Trainer
from tests.checkpoint.support import on_first
from tests.families.tiny import config_of, model_of
from tests.harness.pool import clean_environment
from tests.huggingface.support import IDS, edit_json
from tests.huggingface.test_conversions import empty, stored
from tests.trainer.runs import TEXT, command

pytestmark = pytest.mark.slow
_SEEING = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
_SEEING["num_hidden_layers"] = 3
NESTED = {
    "gemma3": ("gemma3_text", _SEEING),  # AutoModelForCausalLM builds all of it,
    "llama4": ("llama4_text", _SEEING | {"vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8}),
    "mistral3": ("mistral", _SEEING | {"model_type": "pixtral", "head_dim": 4}),  # its text model, or nothing
}


def nested(family):
    import torch
    import transformers

    text, vision = NESTED[family]
    parts = {"text_config": config_of(text, vocab_size=300).to_dict(), "vision_config": dict(vision)}
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(family, **parts))


def saved(model, folder):
    def write():
        model.save_pretrained(folder / "base")
        (folder / "text.txt").write_text(TEXT, encoding="utf-8")
        for name, content in byte_tokenizer_files().items():
            (folder / "base" / name).write_bytes(content)

    on_first(write)
    return Config().with_values(
        {
            "model": {"name": "hf", "weights_path": str(folder / "base")},
            "data": {"train_path": str(folder / "text.txt"), "max_seq_len": 12},
            "train": {"max_steps": 2, "global_batch_size": 2, "optimizer": {"lr": 0.01}},
            "train.checkpoint.output_dir": str(folder / "run"),
        }
    )


def logits(model):
    import torch

    with torch.no_grad():
        ids = torch.from_numpy(IDS).to(next(model.parameters()).device)
        return model.eval()(input_ids=ids, use_cache=False).logits.cpu().numpy()


def trained_quietly(config):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (trainer := Trainer(config)).run()
    assert not [str(each.message) for each in caught if "did not" in str(each.message)]
    return trainer


@pytest.mark.ranks(2, backends=("torch",))
def test_a_nested_language_model_trains_and_its_towers_are_kept(tmp_path):
    import peft

    for family in NESTED:
        config, folder = saved(plain := nested(family), tmp_path / family), tmp_path / family
        trainer = trained_quietly(config)
        assert (trainer.config.model.vocab_size, trainer.config.model.num_hidden_layers) == (300, 2)
        on_first(lambda: command("export", folder / "run", folder / "out"))  # noqa: B023
        before, after = stored(folder / "base"), stored(folder / "out")
        assert before.keys() == after.keys()
        assert all(np.array_equal(before[key], after[key]) != ("language_model" in key) for key in before)
        np.testing.assert_allclose(
            logits(type(plain).from_pretrained(folder / "out")), logits(trainer.parts[0]), atol=1e-5
        )
        if family == "llama4":
            models.load_pretrained(text_only := empty(plain.config), folder / "base")
            np.testing.assert_allclose(logits(text_only), logits(plain), atol=1e-5)
            trainer = trained_quietly(
                config.with_values({"model.lora.r": 2, "train.checkpoint.output_dir": f"{folder}/r"})
            )
            on_first(lambda: command("export", folder / "r", folder / "adapter"))  # noqa: B023
            assert all("language_model" in key and "lora_" in key for key in stored(folder / "adapter"))
            opened = peft.PeftModel.from_pretrained(plain, folder / "adapter")
            np.testing.assert_allclose(logits(opened), logits(trainer.parts[0]), atol=1e-5)
            assert command("generate", folder / "run", "--prompt=A", "--max-new-tokens=3").startswith("A")


@pytest.mark.ranks(2, backends=("torch",))
def test_lora_beside_fused_experts(tmp_path):
    import peft

    plain = model_of("deepseek_v3", vocab_size=256, num_hidden_layers=3)  # enough layers for PEFT to shorten names
    trainer = trained_quietly(saved(plain, tmp_path).with_values({"model.lora.r": 2}))
    on_first(lambda: command("export", tmp_path / "run", tmp_path / "out"))
    assert len(stored(tmp_path / "out")) == 2 * 3 * (5 + 3)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        opened = peft.PeftModel.from_pretrained(plain, tmp_path / "out")
    np.testing.assert_allclose(logits(opened), logits(trainer.parts[0]), atol=1e-5)


@pytest.mark.ranks(1, backends=("torch",), links=("shm", "simulated"))
def test_fused_experts_train_and_are_exported_without_transformers(tmp_path):
    config = saved(plain := model_of("qwen3_moe", vocab_size=256), tmp_path)
    edit_json(tmp_path / "base" / "config.json", experts_implementation="eager")  # a simulated device has no int histc
    trainer = trained_quietly(config)
    code = "import sys; sys.modules.update(torch=None, transformers=None); from hyper_parallel.cli import main; "
    arguments = [sys.executable, "-c", code + "sys.exit(main(sys.argv[1:]))", "export", "run", "out"]
    subprocess.run(arguments, env=clean_environment(), cwd=tmp_path, check=True)
    assert stored(tmp_path / "out").keys() == stored(tmp_path / "base").keys()
    np.testing.assert_allclose(
        logits(type(plain).from_pretrained(tmp_path / "out")), logits(trainer.parts[0]), atol=1e-5
    )


@pytest.mark.ranks(1, backends=("torch",))
def test_a_run_that_recorded_the_default_number_of_layers_resumes(tmp_path):
    config = saved(model_of("llama", vocab_size=256), tmp_path)
    (trainer := Trainer(config)).run(1)
    extra = Checkpoint(path := tmp_path / "run" / "step-00000001").extra
    extra["config"]["model"]["num_hidden_layers"] = 4
    del extra["config"]["model"]["router_aux_loss_scope"], extra["hf_config"]["_hyper_parallel_layout"]
    hp.save_checkpoint(path, trainer.parts, trainer.optimizer, extra=extra)
    command("export", path, tmp_path / "out")
    assert stored(tmp_path / "out").keys() == stored(tmp_path / "base").keys()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "This run has changed")
        assert Trainer(config).steps_done == 1


@pytest.mark.ranks(1, backends=("torch",))
def test_configs_as_they_are_written(tmp_path):
    def built(family, lora=None, **changes):
        config_of(family).save_pretrained(tmp_path)
        edit_json(tmp_path / "config.json", **changes)
        settings = ModelConfig(name="hf", weights_path=str(tmp_path), lora=lora or {})
        assert stored_shape(settings, 8) == {"vocab_size": 97, "num_hidden_layers": 2}
        return new_transformers_model(settings)

    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    remote = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    for limit in float("inf"), {"__float__": "Infinity"}:
        assert built("mamba2", time_step_limit=[0.0, limit]).config.time_step_limit[1] == float("inf")
    model = built("llama", **remote, torch_dtype="bfloat16", return_dict=False, _attn_implementation="someone/kernel")
    assert logits(model).dtype == np.float32
    assert type(built("mistral", layer_types=["full_attention"] * 2)).__name__ == "MinistralForCausalLM"
    (tmp_path / "config.4.0.0.json").write_text(config_of("llama", rms_norm_eps=0.5).to_json_string())
    assert built("llama", configuration_files=["config.4.0.0.json"]).config.rms_norm_eps == 0.5
    with pytest.raises(UsageError, match=r"no model_type 'own'\. Code that comes with a model is never run"):
        built("llama", **remote, model_type="own")
    with pytest.raises(UsageError, match="transformers cannot read the config"):
        built("llama", hidden_size="wide")

    for family, adapted, refused in ("mamba2", "in_proj", "out_proj"), ("llama4_text", "q_proj", "router"):
        names = json.dumps([name for name, p in built(family, {"r": 2}).named_parameters() if p.requires_grad])
        assert f"{adapted}.lora_A" in names and f"{refused}.lora_A" not in names
        with pytest.raises(UsageError, match=f"'{refused}' is not used as a plain linear layer"):
            built(family, {"r": 2, "target_modules": [adapted, refused]})
