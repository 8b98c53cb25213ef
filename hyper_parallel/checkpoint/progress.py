"""The state beside a model's tensors: that of optimizers, schedulers and random generators."""

from __future__ import annotations

import base64
import random
from typing import Any, NamedTuple, cast

import numpy as np

from hyper_parallel.checkpoint import plain
from hyper_parallel.checkpoint.holdings import LocalShard
from hyper_parallel.core.optimizer import optimizer_access
from hyper_parallel.platform import Tensor, get_platform
from hyper_parallel.platform.api.training_state import (
    GroupInfo,
    OptimizerAccess,
    ParameterState,
)
from hyper_parallel.transport.wire import Json

_FROZEN = "_hyper_parallel_dormant_state"


class OptimizerSlot(NamedTuple):
    optimizer: OptimizerAccess[Tensor]
    group: int
    info: GroupInfo


class FrozenParamState(NamedTuple):
    """The loaded state of a frozen weight that no optimizer has. The next save passes it on."""

    kind: str
    options: Json
    state: ParameterState[Tensor]


def frozen_state(parameter: Tensor) -> FrozenParamState | None:
    frozen: FrozenParamState | None = vars(parameter).get(_FROZEN)
    return frozen


def set_frozen_state(parameter: Tensor, frozen: FrozenParamState | None) -> None:
    vars(parameter).pop(_FROZEN, None)
    if frozen:
        vars(parameter)[_FROZEN] = frozen


def as_list(given: object) -> list[object]:
    return [] if given is None else list(given) if isinstance(given, (list, tuple)) else [given]


def slots_of(optimizers: object, held: list[LocalShard]) -> dict[int, OptimizerSlot]:
    """By the id of each parameter that is in an optimizer."""
    names = {id(one.tensor): one.name for one in held}
    slots: dict[int, OptimizerSlot] = {}
    for optimizer in as_list(optimizers):
        access = optimizer_access(optimizer)
        for group, (parameters, info) in enumerate(access.groups()):
            for parameter in parameters:
                if id(parameter) not in names:
                    raise ValueError(
                        f"{type(optimizer).__name__} trains a parameter of shape {tuple(parameter.shape)} that is not "
                        "in the model. Pass all modules that it trains, and build it after sharding them."
                    )
                if slots.setdefault(id(parameter), OptimizerSlot(access, group, info))[:2] != (access, group):
                    raise ValueError(f"'{names[id(parameter)]}' is in two optimizers or groups. Put it in one.")
    return slots


def scheduler_record(scheduler: object) -> Json:
    state, name = get_platform().training_state.scheduler_state(scheduler), type(scheduler).__name__
    if state is None:
        if not (hasattr(scheduler, "state_dict") and hasattr(scheduler, "load_state_dict")):
            raise TypeError(
                f"A scheduler must be one of {get_platform().name}'s, or have state_dict and load_state_dict. This "
                f"{name} is neither. A schedule that is a function of the step needs only the step: put it in `extra`."
            )
        state = scheduler.state_dict()
    return {"class": name, "state": plain.encode(state, f"The state of {name}")}


def match_schedulers(schedulers: list[object], saved: list[Any]) -> list[Any | None]:
    """For each scheduler the record to restore, or None. Another pipeline layout may have more or fewer of a class."""
    names, matches = [scheduler_record(scheduler)["class"] for scheduler in schedulers], []
    for index, name in enumerate(names):
        records = [record for record in saved if record["class"] == name]
        if len(records) == names.count(name):
            matches.append(records[names[:index].count(name)])
        else:
            matches.append(records[0] if records and records.count(records[0]) == len(records) else None)
    return matches


def restore_scheduler(scheduler: Any, record: Json) -> None:
    native, state = get_platform().training_state, plain.decode(record["state"])
    if native.scheduler_state(scheduler) is None:
        scheduler.load_state_dict(state)
    else:
        native.restore_scheduler(scheduler, state)


def random_record(held: list[LocalShard]) -> Json:
    platform = get_platform()
    native = platform.device.rng_state()
    version, words, gauss = random.getstate()
    name, keys, *rest = cast("tuple[Any, ...]", np.random.get_state())
    return {
        "python": [version, _packed(np.array(words, "<u4").tobytes()), gauss],
        "numpy": [name, _packed(keys.astype("<u4").tobytes()), *rest],
        platform.name: {device: _packed(native[device]) for device in _devices(held)},
    }


def restore_random(record: Json, held: list[LocalShard]) -> bool:
    """Whether the framework's generators were among them."""
    platform = get_platform()
    version, words, gauss = record["python"]
    random.setstate((version, tuple(np.frombuffer(base64.b64decode(words), "<u4").tolist()), gauss))
    name, keys, *rest = record["numpy"]
    np.random.set_state(cast(Any, (name, np.frombuffer(base64.b64decode(keys), "<u4"), *rest)))
    saved, devices = record.get(platform.name, {}), _devices(held)
    platform.device.set_rng_state({device: base64.b64decode(saved[device]) for device in devices if device in saved})
    return all(device in saved for device in devices)


def _devices(held: list[LocalShard]) -> list[str]:
    # An offloaded shard lies on the host, while its mesh names the device that computes with it.
    return sorted({"cpu", *(device for one in held for device in one.device_types)} - {"meta"})


def _packed(data: bytes) -> str:
    return base64.b64encode(data).decode()
