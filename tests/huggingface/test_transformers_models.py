"""Plain fully_shard trains unmodified transformers models, with LoRA too."""

import copy

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import models
from hyper_parallel.models.generation import Sampling, generate
from tests.checkpoint.support import on_first
from tests.huggingface.support import IDS, reference, reference_logits

on_torch = pytest.mark.ranks(1, 3, backends=("torch",))


def shard(model):
    for module in model.modules():
        if type(module).__name__.endswith(("DecoderLayer", "GPT2Block")):
            hp.fully_shard(module)
    return hp.fully_shard(model)


def assert_trains_alike(model, plain, lr=0.02):
    import torch

    size = hp.get_world_size()
    optimizers = [torch.optim.SGD([p for p in m.parameters() if p.requires_grad], lr=lr) for m in (model, plain)]
    for step in range(3):
        batch = torch.from_numpy(np.random.default_rng(step).integers(0, 67, (size, 9)))
        own = batch[hp.get_rank()][None]
        (loss := model(own, labels=own).loss).backward()
        with torch.no_grad():
            torch.testing.assert_close(loss, plain(own, labels=own).loss, atol=1e-4, rtol=1e-4)
        plain(batch, labels=batch).loss.backward()
        for (name, parameter), expected in zip(model.named_parameters(), plain.parameters(), strict=True):
            assert (parameter.grad is None) == (expected.grad is None), name
            if expected.grad is not None:
                torch.testing.assert_close(hp.full_grad(parameter), expected.grad, atol=1e-4, rtol=1e-3, msg=name)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def gpt2():
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 67, "n_embd": 16, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()


@on_torch
def test_unmodified_models_train():
    for plain in (reference("tied"), reference("qwen2"), gpt2()):
        assert_trains_alike(shard(copy.deepcopy(plain)), plain)
    model = reference("qwen3").train()
    model.gradient_checkpointing_enable()
    assert_trains_alike(shard(model), reference("qwen3"))


@on_torch
def test_buffers_are_right_after_meta_initialisation(tmp_path):
    import torch

    for name, plain in (("llama3", reference("llama3")), ("qwen3", reference("qwen3")), ("gpt2", gpt2())):
        on_first(lambda: (plain.base_model if name == "gpt2" else plain).save_pretrained(tmp_path / name))  # noqa: B023
        for deferred in (hp.init_empty_weights, lambda: torch.device("meta")):
            for fill in (hp.materialize, lambda model: models.load_pretrained(model, tmp_path / name)):  # noqa: B023
                with deferred():
                    model = type(plain)(plain.config).eval()
                fill(shard(model))
                torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))
            np.testing.assert_allclose(reference_logits(model), reference_logits(plain), atol=1e-4)
        models.save_pretrained(model, tmp_path / f"{name}-out")
        np.testing.assert_allclose(reference_logits(tmp_path / f"{name}-out"), reference_logits(plain), atol=1e-4)


def with_lora(model):
    import peft
    import torch

    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], modules_to_save=["model.norm"])
    return peft.get_peft_model(model, config)


@on_torch
def test_lora_trains_resumes_and_exports(pretrained, tmp_path):
    import peft

    model, plain = shard(with_lora(reference("tied"))), with_lora(reference("tied"))
    assert_trains_alike(model, plain, lr=0.2)
    hp.save_checkpoint(tmp_path / "checkpoint", model)

    with hp.init_empty_weights():
        empty = type(plain.base_model.model)(plain.config)
    folder, untrained = pretrained["tied"]
    models.load_pretrained(resumed := shard(with_lora(empty)), folder)
    np.testing.assert_allclose(reference_logits(resumed), untrained, atol=1e-4)
    assert all(hp.full_tensor(p).any() for name, p in resumed.named_parameters() if "lora_A" in name)
    hp.load_checkpoint(tmp_path / "checkpoint", resumed)
    models.save_pretrained(resumed, tmp_path / "adapter")
    opened = peft.PeftModel.from_pretrained(reference("tied"), tmp_path / "adapter")
    assert np.abs(reference_logits(plain) - untrained).max() > 0.1
    np.testing.assert_allclose(reference_logits(opened), reference_logits(plain), atol=1e-3)


@pytest.mark.ranks(1, backends=("torch",))
def test_generation():
    model, tokens = reference("llama"), IDS[0, :4].tolist()
    for _, token in zip(range(6), generate(model, tokens[:], Sampling(temperature=0))):
        assert token == reference_logits(model, np.array([tokens]))[0, -1].argmax()
        tokens.append(token)
