"""Language models that run on both frameworks. They know nothing of meshes: plans are applied from outside."""

from hyper_parallel.models.huggingface import from_pretrained, load_pretrained, pretrained_config, save_pretrained
from hyper_parallel.models.llama import Llama
from hyper_parallel.models.llama_config import LlamaConfig

__all__ = ["Llama", "LlamaConfig", "from_pretrained", "load_pretrained", "pretrained_config", "save_pretrained"]
