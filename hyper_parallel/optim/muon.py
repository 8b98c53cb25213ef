"""Muon as torch defines it, for matrices that are cut in any way, with AdamW for the other weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

from hyper_parallel.dtensor.layout import Layout, layout_of
from hyper_parallel.optim import owners, rounds
from hyper_parallel.optim.adamw import check_adamw, step_adamw
from hyper_parallel.optim.grouped import GroupedOptimizer, Stepped, check_not_negative, state_dtype
from hyper_parallel.optim.weight_kinds import Matrices, TrainedParameters, WeightKinds, plain_matrices, whole_shape
from hyper_parallel.platform import Tensor, get_platform, memory, modules, ops
from hyper_parallel.platform.api import DTypeLike
from hyper_parallel.platform.api.training_state import ADAM_KEYS, REMAINDER
from hyper_parallel.transport.arrays import FLOAT_DTYPES, HALF_DTYPES
from hyper_parallel.transport.wire import Json

_MOMENTUM = "momentum_buffer"
_ADJUSTMENTS = (None, "original", "match_rms_adamw", "spectral_unclamped")


class Muon(GroupedOptimizer):
    """Momentum, orthogonalised by a Newton-Schulz iteration. Each matrix is worked on whole, by one of its ranks.

    The arguments up to `adjust_lr_fn` are those of `torch.optim.Muon`. All ranks step together.

    Args:
        params: A model or a list of pipeline parts, whose embeddings, heads, norms and biases then go to AdamW. Or
            matrices, or groups of parameters as in torch. A group chooses with `"use_muon": True` or `False`.
        model: Whose parameters the groups hold. A group that does not choose is then divided in two.
        head: The model's output layer, or a list of any number of them. By default it is looked for.
        ns_dtype: Of the iteration. By default bfloat16 on accelerators that have it, else float32.
        adamw_lr: By default `lr`, as `adamw_weight_decay` is `weight_decay`.
    """

    _kind = "muon"
    _choices = "nesterov", "adjust_lr_fn"

    def __init__(
        self,
        params: object,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        model: object = None,
        head: object = None,
        ns_dtype: DTypeLike | None = None,
        adamw_lr: float | None = None,
        adamw_betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
        adamw_weight_decay: float | None = None,
    ) -> None:
        params = _of_model(params)
        source = params if model is None else _of_model(model)
        if not (model is None or isinstance(source, TrainedParameters)):
            raise TypeError(f"model is a module or a list of pipeline parts, not a {type(model).__name__}.")
        heads = None if head is None else list(head) if isinstance(head, list | tuple) else [head]
        self._kinds: WeightKinds | None = None
        if not all(isinstance(each, modules.base) for each in heads or ()):
            raise TypeError("head is a module or a list of modules, such as model.head.")
        if isinstance(source, TrainedParameters):
            self._kinds = WeightKinds(source.model, source.vocab_size, heads)
        elif heads:
            raise ValueError("head needs the model too, as in Muon(model, head=model.head).")
        self._adamw_defaults = {
            "lr": lr if adamw_lr is None else adamw_lr,
            "betas": adamw_betas,
            "eps": adamw_eps,
            "weight_decay": weight_decay if adamw_weight_decay is None else adamw_weight_decay,
        }
        self._places: dict[int, int] = {}  # by id(parameter), in the order given
        self._planned: tuple[list[owners.Weight], list[list[owners.Round]]] = [], []
        defaults: Json = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        defaults |= {"ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps, "ns_dtype": ns_dtype}
        groups: Any = [{"params": params}] if isinstance(params, TrainedParameters) else params  # a stage may be frozen
        super().__init__(groups, {**defaults, "adjust_lr_fn": adjust_lr_fn})

    @property
    def parameters(self) -> list[Tensor]:
        """In the order in which they were given, or the model's. `step` takes their gradients in it."""
        places = self._places
        return sorted(super().parameters, key=lambda parameter: places.setdefault(id(parameter), len(places)))

    def _completed(self, group: Json) -> list[Json]:
        given, choice, kinds = group["params"], group.get("use_muon"), self._kinds
        if not (choice is None or isinstance(choice, bool)):
            raise ValueError(f"use_muon is True or False, not {choice!r}.")
        if choice is None and kinds and not kinds.known.issuperset(map(id, given)):
            raise ValueError(
                "Muon got a parameter that is not in its model. Build it after sharding, or let that parameter's "
                "group say use_muon."
            )
        if choice is None and kinds:
            kinds.check_choice(given)
        wanted = kinds.hidden if choice is None and kinds else set() if choice is False else set(map(id, given))
        # Where a group is divided, its eps is Muon's.
        own = set() if choice is False else self.defaults.keys() - {"lr", "weight_decay"}
        muon = {**self.defaults, **group, "use_muon": True, "params": [p for p in given if id(p) in wanted]}
        adamw = {**self._adamw_defaults, **{key: group[key] for key in group if key not in own}, "use_muon": False}
        adamw["params"] = [p for p in given if id(p) not in wanted]
        halves = [adamw] if choice is False else [muon] if choice else [muon, adamw]
        for half in halves:
            self._check(half)
        for parameter in muon["params"]:
            self._matrices(parameter)
        for parameter in given:
            self._places[id(parameter)] = len(self._places)
        return [half for half in halves if half["params"]] or halves[:1]

    def _check(self, group: Json) -> None:
        if not group["use_muon"]:
            check_adamw(group)
            return
        check_not_negative("Muon", group, "lr", "weight_decay", "momentum", "eps")
        steps, numbers, dtype = group["ns_steps"], group["ns_coefficients"], group["ns_dtype"]
        for is_fine, name, wanted in (
            (group["eps"] > 0, "eps", "above 0, or a gradient of zeros would give NaN"),
            (isinstance(steps, Integral) and 0 <= int(steps) < 100, "ns_steps", "a whole number from 0 to 99"),
            (len(numbers) == 3 and all(map(math.isfinite, numbers)), "ns_coefficients", "three finite numbers"),
            (group["adjust_lr_fn"] in _ADJUSTMENTS, "adjust_lr_fn", f"one of {_ADJUSTMENTS[1:]}"),
            (dtype is None or memory.dtype_name(dtype) in ("bfloat16", "float32"), "ns_dtype", "bfloat16 or float32"),
        ):
            if not is_fine:
                raise ValueError(f"Muon's {name} is {group[name]!r}, but must be {wanted}.")

    def _state_keys(self, group: Json) -> frozenset[str]:
        return frozenset({_MOMENTUM}) if group["use_muon"] else ADAM_KEYS

    def _matrices(self, parameter: Tensor) -> Matrices:
        matrices = (self._kinds and self._kinds.matrices.get(id(parameter))) or plain_matrices(parameter)
        if matrices is None or memory.dtype_name(parameter) not in FLOAT_DTYPES:
            raise ValueError(
                f"Muon is for matrices of real numbers, but got a {memory.dtype_name(parameter)} parameter of shape "
                f"{whole_shape(parameter)}. Pass the model, as in Muon(model) or Muon(groups, model=model), so that it "
                'can tell the layers apart. Or put that parameter in a group with "use_muon": False.'
            )
        return matrices

    def _update(self, stepped: list[list[Stepped]]) -> None:
        if self._kinds:
            self._kinds.check_head()
        tasks = [
            _Task(parameter, grad, state, group, self._weight(parameter, group))
            for group, own in zip(self.param_groups, stepped)
            for parameter, grad, state in own
            if group["use_muon"] and all(whole_shape(parameter))
        ]
        weights = [task.weight for task in tasks]
        if weights != self._planned[0]:
            self._planned = weights, owners.plan(weights)
        rounds.run(self._planned[1], _Step(tasks))
        for group, own in zip(self.param_groups, stepped):
            if not group["use_muon"]:
                step_adamw(group, own)

    def _weight(self, parameter: Tensor, group: Json) -> owners.Weight:
        layout = layout_of(parameter) or Layout(memory.shape_of(parameter))
        # An offloaded shard is orthogonalised where its mesh computes.
        device = next((s.mesh.device_type for s in layout.splits if s.dim is not None), memory.device_of(parameter))
        dtype = _iteration_dtype(group["ns_dtype"] and memory.dtype_name(group["ns_dtype"]), device)
        return owners.Weight(self._places[id(parameter)], layout, self._matrices(parameter), dtype, device)


