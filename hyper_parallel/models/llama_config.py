"""The shape of a Llama."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator
from typing_extensions import Self

from hyper_parallel.models.rope_scaling import rope_frequencies


class LlamaConfig(BaseModel):
    """The keys are Hugging Face's wherever it has one."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    vocab_size: int = Field(256, ge=1, description="Number of token ids.")
    hidden_size: int = Field(128, ge=1, description="Width of the residual stream.")
    intermediate_size: int = Field(352, ge=1, description="Width of the feed-forward layer.")
    num_hidden_layers: int = Field(4, ge=1, le=4096, description="Number of decoder layers.")
    num_attention_heads: int = Field(4, ge=1, description="Number of query heads.")
    num_key_value_heads: int | None = Field(None, ge=1, description="Key and value heads; by default one a query head.")
    head_dim: int | None = Field(None, ge=2, description="Width of a head; by default `hidden_size` over the heads.")
    max_position_embeddings: int = Field(2048, ge=1, description="Context length recorded on export; not a limit.")
    rms_norm_eps: float = Field(1e-6, gt=0, description="Added to the mean square in each norm.")
    rope_theta: float = Field(10000.0, gt=0, description="Base of the rotary frequencies.")
    rope_scaling: dict[str, Any] | None = Field(None, description="Hugging Face's `rope_scaling`.")
    sliding_window: int | None = Field(None, ge=1, description="Each token sees only this many of the latest.")
    tie_word_embeddings: bool = Field(False, description="The head shares the embedding's weight.")
    qkv_bias: bool = Field(False, description="Biases on the query, key and value projections, as in Qwen2.")
    o_bias: bool = Field(False, description="A bias on attention's output projection.")
    mlp_bias: bool = Field(False, description="Biases in the feed-forward layer.")
    qk_norm: bool = Field(False, description="RMSNorm over each query and key head, as in Qwen3.")
    hidden_dropout: float = Field(0.0, ge=0, lt=1, description="Dropout on what attention and feed-forward add.")
    initializer_range: float = Field(0.02, gt=0, description="Standard deviation of the initial weights.")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        heads = self.num_attention_heads
        if self.head_dim is None and self.hidden_size % heads:
            raise ValueError(
                f"hidden_size {self.hidden_size} does not divide among num_attention_heads {heads}. Change one of "
                "them, or set head_dim."
            )
        if heads % self.kv_heads:
            raise ValueError(f"num_attention_heads {heads} must be a multiple of num_key_value_heads {self.kv_heads}.")
        if self.head_size % 2:
            raise ValueError(f"RoPE needs an even head_dim, not {self.head_size}. Change hidden_size or head_dim.")
        rope_frequencies(self.head_size, self.rope_theta, self.rope_scaling)
        return self
