"""Language models that run on both frameworks. They know nothing of meshes: plans are applied from outside."""

from hyper_parallel.models.config import LlamaConfig, MoEConfig
from hyper_parallel.models.deepseek_v3 import DeepseekV3, DeepseekV3Config, DeepseekV3Spec
from hyper_parallel.models.huggingface import from_pretrained, load_pretrained, pretrained_config, save_pretrained
from hyper_parallel.models.llama import Llama
from hyper_parallel.models.llama_plan import context_parallel_plan, expert_parallel_plan, tensor_parallel_plan
from hyper_parallel.models.llama_spec import LlamaSpec, MoESpec
from hyper_parallel.models.moe import MoE
from hyper_parallel.models.qwen3_moe import Qwen3Moe, Qwen3MoeConfig, Qwen3MoeSpec
from hyper_parallel.models.spec import ModelSpec, Part, get_model_spec, register_model_spec
from hyper_parallel.models.transformers_spec import TransformersSpec

__all__ = [
    "DeepseekV3",
    "DeepseekV3Config",
    "DeepseekV3Spec",
    "Llama",
    "LlamaConfig",
    "LlamaSpec",
    "MoE",
    "MoEConfig",
    "MoESpec",
    "ModelSpec",
    "Part",
    "Qwen3Moe",
    "Qwen3MoeConfig",
    "Qwen3MoeSpec",
    "context_parallel_plan",
    "expert_parallel_plan",
    "from_pretrained",
    "get_model_spec",
    "load_pretrained",
    "pretrained_config",
    "register_model_spec",
    "save_pretrained",
    "tensor_parallel_plan",
]


for _spec in (LlamaSpec(), MoESpec(), Qwen3MoeSpec(), DeepseekV3Spec(), TransformersSpec()):
    register_model_spec(_spec)
