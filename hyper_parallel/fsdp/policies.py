"""The options of `fully_shard`."""

from __future__ import annotations

from dataclasses import dataclass

from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import DTypeLike
from hyper_parallel.transport.arrays import FLOAT_DTYPES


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


def float_dtype(policy: MixedPrecisionPolicy, field: str) -> str | None:
    """The name of one of a policy's dtypes."""
    dtype = getattr(policy, field)
    name = None if dtype is None else get_platform().memory.dtype_name(dtype)
    if name is not None and name not in FLOAT_DTYPES:
        raise ValueError(f"MixedPrecisionPolicy.{field} must be one of {', '.join(FLOAT_DTYPES)}, not {name}.")
    return name
