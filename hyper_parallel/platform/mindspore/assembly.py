"""Puts the roles together."""

from __future__ import annotations

import mindspore

from hyper_parallel.platform.api import Platform
from hyper_parallel.platform.common.assembly import Roles
from hyper_parallel.platform.common.comm import RoutedComm
from hyper_parallel.platform.mindspore.autograd import MindSporeAutograd
from hyper_parallel.platform.mindspore.comm import device_link
from hyper_parallel.platform.mindspore.device import MindSporeDevice
from hyper_parallel.platform.mindspore.guards import MindSporeGuards
from hyper_parallel.platform.mindspore.layers import MindSporeLayers
from hyper_parallel.platform.mindspore.memory import MindSporeMemory
from hyper_parallel.platform.mindspore.modules import MindSporeModules
from hyper_parallel.platform.mindspore.native import MindSporeNative
from hyper_parallel.platform.mindspore.ops import MindSporeOps
from hyper_parallel.platform.mindspore.recompute import MindSporeRecompute
from hyper_parallel.platform.mindspore.tape import MindSporeTape
from hyper_parallel.platform.mindspore.training_state import MindSporeTrainingState


def create() -> Platform[mindspore.Tensor]:
    memory, ops, device = MindSporeMemory(), MindSporeOps(), MindSporeDevice()
    comm = RoutedComm[mindspore.Tensor](memory, ops, device, device_link)
    return Roles[mindspore.Tensor](
        "mindspore",
        MindSporeModules(),
        device,
        ops,
        memory,
        MindSporeAutograd(),
        comm,
        tape=MindSporeTape(),
        layers=MindSporeLayers(),
        native=MindSporeNative(),
        guards=MindSporeGuards(),
        training_state=MindSporeTrainingState(),
        recompute=MindSporeRecompute(),
    )
