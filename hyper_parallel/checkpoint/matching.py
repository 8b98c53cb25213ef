"""Compares a checkpoint with the model and optimizers that it is to be loaded into. It changes nothing."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.checkpoint import plain
from hyper_parallel.checkpoint.boxes import Box, bands
from hyper_parallel.checkpoint.holdings import BAND_BYTES, LocalShard
from hyper_parallel.checkpoint.manifest import StateRecord, model_key, state_key
from hyper_parallel.checkpoint.progress import OptimizerSlot
from hyper_parallel.checkpoint.reader import Checkpoint
from hyper_parallel.errors import CheckpointMismatchError, listed
from hyper_parallel.platform import Shape, memory
from hyper_parallel.platform.api.training_state import REMAINDER
from hyper_parallel.transport.arrays import DTYPES, FLOAT_DTYPES, Array
from hyper_parallel.transport.wire import Json

SCHEDULE_OPTIONS = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum")  # schedulers add these
_BATCH_COUNT = "num_batches_tracked"  # only torch's batch norms have one, so either side may lack it


class Findings:
    """One rank's share of the comparison. Under a pipeline, only all ranks together know what is left over."""

    def __init__(self) -> None:
        self.used: list[str] = []
        self.missing: list[str] = []
        self.unfit: list[str] = []

    def check_tensor(self, held: LocalShard, shape: Shape, dtype: str) -> None:
        own = memory.dtype_name(held.tensor)
        if shape != held.shape:
            self.unfit.append(f"{held.name} is {shape} in the checkpoint but {held.shape} in the model")
        elif dtype not in DTYPES or (dtype in FLOAT_DTYPES) != (own in FLOAT_DTYPES):
            self.unfit.append(f"{held.name} is {dtype} in the checkpoint but {own} in the model")

    @staticmethod
    def judge(reports: list[Json], offered: Collection[str], source: object, strict: bool) -> list[list[str]]:
        """The missing and the extra keys of all ranks' `vars(findings)`, unless they amount to an error."""
        used, missing, unfit = (
            dict.fromkeys(item for report in reports for item in report[kind]) for kind in ("used", "missing", "unfit")
        )
        extra = [key for key in offered if key not in used]
        if unfit or (strict and (missing or extra)):
            sections = {"Missing from it": missing, "Extra in it": extra, "Different": unfit}
            lines = [f"{title} ({len(keys)}):\n  " + listed(keys, "\n  ") for title, keys in sections.items() if keys]
            advice = "Build the model as it was saved" + ("." if unfit else ", or pass strict=False to load the rest.")
            raise CheckpointMismatchError(
                "\n".join([f"{source} does not fit, and nothing was changed.", *lines, advice])
            )
        return [list(missing), extra]


