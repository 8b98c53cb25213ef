import pytest

from tests.huggingface.support import SIZES
from tests.trainer.conftest import first_backend, on_all_ranks, on_ranks, plainly  # noqa: F401


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    """Models of transformers', and adapters that PEFT has made for them."""
    import peft
    import torch
    import transformers

    root, sizes = tmp_path_factory.mktemp("bases"), SIZES | {"vocab_size": 257, "initializer_range": 0.2}
    on_weights = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]}
    made = {
        "qwen2": (
            transformers.Qwen2Config(**sizes, tie_word_embeddings=True),
            {"target_modules": ["q_proj", "k_proj", "down_proj"], "layers_to_transform": [1], "use_rslora": True},
        ),
        "mixtral": (
            transformers.MixtralConfig(**sizes | {"intermediate_size": 16}, num_local_experts=3),
            {"target_modules": ["v_proj", "lm_head"], **on_weights},
        ),
    }
    latent = {"q_lora_rank": 6, "kv_lora_rank": 5, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 6}
    routing = {
        "n_routed_experts": 4,
        "n_group": 2,
        "topk_group": 1,
        "num_experts_per_tok": 2,
        "first_k_dense_replace": 1,
    }
    deepseek = transformers.DeepseekV3Config(
        **sizes | {"num_key_value_heads": 4}, **latent, **routing, moe_intermediate_size=8
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(deepseek).save_pretrained(root / "deepseek")
    for name, (config, targets) in made.items():
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(root / name)
        patterns = {"rank_pattern": {"k_proj": 1, "gate_up_proj": 4}, "alpha_pattern": {r"1\.mlp.*down_proj": 11}}
        adapter = peft.LoraConfig(
            task_type="CAUSAL_LM", r=3, lora_alpha=5, init_lora_weights=False, **targets, **patterns
        )
        base = transformers.AutoModelForCausalLM.from_pretrained(root / name)
        peft.get_peft_model(base, adapter).save_pretrained(root / f"{name}-adapter")
    return root
