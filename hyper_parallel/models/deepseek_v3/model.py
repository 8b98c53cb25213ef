"""DeepSeek-V3's layers, with transformers' names."""

from __future__ import annotations

import math

from hyper_parallel.expert_parallel import MixtureOfExperts
from hyper_parallel.models.deepseek_v3.config import DeepseekV3Config
from hyper_parallel.models.moe import MoE
from hyper_parallel.nn import AttentionCore, AttentionMask, Init, Layer, Linear, RMSNorm
from hyper_parallel.platform import Tensor, memory, ops

_LATENT_EPS = 1e-6  # transformers does not give these norms rms_norm_eps


class SharedKey(Layer):
    """The rotated part of the keys passes here on its way to all heads, so that a plan can meet it."""

    def forward(self, key: Tensor) -> Tensor:
        return key


class LatentAttention(Layer):
    """Keys and values, and queries if they have a rank, are expanded from narrow latents."""

    def __init__(self, config: DeepseekV3Config, init: Init) -> None:
        super().__init__()
        size, heads, bias = config.hidden_size, config.num_attention_heads, config.qkv_bias
        self.q_rank, self.kv_rank, self.is_interleaved = config.q_lora_rank, config.kv_lora_rank, config.rope_interleave
        self.plain_size, self.rope_size, self.value_size = config.qk_nope_head_dim, config.head_size, config.v_head_dim
        self.score_factor = config.score_factor
        if self.q_rank is None:
            self.q_proj = Linear(size, heads * config.key_size, init=init / "q_proj")
        else:
            self.q_a_proj = Linear(size, self.q_rank, bias, init=init / "q_a_proj")
            self.q_a_layernorm = RMSNorm(self.q_rank, _LATENT_EPS, init=init / "q_a_layernorm")
            self.q_b_proj = Linear(self.q_rank, heads * config.key_size, init=init / "q_b_proj")
        self.kv_a_proj_with_mqa = Linear(size, self.kv_rank + self.rope_size, bias, init=init / "kv_a_proj_with_mqa")
        self.kv_a_layernorm = RMSNorm(self.kv_rank, _LATENT_EPS, init=init / "kv_a_layernorm")
        self.kv_b_proj = Linear(self.kv_rank, heads * (self.plain_size + self.value_size), init=init / "kv_b_proj")
        self.shared_key, self.core = SharedKey(), AttentionCore()
        self.o_proj = Linear(heads * self.value_size, size, config.o_bias, init=init / "o_proj")

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor, mask: AttentionMask | None = None) -> Tensor:
        query = self.q_proj(hidden) if self.q_rank is None else self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden)))
        latent, shared = ops.split(self.kv_a_proj_with_mqa(hidden), [self.kv_rank, self.rope_size], 2)
        query, turning = _heads(query, self.plain_size, self.rope_size)
        key, value = _heads(self.kv_b_proj(self.kv_a_layernorm(latent)), self.plain_size, self.value_size)
        (batch, heads, length, _), dtype = value.shape, memory.dtype_name(value)
        cos, sin = ops.cast(cos, dtype), ops.cast(sin, dtype)
        shared = self.shared_key(shared)
        shared = self._rotated(shared.reshape((batch, 1, length, self.rope_size)), cos, sin)
        key = ops.cat([key, shared + memory.zeros((1, heads, 1, 1), dtype, memory.device_of(value))], 3)
        query = ops.cat([query, self._rotated(turning, cos, sin)], 3)
        mixed = self.core(query if self.score_factor == 1 else query * self.score_factor, key, value, mask)
        output: Tensor = self.o_proj(ops.transpose(mixed, 1, 2).reshape((batch, length, heads * self.value_size)))
        return output

    def _rotated(self, tensor: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Interleaved channels come out in halves. Queries and keys do so alike, which leaves their products."""
        if self.is_interleaved:
            pairs = tensor.reshape((math.prod(tensor.shape[:3]), self.rope_size // 2, 2))
            tensor = ops.transpose(pairs, 1, 2).reshape(tensor.shape)
        return ops.rotary(tensor, cos, sin)


def _heads(projected: Tensor, first: int, second: int) -> tuple[Tensor, Tensor]:
    """The two parts of each head, as [batch, heads, seq, width]."""
    batch, length, width = projected.shape
    heads = ops.transpose(projected.reshape((batch, length, width // (first + second), first + second)), 1, 2)
    one, other = ops.split(heads, [first, second], 3)
    return one, other


class DeepseekV3Mixture(MixtureOfExperts):
    shared_name, bias_name = "shared_experts", "e_score_correction_bias"


class DeepseekV3(MoE):
    """It is built and called like `MoE`. `balance_experts` moves its routers' biases."""

    config: DeepseekV3Config
    mixture_class = DeepseekV3Mixture

    def build_attention(self, init: Init) -> Layer:
        return LatentAttention(self.config, init)
