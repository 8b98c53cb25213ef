"""Checkpoints that load into any layout, on either framework."""

from hyper_parallel.checkpoint.background import PendingSave as PendingSave
from hyper_parallel.checkpoint.errors import CheckpointError
from hyper_parallel.checkpoint.errors import CheckpointMismatchError as CheckpointMismatchError
from hyper_parallel.checkpoint.errors import DamagedCheckpointError as DamagedCheckpointError
from hyper_parallel.checkpoint.folders import latest_checkpoint
from hyper_parallel.checkpoint.folders import list_checkpoints as list_checkpoints
from hyper_parallel.checkpoint.folders import prune_checkpoints as prune_checkpoints
from hyper_parallel.checkpoint.folders import remove_checkpoint as remove_checkpoint
from hyper_parallel.checkpoint.load import LoadResult as LoadResult
from hyper_parallel.checkpoint.load import load_checkpoint
from hyper_parallel.checkpoint.reader import Checkpoint as Checkpoint
from hyper_parallel.checkpoint.save import save_checkpoint

# The other names above are public as hyper_parallel.checkpoint.NAME.
__all__ = ["CheckpointError", "latest_checkpoint", "load_checkpoint", "save_checkpoint"]
