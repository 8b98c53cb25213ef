"""What a mixture of experts adds to a step: the routers' losses, the load on each expert, and the expert bias."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hyper_parallel.expert_parallel.balancing import balance_experts, forget_load, router_loss
from hyper_parallel.models import Llama
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Tensor
from hyper_parallel.trainer.config import Config
from hyper_parallel.trainer.data import Batch
from hyper_parallel.trainer.meshes import Meshes


class Routing:
    """For a model without experts, it does nothing."""

    def __init__(self, config: Config, meshes: Meshes) -> None:
        self._config, self._meshes, self._has_experts = config, meshes, config.model.name == "moe"
        self._weight = 0.0

    def begin_step(self, parts: Sequence[Llama], batch: Batch) -> None:
        # The trainer sums over micro-batches and ranks, then divides by the tokens. That must give the mean.
        terms = len(batch.micro_batches) * self._meshes.weights.size()
        self._weight = max(1, batch.tokens) / terms
        for part in parts if self._has_experts else ():
            forget_load(part)

    def loss(self, part: Llama) -> Tensor | None:
        """What the part's last forward adds to its micro-batch's summed loss. An evaluation adds nothing."""
        loss = router_loss(part) if self._has_experts and get_platform().autograd.is_recording() else None
        return None if loss is None else loss * self._weight

    def end_step(self, parts: Sequence[Llama], *, skipped: bool) -> dict[str, list[list[int]]]:
        """Moves the biases. Returns what to log: for each layer, the step's tokens that went to each expert."""
        if not self._has_experts:
            return {}
        model, platform = self._config.model, get_platform()
        table = np.zeros((model.num_hidden_layers, model.num_experts), np.int64)
        for name, load in balance_experts(list(parts), self._meshes.weights, update_bias=not skipped).items():
            table[int(name.split(".")[2])] = load
        if stages := self._meshes.stages:
            hosts = platform.comm.group(stages.get_group().ranks, "cpu", "metrics")
            (total,) = hosts.all_reduce([platform.memory.from_numpy(table, "cpu")], "collecting the load on experts")()
            table = platform.memory.to_numpy(total)
        return {"expert_load": table.tolist()}
