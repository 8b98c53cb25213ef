"""Runs a pipeline inside one call of a model, so that a training loop needs no change.

With labels, the call runs the whole schedule, and `loss.backward()` hands over the gradients that it found. Logits that
are differentiated run the schedule again in backward.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from hyper_parallel.core.grads import main_grad, store_gradient
from hyper_parallel.core.wrap import Method
from hyper_parallel.dtensor import DeviceMesh
from hyper_parallel.dtensor.parts import broadcast
from hyper_parallel.errors import UsageError
from hyper_parallel.fsdp.module import units_in
from hyper_parallel.models.huggingface.hub_layout import name_in_base
from hyper_parallel.models.transformers.head import HEAD, IGNORED
from hyper_parallel.models.transformers.layers import inner_model
from hyper_parallel.models.transformers.no_cache import CACHES, NoCache
from hyper_parallel.models.transformers.stages import IDS, STAGE
from hyper_parallel.models.transformers.twin import Twin, is_near
from hyper_parallel.models.transformers.user_code import makes_own_loss
from hyper_parallel.pipeline import Microbatches, PipelineStage, Schedule1F1B
from hyper_parallel.pipeline.microbatches import split
from hyper_parallel.platform import autograd, get_platform, memory
from hyper_parallel.platform.common.collectives import gathered_numbers

_NEED_ALL_LAYERS = (*CACHES, "use_cache", "output_hidden_states", "output_attentions", "inputs_embeds")
_NO_CACHE = NoCache("In a pipeline a rank has only some layers, so there is no cache. Pass all tokens in each call.")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@dataclass(frozen=True)
class LossFacts:
    """What it takes to join the losses of micro-batches into that of their batch."""

    output: type[Any]
    shifts: bool  # whether a row's first label does not count
    takes_count: bool  # whether it divides by `num_items_in_batch`
    is_mean: bool  # over the labels that count

    @staticmethod
    def of(twin: Twin) -> LossFacts:
        def loss(labels: Tensor, **more: object) -> Any:
            with torch.no_grad(), torch.device("cpu"), contextlib.suppress(Exception):
                return twin.run(labels=labels, **more).output.loss
            return None

        usual, later = loss(twin.ids), twin.ids.clone()
        later[:, 0] = IGNORED
        counted = loss(twin.ids, num_items_in_batch=1)
        shifts, uneven = is_near(loss(later), usual), twin.ids.clone()
        uneven[1, 4:] = IGNORED
        rows = [loss(uneven[[row]], input_ids=twin.ids[[row]], attention_mask=twin.mask[[row]]) for row in (0, 1)]
        counts = (uneven[:, int(shifts) :] != IGNORED).sum(1)
        # A classifier takes no such labels, and transformers' losses for those are means.
        is_mean = usual is None or (
            None not in rows and is_near(sum(map(torch.mul, rows, counts)) / counts.sum(), loss(uneven))
        )
        return LossFacts(type(twin.plain.output), shifts, counted is not None and not is_near(counted, usual), is_mean)


class Pipelined:
    """Goes around the whole call of a model that holds one stage."""

    def __init__(self, mesh: DeviceMesh, ties: Mapping[str, str], facts: LossFacts, microbatches: int | None) -> None:
        self._mesh, self._ties, self._facts, self._microbatches = mesh, ties, facts, microbatches
        self._schedules: dict[tuple[int, int], Schedule1F1B] = {}

    def __deepcopy__(self, memo: object) -> Pipelined:
        return Pipelined(self._mesh, self._ties, self._facts, self._microbatches)

    def __call__(self, root: Any, call: Method, /, *args: Tensor, **kwargs: Any) -> Any:
        if IDS in kwargs:  # the schedule calls
            return call(*args, **kwargs)
        model, wants_tuple = inner_model(root), kwargs.pop("return_dict", None) is False
        ids = args[0] if args else kwargs.pop("input_ids", None)
        asked = {
            key: getattr(model.config, key, None) for key in ("output_hidden_states", "output_attentions")
        } | kwargs
        wanted = [key for key in _NEED_ALL_LAYERS if (value := asked.get(key)) is not None and value is not False]
        if wanted or ids is None or len(args) > 1:
            raise UsageError(
                f"In a pipeline a rank has only some layers, so the model takes no {(*wanted, 'other call')[0]}. "
                "Pass input_ids, and all else by keyword. To generate, pass use_cache=False."
            )
        _check_packing(model, kwargs)
        count = self._count(root, len(ids), kwargs)
        pieces = {
            key: Microbatches(split(value, 0, count, key) if count > 1 else [value]) if _is_data(value, key) else value
            for key, value in (kwargs | {IDS: ids, "use_cache": False}).items()
        }
        with _own_hooks_only(root):
            fields = (self._logits if kwargs.get("labels") is None else self._with_labels)(root, count, pieces)
        if (
            "logits" in fields
            and kwargs.get("use_cache") is None
            and getattr(model.config.get_text_config(), "use_cache", False)
        ):
            fields |= {key: _NO_CACHE for key in CACHES if key in self._facts.output.__dataclass_fields__}
        return self._facts.output(**fields).to_tuple() if wants_tuple else self._facts.output(**fields)

    def _count(self, root: Any, rows: int, kwargs: Mapping[str, Any]) -> int:
        """One micro-batch is right for any loss. With more, it must be a mean over labels, which a router's is not."""
        model, data = inner_model(root), {key: value for key, value in kwargs.items() if _is_data(value, key)}
        # Such as the patches of images: no shape says to which row they belong.
        if any(len(value) != rows or (key == "position_ids" and value.ndim > 2) for key, value in data.items()):
            return 1
        has_router_loss = kwargs.get(
            "output_router_logits", getattr(model.config.get_text_config(), "output_router_logits", False)
        )
        is_joint = has_router_loss or not self._facts.is_mean or makes_own_loss(root)
        return min(rows, self._microbatches or (1 if is_joint else 2 * self._mesh.size()))

    def _schedule(self, root: Any, count: int) -> Schedule1F1B:
        key = (
            count,
            sum(1 for _ in root.parameters()),
        )  # PEFT may add some, and rename those of the layers that it wraps
        if key not in self._schedules:
            place, names = (self._mesh.get_local_rank(), self._mesh.size()), dict(root.named_parameters())
            renamed = {name_in_base(name): name for name in names}
            ties = {label: name if name in names else renamed.get(name, name) for label, name in self._ties.items()}
            stage = PipelineStage(root, *place, group=self._mesh, tied_weights=ties)
            self._schedules[key] = Schedule1F1B(stage, count, _objective)
        return self._schedules[key]

    def _with_labels(self, root: Any, count: int, pieces: dict[str, Any]) -> dict[str, object]:
        shifted = pieces.get("shift_labels") or [labels[..., int(self._facts.shifts) :] for labels in pieces["labels"]]
        counts = torch.stack([(labels != IGNORED).sum() for labels in shifted]).tolist()
        weights = [each / sum(counts) if any(counts) else 1 / count for each in counts]
        if (items := pieces.get("num_items_in_batch")) is not None and self._facts.takes_count:
            pieces = pieces | {"num_items_in_batch": Microbatches(items * (weight or 1) for weight in weights)}
        schedule, targets = self._schedule(root, count), Microbatches([None] * count)
        if not torch.is_grad_enabled():
            outputs = schedule.eval(pieces[IDS], target=targets, loss_weights=weights, **pieces)
            return {"loss": self._from_last(schedule.loss), "logits": self._from_last(outputs and outputs["logits"])}
        head, model = vars(inner_model(root)).get(HEAD), inner_model(root)
        with head.parted(model) if head and not makes_own_loss(root) else contextlib.nullcontext():
            grads = _gradients(schedule, pieces, targets, weights)
        return {"loss": _attached(self._from_last(schedule.loss), schedule, partial(_scaled, [grads]))}

    def _logits(self, root: Any, count: int, pieces: dict[str, Any]) -> dict[str, object]:
        schedule, device = self._schedule(root, count), get_platform().device
        draws, autocast = (
            device.rng_state(),
            (kind := self._mesh.device_type, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)),
        )
        outputs = schedule.eval(pieces[IDS], **pieces)
        logits = self._from_last(outputs and outputs["logits"])

        def again(grad: Tensor) -> Any:
            now = device.rng_state()
            device.set_rng_state(draws)
            try:
                with torch.autocast(*autocast), _own_hooks_only(root):
                    return _gradients(
                        schedule, pieces, Microbatches(split(grad, 0, count, "A gradient")), [1.0] * count
                    )
            finally:
                device.set_rng_state(now)

        return {"logits": _attached(logits, schedule, again) if torch.is_grad_enabled() else logits}

    def _from_last(self, value: Any) -> Any:
        own = np.array([] if value is None else [_DTYPES.index(value.dtype), *value.shape], np.int64)
        table = gathered_numbers(
            self._mesh.get_group(), np.pad(own, (0, 5 - len(own)), constant_values=-1), "sharing a result"
        )
        dtype, *shape = table[-1].tolist()
        if value is None:
            value = torch.zeros([n for n in shape if n >= 0], dtype=_DTYPES[dtype], device=self._mesh.device_type)
        return memory.copy(broadcast(value.detach(), [self._mesh], self._mesh.size() - 1))