def are_equal(box: Box, readers: list[Callable[[Box, Array], None]]) -> bool:
    """Whether stored tensors agree on a box. The copies of a tie on two pipeline stages may differ by rounding."""
    for band in bands(box, BAND_BYTES // 4) if len(readers) > 1 else ():
        values = np.empty((len(readers), *band.shape), np.float32)
        for index, read in enumerate(readers):
            read(band, values[index, ...])
        if np.abs(values - values[0]).sum() > 1e-3 * np.abs(values[0]).sum():
            return False
    return True


class Match(NamedTuple):
    held: LocalShard
    sources: list[str]  # the stored tensors that it has a name of: several where a pipeline split a tie
    slot: OptimizerSlot | None
    state_source: str | None


def state_label(name: str) -> str:
    return f"optimizer state of {name}"


def _is_required(name: str) -> bool:
    return name.rpartition(".")[2] != _BATCH_COUNT


class Matcher:
    def __init__(self, checkpoint: Checkpoint, rename: Callable[[str], str] | None, with_optimizer: bool) -> None:
        self.findings = Findings()
        self.options: dict[tuple[Any, int], Json] = {}  # by optimizer and group
        self._checkpoint, self._manifest = checkpoint, checkpoint.manifest
        self._rename, self._with_optimizer = rename or str, with_optimizer
        base = self._manifest.base
        self._base_names = {alias: name for name in base for alias in base[name].aliases} | {n: n for n in base}
        self.in_base: list[tuple[LocalShard, str]] = []  # the tensors of which it has only a fingerprint

    def offered(self) -> list[str]:
        states = map(state_label, self._manifest.optimizer) if self._with_optimizer else ()
        names = (name for name in self._checkpoint.shapes if name not in self._manifest.aliases)
        return [*filter(_is_required, names), *states, *self._manifest.base]

    def match(self, held: LocalShard, slot: OptimizerSlot | None, hyperparameters: bool) -> Match | None:
        checkpoint, findings = self._checkpoint, self.findings
        names = dict.fromkeys(checkpoint.stored_name(self._rename(name)) for name in held.names)
        sources = [name for name in names if model_key(name) in self._manifest.tensors]
        if not sources:
            if not self._match_base(held, slot):
                findings.missing += filter(_is_required, [held.name])
            return None
        findings.used += sources
        for name in sources:
            findings.check_tensor(held, checkpoint.shape(model_key(name)), checkpoint.dtype(model_key(name)))
        stated = [name for name in sources if name in self._manifest.optimizer] if self._with_optimizer else []
        is_frozen = not getattr(held.tensor, "requires_grad", False)
        if slot and not stated and not is_frozen:
            findings.missing.append(state_label(held.name))
        if not stated or not (slot or is_frozen):
            return Match(held, sources, slot, None)
        findings.used += map(state_label, stated)
        source = max(stated, key=lambda name: len(self._manifest.optimizer[name].tensors))
        self._check_state(held, source, self._manifest.optimizer[source], slot, hyperparameters)
        return Match(held, sources, slot, source)

    def _match_base(self, held: LocalShard, slot: OptimizerSlot | None) -> bool:
        names = dict.fromkeys(self._base_names.get(self._rename(name)) for name in held.names)
        for name in (found := list(filter(None, names))):
            record = self._manifest.base[name]
            self.findings.check_tensor(held, tuple(record.shape), record.dtype)
            self.in_base.append((held, name))
        self.findings.used += found
        if found and slot and getattr(held.tensor, "requires_grad", False):
            self.findings.missing.append(state_label(held.name))
        return bool(found)

    def _check_state(
        self, held: LocalShard, source: str, record: StateRecord, slot: OptimizerSlot | None, with_options: bool
    ) -> None:
        group, unfit = self._manifest.groups[record.group], self.findings.unfit
        for key in record.tensors:
            shape = self._checkpoint.shape(state_key(source, key))
            if shape != self._checkpoint.shape(model_key(source)) and not held.is_whole:
                unfit.append(f"the optimizer's {key} of {held.name} is not elementwise, so it cannot be sharded")
        if slot is None:
            return
        if group.kind != slot.optimizer.kind:
            unfit.append(f"the optimizer is {group.kind} in the checkpoint but {slot.optimizer.kind} here")
        elif record.tensors and slot.info.tensor_keys not in (None, set(record.tensors) - {REMAINDER}):
            needed = sorted(slot.info.tensor_keys or ())
            unfit.append(f"the optimizer keeps {sorted(record.tensors)} in the checkpoint but {needed} here")
        elif with_options:
            saved = plain.decode(group.options)
            chosen = self.options.setdefault((slot.optimizer, slot.group), {})
            for key in saved.keys() & {*slot.info.options, *SCHEDULE_OPTIONS}:
                if chosen.setdefault(key, saved[key]) != saved[key]:
                    unfit.append(
                        f"one parameter group joins weights saved with {key}={chosen[key]} and {key}={saved[key]} "
                        "(pass hyperparameters=False to keep its own)"
                    )
