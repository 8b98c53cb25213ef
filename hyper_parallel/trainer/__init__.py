"""Trains a language model from a config."""

from hyper_parallel.trainer.config import Config
from hyper_parallel.trainer.config_file import load_config
from hyper_parallel.trainer.loop import Trainer

__all__ = ["Config", "Trainer", "load_config"]
