"""Mixtures of experts, and the styles that spread them over ranks."""

from hyper_parallel.expert_parallel.balancing import balance_experts, router_loss
from hyper_parallel.expert_parallel.layer import MixtureOfExperts
from hyper_parallel.expert_parallel.router import RouterOptions
from hyper_parallel.expert_parallel.styles import ExpertParallel, ExpertTensorParallel, RouterContextParallel

__all__ = [
    "ExpertParallel",
    "ExpertTensorParallel",
    "MixtureOfExperts",
    "RouterContextParallel",
    "RouterOptions",
    "balance_experts",
    "router_loss",
]
