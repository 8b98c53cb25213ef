"""The shape of Qwen3-MoE. Its layers are those of our mixture of experts."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeInt

from hyper_parallel.models.config import MoEConfig
from hyper_parallel.models.moe import MoE


class Qwen3MoeConfig(MoEConfig):
    """`intermediate_size` is the width of the layers that have no experts."""

    moe_intermediate_size: int = Field(64, ge=1, description="Width of each expert.")
    decoder_sparse_step: int = Field(1, ge=1, description="Only the last of each so many layers has experts.")
    mlp_only_layers: Annotated[list[NonNegativeInt], AfterValidator(lambda given: sorted(set(given)))] = Field(
        [], description="Further layers that have none."
    )
    qk_norm: Literal[True] = True
    shared_expert_intermediate_size: Literal[0] = 0

    @property
    def expert_layers(self) -> list[int]:
        step = self.decoder_sparse_step
        return [n for n in range(step - 1, self.num_hidden_layers, step) if n not in self.mlp_only_layers]

    @property
    def expert_size(self) -> int:
        return self.moe_intermediate_size


class Qwen3Moe(MoE):
    """It is built and called like `MoE`, and has transformers' names for all weights but the experts'."""

    config: Qwen3MoeConfig
