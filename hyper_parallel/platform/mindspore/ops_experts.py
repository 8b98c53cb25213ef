"""What a mixture of experts needs of MindSpore."""

from __future__ import annotations

import mindspore
import numpy as np
from mindspore import Tensor, mint, ops

from hyper_parallel.platform.mindspore.memory import MindSporeMemory
from hyper_parallel.platform.mindspore.ops_basic import zeros_from

_MEMORY = MindSporeMemory()


class MindSporeExpertOps:
    def topk(self, tensor: Tensor, k: int) -> tuple[Tensor, Tensor]:
        if tensor.size:
            indices = ops.cast(ops.topk(_MEMORY.contiguous(tensor), k)[1], mindspore.int64)
        else:
            indices = _MEMORY.zeros((*tensor.shape[:-1], k), "int64", _MEMORY.device_of(tensor))
        return mint.gather(tensor, -1, indices) if indices.size else zeros_from(indices.shape, tensor), indices

    def argsort(self, tensor: Tensor) -> Tensor:
        if _MEMORY.device_of(tensor) == "cpu":
            return _MEMORY.host_tensor(np.argsort(_MEMORY.to_numpy(tensor), kind="stable"))
        return mint.sort(_MEMORY.alias(tensor), dim=-1, stable=True)[1]
