"""The shape of a Llama whose feed-forward layers are mixtures of experts."""

from __future__ import annotations

from typing import Literal

from pydantic import Field, model_validator
from typing_extensions import Self

from hyper_parallel.models.llama_config import LlamaConfig


class MoEConfig(LlamaConfig):
    """`intermediate_size` is the width of each expert."""

    num_experts: int = Field(8, ge=1, le=1 << 16, description="`moe` only: experts in each layer.")
    num_experts_per_tok: int = Field(2, ge=1, description="`moe` only: experts that each token visits.")
    shared_expert_intermediate_size: int = Field(
        0, ge=0, description="`moe` only: width of an expert that all tokens visit; 0 for none."
    )
    router_score_function: Literal["softmax", "sigmoid"] = Field(
        "softmax", description="`moe` only: what turns the router's logits into scores."
    )
    norm_topk_prob: bool = Field(True, description="`moe` only: a token's chosen scores are scaled to add up to 1.")
    router_aux_loss_coef: float = Field(0.01, ge=0, description="`moe` only: weight of the load-balance loss.")
    router_z_loss_coef: float = Field(0.0, ge=0, description="`moe` only: weight of the z-loss.")
    router_bias_update_rate: float = Field(
        0.0, ge=0, description="`moe` only: how far a step moves each expert's bias; 0 for no bias."
    )

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError(
                f"num_experts_per_tok {self.num_experts_per_tok} cannot be more than num_experts {self.num_experts}."
            )
        return self


MOE_KEYS = tuple(key for key in MoEConfig.model_fields if key not in LlamaConfig.model_fields)
