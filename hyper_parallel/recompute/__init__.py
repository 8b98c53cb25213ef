"""Activation checkpointing: drop what a block saves for backward, and run the block again to get it back."""

from hyper_parallel.platform.common.replay import is_replaying, remembered
from hyper_parallel.recompute.wrap import apply_activation_checkpointing, checkpoint_wrapper

__all__ = ["apply_activation_checkpointing", "checkpoint_wrapper", "is_replaying", "remembered"]
