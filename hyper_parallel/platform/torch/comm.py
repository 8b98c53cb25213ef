"""The link for accelerator tensors."""

from __future__ import annotations

import torch

from hyper_parallel.platform.api import Link
from hyper_parallel.transport.world import World


def device_link(world: World, device_type: str) -> Link[torch.Tensor]:
    raise ValueError(f"There is no link for '{device_type}' tensors. Use a 'cpu' mesh.")
