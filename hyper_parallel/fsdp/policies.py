"""The options of `fully_shard`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, TypeVar

from hyper_parallel.dtensor.mesh import DeviceMesh
from hyper_parallel.platform import memory
from hyper_parallel.platform.api import DTypeLike
from hyper_parallel.transport.arrays import FLOAT_DTYPES

P = TypeVar("P", "MixedPrecisionPolicy", "OffloadPolicy")


@dataclass(frozen=True)
class MixedPrecisionPolicy:
    """Shards keep their own dtype. Each dtype here is a name or the framework's own, and None changes nothing.

    Attributes:
        param_dtype: What floating-point weights are gathered and computed in.
        reduce_dtype: What gradients are reduced in (default: `param_dtype`).
        output_dtype: What the module's floating-point outputs are cast to.
        cast_forward_inputs: Whether its floating-point inputs are cast to `param_dtype`.
        apply_grad_on_fp32_main_grad: Whether reduced gradients also accumulate in a float32 `param.main_grad`.
    """

    param_dtype: DTypeLike | None = None
    reduce_dtype: DTypeLike | None = None
    output_dtype: DTypeLike | None = None
    cast_forward_inputs: bool = True
    apply_grad_on_fp32_main_grad: bool = False


@dataclass(frozen=True)
class OffloadPolicy:
    """Shards stay on the mesh's device."""


@dataclass(frozen=True)
class CPUOffloadPolicy(OffloadPolicy):
    """Shards, their gradients and so the optimizer's state stay in host memory, pinned if `pin_memory`."""

    pin_memory: bool = True


def as_policy(value: object, option: str, *kinds: type[P]) -> P:
    """Ours, or one made from torch's of the same name."""
    for kind in kinds:
        if isinstance(value, kind):
            return value
        if any(base.__name__ == kind.__name__ for base in type(value).__mro__) and is_dataclass(value):
            return kind(**{own.name: getattr(value, own.name) for own in fields(kind) if hasattr(value, own.name)})
    given = f"{type(value).__module__}.{type(value).__name__}"
    raise TypeError(f"{option} must be a hyper_parallel.{kinds[-1].__name__}, not a {given}.")


class FSDPOptions:
    """What `fully_shard` was told about one unit, and what the module's setters have changed since."""

    def __init__(self, label: str, mesh: DeviceMesh, mp: MixedPrecisionPolicy, offload: OffloadPolicy) -> None:
        self.label, self.shard_group = label, mesh.get_group(-1)
        self.replicate_group = mesh.get_group(0) if mesh.ndim == 2 and mesh.shape[0] > 1 else None
        self.mesh, self.device = mesh, mesh.device_type
        self.shard_device = "cpu" if isinstance(offload, CPUOffloadPolicy) else self.device
        self.offloads = self.shard_device != self.device
        self.pins_shards = self.offloads and getattr(offload, "pin_memory", False)
        self.param_dtype, self.reduce_dtype = _float_dtype(mp, "param_dtype"), _float_dtype(mp, "reduce_dtype")
        self.converts_weights = self.param_dtype is not None or self.device != "cpu"
        self.output_dtype = _float_dtype(mp, "output_dtype")
        self.input_dtype = self.param_dtype if mp.cast_forward_inputs else None
        self.keeps_main_grad = mp.apply_grad_on_fp32_main_grad
        self.reshards_after_forward = self.reshards_after_backward = True
        self.syncs_gradients = self.all_reduces = True
        self.allows_shard_gradients = False
        self.all_reduce_hook: Callable[[Any], object] | None = None
        self.divide_factor = float(mesh.size())

    @property
    def gathering(self) -> str:
        return f"gathering {self.label}"


def _float_dtype(policy: MixedPrecisionPolicy, field: str) -> str | None:
    """The name of one of a policy's dtypes."""
    dtype = getattr(policy, field)
    name = None if dtype is None else memory.dtype_name(dtype)
    if name is not None and name not in FLOAT_DTYPES:
        raise ValueError(f"MixedPrecisionPolicy.{field} must be one of {', '.join(FLOAT_DTYPES)}, not {name}.")
    return name
