"""Lets accelerate, transformers, PEFT, TRL and Lightning Fabric take a sharded model. Importing it imports none."""

from importlib import import_module
from types import ModuleType

from hyper_parallel.core.guards import ON_SPLIT
from hyper_parallel.fsdp.module import ON_SHARDED
from hyper_parallel.integrations.patches import adopt

__all__ = ["adopt"]

ON_SHARDED.append(adopt)
ON_SPLIT.append(adopt)


def __getattr__(name: str) -> ModuleType:
    if name not in ("accelerate", "fabric", "transformers", "trl"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
