"""Puts the roles together."""

from __future__ import annotations

import torch

from hyper_parallel.platform.api import Platform
from hyper_parallel.platform.common.assembly import Roles
from hyper_parallel.platform.common.comm import RoutedComm
from hyper_parallel.platform.torch.autograd import TorchAutograd
from hyper_parallel.platform.torch.comm import device_link
from hyper_parallel.platform.torch.device import TorchDevice
from hyper_parallel.platform.torch.guards import TorchGuards
from hyper_parallel.platform.torch.layers import TorchLayers
from hyper_parallel.platform.torch.memory import TorchMemory
from hyper_parallel.platform.torch.modules import TorchModules
from hyper_parallel.platform.torch.native import TorchNative
from hyper_parallel.platform.torch.ops import TorchOps
from hyper_parallel.platform.torch.recompute import TorchRecompute
from hyper_parallel.platform.torch.tape import TorchTape
from hyper_parallel.platform.torch.training_state import TorchTrainingState


def create() -> Platform[torch.Tensor]:
    memory, ops, device = TorchMemory(), TorchOps(), TorchDevice()
    comm = RoutedComm[torch.Tensor](memory, ops, device, device_link)
    return Roles[torch.Tensor](
        "torch",
        TorchModules(),
        device,
        ops,
        memory,
        TorchAutograd(),
        comm,
        tape=TorchTape(),
        layers=TorchLayers(),
        native=TorchNative(),
        guards=TorchGuards(),
        training_state=TorchTrainingState(),
        recompute=TorchRecompute(),
    )
