"""Loads a checkpoint into any layout, on either framework. Each rank reads only the parts that it holds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from hyper_parallel.checkpoint import plain
from hyper_parallel.checkpoint.base import NOT_OF_BASE, Report, records_of, refuse_changed, report_of
from hyper_parallel.checkpoint.boxes import Box
from hyper_parallel.checkpoint.holdings import LocalShard, Models, fill, holdings, make_writable
from hyper_parallel.checkpoint.manifest import model_key, state_key
from hyper_parallel.checkpoint.matching import Findings, Match, Matcher, are_equal
from hyper_parallel.checkpoint.progress import (
    FrozenParamState,
    as_list,
    match_schedulers,
    restore_random,
    restore_scheduler,
    set_frozen_state,
    slots_of,
)
from hyper_parallel.checkpoint.reader import Checkpoint, PathLike
from hyper_parallel.checkpoint.save import wait_for_saves
from hyper_parallel.core.objects import ObjectCollectives
from hyper_parallel.errors import CheckpointError, CheckpointMismatchError
from hyper_parallel.platform import Tensor, memory
from hyper_parallel.platform.api.training_state import OptimizerAccess, ParameterState
from hyper_parallel.transport.arrays import FLOAT_DTYPES, Array
from hyper_parallel.transport.wire import Json


@dataclass(frozen=True)
class LoadResult:
    extra: Any
    rank_extra: Any  # None unless as many ranks saved it
    rng_restored: bool  # False on another number of ranks, framework or device type
    missing_keys: list[str]  # of all ranks; empty unless strict=False
    unexpected_keys: list[str]


def load_checkpoint(
    path: PathLike,
    model: Models,
    optimizer: object = None,
    *,
    scheduler: object = None,
    strict: bool = True,
    hyperparameters: bool = True,
    rng: bool = True,
    rename: Callable[[str], str] | None = None,
) -> LoadResult:
    """Restore, in place, what `save_checkpoint` saved. Every rank must call it.

    Keys, shapes and checksums are checked on all ranks before any changes anything. An error is raised on all. Of a
    checkpoint that was saved with `trained_only`, the model must hold the same frozen weights already.

    Args:
        optimizer: It may be fresh. Without one, saved optimizer state is not read.
        strict: Refuse missing and extra keys. A wrong shape is always refused.
        hyperparameters: Also restore the learning rate and the other numbers of each parameter group.
        rng: Restore the random generators, if as many ranks saved them.
        rename: Gives the checkpoint's name for a name in the model.
    """
    everyone = ObjectCollectives("loading a checkpoint")
    load = everyone.together(lambda: _Load(path, model, optimizer, as_list(scheduler), rename, hyperparameters))

    def judge(reports: list[Any], ranks: list[tuple[int, object]]) -> list[object]:
        for rank, (_, save_id) in enumerate(ranks):
            if save_id != ranks[0][1]:
                raise CheckpointError(f"Ranks 0 and {rank} found different checkpoints. Give all the same folder.")
        return [Findings.judge(reports, load.matcher.offered(), load.checkpoint.path, strict)] * len(ranks)

    missing, unexpected = everyone.consult_distinct(
        vars(load.matcher.findings), load.checkpoint.manifest.save_id, judge
    )
    if load.checkpoint.manifest.base:
        everyone.consult(load.report_base, load.check_base)
    own_rank = everyone.rank if load.checkpoint.world_size == everyone.size else None
    own = everyone.together(lambda: load.verify(own_rank))
    rng_restored = everyone.together(lambda: load.apply(own.get("random") if rng else None))
    return LoadResult(load.checkpoint.extra, plain.decode(own.get("extra")), rng_restored, missing, unexpected)


class _Load:
    def __init__(
        self,
        path: PathLike,
        model: Models,
        optimizer: object,
        schedulers: list[object],
        rename: Callable[[str], str] | None,
        hyperparameters: bool,
    ) -> None:
        wait_for_saves()
        self.checkpoint, self._held = Checkpoint(path), holdings(model)
        self.matcher, slots = Matcher(self.checkpoint, rename, optimizer is not None), slots_of(optimizer, self._held)
        matches = [self.matcher.match(held, slots.get(id(held.tensor)), hyperparameters) for held in self._held]
        self._matches = [match for match in matches if match]
        self._schedulers = list(zip(schedulers, match_schedulers(schedulers, self.checkpoint.manifest.schedulers)))
        self.matcher.findings.missing += [f"scheduler {type(s).__name__}" for s, r in self._schedulers if r is None]

    def report_base(self) -> list[Report]:
        base = self.checkpoint.manifest.base
        return [report_of(held, [name], base[name].dtype) for held, name in self.matcher.in_base]

    def check_base(self, reports: list[Any]) -> list[None]:
        found = {name: record.fingerprint for name, record in records_of(reports).items()}
        refuse_changed(found, self.checkpoint.manifest.base, self.checkpoint.path)
        return [None] * len(reports)

    def verify(self, rank: int | None) -> Json:
        """Check all that `apply` will read, and return what this rank saved of its own."""
        for match in self._matches:
            for _, key, box in self._state_tensors(match):
                if box:
                    self.checkpoint.verify_box(key, box)
            if box := match.held.box:
                for name in match.sources:
                    self.checkpoint.verify_box(model_key(name), box)
                if not are_equal(box, [self._reader(model_key(name), box) for name in match.sources]):
                    raise CheckpointMismatchError(
                        f"The model ties {' and '.join(match.sources)}, but they differ in {self.checkpoint.path}. "
                        "Nothing was changed. Build the model without the tie."
                    )
        return {} if rank is None else self.checkpoint.rank_state(rank)

    def apply(self, random: Json | None) -> bool:
        states: dict[OptimizerAccess[Tensor], list[tuple[Tensor, ParameterState[Tensor]]]] = {}
        manifest = self.checkpoint.manifest
        for match in self._matches:
            held = match.held
            make_writable(held)
            if held.box:
                fill(held.tensor, held.box, self._reader(model_key(match.sources[0]), held.box))
            if manifest.base and held.is_parameter:
                vars(held.tensor)[NOT_OF_BASE] = True
            set_frozen_state(held.tensor, None)
            if match.state_source is None:
                continue
            state = self._read_state(match, match.state_source)
            if match.slot:
                states.setdefault(match.slot.optimizer, []).append((held.tensor, state))
            else:
                group = manifest.groups[manifest.optimizer[match.state_source].group]
                set_frozen_state(held.tensor, FrozenParamState(group.kind, plain.decode(group.options), state))
        for optimizer, own_states in states.items():
            optimizer.restore(own_states)
        for (optimizer, index), options in self.matcher.options.items():
            optimizer.set_options(index, options)
        for scheduler, record in self._schedulers:
            if record is not None:
                restore_scheduler(scheduler, record)
        return random is not None and restore_random(random, self._held)

    def _reader(self, key: str, box: Box) -> Callable[[Box, Array], None]:
        return functools.partial(self.checkpoint.read, key, part_of=box)

    def _state_tensors(self, match: Match) -> Iterator[tuple[str, str, Box | None]]:
        """Each one's name in the optimizer, its key in the checkpoint, and the box to read."""
        source = match.state_source
        for name in self.checkpoint.manifest.optimizer[source].tensors if source is not None else ():
            shape = self.checkpoint.shape(key := state_key(str(source), name))
            yield name, key, match.held.box if shape == match.held.shape else Box.whole(shape)

    def _read_state(self, match: Match, source: str) -> ParameterState[Tensor]:
        held, optimizer = match.held, match.slot.optimizer if match.slot else None
        live = optimizer.state(held.tensor).tensors if optimizer else {}
        state = ParameterState[Tensor]({}, plain.decode(self.checkpoint.manifest.optimizer[source].scalars))
        for name, key, box in self._state_tensors(match):
            tensor = state.tensors[name] = self._state_target(held, key, live.get(name), optimizer)
            if box:
                fill(tensor, box, self._reader(key, box))
        return state

    def _state_target(
        self, held: LocalShard, key: str, live: Tensor | None, optimizer: OptimizerAccess[Tensor] | None
    ) -> Tensor:
        shape, dtype = self.checkpoint.shape(key), self.checkpoint.dtype(key)
        shape = memory.shape_of(held.tensor) if shape == held.shape else shape
        if live is not None and tuple(live.shape) == shape and memory.is_contiguous(live):
            return live
        if optimizer and dtype in FLOAT_DTYPES:
            dtype = optimizer.state_dtype(held.tensor) or dtype
        return memory.zeros(shape, dtype, memory.device_of(held.tensor) if optimizer else "cpu")
