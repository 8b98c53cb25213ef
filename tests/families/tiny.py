"""Tiny configs and models of transformers' causal-LM families."""

from __future__ import annotations

from typing import Any

# Those that build and run at these sizes.
FAMILIES = tuple(
    """afmoe apertus apertus1p5_text arcee aria_text bart beam bert bert-generation big_bird bigbird_pegasus biogpt
    bitnet blenderbot blenderbot-small bloom camembert codegen cohere cohere2 cohere2_moe cpmant ctrl cwm
    data2vec-text deepseek_v2 deepseek_v3 deepseek_v4 diffllama doge dory electra ergo ernie ernie4_5 ernie4_5_moe
    exaone exaone4 exaone_moe falcon falcon_h1 falcon_mamba flex_olmo flint gemma gemma2 gemma3_text
    gemma4_unified_text glm glm4 glm4_moe gpt-sw3 gpt2 gpt_bigcode gpt_neo gpt_neox gpt_neox_japanese gpt_oss gptj
    granite granite_swa granitemoe granitemoe_swa granitemoeshared helium hrm_text hunyuan_v1_dense hunyuan_v1_moe
    hy_v3 hy_v4 hyperclovax inkling_text internlm3 iquestcoder jais2 jamba jetmoe kolibri1 laguna lara_mini lfm2
    lfm3 llama llama4_text mamba mamba2 marian mbart megatron-bert mellum mimo_v2_flash minicpm5_moe minimax
    minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mixtral modernbert-decoder moshi mpt mvp nanochat
    nemotron nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe openai-gpt opt param2moe pegasus persimmon phi phi3
    phimoe plbart prophetnet qwen2 qwen2_moe qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen4_exp_text
    qwen4_moe_text qwen4_text recurrent_gemma rembert roberta roberta-prelayernorm roformer rwkv sarvam_moe seed_oss
    smollm3 solar_open stablelm starcoder2 trocr vaultgemma whisper xglm xlm-roberta xlm-roberta-xl xlnet xlstm
    """.split()  # noqa: SIM905
)
VOCAB_SIZE = 97
# Each family takes those of the keys that its config has.
SIZES = {
    **{"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    **dict.fromkeys(("hidden_size", "n_embd", "d_model", "word_embed_proj_dim"), 32),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "intermediate_size_mlp", "decoder_ffn_dim"), 48),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "decoder_layers", "encoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("max_position_embeddings", "n_positions", "max_seq_len"), 64),
    **dict.fromkeys(("head_dim", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "state_size"), 8),
    **{"num_key_value_heads": 2, "kv_lora_rank": 16, "q_lora_rank": 16, "sliding_window": 5, "rotary_dim": 4},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 16),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **{"num_experts_per_tok": 2, "moe_k": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
}
OWN: dict[str, dict[str, Any]] = {
    **{family: {"num_key_value_heads": 4} for family in ("deepseek_v2", "deepseek_v3")},
    **{
        family: {"layer_types": ["linear_attention", "full_attention"]}
        for family in ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
    },
    "falcon_h1": {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 4},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 8, "chunk_size": 4},
    "mamba2": {"num_heads": 8, "n_groups": 1, "chunk_size": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"]},
}


def config_of(family: str, **changes: Any) -> Any:
    """Two layers of width 32, with no dropout."""
    import transformers

    stock = transformers.AutoConfig.for_model(family).to_dict()
    values = {key: value for key, value in SIZES.items() if key in stock}
    if stock.get("sliding_window") is None:
        values.pop("sliding_window", None)
    random = [key for key, value in stock.items() if ("drop" in key or "jitter" in key) and isinstance(value, float)]
    return transformers.AutoConfig.for_model(
        family, **values | dict.fromkeys(random, 0.0) | OWN.get(family, {}) | changes
    )


def model_of(family: str, **changes: Any) -> Any:
    """The same on every call, in float32 and training mode. Noise keeps zero biases from hiding faults."""
    import torch
    import transformers

    with torch.random.fork_rng(devices=()), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config_of(family, **changes)).float().train()
        for weight in model.parameters():
            weight.add_(0.08 * torch.randn_like(weight))
    return model
