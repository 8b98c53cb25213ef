"""TRL's trainers for a sharded model, or for one that they are to shard. They also take `mesh=`."""

from hyper_parallel.integrations import private
from hyper_parallel.integrations.transformers import ShardedTrainerMixin

__all__ = ["ShardedDPOTrainer", "ShardedSFTTrainer"]

private.require("trl.trainer.utils")


class ShardedSFTTrainer(ShardedTrainerMixin, private.require("trl.SFTTrainer")):  # type: ignore[misc]
    """`trl.SFTTrainer`."""


class ShardedDPOTrainer(ShardedTrainerMixin, private.require("trl.DPOTrainer")):  # type: ignore[misc]
    """`trl.DPOTrainer`. The reference model is sharded like the model."""
