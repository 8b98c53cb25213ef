"""Makes a run's optimizer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from hyper_parallel.checkpoint import Checkpoint
from hyper_parallel.errors import UsageError
from hyper_parallel.optim import AdamW, Muon
from hyper_parallel.optim.weight_kinds import TrainedParameters, matrices_of
from hyper_parallel.platform import Module, Tensor, modules
from hyper_parallel.platform.common.walk import named_modules
from hyper_parallel.trainer.config import Config
from hyper_parallel.transport.wire import Json

_NAMES = {"adam": "adamw", "muon": "muon"}  # by the kind of state


def new_optimizer(
    config: Config, parts: Sequence[Module], own: Callable[[list[Any]], object] | None, checkpoint: Checkpoint | None
) -> object:
    settings, parameters = config.train.optimizer, TrainedParameters(parts, config.model.vocab_size)
    if own and parameters:  # a pipeline stage may be frozen whole, which the frameworks' refuse
        if isinstance(optimizer := own(parameters), (list, tuple)):
            raise TypeError(f"optimizer must return one optimizer, not a {type(optimizer).__name__}. Use groups.")
        return optimizer
    if checkpoint and not own:
        _check_same_optimizer(checkpoint, settings.name)
    groups = decay_groups(parts, parameters, settings.decay_norms_and_biases)
    if settings.name == "adamw":
        return AdamW(groups, settings.lr, settings.betas, settings.eps, settings.weight_decay)
    options = settings.model_dump(include={"lr", "weight_decay", *settings.MUON_KEYS})
    return Muon(groups, model=parameters, adamw_betas=settings.betas, adamw_eps=settings.eps, **options)


def decay_groups(parts: Sequence[Module], parameters: Sequence[Tensor], decay_all: bool) -> list[Json]:
    if decay_all:
        return [{"params": parameters}]
    matrices = {id(p) for part in parts for _, module in named_modules(modules, part) for p in matrices_of(module)}
    return [
        {"params": [p for p in parameters if id(p) in matrices]},
        {"params": [p for p in parameters if id(p) not in matrices], "weight_decay": 0.0},
    ]


def _check_same_optimizer(checkpoint: Checkpoint, name: str) -> None:
    saved = [_NAMES[group.kind] for group in checkpoint.manifest.groups if group.kind in _NAMES]
    if saved and name not in saved:
        raise UsageError(
            f"{checkpoint.path} holds the state of {saved[0]}, but train.optimizer.name is {name}, which cannot use "
            f"it. Set that to {saved[0]} to resume. To go on from these weights with {name}, export them, and start a "
            "run with model.weights_path and another train.checkpoint.output_dir."
        )
