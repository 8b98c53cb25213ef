"""Train models across many devices on PyTorch and MindSpore alike."""
# ruff: noqa: F401, F403

from hyper_parallel.checkpoint import *
from hyper_parallel.context_parallel import *
from hyper_parallel.dtensor import *
from hyper_parallel.errors import CommunicationError, RankDivergenceError, RankTimeoutError
from hyper_parallel.expert_parallel import *
from hyper_parallel.fsdp import *
from hyper_parallel.optim import *
from hyper_parallel.pipeline import *
from hyper_parallel.platform import get_platform
from hyper_parallel.recompute import *
from hyper_parallel.runtime import *
from hyper_parallel.tensor_parallel import *
from hyper_parallel.verification import *
