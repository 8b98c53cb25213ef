"""Which ranks do what."""

from __future__ import annotations

import numpy as np

from hyper_parallel.dtensor import DeviceMesh, init_device_mesh
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Tensor
from hyper_parallel.runtime.process_group import current_world
from hyper_parallel.trainer.config import TrainConfig

AXES = ("pp", "dp_replicate", "dp_shard", "cp", "tp")  # neighbouring ranks share the last, which talks most
_WITH_CP = "dp_shard_cp"


class Meshes:
    def __init__(self, train: TrainConfig) -> None:
        shape = [getattr(train.accelerator, axis) for axis in AXES]
        self._sent_before = current_world().bytes_sent.copy()
        self.world = init_device_mesh(train.device, shape, mesh_dim_names=AXES)
        self.weights = _for_sharding(self.world)
        self.experts: DeviceMesh | None = None  # the ranks that hold different experts
        self.expert_weights = self.weights  # those that hold the same
        if (ep := train.accelerator.ep) > 1:
            finer = [*shape[:2], shape[2] // ep, ep, *shape[3:]]
            with_ep = init_device_mesh(train.device, finer, mesh_dim_names=(*AXES[:3], "ep", *AXES[3:]))
            self.experts, self.expert_weights = with_ep["ep"], _for_sharding(with_ep)
        self.stages = self.world["pp"] if train.accelerator.pp > 1 else None
        # Ranks that differ in these two read different samples.
        replica, shard = map(self.world.get_local_rank, ("dp_replicate", "dp_shard"))
        self.data_ranks = train.accelerator.dp_replicate * train.accelerator.dp_shard
        self.data_rank = replica * train.accelerator.dp_shard + shard
        # The step's loss is the sum of these ranks' losses. Tensor-parallel ranks all hold the same one.
        holders = self.world["pp", "dp_replicate", "dp_shard", "cp"].mesh.ravel().tolist()
        self.loss_group = get_platform().comm.group(holders, train.device, "metrics")
        self.everyone = get_platform().comm.group(None, train.device, "metrics")

    def forget_traffic(self) -> None:
        self._sent_before = current_world().bytes_sent.copy()

    def bytes_sent(self) -> dict[str, int]:
        """This rank's traffic so far, by axis."""
        sent = current_world().bytes_sent - self._sent_before
        sent["dp_shard"] += sent[_WITH_CP]
        return {axis: sent[axis] for axis in (*AXES, "ep")}

    def total(self, loss: Tensor) -> float:
        """The sum of the ranks' parts of a loss."""
        return float(self.loss_group.all_reduce([get_platform().memory.contiguous(loss)], "summing the loss")()[0])

    def on_any_rank(self, *flags: bool) -> list[bool]:
        memory = get_platform().memory
        own = memory.from_numpy(np.array(flags, np.float32), self.everyone.device_type)
        return [bool(n) for n in memory.to_numpy(self.everyone.all_reduce([own], "agreeing on what is next")()[0])]


def _for_sharding(world: DeviceMesh) -> DeviceMesh:
    """Context-parallel ranks hold different tokens, so fully_shard sums over them too."""
    if world.size("cp") == 1:
        return world["dp_replicate", "dp_shard"]
    world["dp_shard", "cp"].flatten(_WITH_CP)
    return world["dp_replicate", _WITH_CP]