def _is_data(value: object, key: str) -> TypeGuard[Tensor]:
    """Whether it may differ from row to row. One row of positions serves all."""
    if not isinstance(value, Tensor) or not value.ndim or key in ("logits_to_keep", "num_items_in_batch"):
        return False
    return len(value) > 1 or key != "position_ids"


def _own_hooks_only(root: Any) -> Any:
    return vars(inner_model(root))[STAGE].own_hooks_only(root)


def _check_packing(model: Any, kwargs: Mapping[str, Any]) -> None:
    """With a cache, most families attend across packed documents. A pipeline never has one."""
    positions, config = kwargs.get("position_ids"), model.config.get_text_config()
    has_cache = kwargs.get("use_cache") is None and getattr(config, "use_cache", False)
    if positions is None or kwargs.get("attention_mask") is not None or not has_cache:
        return
    if not (model.training and model.is_gradient_checkpointing) and (positions.diff() != 1).any():
        raise UsageError(
            "These position_ids pack several documents into a row, which transformers keeps apart only without a "
            "cache. Pass use_cache=False."
        )


def _objective(output: Any, grad: Tensor | None) -> Any:
    return output.loss if grad is None else (output.logits.float() * grad).sum()


def _gradients(schedule: Schedule1F1B, pieces: dict[str, Any], targets: Microbatches, weights: list[float]) -> Any:
    parameters: Sequence[Any] = schedule.parameters()
    # A gradient that a unit held back would miss the factor that backward brings.
    with _set_aside(parameters), _reducing(schedule.stages[0].submod):
        schedule.step(pieces[IDS], target=targets, loss_weights=weights, return_outputs=False, **pieces)
        return [weight.grad for weight in parameters]


