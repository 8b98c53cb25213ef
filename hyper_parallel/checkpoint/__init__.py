"""Checkpoints that load into any layout, on either framework."""

from hyper_parallel.checkpoint.callback import CheckpointCallback
from hyper_parallel.checkpoint.folders import latest_checkpoint, list_checkpoints, prune_checkpoints, remove_checkpoint
from hyper_parallel.checkpoint.load import LoadResult, load_checkpoint
from hyper_parallel.checkpoint.model_state import get_model_state_dict, set_model_state_dict
from hyper_parallel.checkpoint.optimizer_state import (
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from hyper_parallel.checkpoint.reader import Checkpoint
from hyper_parallel.checkpoint.save import PendingSave, save_checkpoint
from hyper_parallel.checkpoint.state_options import StateDictOptions
from hyper_parallel.errors import CheckpointError, CheckpointMismatchError, DamagedCheckpointError

__all__ = [
    "Checkpoint",
    "CheckpointCallback",
    "CheckpointError",
    "CheckpointMismatchError",
    "DamagedCheckpointError",
    "LoadResult",
    "PendingSave",
    "StateDictOptions",
    "get_model_state_dict",
    "get_optimizer_state_dict",
    "get_state_dict",
    "latest_checkpoint",
    "list_checkpoints",
    "load_checkpoint",
    "prune_checkpoints",
    "remove_checkpoint",
    "save_checkpoint",
    "set_model_state_dict",
    "set_optimizer_state_dict",
    "set_state_dict",
]
