"""Who holds a unit's full weights right now.

| Holder | Where | From | Until |
|---|---|---|---|
| forward | the modules, as `UNSHARDED` | `pre_forward` | `post_forward` |
| the next user | `prefetched` | the unit before it starts | it takes them, or the pass ends |
| backward | `for_backward` | `pre_backward`, or a forward that does not reshard | its gradients are reduced |
| the user | `for_user` | `unshard()`, `gathered`, a backward that does not reshard | the next forward, `reshard` |
| a pipeline | the modules, as `UNSHARDED` leaves | a step begins | it ends |

An accelerator's memory and link are scarce, so two things differ there. The last unit stays gathered for backward,
which needs it first. And the root's weights are left to the graph, unless a recompute may look them up: an
embedding's table is then freed with the forward, and a head's with its gradient.

Weights are freed when the last reference goes, and never by resizing a storage: a tensor that the user has kept would
read freed memory. Every rank must start the same gathers in the same order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from hyper_parallel.fsdp.param import FSDPParams
from hyper_parallel.fsdp.writes import Loans
from hyper_parallel.platform import Tensor, autograd, guards, memory, ops
from hyper_parallel.platform.common.replay import current_pass

Arrival: TypeAlias = Callable[[], list[Tensor]]

# Those with a prefetch under way. A dict, because ranks must go through them in the same order.
_IN_FLIGHT: dict[Unsharded, None] = {}


class ShardedState(Enum):
    """What a unit's modules compute with."""

    SHARDED = auto()  # nothing: a lookup of a weight has to gather
    UNSHARDED = auto()  # full weights, which shadow the shards in each module's `__dict__`


@dataclass
class BackwardHold:
    weights: list[Tensor]
    call: object = None  # that backward has gathered them for
    recorded: Sequence[Tensor] | None = None  # the same with history, for a recompute inside the unit
    is_optional: bool = False  # each rank has kept the weights or not, so no collective may depend on that


class UserHold:
    """Full weights that outlive a forward, and so may go stale."""

    def __init__(self, params: FSDPParams, arrival: Arrival) -> None:
        self._params = params
        self._stamp = self._current()
        self._loans: Loans | None = None
        self._arrival: Arrival | None = arrival
        self._weights: list[Tensor] = []
        self._snapshots: list[Tensor] = []

    def wait(self) -> list[Tensor]:
        if self._arrival is not None:
            arrival, self._arrival = self._arrival, None
            self._weights = arrival()
        return self._weights

    def expect_update(self) -> None:
        """Gradients have been handed out, and many updates leave no trace in a version counter."""
        self._snapshots = self._snapshots or list(map(memory.copy, self._params.shards))

    def weights(self) -> list[Tensor]:
        """Gathers again if the shards have changed."""
        weights, params = self.wait(), self._params
        if self._differs_from_snapshots() if self._snapshots else self._stamp != self._current():
            self.close()
            params.inspect()
            self._weights = weights = all_gather_shards(params)()
        self._stamp, self._snapshots = self._current(), []
        return weights

    def loans(self) -> Loans:
        self._loans = self._loans or Loans(self._params, self.wait(), self._write)
        return self._loans

    def lend(self, index: int) -> Tensor:
        weight = self.weights()[index]
        self.loans().lend(index, weight)
        return weight

    def close(self) -> None:
        """Before its weights are dropped."""
        self.wait()
        loans, self._loans = self._loans, None
        if loans:
            loans.close()

    def _write(self, write: Callable[[], None]) -> None:
        """A write that came from these weights does not make them stale."""
        was_current = self._stamp == self._current()
        write()
        if was_current:
            self._stamp = self._current()

    def _current(self) -> list[int]:
        return [*self._params.stamp(), self._params.edits]

    def _differs_from_snapshots(self) -> bool:
        params = self._params
        changes = [
            ops.cast(memory.alias(shard), "float32") - ops.cast(snapshot, "float32")
            for shard, snapshot in zip(params.shards, self._snapshots)
        ]
        largest = memory.copy(ops.norm(changes, math.inf), params.options.device)
        return (
            float(params.options.shard_group.all_reduce([largest], f"checking {params.options.label} for updates")()[0])
            != 0
        )


