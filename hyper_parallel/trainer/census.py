"""Counts a model's elements over all ranks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Group, Tensor


def count_parameters(parameters: Iterable[Tensor], everyone: Group) -> dict[str, Any]:
    """Padding never counts, and a replicated element counts once in the total."""
    held = counted = 0
    for parameter in parameters:
        layout = layout_of(parameter)
        assert layout is not None
        held += layout.local_count
        counted += layout.local_count * layout.is_first_replica
    memory = get_platform().memory
    own = memory.from_numpy(np.array([[held, counted]], np.int64), everyone.device_type)
    counts = memory.to_numpy(everyone.all_gather([own], [(everyone.size, 2)], "counting parameters")()[0])
    return {"parameters": int(counts[:, 1].sum()), "local_parameters": counts[:, 0].tolist()}
