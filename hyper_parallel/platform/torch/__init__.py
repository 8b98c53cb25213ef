"""The torch backend: one file for each role."""

from torch import Tensor

from hyper_parallel.platform.api import Platform
from hyper_parallel.platform.common.assembly import BasePlatform
from hyper_parallel.platform.torch.autograd import TorchAutograd
from hyper_parallel.platform.torch.comm import device_link, native_group
from hyper_parallel.platform.torch.device import TorchDevice
from hyper_parallel.platform.torch.guards import TorchGuards
from hyper_parallel.platform.torch.memory import TorchMemory
from hyper_parallel.platform.torch.modules import TorchModules
from hyper_parallel.platform.torch.ops import TorchOps
from hyper_parallel.platform.torch.training_state import TorchTrainingState

__all__ = ["TorchPlatform", "create"]


class TorchPlatform(BasePlatform[Tensor]):
    """What `get_platform("torch")` returns."""

    name = "torch"

    def __init__(self) -> None:
        roles = TorchOps(), TorchMemory(), TorchAutograd(), TorchModules(), TorchDevice()
        super().__init__(*roles, TorchGuards(), TorchTrainingState(), device_link, native_group)


def create() -> Platform[Tensor]:
    """Its annotation makes mypy prove that the backend conforms."""
    return TorchPlatform()
