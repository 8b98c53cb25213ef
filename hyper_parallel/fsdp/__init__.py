"""Fully sharded data parallel, written once for both frameworks."""

from hyper_parallel.core.deferred_init import init_empty_weights, materialize
from hyper_parallel.core.grads import full_grad
from hyper_parallel.core.state_dict import full_state_dict, load_full_state_dict
from hyper_parallel.fsdp.api import fully_shard
from hyper_parallel.fsdp.module import FSDPModule, gathered, register_fsdp_forward_method
from hyper_parallel.fsdp.policies import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from hyper_parallel.optim.clip import LossScaler, all_finite, clip_grad_norm_

__all__ = [
    "CPUOffloadPolicy",
    "FSDPModule",
    "LossScaler",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "all_finite",
    "clip_grad_norm_",
    "full_grad",
    "full_state_dict",
    "fully_shard",
    "gathered",
    "init_empty_weights",
    "load_full_state_dict",
    "materialize",
    "register_fsdp_forward_method",
]