class Unsharded:
    def __init__(self, params: FSDPParams) -> None:
        self._params, self.state = params, ShardedState.SHARDED
        self.sites: list[tuple[dict[str, object], str, int]] = []  # a module's __dict__, a name in it, a parameter
        self.reads_shared_pages = False  # in this pass; no gather is needed then
        self.prefetched: Arrival | None = None
        self.for_backward: BackwardHold | None = None
        self.for_user: UserHold | None = None
        self._aliases: tuple[list[int], list[Tensor]] = [], []

    @property
    def is_open(self) -> bool:
        return self.state is ShardedState.UNSHARDED

    @property
    def gathers_a_copy(self) -> bool:
        return not self.reads_shared_pages and (self._params.options.shard_group.size > 1 or self._params.converts)

    def unshard(self) -> None:
        """Start the gather that `wait_for_unshard` will need."""
        if not (self.prefetched or self.for_user or self.is_open) and self.gathers_a_copy and self._params.shards:
            self.prefetched, _IN_FLIGHT[self] = all_gather_shards(self._params), None

    def wait_for_unshard(self) -> list[Tensor]:
        """The full weights, with no history."""
        if self.prefetched:
            wait, self.prefetched = self.prefetched, _IN_FLIGHT.pop(self)
            return wait()
        if self.reads_shared_pages and self._params.shared_wholes:
            return self._params.shared_wholes
        if self._params.options.device != "cpu" or self.gathers_a_copy or self._params.stacks:
            return all_gather_shards(self._params)()
        with guards.unguarded():  # in a group of one the weights are aliases, which last as long as the memory does
            places = list(map(memory.address, self._params.shards))
        if places != self._aliases[0]:
            self._aliases = places, all_gather_shards(self._params)()
        return self._aliases[1]

    def hold_for_user(self) -> UserHold:
        """Start gathering a copy of the weights, unless the user has one."""
        if self.for_user is None:
            self._params.stop_acting_full()
            self._params.inspect()
            self.note_entry()
            self.for_user = UserHold(self._params, all_gather_shards(self._params))
        return self.for_user

    def note_entry(self) -> None:
        """Prefetching and shared pages hide which unit a rank is in. This names it, should the ranks diverge."""
        options = self._params.options
        options.shard_group.note(options.gathering)
        if options.replicate_group:
            options.replicate_group.note(options.gathering)

    def to_unsharded(self, weights: Sequence[Tensor], *, watched: bool = False) -> None:
        """If `watched`, each use is a lookup, which comes to `read`."""
        for attributes, name, index in () if watched else self.sites:
            attributes[name] = weights[index]
        self.state, self._params.shown = ShardedState.UNSHARDED, weights

    def read(self, index: int) -> Tensor:
        """A use that a recompute may repeat makes an optional hold keep the weights."""
        held = self.for_backward
        if held and not held.weights and (not autograd.is_recording() or autograd.is_swapping() or current_pass()):
            held.weights = list(map(memory.alias, self._params.shown))
        return self._params.shown[index]

    def to_sharded(self) -> None:
        for attributes, name, _ in self.sites:
            attributes.pop(name, None)
        self.state, self._params.shown = ShardedState.SHARDED, ()


def all_gather_shards(params: FSDPParams) -> Arrival:
    options, shapes = params.options, [parameter.stacked_shape for parameter in params.parameters]
    dtypes = params.compute_dtypes if params.converts else ()
    with guards.unguarded():
        arrival = options.shard_group.all_gather(params.shards, shapes, options.gathering, dtypes)
    return (lambda: [p.unstacked(w) for p, w in zip(params.parameters, arrival())]) if params.stacks else arrival


def drop_prefetches() -> None:
    """Finish the gathers that nothing came to use."""
    for unsharded in list(_IN_FLIGHT):
        unsharded.wait_for_unshard()
