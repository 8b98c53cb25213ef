"""A module's table of parameters, in which lookup can gather while iteration yields shards."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

from hyper_parallel.fsdp.frames import look_up
from hyper_parallel.fsdp.parameter import ShardedParameter
from hyper_parallel.platform.api import Tensor


class GatheringTable(dict[str, "Tensor | None"]):
    """An open unit shadows these names in the module's `__dict__`. This covers the rest: a recompute inside a unit,
    or a parent that reads `self.embed.weight`."""

    def __init__(self, table: dict[str, Tensor | None]) -> None:
        super().__init__(table)
        self.sharded: dict[str, ShardedParameter] = {}

    def add(self, name: str, parameter: ShardedParameter) -> None:
        super().__setitem__(name, parameter.shard)
        self.sharded[name] = parameter

    @contextlib.contextmanager
    def without_shards(self) -> Iterator[None]:
        """Lets the framework's own code work on the other parameters."""
        super().update(dict.fromkeys(self.sharded))
        try:
            yield
        finally:
            super().update({name: parameter.shard for name, parameter in self.sharded.items()})

    def __getitem__(self, name: str) -> Tensor | None:
        parameter = self.sharded.get(name)
        return super().__getitem__(name) if parameter is None else look_up(parameter)

    def __setitem__(self, name: str, value: Tensor | None) -> None:
        if name in self.sharded and value is not self.sharded[name].shard:
            self._refuse(name)
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        if name in self.sharded:
            self._refuse(name)
        super().__delitem__(name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        next(iter(self.sharded.values())).unit.__reduce__()

    def _refuse(self, name: str) -> NoReturn:
        parameter = self.sharded[name]
        raise RuntimeError(
            f"'{parameter.name}' of {parameter.unit.label} is sharded, so it cannot be replaced or removed. Tie, "
            "reparametrise or swap parameters before fully_shard, and set their values with load_state_dict."
        )
