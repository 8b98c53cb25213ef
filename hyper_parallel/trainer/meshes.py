"""Which ranks do what."""

from __future__ import annotations

import numpy as np

from hyper_parallel.dtensor import init_device_mesh
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Tensor
from hyper_parallel.trainer.config import TrainConfig

AXES = ("pp", "dp_replicate", "dp_shard", "cp", "tp")  # neighbouring ranks share the last, which talks most


class Meshes:
    def __init__(self, train: TrainConfig) -> None:
        shape = [getattr(train.accelerator, axis) for axis in AXES]
        self.world = init_device_mesh(train.device, shape, mesh_dim_names=AXES)
        self.weights = self.world["dp_replicate", "dp_shard"]  # for fully_shard
        self.stages = self.world["pp"] if train.accelerator.pp > 1 else None
        # Ranks that differ in these two read different samples.
        self.data_ranks = self.weights.size()
        replica, shard = self.weights.get_coordinate()
        self.data_rank = replica * self.weights.size("dp_shard") + shard
        # The step's loss is the sum of these ranks' losses. Tensor-parallel ranks all hold the same one.
        holders = self.world["pp", "dp_replicate", "dp_shard", "cp"].mesh.ravel().tolist()
        self.loss_group = get_platform().comm.group(holders, train.device, "metrics")
        self.everyone = get_platform().comm.group(None, train.device, "metrics")

    def total(self, loss: Tensor) -> float:
        """The sum of the ranks' parts of a loss."""
        return float(self.loss_group.all_reduce([get_platform().memory.contiguous(loss)], "summing the loss")()[0])

    def on_any_rank(self, *flags: bool) -> list[bool]:
        memory = get_platform().memory
        own = memory.from_numpy(np.array(flags, np.float32), self.everyone.device_type)
        return [bool(n) for n in memory.to_numpy(self.everyone.all_reduce([own], "agreeing on what is next")()[0])]
