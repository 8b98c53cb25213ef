"""Whatever was trained, or came with the model, is in its export."""

import copy
import json
import shutil
import warnings

import numpy as np
import pytest
from safetensors.numpy import load_file

import hyper_parallel as hp
from hyper_parallel import models
from hyper_parallel.models.huggingface.source import byte_tokenizer_files
from tests.checkpoint.support import on_first
from tests.huggingface.support import SIZES, edit_json, our_logits, reference, reference_logits

on_torch = pytest.mark.ranks(2, backends=("torch",))


def assert_close(found, expected, name=""):
    np.testing.assert_allclose(found, expected, atol=2e-4, rtol=1e-4, err_msg=name)


def nudged(model):
    import torch

    torch.manual_seed(2)
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1 * parameter.requires_grad)
    return model


def read(path):
    return json.loads(path.read_text())


@pytest.mark.ranks(1)
def test_the_config_and_the_files_of_the_source(pretrained, tmp_path):
    source = shutil.copytree(pretrained["mistral"][0], tmp_path / "source")
    edit_json(source / "config.json", use_cache=False, unk_token_id=3, sliding_window=None)
    edit_json(source / "generation_config.json", temperature=0.6, do_sample=True)
    kept = {"LICENSE": b"free", "chat_template.json": b"{}", "additional_chat_templates/rag.jinja": b"r", "a/b/c": b"d"}
    stale = {"pytorch_model.bin": b"", "pytorch_model.bin.index.json": b"", "old/model.pth": b"", "old/a.json": b""}
    for name, content in (kept | stale | {".git/HEAD": b""}).items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_bytes(content)
    models.save_pretrained(model := models.from_pretrained(source), out := tmp_path / "out")
    found = {path.relative_to(out).as_posix(): path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert found.keys() == {*kept, "config.json", "generation_config.json", "model.safetensors"}
    assert kept.items() <= found.items() and read(out / "generation_config.json")["temperature"] == 0.6
    assert read(source / "config.json").items() <= read(out / "config.json").items()

    other = models.Llama(model.config.model_copy(update={"rope_theta": 50.0}))
    models.load_pretrained(other, source, strict=False)
    (tokenizer := tmp_path / "tokenizer").mkdir()
    for name, content in byte_tokenizer_files().items():
        (tokenizer / name).write_bytes(content)
    (tokenizer / "config.json").write_text('{"model_type": "mistral", "eos_token_id": 9}')
    models.save_pretrained(other, out := tmp_path / "other", tokenizer=tokenizer)
    assert {"model_type": "mistral", "eos_token_id": 9, "unk_token_id": 3}.items() <= read(out / "config.json").items()
    assert read(out / "generation_config.json")["temperature"] == 0.6
    assert_close(our_logits(models.from_pretrained(out)), our_logits(other))


@pytest.mark.ranks(2)
def test_our_llama_with_other_ties_than_its_config(platform, tmp_path):
    for is_tied in (True, False):
        model = models.Llama(models.LlamaConfig(**SIZES, tie_word_embeddings=is_tied, initializer_range=0.4))
        model.lm_head.weight = hp.nn.Linear(32, 67).weight if is_tied else model.model.embed_tokens.weight
        models.save_pretrained(hp.fully_shard(model), out := tmp_path / str(is_tied))
        assert_close(our_logits(models.from_pretrained(out)), our_logits(model))


@on_torch
def test_transformers_models_with_other_ties_than_their_config(tmp_path):
    import torch
    import transformers

    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=67, n_embd=8, n_layer=1, n_head=2)).eval()
    untied, tied = reference("tied"), reference("llama")
    for model in (gpt2, untied):
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach() * 2)
    tied.lm_head.weight, tied.model.layers[1].mlp = tied.model.embed_tokens.weight, tied.model.layers[0].mlp
    for name, model in {"gpt2": gpt2, "untied": untied, "tied": tied}.items():
        model.generation_config.update(do_sample=True, top_k=7)
        models.save_pretrained(hp.fully_shard(model), tmp_path / name)
        assert_close(reference_logits(tmp_path / name), reference_logits(model), name)
        assert read(tmp_path / name / "generation_config.json")["top_k"] == 7