@contextlib.contextmanager
def _set_aside(weights: Sequence[Any]) -> Iterator[None]:
    before = [(weight.grad, main_grad(weight)) for weight in weights]
    for weight in weights:
        weight.grad = None
    try:
        yield
    finally:
        for weight, (grad, main) in zip(weights, before):
            weight.grad = grad
            if main_grad(weight) is not main:
                weight.main_grad = main


@contextlib.contextmanager
def _reducing(root: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for state in (vars(unit.options) for unit in units_in(root)):
            stack.callback(state.update, {key: state[key] for key in ("syncs_gradients", "all_reduces")})
            state.update(syncs_gradients=True, all_reduces=True)
        yield


def _scaled(unused: list[list[Tensor | None]], factor: Tensor) -> Sequence[Tensor | None]:
    if not unused:
        raise UsageError(
            "A pipeline's loss can be differentiated only once. Add your losses up, and then call backward."
        )
    return [None if grad is None else grad.mul_(factor) for grad in unused.pop()]


def _attached(value: Tensor, schedule: Schedule1F1B, backward: Callable[[Tensor], Sequence[Tensor | None]]) -> Any:
    weights = schedule.parameters()
    anchor = torch.zeros((), device=value.device, requires_grad=True)
    attached: Any = autograd.apply(_Handover(value, weights, backward), [anchor])[0]
    return attached.clone()  # the caller may scale it in place


@dataclass
class _Handover:
    value: Any
    weights: Sequence[Any]
    gradients: Callable[[Tensor], Sequence[Tensor | None]]

    def forward(self, *anchor: Any) -> Sequence[Any]:
        return (memory.alias(self.value),)

    def backward(self, *grads: Any) -> Sequence[None]:
        for weight, grad in zip(self.weights, self.gradients(grads[0])):
            if grad is not None:
                store_gradient(weight, grad)
        return (None,)
