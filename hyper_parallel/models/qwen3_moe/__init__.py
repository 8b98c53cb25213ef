"""Qwen3-MoE: Qwen3's attention, and routed experts in all layers or in some."""

from hyper_parallel.models.qwen3_moe.model import Qwen3Moe, Qwen3MoeConfig
from hyper_parallel.models.qwen3_moe.spec import Qwen3MoeSpec

__all__ = ["Qwen3Moe", "Qwen3MoeConfig", "Qwen3MoeSpec"]
