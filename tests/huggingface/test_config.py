"""A config feature is implemented or refused, never ignored."""

import random

import numpy as np
import pytest

from hyper_parallel.models import LlamaConfig
from hyper_parallel.models.huggingface.config import from_hf_config, to_hf_config
from hyper_parallel.models.rope import rope_frequencies
from tests.huggingface.support import SIZES
from tests.models.open_models import DEEPSEEK_V3

LLAMA = {"model_type": "llama", **SIZES}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "model_type 'gemma'"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic' is not implemented"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "needs low_freq_factor"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 0}}, "positive number for factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ({"logit_softcap": 30, "use_something": False}, "logit_softcap=30, use_something=False"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}, "in one model"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"num_key_value_heads": 3}, "multiple of"),
    ],
)
def test_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        from_hf_config({**LLAMA, **changes}, "it")


@pytest.mark.parametrize(("given", "kept"), [(3, 3), (-1, -1), (None, None), (10**6, None)])
def test_the_pad_token_goes_both_ways(given, kept):
    config = from_hf_config({**LLAMA, "pad_token_id": given}, "it")
    assert config.pad_token_id == to_hf_config(config)["pad_token_id"] == kept


def test_nonsense_is_a_value_error():
    generator, keys = random.Random(0), [*to_hf_config(LlamaConfig(qk_norm=True)), "rope_parameters", "layer_types"]
    for _ in range(1000):
        changes = {
            key: generator.choice([None, -1, 0, 1.5, "x", [], [[]], {"a": 1}]) for key in generator.sample(keys, 2)
        }
        try:
            from_hf_config({**LLAMA, "model_type": generator.choice(["llama", "qwen3"]), **changes}, "it")
        except ValueError as error:
            assert "it " in str(error)


def test_the_keys_of_transformers_4():
    old = {"model_type": "qwen2", "rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4.0}}
    unused = {"sliding_window": 32768, "use_sliding_window": False, "use_mrope": False, "torch_dtype": "bfloat16"}
    config = from_hf_config({**LLAMA, **old, **unused}, "it")
    assert (config.rope_theta, config.sliding_window, config.qkv_bias, config.o_bias) == (1e6, None, True, False)
    assert config.rope_scaling == {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def test_kimi_k2_is_deepseek_v3():
    config = from_hf_config({**DEEPSEEK_V3, "model_type": "kimi_k2"}, "it")
    assert config == from_hf_config(DEEPSEEK_V3, "it")
    assert to_hf_config(config, "kimi_k2")["model_type"] == "deepseek_v3"
    with pytest.raises(ValueError, match="set that model_type in a copy"):
        from_hf_config({**DEEPSEEK_V3, "model_type": "renamed"}, "it")


def test_a_model_that_transformers_lacks_is_not_exported():
    with pytest.raises(ValueError, match="mlp_bias and qk_norm"):
        to_hf_config(LlamaConfig(mlp_bias=True, qk_norm=True))


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "yarn", "factor": 32.0},
        {"rope_type": "yarn", "factor": 32.0, "beta_fast": 16, "beta_slow": 2, "truncate": False},
        {"rope_type": "yarn", "factor": 32.0, "mscale": 1.0, "mscale_all_dim": 0.7},
        {"rope_type": "yarn", "factor": 32.0, "attention_factor": 1.5},
        {"rope_type": "yarn", "factor": 32.0, "truncate": None},
        {"rope_type": "yarn", "factor": 32.0}
        | dict.fromkeys(("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")),
    ],
)
def test_frequencies_at_real_sizes(scaling):
    import transformers
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    scaling = {**scaling, "original_max_position_embeddings": 8192}
    config = transformers.LlamaConfig(rope_theta=5e5, rope_scaling=dict(scaling), max_position_embeddings=32 * 8192)
    expected, factor = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](config)
    found = rope_frequencies(128, 5e5, scaling)
    np.testing.assert_allclose(found[0], expected, rtol=3e-6)
    assert found[1] == pytest.approx(factor)
