"""Which framework and device a run uses, and which ranks do what."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from hyper_parallel.context_parallel.tokens import Arrangement
from hyper_parallel.core.axes import Axes
from hyper_parallel.data.balance import Balance
from hyper_parallel.data.loader import Batches
from hyper_parallel.data.samples import Samples
from hyper_parallel.dtensor import DeviceMesh, init_device_mesh
from hyper_parallel.errors import UsageError
from hyper_parallel.platform import Tensor, get_platform, memory, ops
from hyper_parallel.platform.common.collectives import filled_ranges
from hyper_parallel.platform.common.comm import select_device
from hyper_parallel.platform.common.lengths import KnownCut
from hyper_parallel.platform.common.transfers import finish_checks
from hyper_parallel.runtime.process_group import current_world
from hyper_parallel.trainer.batch_shape import micro_batch_count
from hyper_parallel.trainer.config import AXES, Config, TrainConfig

_WITH_CP = "dp_shard_cp"


def choose_hardware(config: Config) -> Config:
    """The config with `backend` and `device` by name, after checking that they can run it."""
    train = config.train
    platform = get_platform(None if train.backend == "auto" else train.backend)
    if platform is not get_platform():
        raise UsageError(f"This process already uses {get_platform().name}. Train on {platform.name} in another one.")
    available = platform.device.available()
    device = available[0] if train.device == "auto" else train.device
    if device not in available:
        raise UsageError(
            f"{platform.name} finds no {device} device here. Set train.device to {' or '.join(available)}."
        )
    select_device(platform.device, device, current_world())
    if train.mixed_precision.enabled:
        _check_dtype(train.mixed_precision.param_dtype, device)
    return config.with_values({"train.backend": platform.name, "train.device": device})


def _check_dtype(dtype: str, device: str) -> None:
    platform = get_platform()
    square = memory.zeros((2, 2), dtype, device)
    try:
        memory.to_numpy(ops.linear(square, square))
    except (RuntimeError, TypeError):
        raise UsageError(
            f"{platform.name} cannot compute in {dtype} on {device}. Choose another train.mixed_precision.param_dtype, "
            "such as float16."
        ) from None


class ParallelDims:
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
        tp, cp = (self.world[axis] if self.world.size(axis) > 1 else None for axis in ("tp", "cp"))
        self.axes = Axes(
            self.world,
            self.world["dp_replicate", "dp_shard"],
            self.weights,
            self.expert_weights,
            tp,
            cp,
            self.experts,
            self.stages,
        )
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
        total = float(self.loss_group.all_reduce([memory.contiguous(loss)], "summing the loss")()[0])
        finish_checks()  # the device has just caught up, and no step may follow a bad batch
        return total

    def sequence_cuts(self, length: int) -> list[KnownCut]:
        """How a sequence lies on the context-parallel ranks, and each one's part on the tensor-parallel ranks."""
        cp, tp = self.world["cp"].get_group(), self.world["tp"].get_group()
        slots = Arrangement.of(length, cp.size, True).slots
        return [(cp, slots), (tp, filled_ranges(len(slots[cp.index]), tp.size))]

    def on_any_rank(self, *flags: bool) -> list[bool]:
        own = memory.from_numpy(np.array(flags, np.float32), self.everyone.device_type)
        return [bool(n) for n in memory.to_numpy(self.everyone.all_reduce([own], "agreeing on what is next")()[0])]


def _for_sharding(world: DeviceMesh) -> DeviceMesh:
    """Context-parallel ranks hold different tokens, so fully_shard sums over them too."""
    if world.size("cp") == 1:
        return world["dp_replicate", "dp_shard"]
    world["dp_shard", "cp"].flatten(_WITH_CP)
    return world["dp_replicate", _WITH_CP]


def batches_of(
    samples: Samples,
    config: Config,
    data_rank: int,
    data_ranks: int,
    cp_rank: int = 0,
    *,
    has_experts: bool = False,
    whole_rows: bool = False,
) -> Batches:
    train, sizes = config.train, config.train.accelerator
    rows = train.micro_batch_size or -(-train.global_batch_size // data_ranks)
    share = rows * micro_batch_count(train, data_ranks)
    places = np.arange(data_rank * share, (data_rank + 1) * share).reshape(-1, rows)
    tokens = Arrangement.of(config.data.max_seq_len, sizes.cp, True).positions(cp_rank)
    positions, has_dropout = tokens if sizes.tp * sizes.cp > 1 else None, config.model.has_dropout
    return Batches(
        samples,
        train.global_batch_size,
        train.seed,
        places,
        positions,
        has_dropout,
        train.device,
        has_experts,
        whole_rows=whole_rows,
        ranks=data_ranks,
    )


def balance_of(config: Config, mixes_rows: Callable[[], bool], data_ranks: int) -> Balance | None:
    """The costs are operations for each feature of the hidden states."""
    if data_ranks == 1:
        return None
    model, train, rows = config.model, config.train, config.train.micro_batch_size or 1
    together = rows if rows > 1 and mixes_rows() else 1
    costs = 14 * model.num_hidden_layers, 8 * model.vocab_size * train.fused_loss
    return Balance(data_ranks, together, *costs)
