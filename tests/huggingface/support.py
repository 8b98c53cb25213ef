"""Tiny transformers models, and ours sharded."""

import json

import numpy as np

import hyper_parallel as hp
from hyper_parallel import models

IDS = np.random.default_rng(0).integers(0, 67, (2, 23))
SIZES = {
    **{"vocab_size": 67, "hidden_size": 32, "intermediate_size": 44, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64},
}
_SHORT = {"original_max_position_embeddings": 16}
VARIANTS = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True, "rope_theta": 500.0, "rms_norm_eps": 1e-2}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "llama3": (
        "llama",
        {"rope_scaling": {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1, "high_freq_factor": 4, **_SHORT}},
    ),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, **_SHORT}}),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "window": ("qwen3", {"head_dim": 8, "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 0}),
}


def reference(variant):
    """Its weights are large, so that a wrong position or a lost bias shows in the logits."""
    import torch
    import transformers

    family, options = VARIANTS[variant]
    config = transformers.AutoConfig.for_model(family, **SIZES, **json.loads(json.dumps(options)))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return model


def reference_logits(model_or_folder, ids=IDS):
    import torch
    import transformers

    model = model_or_folder
    if not isinstance(model, torch.nn.Module):
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            model, dtype="float32", output_loading_info=True
        )
        assert not any(found.values()), found
    with torch.no_grad():
        return model(torch.from_numpy(ids)).logits.numpy()


def our_logits(model, ids=IDS):
    platform = hp.get_platform()
    with platform.autograd.no_grad():
        return platform.memory.to_numpy(model(platform.memory.from_numpy(ids, "cpu")))


def sharded(config):
    with hp.init_empty_weights():
        model = models.Llama(config)
    for module in (*model.model.layers, model):
        hp.fully_shard(module)
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))
