"""The parameters that are gathered and reduced together, and where their whole weights are right now."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from hyper_parallel.dtensor import DeviceMesh
from hyper_parallel.fsdp.parameter import ShardedParameter
from hyper_parallel.fsdp.policies import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, float_dtype
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Module, Tensor
from hyper_parallel.transport.arrays import FLOAT_DTYPES

if TYPE_CHECKING:
    from hyper_parallel.fsdp.held import Held
    from hyper_parallel.fsdp.holding import Scope
    from hyper_parallel.fsdp.trace import Call

Gradients = dict[ShardedParameter, "Tensor | None"]

# Units with a gather under way. A dict, because ranks must go through them in the same order.
IN_FLIGHT: dict[Unit, None] = {}


class Unit:
    def __init__(
        self, modules: Sequence[Module], label: str, mesh: DeviceMesh, mp: MixedPrecisionPolicy, offload: OffloadPolicy
    ) -> None:
        self.platform = get_platform()
        self.modules = modules
        self.rename(label)
        self.group = mesh.get_group(-1)
        self.replicas = mesh.get_group(0) if mesh.ndim == 2 and mesh.shape[0] > 1 else None
        self.device = mesh.device_type
        self.shard_device = "cpu" if isinstance(offload, CPUOffloadPolicy) else self.device
        self.pins_shards = self.shard_device != self.device and getattr(offload, "pin_memory", False)
        self.param_dtype, self.reduce_dtype = float_dtype(mp, "param_dtype"), float_dtype(mp, "reduce_dtype")
        self.output_dtype = float_dtype(mp, "output_dtype")
        self.input_dtype = self.param_dtype if mp.cast_forward_inputs else None
        self.keeps_main_grad = mp.apply_grad_on_fp32_main_grad

        self.parameters: list[ShardedParameter] = []
        self.shards: list[Tensor] = []
        self.sites: list[tuple[dict[str, Any], str, int]] = []  # a module's __dict__, a name in it, a parameter
        self.lenders: list[Unit] = []  # the units that own the parameters tied into this one
        self.family: list[Unit] = [self]  # this unit and all below it

        self.reshards_after_forward = self.reshards_after_backward = True
        self.syncs_gradients = self.all_reduces = True
        self.allows_shard_gradients = False
        self.divide_factor = float(mesh.size())
        self.forward_prefetch: list[Unit] = []
        self.backward_prefetch: list[Unit] = []

        self.is_open = False  # whether its modules see whole weights
        self.last_order: list[Unit] = []  # the units that the last forward from here gathered
        self.resident: list[Tensor] | None = None  # whole weights for backward
        self.entered: Call | None = None  # the call that backward has gathered them for
        self.lent: Sequence[Tensor] | None = None  # the same with history, for a recompute inside the unit
        self.held: Held | None = None  # whole weights for the next forward
        self.scope: Scope | None = None
        self.deferred: Gradients = {}  # whole gradients, with sync off
        self.unreplicated: Gradients = {}  # gradients of shards, with the all-reduce off
        self.loads = 0  # MindSpore's version counters miss our writes
        self.acts_whole = False
        self.compared: set[bool] = set()  # whether a call with gradients, and one without, had its weights compared

        self.reads_shared_pages = False
        self.shared_wholes: list[Tensor] | None = None
        self._shared_keys: list[int] = []
        self._keys: list[int] = []
        self._replaced: set[ShardedParameter] = set()
        self._incoming: Callable[[], list[Tensor]] | None = None
        self.compute_dtypes: list[str] = []
        self.converts = False  # whether weights differ from shards in dtype or device

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise TypeError(
            "A sharded model cannot be copied or pickled: it holds only this rank's part. Copy the model before "
            "fully_shard, or build another and fill it with load_state_dict(model.state_dict()). To save it, use "
            "hyper_parallel.save_checkpoint or hyper_parallel.full_state_dict."
        )

    def __reduce__(self) -> NoReturn:
        self.__deepcopy__(None)

    def rename(self, label: str) -> None:
        self.label, self.gathering = label, f"gathering {label}"

    def add(self, parameter: ShardedParameter) -> None:
        self.parameters.append(parameter)
        self.shards.append(parameter.shard)

    def settle(self) -> None:
        """Move fresh shards to where they will stay. All ranks call it together."""
        memory, modules = self.platform.memory, self.platform.modules
        if not self.shards or any(memory.device_of(shard) == "meta" for shard in self.shards):
            return
        self._describe()
        self._replaced.clear()
        if self.pins_shards:
            for shard in self.shards:
                modules.set_data(shard, memory.pinned(shard))
        shapes = [p.shape for p in self.parameters], [p.shard_shape for p in self.parameters]
        shared = None if self.converts else self.group.share(*shapes, self.compute_dtypes, f"sharding {self.label}")
        self.shared_wholes, self.reads_shared_pages = shared and shared[0], False
        if shared:
            for shard, piece in zip(self.shards, shared[1]):
                memory.write(piece, shard)
                modules.set_data(shard, piece)
            self._shared_keys = list(map(memory.storage_key, self.shards))

    def replaced(self, parameter: ShardedParameter, was_deferred: bool) -> None:
        """A shard has new memory. When the last one has, they can be shared again."""
        self._replaced.add(parameter)
        if was_deferred or len(self._replaced) == len(self.parameters):
            self.settle()

    def inspect(self) -> bool:
        """Notice what the user has done to the shards. True if they all still lie in the pages that ranks share."""
        keys = list(map(self.platform.memory.storage_key, self.shards))
        if keys != self._keys or not all(keys):
            for parameter in self.parameters:
                self._check(parameter)
            self._describe()
            self._keys = keys
        return keys == self._shared_keys

    def stamp(self) -> list[int]:
        """Changes when the framework sees a shard change."""
        return [*self.platform.memory.versions(self.shards), self.loads]

    def note_entry(self) -> None:
        """Prefetching and shared pages hide which unit a rank is in. This names it, should the ranks diverge."""
        self.group.note(self.gathering)
        if self.replicas:
            self.replicas.note(self.gathering)

    @property
    def gathers_a_copy(self) -> bool:
        return not self.reads_shared_pages and (self.group.size > 1 or self.converts)

    def start_gather(self) -> Callable[[], list[Tensor]]:
        pieces = self.shards
        if self.converts:
            memory, ops = self.platform.memory, self.platform.ops
            move = memory.alias if self.shard_device == self.device else lambda shard: memory.copy(shard, self.device)
            pieces = [ops.cast(move(shard), dtype) for shard, dtype in zip(pieces, self.compute_dtypes)]
        return self.group.all_gather(pieces, [parameter.shape for parameter in self.parameters], self.gathering)

    def prefetch(self) -> None:
        if self._incoming is None and self.gathers_a_copy and self.shards and not (self.held or self.is_open):
            self._incoming = self.start_gather()
            IN_FLIGHT[self] = None

    def gather(self) -> list[Tensor]:
        """The whole weights, with no history."""
        if self._incoming is not None:
            wait, self._incoming = self._incoming, None
            del IN_FLIGHT[self]
            return wait()
        if self.reads_shared_pages and self.shared_wholes:
            return self.shared_wholes
        return self.start_gather()()

    def drop_resident(self) -> None:
        self.resident = self.entered = self.lent = None

    def show(self, weights: Sequence[Tensor]) -> None:
        for attributes, name, index in self.sites:
            attributes[name] = weights[index]
        self.is_open = True

    def hide(self) -> None:
        for attributes, name, _ in self.sites:
            attributes.pop(name, None)
        self.is_open = False

    def _describe(self) -> None:
        for parameter in self.parameters:
            parameter.dtype = self.platform.memory.dtype_name(parameter.shard)
        self.compute_dtypes = [
            self.param_dtype if self.param_dtype and p.may_cast and p.dtype in FLOAT_DTYPES else p.dtype
            for p in self.parameters
        ]
        casts = self.compute_dtypes != [parameter.dtype for parameter in self.parameters]
        self.converts = casts or self.shard_device != self.device

    def _check(self, parameter: ShardedParameter) -> None:
        memory = self.platform.memory
        name, device = f"'{parameter.name}' of {self.label}", memory.device_of(parameter.shard)
        if device == "meta":
            raise RuntimeError(f"{name} is still on meta. Call hyper_parallel.materialize(model) after fully_shard.")
        if device != self.shard_device:
            raise RuntimeError(f"{name} was moved to '{device}'. Move it back to '{self.shard_device}'.")
        if (shape := memory.shape_of(parameter.shard)) != parameter.shard_shape:
            raise RuntimeError(
                f"{name} was given data of shape {shape}, but its shard has shape {parameter.shard_shape}. Set whole "
                "values with load_state_dict or hyper_parallel.load_full_state_dict."
            )


def drop_prefetches() -> None:
    """Finish the gathers that nothing came to use."""
    for unit in list(IN_FLIGHT):
        unit.gather()
