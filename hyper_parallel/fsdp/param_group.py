"""A unit: the parameters that are gathered and reduced together. A forward records each use of one as a `Call`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn, Protocol

from hyper_parallel.fsdp.late import LateParameters
from hyper_parallel.fsdp.param import FSDPParam, FSDPParams
from hyper_parallel.fsdp.policies import FSDPOptions
from hyper_parallel.fsdp.unsharded import Unsharded
from hyper_parallel.platform import Module, Tensor

_GROUP = "_hyper_parallel_param_group"


class GatheredScope(Protocol):
    """The `gathered` block that a unit is in."""

    def link(self) -> None: ...

    def unlink(self) -> None: ...


class FSDPParamGroup:
    def __init__(self, modules: Sequence[Module], options: FSDPOptions) -> None:
        self.modules, self.options = modules, options
        self.params = FSDPParams(options)
        self.unsharded = Unsharded(self.params)
        self.parameters = self.params.parameters
        self.scope: GatheredScope | None = None
        self.late: LateParameters | None = None
        self.tied_groups: list[FSDPParamGroup] = []  # those that own the parameters tied into this one
        self.family = [self]  # this unit and all below it
        self.forward_prefetch: list[FSDPParamGroup] = []
        self.backward_prefetch: list[FSDPParamGroup] = []
        self.last_order: list[FSDPParamGroup] = []  # the units that the last forward from here gathered
        self.calls = [0, 0]  # without gradients, and with

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise TypeError(
            "A sharded model cannot be copied or pickled: it holds only this rank's part. Copy the model before "
            "fully_shard, or build another and fill it with load_state_dict(model.state_dict()). To save it, use "
            "hyper_parallel.save_checkpoint or hyper_parallel.full_state_dict."
        )

    def __reduce__(self) -> NoReturn:
        self.__deepcopy__(None)

    def add(self, parameter: FSDPParam) -> None:
        self.params.add(parameter)
        vars(parameter)[_GROUP] = self

    def adopt_late_parameters(self, is_recording: bool) -> None:
        for unit in self.family:
            if unit.late and is_recording:
                unit.late.adopt()
            elif unit.late and unit.options.converts_weights:
                unit.late.notice()

    def reshard(self) -> None:
        unsharded = self.unsharded
        if unsharded.for_user and not self.scope:
            held, unsharded.for_user = unsharded.for_user, None
            held.close()
        unsharded.for_backward = None


def group_of(parameter: FSDPParam) -> FSDPParamGroup:
    group: FSDPParamGroup = vars(parameter)[_GROUP]
    return group


class Call:
    """One use of a unit's weights. It points neither to its trace nor, once closed, to them: the graph frees both."""

    __slots__ = (
        "closed_at",
        "is_needed",
        "keys",
        "modules_to_run",
        "opened_at",
        "regathers",
        "stamp",
        "trainable",
        "unit",
        "versions",
        "weights",
    )

    def __init__(self, unit: FSDPParamGroup) -> None:
        self.unit = unit
        self.weights: Sequence[Tensor] = ()
        self.versions: list[int] = []  # of the weights, when it opened
        self.stamp: list[int] = []  # of the shards
        self.keys: Sequence[int] = ()  # the storages that are swapped out of the graph
        self.trainable: list[FSDPParam] = []
        self.opened_at = self.closed_at = -1  # positions in the trace, if it is recorded
        self.regathers = False  # whether its weights are freed after forward
        self.is_needed = False  # whether backward can pass through it
        self.modules_to_run = len(unit.modules)


# Each recorded call appears twice: where it opened and where it closed.
Trace = list[Call]
