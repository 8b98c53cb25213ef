"""The MindSpore backend: primitives only, one file per role."""

from hyper_parallel.platform.mindspore.assembly import create
from hyper_parallel.platform.mindspore.cpu_runtime import tune_cpu_runtime

__all__ = ["create"]

tune_cpu_runtime()
