"""Everything that shared code may ask of a framework."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Protocol

from hyper_parallel.platform.api.autograd import Autograd
from hyper_parallel.platform.api.comm import Comm
from hyper_parallel.platform.api.device import Device
from hyper_parallel.platform.api.guards import Guards
from hyper_parallel.platform.api.memory import Memory
from hyper_parallel.platform.api.modules import Modules
from hyper_parallel.platform.api.ops import Ops
from hyper_parallel.platform.api.tensor import T
from hyper_parallel.platform.api.training_state import TrainingState


class Platform(Protocol[T]):
    """Eight roles, and the differentiable collectives.

    The backward of each collective is its exact adjoint [autograd.adjoint]. Its `group` comes from
    `DeviceMesh.get_group`, or is a torch.distributed group, or None for all ranks.
    """

    @property
    def name(self) -> str:
        """For messages and records. Shared code never branches on it."""

    @property
    def ops(self) -> Ops[T]: ...
    @property
    def memory(self) -> Memory[T]: ...
    @property
    def autograd(self) -> Autograd[T]: ...
    @property
    def modules(self) -> Modules[T]: ...
    @property
    def comm(self) -> Comm[T]: ...
    @property
    def device(self) -> Device[T]: ...
    @property
    def guards(self) -> Guards[T]: ...
    @property
    def training_state(self) -> TrainingState[T]: ...

    def differentiable_all_gather_concat(
        self, data: T, group: object, concat_size: int, concat_dim: int, rank_list: Sequence[int] | None = None
    ) -> T:
        """Concatenate the `concat_size` ranks' tensors, in the group's order or that of `rank_list` (global ranks)."""

    def differentiable_all_reduce(self, data: T, group: object, op: str = "sum") -> T:
        """The "sum" or "avg" over the group."""

    def differentiable_reduce_scatter(self, data: T, group: object, scatter_dim: int = 0, op: str = "sum") -> T:
        """This rank's equal part, along `scatter_dim`, of the "sum" or "avg" over the group."""

    def differentiable_all_to_all(
        self,
        data: T,
        group: object,
        split_dim: int = 0,
        concat_dim: int = 0,
        *,
        input_split_sizes: Sequence[int] | None = None,
        output_split_sizes: Sequence[int] | None = None,
    ) -> T:
        """Send each rank a part along `split_dim`, and concatenate the parts received along `concat_dim`.

        Parts are equal unless both lists of sizes are given, which needs `split_dim == concat_dim`.
        """

    # Earlier groupings of the same members. New code uses the roles.
    @property
    def tape(self) -> SimpleNamespace: ...
    @property
    def recompute(self) -> SimpleNamespace: ...
    @property
    def layers(self) -> SimpleNamespace: ...
    @property
    def native(self) -> SimpleNamespace: ...
