"""The MindSpore backend: one file for each role."""

from mindspore import Tensor

from hyper_parallel.platform.api import Platform
from hyper_parallel.platform.common.assembly import BasePlatform
from hyper_parallel.platform.mindspore.autograd import MindSporeAutograd
from hyper_parallel.platform.mindspore.comm import device_link
from hyper_parallel.platform.mindspore.cpu_runtime import tune_cpu_runtime
from hyper_parallel.platform.mindspore.device import MindSporeDevice
from hyper_parallel.platform.mindspore.guards import MindSporeGuards
from hyper_parallel.platform.mindspore.memory import MindSporeMemory
from hyper_parallel.platform.mindspore.modules import MindSporeModules
from hyper_parallel.platform.mindspore.ops import MindSporeOps
from hyper_parallel.platform.mindspore.training_state import MindSporeTrainingState

__all__ = ["MindSporePlatform", "create"]


class MindSporePlatform(BasePlatform[Tensor]):
    """What `get_platform("mindspore")` returns."""

    name = "mindspore"

    def __init__(self) -> None:
        roles = MindSporeOps(), MindSporeMemory(), MindSporeAutograd(), MindSporeModules(), MindSporeDevice()
        super().__init__(*roles, MindSporeGuards(), MindSporeTrainingState(), device_link)


def create() -> Platform[Tensor]:
    """Its annotation makes mypy prove that the backend conforms."""
    return MindSporePlatform()


tune_cpu_runtime()
