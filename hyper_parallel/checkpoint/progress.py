"""The state beside the tensors: schedulers and random generators."""

from __future__ import annotations

import base64
import random
from typing import Any, cast

import numpy as np

from hyper_parallel.checkpoint import plain
from hyper_parallel.checkpoint.holdings import Held
from hyper_parallel.platform import get_platform


def scheduler_record(scheduler: Any) -> dict[str, Any]:
    state, name = get_platform().training_state.scheduler_state(scheduler), type(scheduler).__name__
    if state is None:
        if not (hasattr(scheduler, "state_dict") and hasattr(scheduler, "load_state_dict")):
            raise TypeError(
                f"A scheduler must be one of {get_platform().name}'s, or have state_dict and load_state_dict. This "
                f"{name} is neither. A schedule that is a function of the step needs only the step: put it in `extra`."
            )
        state = scheduler.state_dict()
    return {"class": name, "state": plain.encode(state, f"The state of {name}")}


def match_schedulers(schedulers: list[Any], saved: list[Any]) -> list[Any | None]:
    """For each scheduler the record to restore, or None. Another pipeline layout may have more or fewer of a class."""
    names, matches = [scheduler_record(scheduler)["class"] for scheduler in schedulers], []
    for index, name in enumerate(names):
        records = [record for record in saved if record["class"] == name]
        if len(records) == names.count(name):
            matches.append(records[names[:index].count(name)])
        else:
            matches.append(records[0] if records and records.count(records[0]) == len(records) else None)
    return matches


def restore_scheduler(scheduler: Any, record: dict[str, Any]) -> None:
    native, state = get_platform().training_state, plain.decode(record["state"])
    if native.scheduler_state(scheduler) is None:
        scheduler.load_state_dict(state)
    else:
        native.restore_scheduler(scheduler, state)


def random_record(held: list[Held]) -> dict[str, Any]:
    platform = get_platform()
    native = platform.device.rng_state()
    version, words, gauss = random.getstate()
    name, keys, *rest = cast("tuple[Any, ...]", np.random.get_state())
    return {
        "python": [version, _packed(np.array(words, "<u4").tobytes()), gauss],
        "numpy": [name, _packed(keys.astype("<u4").tobytes()), *rest],
        platform.name: {device: _packed(native[device]) for device in _devices(held)},
    }


def restore_random(record: dict[str, Any], held: list[Held]) -> bool:
    """Whether the framework's generators were among them."""
    platform = get_platform()
    version, words, gauss = record["python"]
    random.setstate((version, tuple(np.frombuffer(base64.b64decode(words), "<u4").tolist()), gauss))
    name, keys, *rest = record["numpy"]
    np.random.set_state(cast(Any, (name, np.frombuffer(base64.b64decode(keys), "<u4"), *rest)))
    saved, devices = record.get(platform.name, {}), _devices(held)
    platform.device.set_rng_state({device: base64.b64decode(saved[device]) for device in devices if device in saved})
    return all(device in saved for device in devices)


def _devices(held: list[Held]) -> list[str]:
    # An offloaded shard lies on the host, while its mesh names the device that computes with it.
    return sorted({"cpu", *(device for one in held for device in one.device_types)} - {"meta"})


def _packed(data: bytes) -> str:
    return base64.b64encode(data).decode()
