"""Checks that ranks which work on one batch together were given the same one."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from hyper_parallel.core.axes import Axes
from hyper_parallel.core.wrap import Method
from hyper_parallel.errors import UsageError
from hyper_parallel.platform import Module, autograd, memory
from hyper_parallel.platform.common.transfers import check_later
from hyper_parallel.transport.arrays import Array


@dataclass(frozen=True)
class SameRows:
    """Goes around a call. One number travels, and the host does not wait for it."""

    axes: Axes

    def __call__(self, model: Module, call: Method, /, *args: Any, **kwargs: Any) -> object:
        ids = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
        # A pipeline's schedule calls again within backward, with what only this stage has.
        if hasattr(ids, "shape") and memory.dtype_name(ids).startswith("int") and autograd.backward_id() is None:
            generates = kwargs.get("use_cache") and not autograd.is_recording()  # whole on each rank of cp
            autograd.uncompiled(self._compare, ids, ("tp", "pp") if generates else ("tp", "cp", "pp"))
        return call(*args, **kwargs)

    def _compare(self, ids: Any, names: tuple[str, ...]) -> None:
        flat = ids.reshape((-1,))
        own = ((flat + 1) * (memory.arange(0, len(flat), memory.device_of(ids)) % 251 + 1)).sum().reshape((1,))
        for name in names:
            if mesh := getattr(self.axes, name):
                group = mesh.get_group()
                own = own if memory.device_of(own) == group.device_type else memory.copy(own, group.device_type)
                check_later(partial(_judge, name), group.all_gather([own], [(group.size,)], "comparing the rows")())


def _judge(axis: str, sums: Array) -> None:
    if (sums != sums[0]).any():
        raise UsageError(
            f"Ranks that differ only in {axis} were given different token ids, and they must pass the same rows. "
            "Choose rows, and seed what shuffles, masks or samples them, by the data-parallel rank, not by get_rank()."
        )
