"""Qwen3-MoE and DeepSeek-V3: the configs on the hub, and tiny ones that use each of their keys."""

import json

import numpy as np

QWEN3_30B = {
    **{"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "torch_dtype": "bfloat16"},
    **{"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "moe_intermediate_size": 768},
    **{"num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128},
    **{"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True, "decoder_sparse_step": 1},
    **{"mlp_only_layers": [], "output_router_logits": False, "router_aux_loss_coef": 0.001, "hidden_act": "silu"},
    **{"max_position_embeddings": 40960, "rope_theta": 1e6, "rope_scaling": None, "rms_norm_eps": 1e-6},
    **{"max_window_layers": 48, "sliding_window": None, "use_sliding_window": False, "use_cache": True},
    **{"attention_bias": False, "attention_dropout": 0.0, "tie_word_embeddings": False, "initializer_range": 0.02},
    **{"bos_token_id": 151643, "eos_token_id": 151645},
}
QWEN3_235B = QWEN3_30B | {"hidden_size": 4096, "intermediate_size": 12288, "moe_intermediate_size": 1536}
QWEN3_235B |= {"num_hidden_layers": 94, "num_attention_heads": 64, "max_window_layers": 94}
DEEPSEEK_V3 = {
    **{"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "torch_dtype": "bfloat16"},
    "auto_map": {
        "AutoConfig": "configuration_deepseek.DeepseekV3Config",
        "AutoModel": "modeling_deepseek.DeepseekV3Model",
        "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
    },
    **{"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048},
    **{"num_hidden_layers": 61, "num_attention_heads": 128, "num_key_value_heads": 128, "first_k_dense_replace": 3},
    **{"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    **{"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4},
    **{"norm_topk_prob": True, "routed_scaling_factor": 2.5, "scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    **{"moe_layer_freq": 1, "ep_size": 1, "aux_loss_alpha": 0.001, "seq_aux": True, "num_nextn_predict_layers": 1},
    **{"max_position_embeddings": 163840, "rope_theta": 10000, "rms_norm_eps": 1e-6, "hidden_act": "silu"},
    "rope_scaling": {
        **{"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096},
        **{"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    **{"attention_bias": False, "attention_dropout": 0.0, "tie_word_embeddings": False, "initializer_range": 0.02},
    **{"bos_token_id": 0, "eos_token_id": 1, "pretraining_tp": 1, "use_cache": True},
}
FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}

IDS = np.random.default_rng(0).integers(0, 256, (1, 23))
_SIZES = {"vocab_size": 256, "hidden_size": 24, "intermediate_size": 22, "moe_intermediate_size": 12}
_SIZES |= {"num_hidden_layers": 3, "num_attention_heads": 4}
QWEN = {**_SIZES, "num_key_value_heads": 2, "head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2}
DEEPSEEK = {
    **{**_SIZES, "num_key_value_heads": 4, "q_lora_rank": 12, "kv_lora_rank": 10, "first_k_dense_replace": 1},
    **{"qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "v_head_dim": 5},
    **{"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_LONG = {"max_position_embeddings": 64}
VARIANTS = {
    "qwen": ("qwen3_moe", QWEN | {"norm_topk_prob": True}),
    "qwen, some layers": (
        "qwen3_moe",
        {**QWEN, "num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3], "attention_bias": True}
        | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 5, "tie_word_embeddings": True}
        | {"output_router_logits": True, "router_aux_loss_coef": 0.5, "rope_scaling": YARN, **_LONG},
    ),
    "deepseek": (
        "deepseek_v3",
        DEEPSEEK | _LONG | {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}, "rms_norm_eps": 0.1},
    ),
    "deepseek, plain": (
        "deepseek_v3",
        {**DEEPSEEK, "q_lora_rank": None, "rope_interleave": False, "n_shared_experts": 0, "first_k_dense_replace": 0}
        | {
            "norm_topk_prob": False,
            "routed_scaling_factor": 1.0,
            "n_group": 1,
            "topk_group": 1,
            "num_hidden_layers": 2,
        },
    ),
    "deepseek, wide": (
        "deepseek_v3",
        {**DEEPSEEK, "n_shared_experts": 3, "attention_bias": True, "v_head_dim": 17, "tie_word_embeddings": True}
        | {"first_k_dense_replace": 2, "topk_group": 1, "pad_token_id": int(IDS[0, 3])},
    ),
}


def reference(variant):
    """Its weights are large, so that a wrong position or a lost bias shows. The biases make all scores negative."""
    import torch
    import transformers

    family, options = VARIANTS[variant]
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(options)))
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        mean = -1.5 if name.endswith("correction_bias") else 1.0 if "norm" in name else 0.0
        torch.nn.init.normal_(tensor, mean, 0.25)
    return model
