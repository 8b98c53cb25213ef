"""Keeps a rank's part of a parameter from passing for the whole, where fully_shard does not look after it."""

from __future__ import annotations

import copy
from typing import Any

from hyper_parallel.dtensor.layout import layout_of, set_layout
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Module


def guard(module: Module) -> None:
    """For a module whose own parameters have layouts."""
    state, table_of = vars(module), get_platform().modules.parameter_table

    def deep_copy(memo: dict[int, Any]) -> Module:
        """A copy of a parameter would lose its layout."""
        del state["__deepcopy__"]
        try:
            twin = copy.deepcopy(module, memo)
        finally:
            state["__deepcopy__"] = deep_copy
        for parameter, copied in zip(table_of(module).values(), table_of(twin).values()):
            if parameter is not None and copied is not None and (layout := layout_of(parameter)):
                set_layout(copied, layout)
        guard(twin)
        return twin

    state["__deepcopy__"] = deep_copy
