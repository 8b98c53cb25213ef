"""Hugging Face checkpoints, in and out. Only a transformers model needs transformers."""

from hyper_parallel.models.huggingface.config import pretrained_config
from hyper_parallel.models.huggingface.export import save_pretrained
from hyper_parallel.models.huggingface.load import from_pretrained, load_pretrained

__all__ = ["from_pretrained", "load_pretrained", "pretrained_config", "save_pretrained"]
