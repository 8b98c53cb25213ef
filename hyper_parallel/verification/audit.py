"""Checks, around the first optimizer step, for the mistakes that let a run go on and learn the wrong thing."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from hyper_parallel.checkpoint.holdings import LocalShard, Models, holdings, parts_of
from hyper_parallel.checkpoint.progress import as_list
from hyper_parallel.core.objects import ObjectCollectives
from hyper_parallel.core.optimizer import optimizer_access
from hyper_parallel.core.replicas import fingerprint
from hyper_parallel.core.state_dict import named_tensors
from hyper_parallel.dtensor import DeviceMesh
from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.platform import autograd, memory, modules
from hyper_parallel.platform.common.walk import join_names, named_modules
from hyper_parallel.transport.arrays import Array
from hyper_parallel.verification.judge import TIE, Weight, judge_step, shared_faults

_FOLD, _PROJECTIONS = 4093, 4  # a prime, so that the rows of a weight do not line up

_META = "{} still on meta, with no values. Call hyper_parallel.materialize(model), or load a checkpoint."
_NOT_FINITE_BEFORE = "{} not finite before any step. Initialise all weights after `to_empty`, or check the checkpoint."
_NOT_FINITE_AFTER = "{} not finite after the step. Lower the learning rate, or skip steps unless `all_finite`."
_UNOWNED = "{} trainable but in no optimizer. Build the optimizer after sharding, and freeze what it should leave out."
_STRAY = "{} in the optimizer but not in the model. Build the optimizer after sharding, and pass all it trains."
_REPLACED = "{} no longer the parameter that the optimizer trains. Replace or tie weights before building it."
_UNTIED = "{} not tied to the embedding, though the config says so. Tie them again after `to_empty`, before sharding."


class AuditError(RuntimeError):
    """The audit has found a mistake. All ranks raise it, with the same text."""


class FirstStepAudit:
    """Make it just before training, and call `check` after each optimizer step. All ranks do both.

    It reads every local weight twice, and keeps no copy.

    Args:
        model: A module, or the list of this rank's pipeline parts.
        optimizer: The framework's own, `hyper_parallel.AdamW`, or a list of them.
        pp_mesh: The pipeline's ranks, which hold different weights under names that may be the same.
    """

    def __init__(self, model: Models, optimizer: object, *, pp_mesh: DeviceMesh | None = None) -> None:
        self._model, self._held, self._pp_mesh = model, holdings(model), pp_mesh
        self._optimizers = [optimizer_access(each) for each in as_list(optimizer)]
        self._owners = {
            id(parameter): (number, parameter)
            for number, each in enumerate(self._optimizers)
            for parameters, _ in each.groups()
            for parameter in parameters
        }
        self._weights = [held for held in self._held if _is_weight(held)]
        self._before = list(map(_sketch, self._weights))
        self._may_idle, self._has_waited, self.done = self._rate_may_be_zero(), False, False
        faults = {
            _META: _on_meta(model),
            _NOT_FINITE_BEFORE: self._not_finite(self._before),
            _UNOWNED: [held.name for held in self._trainable() if id(held.tensor) not in self._owners],
            _STRAY: self._strays(),
            _UNTIED: list(_untied_heads(model)),
        }
        _raise(shared_faults(ObjectCollectives("auditing the model"), faults))

    def check(self) -> None:
        """Raises `AuditError`. Once `done`, it returns at once. Do not call it after a step that was skipped."""
        if self.done:
            return
        after, now = list(map(_sketch, self._weights)), holdings(self._model)
        live = {(id(module), key): held.tensor for held in now for module, key in held.places}
        replaced = [
            held.name
            for held in self._trainable()
            if any(live.get((id(module), key)) is not held.tensor for module, key in held.places)
        ]
        weights = [
            Weight(held.name, self._identity(held), self._owner(held), before, later)
            for held, before, later in zip(self._weights, self._before, after)
            if held.box
        ]
        error, warning, waits = judge_step(
            everyone := ObjectCollectives("auditing the first step"),
            weights,
            {_NOT_FINITE_AFTER: self._not_finite(after), _REPLACED: replaced},
            stage=self._pp_mesh.get_local_rank() if self._pp_mesh else 0,
            may_idle=not self._has_waited and (self._may_idle or self._rate_may_be_zero()),
            is_idle=all(rate == 0 for rate in self._rates()),
        )
        self._has_waited, self.done = True, not waits
        _raise(error)
        if warning and everyone.rank == 0:
            warnings.warn(warning, stacklevel=2)

    def _trainable(self) -> list[LocalShard]:
        return [held for held in self._weights if autograd.requires_grad(held.tensor)]

    def _owner(self, held: LocalShard) -> int | None:
        is_trained = id(held.tensor) in self._owners and autograd.requires_grad(held.tensor)
        return self._owners[id(held.tensor)][0] if is_trained else None

    def _strays(self) -> list[str]:
        known = {id(held.tensor) for held in self._held}
        return [f"a weight of shape {tuple(p.shape)}" for key, (_, p) in self._owners.items() if key not in known]

    def _not_finite(self, sketches: Sequence[list[float]]) -> list[str]:
        return [held.name for held, sketch in zip(self._weights, sketches) if not all(map(math.isfinite, sketch))]

    def _rates(self) -> list[float | None]:
        """None where a schedule inside the optimizer hides it."""
        return [info.options.get("lr") for each in self._optimizers for _, info in each.groups()]

    def _rate_may_be_zero(self) -> bool:
        return not all(self._rates())

    def _identity(self, held: LocalShard) -> str:
        """Equal on the ranks that must hold the same values."""
        layout, place = layout_of(held.tensor), f"{held.shape}{held.box}"
        stages = set(self._pp_mesh.mesh.ravel().tolist()) if self._pp_mesh else set()
        for split in layout.splits if layout else ():
            if split.dim is None and split.mesh.size() > 1 and stages.issuperset(split.mesh.mesh.tolist()):
                return f"{TIE}{sorted(split.mesh.mesh.tolist())}{place}"  # its copies may have other names
        return place


def _raise(error: str) -> None:
    if error:
        raise AuditError(f"The first-step audit failed:\n{error}")


def _is_weight(held: LocalShard) -> bool:
    """MindSpore keeps a norm's running statistics, which differ among ranks, with the parameters."""
    module, key = held.places[0]
    return held.is_parameter and key not in modules.statistics(module)


