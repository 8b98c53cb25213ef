"""PEFT's LoRA under tensor and pipeline parallelism, whichever comes first."""

import copy

import pytest

import hyper_parallel as hp
from tests.families.compare import assert_trains_alike, batch, gradient_faults, mesh_of, on
from tests.families.tiny import model_of

TORCH = {"backends": ("torch",)}


def adapted(model, seed=0, **options):
    import peft
    import torch

    torch.manual_seed(seed)
    options = {"task_type": "CAUSAL_LM", "r": 3, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Model has `tie_word")
@pytest.mark.ranks(2, links=("shm", "simulated"), **TORCH)
@pytest.mark.parametrize("axis", ["tp", "pp"])
def test_after_parallelize(axis, device, tmp_path):
    import peft
    import torch

    mesh, only_head = mesh_of(device, **{axis: 2}), {"target_modules": ["lm_head", "k_proj", "embed_tokens"]}
    cases = (
        ("gpt2", {}, {}),
        ("phi3", {}, {}),
        ("llama", {"num_key_value_heads": 1, "tie_word_embeddings": True}, only_head),
    )
    for family, sizes, options in cases if device == "cpu" else cases[1:2]:
        base = model_of(family, **sizes)
        whole = adapted(copy.deepcopy(base), **options)
        model = adapted(hp.parallelize(copy.deepcopy(base), mesh), hp.get_rank() * (axis == "tp"), **options)
        assert_trains_alike(whole, mesh, model=model, kinds=("padded", "plain", "plain"))
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    with torch.no_grad():
        opened = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
        torch.testing.assert_close(opened(**batch(0, 0, "plain")).logits, whole(**batch(0, 0, "plain")).logits)


@pytest.mark.ranks(1, 2, **TORCH)
@pytest.mark.parametrize("order", ["adapter first", "plan first"])
def test_with_a_plan_of_ones_own(order, device):
    import torch

    mesh, base = mesh_of(device, tp=hp.get_world_size()), model_of("llama", num_key_value_heads=1)
    plan = {"**.[qkv]_proj": hp.ColwiseParallel(), "**.o_proj": hp.RowwiseParallel()}
    plan |= {
        "**.gate_proj": hp.ColwiseParallel(),
        "**.up_proj": hp.ColwiseParallel(),
        "**.down_proj": hp.RowwiseParallel(),
    }
    whole, model = adapted(copy.deepcopy(base), lora_dropout=0.2), copy.deepcopy(base)
    if order == "plan first":
        model = adapted(hp.parallelize_module(model, mesh, plan), hp.get_rank(), lora_dropout=0.2)
    else:
        hp.parallelize_module(model := adapted(model, lora_dropout=0.2), mesh, plan)
        with pytest.raises(TypeError, match=r"plain LoRA on linear layers.*lora_magnitude_vector"):
            hp.parallelize_module(adapted(base, use_dora=True), mesh, plan)
    optimizers = [torch.optim.SGD(each.train().parameters(), 0.02) for each in (whole, model)]
    for step in range(3):
        losses = []
        for each in whole, model:
            torch.manual_seed(step)
            losses.append(each(**on(device, batch(step, 0))).loss)
            losses[-1].backward()
        assert not gradient_faults(whole, model) and losses[0].item() == pytest.approx(losses[1].item(), rel=1e-4)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    with whole.disable_adapter(), model.disable_adapter():
        torch.testing.assert_close(*(each(**batch(0, 0)).loss for each in (whole, model)))
