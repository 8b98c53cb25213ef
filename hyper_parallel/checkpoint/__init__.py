"""Checkpoints that load into any layout, on either framework."""

from hyper_parallel.checkpoint.folders import latest_checkpoint, list_checkpoints, prune_checkpoints, remove_checkpoint
from hyper_parallel.checkpoint.load import LoadResult, load_checkpoint
from hyper_parallel.checkpoint.reader import Checkpoint
from hyper_parallel.checkpoint.save import PendingSave, save_checkpoint
from hyper_parallel.errors import CheckpointError, CheckpointMismatchError, DamagedCheckpointError

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "CheckpointMismatchError",
    "DamagedCheckpointError",
    "LoadResult",
    "PendingSave",
    "latest_checkpoint",
    "list_checkpoints",
    "load_checkpoint",
    "prune_checkpoints",
    "remove_checkpoint",
    "save_checkpoint",
]
