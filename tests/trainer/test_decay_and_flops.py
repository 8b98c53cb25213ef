"""Which weights decay, and how many operations a step counts."""

import numpy as np
import pytest

from hyper_parallel.checkpoint import Checkpoint
from hyper_parallel.platform import modules
from hyper_parallel.platform.common.walk import named_parameters
from hyper_parallel.trainer import Trainer
from hyper_parallel.trainer.flops import StepCost, peak_tflops
from hyper_parallel.trainer.optimizer import decay_groups
from tests.trainer.runs import small_config, train

# With so large an eps, only decay moves a weight: by a half in each step.
HALVING = {"lr": 0.5, "weight_decay": 1, "eps": 1e9, "lr_warmup_ratio": 0, "lr_decay_style": "constant"}
LAYOUTS = {
    "tp": ({"tie_word_embeddings": True}, {"tp": 2}),
    "pp": ({"tie_word_embeddings": True}, {"pp": 2}),
    "cp": ({"sliding_window": 5}, {"cp": 2}),
    "ep": ({"name": "moe", "num_experts": 4, "shared_expert_intermediate_size": 6}, {"ep": 2}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_spares_and_counts_the_same(on_all_ranks, tmp_path, backend, layout):
    model, sizes = LAYOUTS[layout]
    settings = {"max_steps": 2, "micro_batch_size": 6, "audit": False, "accelerator": sizes, "optimizer": HALVING}
    config = small_config(tmp_path, {"model": {"qk_norm": True, **model}, "train": settings})
    (tmp_path / "corpus.txt").write_text("x" * 14 * 12)
    on_all_ranks(backend, 2, train, config, 1)
    changes = {"train.optimizer.decay_norms_and_biases": False, "train.logging.peak_tflops": 0.5}
    rows = on_all_ranks(backend, 2, train, config.with_values(changes))
    first, second = (Checkpoint(tmp_path / "run" / f"step-0000000{step}") for step in (1, 2))
    for name in first.shapes:
        expected = np.full(first.shapes[name], 0.5) if "norm" in name else first.tensor(name) / 2
        np.testing.assert_allclose(second.tensor(name), expected, atol=1e-6, err_msg=name)

    feed_forward = 16 * (4 + 3 * (2 * 22 + 6)) if layout == "ep" else 3 * 16 * 22
    weights = 2 * (2 * 16 * (16 + 8) + feed_forward) + 256 * 16
    pairs = sum(min(position, model.get("sliding_window", 14)) for position in range(1, 15))
    for (row,) in rows:
        assert row["flops"] == 12 * (6 * weights * 14 + 2 * 12 * 16 * pairs)
        assert row["flops_per_s"] / row["tokens_per_s"] == pytest.approx(row["flops"] / row["tokens"])
        assert row["mfu"] == pytest.approx(row["flops_per_s"] / 1e12)


def test_an_unknown_peak_gives_no_mfu(on_ranks, first_backend, tmp_path):
    (row,) = on_ranks(first_backend, 1, train, small_config(tmp_path, {"train.max_steps": 1}))
    assert row["flops_per_s"] > 0 and "mfu" not in row
    known = {"NVIDIA A100-SXM4-80GB": 312, "NVIDIA A100 80GB PCIe": 312, "NVIDIA H100 80GB HBM3": 989}
    unknown = dict.fromkeys(["NVIDIA H100 80GB HBM3 MIG 1g.10gb", "NVIDIA RTX A1000", "NVIDIA H20", "npu"])
    assert {name: peak_tflops(name, "bfloat16") for name in known | unknown} == known | unknown
    assert peak_tflops("NVIDIA H200", "float32") == 67


def test_a_window_never_adds_pairs():
    for length in range(1, 20):
        for window in range(1, 22):
            pairs = sum(min(position, window) for position in range(1, length + 1))
            assert StepCost(0, [(1, window)], None).flops(3 * length, 3 * length * (length + 1) // 2) == 3 * pairs


SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 256}
GATED = {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 8}
FAMILIES = {
    "gpt2": {},  # a tied head, a table of positions, and matrices that are no Linear
    "cohere": {**GATED, "use_qk_norm": True},  # norms with a row for each head
    "gpt_oss": {**GATED, "num_local_experts": 4, "num_experts_per_tok": 2},  # biases with a row for each expert
    "qwen2_moe": {**GATED, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},  # a gate of one row
}


def against_torch(config, family, folder):
    """The names that are spared and all names, our count of the products, and that of torch's own counter."""
    import torch
    import transformers
    from torch.utils.flop_counter import FlopCounterMode

    shape = transformers.AutoConfig.for_model(family, **SHAPE, **FAMILIES[family], bos_token_id=0, eos_token_id=0)
    model = transformers.AutoModelForCausalLM.from_config(
        shape, attn_implementation="eager", experts_implementation="eager"
    )
    model.save_pretrained(folder, save_original_format=False)
    trainer = Trainer(config, resume=False)
    names = {id(p): name for name, p in named_parameters(modules, trainer.parts[0])}
    spared = {names[id(p)] for p in decay_groups(trainer.parts, trainer.parameters, False)[1]["params"]}
    if config.model.lora.r:
        import peft

        model = peft.get_peft_model(model, trainer.parts[0].peft_config["default"])
        model.enable_input_require_grads()
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(14)[None]).logits.sum().backward()
    # Eager attention computes the masked pairs too.
    return spared, set(names.values()), trainer._cost.flops(14, 14 * 14), counter.get_total_flops()


@pytest.mark.parametrize(["backend"], [["torch"]])
@pytest.mark.parametrize(("family", "lora"), [*((family, 0) for family in FAMILIES), ("cohere", 1)])
def test_models_of_transformers(on_ranks, tmp_path, backend, family, lora):
    model = {"name": "hf", "weights_path": str(tmp_path / "model"), "lora": {"r": lora}}
    config = small_config(tmp_path).model_copy(update={"model": type(small_config(tmp_path).model)(**model)})
    spared, names, ours, theirs = on_ranks(backend, 1, against_torch, config, family, tmp_path / "model")
    assert spared == {
        name for name in names if not lora and ("norm" in name or ".ln_" in name or name.endswith(("bias", "sinks")))
    }
    assert ours == pytest.approx(theirs, rel=1e-3)
