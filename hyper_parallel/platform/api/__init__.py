"""The Platform protocol, its roles and their contracts."""

from hyper_parallel.platform.api.autograd import Autograd, Node, SavingNode
from hyper_parallel.platform.api.comm import Comm, Group, Incoming, Link
from hyper_parallel.platform.api.device import DEVICE_TYPES, Device
from hyper_parallel.platform.api.guards import Guards
from hyper_parallel.platform.api.memory import Memory
from hyper_parallel.platform.api.modules import Modules
from hyper_parallel.platform.api.ops import Ops
from hyper_parallel.platform.api.platform import Platform
from hyper_parallel.platform.api.tensor import DTypeLike, Module, Shape, T, Tensor
from hyper_parallel.platform.api.training_state import TrainingState

__all__ = [
    "DEVICE_TYPES",
    "Autograd",
    "Comm",
    "DTypeLike",
    "Device",
    "Group",
    "Guards",
    "Incoming",
    "Link",
    "Memory",
    "Module",
    "Modules",
    "Node",
    "Ops",
    "Platform",
    "SavingNode",
    "Shape",
    "T",
    "Tensor",
    "TrainingState",
]
