"""Language models that run on both frameworks. They know nothing of meshes: plans are applied from outside."""

from hyper_parallel.models.huggingface import from_pretrained, load_pretrained, pretrained_config, save_pretrained
from hyper_parallel.models.llama import Llama
from hyper_parallel.models.llama_config import LlamaConfig
from hyper_parallel.models.llama_plan import context_parallel_plan, expert_parallel_plan, tensor_parallel_plan
from hyper_parallel.models.moe import MoE
from hyper_parallel.models.moe_config import MoEConfig

__all__ = [
    "Llama",
    "LlamaConfig",
    "MoE",
    "MoEConfig",
    "context_parallel_plan",
    "expert_parallel_plan",
    "from_pretrained",
    "load_pretrained",
    "pretrained_config",
    "save_pretrained",
    "tensor_parallel_plan",
]