def _of_model(given: object) -> object:
    """The parameters of a model or of its parts. Anything else stays as it is."""
    parts = list(given) if isinstance(given, list | tuple) else [given]
    return TrainedParameters(parts) if parts and all(isinstance(part, modules.base) for part in parts) else given


@functools.cache
def _iteration_dtype(asked: str | None, device: str) -> str:
    if asked == "float32" or (asked is None and device == "cpu"):
        return "float32"
    square = memory.zeros((1, 2, 2), "bfloat16", device)
    try:
        product = ops.matmul(square, square)
        if device == "cpu":
            memory.to_numpy(product)  # MindSpore may raise only now
    except (RuntimeError, TypeError):
        if asked:
            raise ValueError(
                f"{get_platform().name} cannot multiply in {asked} on {device}. Leave ns_dtype out."
            ) from None
        return "float32"
    return "bfloat16"


class _Task(NamedTuple):
    parameter: Tensor
    grad: Tensor
    state: Json
    group: Json
    weight: owners.Weight


class _Step:
    """The arithmetic of one step. It goes job by job, so that no temporary is as large as the model."""

    def __init__(self, tasks: list[_Task]) -> None:
        self._tasks = tasks
        for parameter, _, state, *_ in tasks:
            state["step"] += 1
            if not memory.is_contiguous(parameter):
                modules.set_data(parameter, memory.contiguous(parameter))
            if memory.dtype_name(parameter) in HALF_DTYPES and REMAINDER not in state:
                state[REMAINDER] = memory.zeros(memory.shape_of(parameter), "float32", memory.device_of(parameter))

    def part(self, job: owners.Job) -> Tensor:
        parameter, grad, state, group, weight = self._tasks[job.weight]
        momentum = float(group["momentum"])
        fresh = ops.cast(_rows(grad, job), state_dtype(parameter)) * (1 - momentum)
        direction = _rows(state[_MOMENTUM], job) * momentum + fresh
        _write(state[_MOMENTUM], job, direction)
        if group["nesterov"]:
            direction = direction * momentum + fresh
        return _on(weight.device, memory.contiguous(ops.cast(direction, weight.dtype)))

    def results(self, jobs: Sequence[owners.Job], wholes: Sequence[Tensor]) -> list[Tensor]:
        batches: dict[tuple[Any, ...], list[int]] = {}
        for place, job in enumerate(jobs):
            *_, group, weight = self._tasks[job.weight]
            # The copies of a tie stay equal only under the same kernels, and those depend on the batch.
            alone = place if owners.is_tied_across_stages(weight.layout) else None
            settings = tuple(group["ns_coefficients"]), int(group["ns_steps"]), group["eps"]
            batches.setdefault((weight.matrices.rows, weight.matrices.columns, alone, settings), []).append(place)
        results = list(wholes)
        for (rows, columns, _, settings), places in batches.items():
            batch = orthogonalised(
                rounds.joined([wholes[i].reshape((-1, rows, columns)) for i in places], 0), *settings
            )
            for place, result in zip(places, ops.split(batch, [jobs[i].number for i in places], 0)):
                results[place] = result.reshape(tuple(wholes[place].shape))
        return results

    def take(self, job: owners.Job, part: Tensor) -> None:
        parameter, _, state, group, weight = self._tasks[job.weight]
        lr, dtype = float(group["lr"]), state_dtype(parameter)
        values = ops.cast(_rows(parameter, job), dtype)
        if is_narrow := memory.dtype_name(parameter) in HALF_DTYPES:
            values = values + _rows(state[REMAINDER], job)
        update = ops.cast(_on(memory.device_of(parameter), part), dtype)
        rate = lr * _adjustment(group["adjust_lr_fn"], weight.matrices)
        values = values * (1 - lr * float(group["weight_decay"])) - update * rate
        _write(parameter, job, rounded := ops.cast(values, memory.dtype_name(parameter)))
        if is_narrow:
            _write(state[REMAINDER], job, values - ops.cast(rounded, dtype))


