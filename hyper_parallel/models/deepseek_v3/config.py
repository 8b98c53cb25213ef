"""The shape of DeepSeek-V3."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import Field, model_validator
from typing_extensions import Self

from hyper_parallel.expert_parallel import RouterOptions
from hyper_parallel.models.config import MoEConfig


class DeepseekV3Config(MoEConfig):
    """`intermediate_size` is the width of the first layers, and `head_dim` that of the rotated part of a head."""

    aliases: ClassVar[dict[str, tuple[str, ...]]] = MoEConfig.aliases | {
        "n_routed_experts": ("num_experts",),
        "qk_rope_head_dim": ("head_dim",),
    }
    free_keys: ClassVar[set[str]] = MoEConfig.free_keys | {"router_bias_update_rate"}  # it has the bias in any case

    q_lora_rank: int | None = Field(96, ge=1, description="Width of the queries' latent; null for none.")
    kv_lora_rank: int = Field(32, ge=1, description="Width of the latent of the keys and values.")
    qk_nope_head_dim: int = Field(32, ge=1, description="Width of the part of a head that is not rotated.")
    v_head_dim: int = Field(32, ge=1, description="Width of a value head.")
    rope_interleave: bool = Field(True, description="Neighbouring channels rotate together, and not the two halves.")
    first_k_dense_replace: int = Field(1, ge=0, description="So many of the first layers have no experts.")
    moe_intermediate_size: int = Field(64, ge=1, description="Width of each expert.")
    n_shared_experts: int = Field(1, ge=0, description="Experts that all tokens visit.")
    n_group: int = Field(1, ge=1, description="Groups of routed experts.")
    topk_group: int = Field(1, ge=1, description="Groups within which a token chooses its experts.")
    routed_scaling_factor: float = Field(2.5, ge=0, description="On the output of the routed experts.")
    router_score_function: Literal["sigmoid"] = "sigmoid"
    router_aux_loss_coef: float = Field(1e-4, ge=0)
    router_bias_update_rate: float = Field(1e-3, ge=0)
    qk_norm: Literal[False] = False
    shared_expert_intermediate_size: Literal[0] = 0

    @property
    def key_size(self) -> int:
        return self.qk_nope_head_dim + self.head_size

    @property
    def score_factor(self) -> float:
        """YaRN's `mscale_all_dim` sharpens attention as a whole, and not only its rotated part."""
        scaling = self.rope_scaling or {}
        growth: float = 0.1 * (scaling.get("mscale_all_dim") or 0) * math.log(max(scaling.get("factor") or 1, 1))
        return (1 + growth) ** 2

    @property
    def expert_layers(self) -> list[int]:
        return list(range(self.first_k_dense_replace, self.num_hidden_layers))

    @property
    def expert_size(self) -> int:
        return self.moe_intermediate_size

    @property
    def shared_size(self) -> int:
        return self.n_shared_experts * self.moe_intermediate_size

    @property
    def router(self) -> RouterOptions:
        groups, top_groups, scale = self.n_group, self.topk_group, self.routed_scaling_factor
        return replace(
            super().router, groups=groups, top_groups=top_groups, scale=scale, keeps_bias=True, float32_logits=True
        )

    @model_validator(mode="after")
    def _check_latent_heads(self) -> Self:
        if self.kv_heads != self.num_attention_heads:
            raise ValueError(
                f"Latent attention has a key head for each of its {self.num_attention_heads} query heads, so "
                f"num_key_value_heads cannot be {self.kv_heads}. Leave it out."
            )
        return self