@on_torch
def test_what_transformers_loaded_keeps_its_files_and_its_buffers(pretrained, tmp_path):
    import torch
    import transformers

    source = tmp_path / "source"
    on_first(lambda: (shutil.copytree(pretrained["llama"][0], source) / "NOTICE").write_text("kept"))
    on_first(lambda: edit_json(source / "generation_config.json", max_new_tokens=5))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(source)
    models.load_pretrained(filled := type(loaded)(transformers.LlamaConfig(**SIZES)), source)
    for name, model in {"loaded": loaded, "filled": filled}.items():
        model.model.register_buffer("expert_bias", torch.tensor([1.0001]))
        model.generation_config.min_new_tokens = 2
        models.save_pretrained(hp.fully_shard(model), out := tmp_path / name, dtype="float16")
        assert {"max_new_tokens": 5, "min_new_tokens": 2}.items() <= read(out / "generation_config.json").items()
        assert load_file(out / "model.safetensors")["model.expert_bias"] == np.float32(1.0001)
        assert (out / "NOTICE").read_text() == "kept" and read(out / "config.json")["dtype"] == "float16"


@on_torch
def test_all_that_was_trained_beside_lora(pretrained, tmp_path):
    import peft
    import transformers

    folder, _ = pretrained["biases"]
    cases = {
        "plain": ({}, (), 8),
        "biases": ({"bias": "all"}, (), 8 + 14),
        "dora": ({"use_dora": True, "modules_to_save": ["lm_head"]}, (), 12 + 1),
        "unfrozen": ({}, ("model.norm.weight", "0.self_attn.q_proj.base_layer.weight"), 8 + 2),
        "frozen again, with no files": ({}, ("embed_tokens.weight",), 8 + 35),
        "frozen again": ({}, ("embed_tokens.weight",), 8 + 1),
        "merged": ({}, (), 8),
    }
    for case, (options, unfrozen, count) in cases.items():
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options)
        base = reference("biases") if "no files" in case else transformers.AutoModelForCausalLM.from_pretrained(folder)
        model = peft.get_peft_model(base, copy.deepcopy(config), "mine")
        for name, parameter in model.named_parameters():
            parameter.requires_grad |= name.endswith(unfrozen)
        expected = reference_logits(nudged(model).requires_grad_(False) if "frozen again" in case else nudged(model))
        if case == "merged":
            model.merge_adapter()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            models.save_pretrained(hp.fully_shard(model), out := tmp_path / case)
        assert any("all weights" in str(w.message) for w in caught) == ("no files" in case and not hp.get_rank())
        assert len(load_file(out / "adapter_model.safetensors")) == count, case
        assert_close(reference_logits(peft.PeftModel.from_pretrained(reference("biases"), out)), expected, case)
        with hp.init_empty_weights():
            empty = transformers.LlamaForCausalLM(base.config)
        hp.fully_shard(again := peft.get_peft_model(empty, config))
        if "no files" in case:
            with pytest.raises(ValueError, match="does not name its base"):
                models.load_pretrained(again, out)
            models.load_pretrained(again, folder)
        assert models.load_pretrained(again, out) == ([], [])
        assert_close(reference_logits(again), expected, case)
    assert_close(our_logits(models.from_pretrained(out)), expected)
    with pytest.raises(FileNotFoundError, match="holds only a PEFT adapter"):
        models.pretrained_config(out)
    with pytest.raises(ValueError, match="lora_alpha is 8 in the checkpoint but 3"):
        models.load_pretrained(peft.get_peft_model(reference("biases"), peft.LoraConfig(r=2, lora_alpha=3)), out)


@on_torch
def test_an_adapter_cannot_untie_its_base(tmp_path):
    import peft
    import torch

    model = peft.get_peft_model(base := reference("tied"), peft.LoraConfig(r=2))
    base.lm_head.weight = torch.nn.Parameter(base.lm_head.weight.detach() * 2)
    with pytest.raises(ValueError, match="base ties them"):
        models.save_pretrained(hp.fully_shard(model), tmp_path / "out")
