"""What `StateDictOptions` does to the values of a flat state dict, on their way out and in."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.checkpoint import plain
from hyper_parallel.checkpoint.holdings import holdings
from hyper_parallel.core.objects import ObjectCollectives
from hyper_parallel.dtensor import DTensor
from hyper_parallel.dtensor.parts import gather_whole
from hyper_parallel.errors import CheckpointMismatchError, listed
from hyper_parallel.platform import Module, Shape, Tensor, get_platform, memory
from hyper_parallel.runtime import get_rank, get_world_size


@dataclasses.dataclass
class StateDictOptions:
    """As in `torch.distributed.checkpoint.state_dict`, whose own class is taken too.

    Attributes:
        full_state_dict: Whole tensors, and not DTensors.
        cpu_offload: In host memory. With `full_state_dict`, only rank 0 gets the state, and the others an empty dict.
        ignore_frozen_params: Leave out the parameters that need no gradient.
        keep_submodule_prefixes: With `submodules`, keep the names that they have in the model.
        strict: Refuse missing and unexpected keys.
        broadcast_from_rank0: Only rank 0 has the full state to set, and sends it one tensor at a time.
        flatten_optimizer_state_dict: Keys such as "state.layer.weight.step" and "param_groups.layer.weight.lr".
    """

    full_state_dict: bool = False
    cpu_offload: bool = False
    ignore_frozen_params: bool = False
    keep_submodule_prefixes: bool = True
    strict: bool = True
    broadcast_from_rank0: bool = False
    flatten_optimizer_state_dict: bool = False


def checked_options(given: object) -> StateDictOptions:
    names = [field.name for field in dataclasses.fields(StateDictOptions)]
    if given is not None and not all(hasattr(given, name) for name in names):
        raise TypeError(f"options must be a StateDictOptions, ours or torch's, not a {type(given).__name__}.")
    options = StateDictOptions(*(() if given is None else [getattr(given, name) for name in names]))
    if options.broadcast_from_rank0 and not options.full_state_dict:
        raise ValueError("broadcast_from_rank0 sends whole tensors, so it needs full_state_dict=True.")
    return options


def is_left_empty(options: StateDictOptions) -> bool:
    return options.full_state_dict and options.cpu_offload and get_rank() > 0


def outgoing(key: str, value: Any, options: StateDictOptions) -> Any:
    """A rank that is left empty holds a whole tensor only until the next."""
    if isinstance(value, DTensor) and options.full_state_dict:
        value = gather_whole(value.to_local(), value.layout, f"gathering '{key}'")
        value = value if not options.cpu_offload or memory.device_of(value) == "cpu" else memory.copy(value, "cpu")
    elif isinstance(value, DTensor) and options.cpu_offload:
        value = DTensor(memory.copy(value.to_local(), "cpu"), value.layout)
    elif memory.is_tensor(value) and (options.full_state_dict or options.cpu_offload):
        if memory.device_of(value) == "meta":
            raise RuntimeError(f"'{key}' is still on meta. Call hyper_parallel.materialize(model) first.")
        value = memory.copy(value, "cpu" if options.cpu_offload else None)
    return None if is_left_empty(options) else value


class Described(NamedTuple):
    """A tensor that is yet to arrive."""

    shape: Shape
    dtype: str


class Incoming:
    """A flat state. `entries` has its plain values, and describes its tensors, on every rank."""

    def __init__(self, state: Mapping[str, Any], model: Module, options: StateDictOptions) -> None:
        self._state, self._everyone = state, None
        in_use = (kind for held in holdings(model) for kind in held.device_types if kind not in ("cpu", "meta"))
        self.device = next(in_use, "cpu")
        if options.broadcast_from_rank0 and get_world_size() > 1:
            self._everyone = ObjectCollectives("setting a state dict")
            sent = self._everyone.on_first(self._description)
            self.entries = {
                key: Described(tuple(value[0]), value[1]) if is_tensor else plain.decode(value)
                for key, is_tensor, value in sent
            }
        else:
            self.entries = {key: _described(value) for key, value in state.items()}

    def refuse(self, problems: list[str], what: str) -> None:
        """Ranks that wait for rank 0's tensors must all raise, or none."""

        def check() -> None:
            if problems:
                raise CheckpointMismatchError(
                    f"The state does not fit the {what}, which is unchanged: {listed(problems, '; ', 20)}."
                )

        self._everyone.together(check) if self._everyone else check()

    def values(self) -> Iterator[tuple[str, Any]]:
        for key, entry in self.entries.items():
            if not isinstance(entry, Described):
                yield key, entry
            else:
                yield key, self._received(key, entry) if self._everyone else _as_tensor(self._state[key])

    def _description(self) -> list[object]:
        if sharded := [key for key, value in self._state.items() if isinstance(value, DTensor)]:
            raise ValueError(f"Rank 0 has only its part of '{sharded[0]}'. Get the state with full_state_dict=True.")
        entries = ((key, _described(value)) for key, value in self._state.items())
        return [[k, True, v] if isinstance(v, Described) else [k, False, plain.encode(v, k)] for k, v in entries]

    def _received(self, key: str, entry: Described) -> Tensor:
        group, doing = get_platform().comm.group(None, self.device), f"sending '{key}' from rank 0"
        if not (count := math.prod(entry.shape)):
            return memory.zeros(entry.shape, entry.dtype, self.device)
        if get_rank():
            tensor = memory.empty((count,), entry.dtype, self.device)
        else:
            tensor = memory.alias(memory.copy(_as_tensor(self._state[key]), self.device), (count,))
        (tensor,) = group.broadcast([tensor], 0, doing)()
        group.barrier(doing)  # or rank 0 runs ahead, and buffers a copy of the whole state
        return memory.alias(tensor, entry.shape)


def _described(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return Described(value.shape, value.dtype.name)
    if isinstance(value, DTensor) or memory.is_tensor(value):
        return Described(tuple(value.shape), memory.dtype_name(value.dtype))  # type: ignore[union-attr]
    return value


def _as_tensor(value: Any) -> Any:
    return memory.from_numpy(value, "cpu") if isinstance(value, np.ndarray) else value