def orthogonalised(batch: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> Tensor:
    """Each of [matrices, rows, columns] with its singular values brought near 1."""
    a, b, c = map(float, coefficients)
    is_tall = batch.shape[1] > batch.shape[2]  # the smaller of the two Gram matrices is cheaper
    x = _normalised(_turned(batch) if is_tall else batch, eps)
    for _ in range(steps):
        gram = ops.matmul(x, x, transpose_right=True)
        x = ops.matmul(ops.matmul(gram, gram) * c + gram * b, x) + x * a
    return _turned(x) if is_tall else memory.contiguous(x)


def _normalised(batch: Tensor, eps: float) -> Tensor:
    """The Frobenius norm bounds the largest singular value, and the iteration converges from below 1."""
    flat = ops.cast(batch, "float32").reshape((batch.shape[0], -1))
    norms = -ops.clamp_max(-(ops.sum(flat * flat, 1, keepdim=True) ** 0.5), -eps)
    return ops.cast(flat / norms, memory.dtype_name(batch)).reshape(tuple(batch.shape))


def _turned(batch: Tensor) -> Tensor:
    return memory.contiguous(ops.transpose(batch, 1, 2))


def _adjustment(name: str | None, matrices: Matrices) -> float:
    outputs, inputs = (matrices.columns, matrices.rows) if matrices.is_transposed else (matrices.rows, matrices.columns)
    if name == "match_rms_adamw":
        return 0.2 * math.sqrt(max(outputs, inputs))
    return math.sqrt(outputs / inputs if name == "spectral_unclamped" else max(1, outputs / inputs))


def _rows(stored: Tensor, job: owners.Job) -> Tensor:
    whole, rows = memory.contiguous(stored), job.own_rows
    return whole if len(rows) == whole.shape[0] else ops.narrow(whole, 0, rows.start, len(rows))


def _write(stored: Tensor, job: owners.Job, values: Tensor) -> None:
    memory.write(stored, values, job.own_rows.start * math.prod(values.shape[1:]))


def _on(device: str, tensor: Tensor) -> Tensor:
    return tensor if memory.device_of(tensor) == device else memory.copy(tensor, device)