def _sketch(held: LocalShard) -> list[float]:
    """A few random projections of the local values. Distances between sketches are about those between weights."""
    has_values = memory.device_of(held.tensor) != "meta"
    folded = fingerprint(held.tensor, held.box.size if held.box and has_values else 0, _FOLD)
    if not autograd.requires_grad(held.tensor):
        folded[np.isinf(folded)] = 0  # a frozen mask may hold infinities
    with np.errstate(invalid="ignore", over="ignore"):
        return list(map(float, (_directions() * folded).sum(1)))


@functools.cache
def _directions() -> Array:
    return np.random.default_rng(0).standard_normal((_PROJECTIONS, _FOLD))


def _on_meta(model: Models) -> list[str]:
    tensors = [(root, one) for root, part in parts_of(model) for one in named_tensors(part)]
    return [join_names(root, one.name) for root, one in tensors if memory.device_of(one.tensor) == "meta"]


def _untied_heads(model: Models) -> Iterator[str]:
    """Of models with a config in Hugging Face's style."""
    for _, part in parts_of(model):
        if getattr(getattr(part, "config", None), "tie_word_embeddings", False):
            ends = {
                path: dict(modules.parameter_table(module).items()).get("weight")
                for path, module in named_modules(modules, part)
                if path.rpartition(".")[2] in ("lm_head", "embed_tokens", "wte")
            }
            head = ends.pop("lm_head", None)
            if head is not None and ends and not any(weight is head for weight in ends.values()):
                yield "lm_head.weight"
