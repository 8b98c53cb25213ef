"""The parameters that `fully_shard` has cut: one, and those of a unit together."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

from hyper_parallel.core.grads import Totals
from hyper_parallel.core.params import set_owner, shard_parameter
from hyper_parallel.core.shards.marks import act_whole, mark_parameter
from hyper_parallel.dtensor import DeviceMesh
from hyper_parallel.dtensor.layout import Layout, layout_of
from hyper_parallel.dtensor.parts import catch_up, gather_whole, padded_part
from hyper_parallel.fsdp.policies import FSDPOptions
from hyper_parallel.platform import Tensor, autograd, guards, memory, modules, ops
from hyper_parallel.platform.common.collectives import resized
from hyper_parallel.platform.common.transfers import check_later, finish_checks
from hyper_parallel.transport.arrays import FLOAT_DTYPES, Array

_ATTRIBUTE = "_hyper_parallel_sharded"


class FSDPParam:
    """`shard` is the native leaf. `shape` is what the module computes with: all that tensor parallel left here."""

    def __init__(
        self, original: Tensor, name: str, options: FSDPOptions, mesh: DeviceMesh, may_cast: bool, dim: int = 0
    ) -> None:
        self.name, self.options, self.may_cast, self.dim = name, options, may_cast, dim
        self.shape, self.dtype = memory.shape_of(original), memory.dtype_name(original)
        # Equal on all ranks and never empty: collectives need the one, and MindSpore's optimizers the other.
        self.shard_shape = resized(self.shape or (1,), dim, max(1, -(-(self.shape or (1,))[dim] // mesh.shape[-1])))
        # Collectives lay the shards end to end.
        self.stacked_shape = resized(self.shard_shape, 0, self.shape[0] * mesh.shape[-1]) if dim else self.shape
        self.own = _cut_by(mesh, dim, Layout(self.shape))  # of the shard within `shape`
        self._hooks = guards.take_gradient_hooks(original)
        doing = f"sharding '{name}' of shape {self.shape}"
        self.layout = _cut_by(mesh, dim, layout_of(original) or Layout(self.shape))
        self.shard = shard_parameter(
            original, partial(_cut_by, mesh, dim), doing, stored_shape=self.shard_shape, device=options.shard_device
        )
        vars(original)[_ATTRIBUTE] = vars(self.shard)[_ATTRIBUTE] = self

        self.delivered: Tensor | None = None  # what the engine has handed to autograd, until the leaf gets it
        self.trusts_next_gradient = False
        self.is_watched = False
        if autograd.requires_grad(self.shard):
            self.watch()

    def __deepcopy__(self, memo: object) -> FSDPParam:
        return self

    def stacked(self, whole: Tensor) -> Tensor:
        if not self.dim:
            return whole
        return ops.cat(ops.split(whole, [self.shard_shape[self.dim]] * self.options.shard_group.size, self.dim), 0)

    def unstacked(self, stacked: Tensor) -> Tensor:
        if not self.dim:
            return stacked
        return ops.cat(ops.split(stacked, [self.shard_shape[0]] * self.options.shard_group.size, 0), self.dim)

    def watch(self) -> None:
        """Check the gradients that reach the shard. A frozen one takes no hook, so this waits until it is trained."""
        if not self.is_watched:
            guards.watch_gradient(self.shard, self._check_gradient)
            self.is_watched = True

    def hooked(self, grad: Tensor) -> Tensor:
        """Run the hooks from before sharding on what they were written for: the whole, reduced gradient."""
        if not self._hooks:
            return grad
        whole = gather_whole(grad, self.layout, f"gathering the gradient of '{self.name}' for its hooks")
        for hook in list(self._hooks):
            changed = hook(whole)
            whole = whole if changed is None else changed
        return padded_part(whole, self.layout, grad)

    def _check_gradient(self, grad: Tensor | None) -> Tensor | None:
        delivered, self.delivered = self.delivered, None
        if grad is None:
            return None
        is_trusted = self.options.allows_shard_gradients or self.trusts_next_gradient
        if grad is not delivered and not is_trusted:
            self._compare(grad, delivered)
        return self.hooked(grad) if self._hooks else None

    def _compare(self, grad: Tensor, delivered: Tensor | None) -> None:
        if delivered is None:
            self._refuse_excess(memory.to_numpy(ops.norm([grad], 1)))
        elif memory.storage_key(grad) != memory.storage_key(delivered):
            # Autograd has summed several deliveries, as we did.
            difference = ops.cast(memory.alias(grad), "float32") - ops.cast(delivered, "float32")
            check_later(self._refuse_excess, [ops.norm([difference], 1), ops.norm([delivered], 1)])
            if self.options.shard_device != "cpu":
                autograd.after_backward(finish_checks)  # one wait for all the shards

    def _refuse_excess(self, excess: Array, size: Array | None = None) -> None:
        rounding = 1e-6 if self.dtype in ("float32", "float64") else 2e-2
        # Where something was delivered, an overflow is for the loss scaler to find.
        if float(excess) if size is None else float(excess) > rounding * float(size):
            raise RuntimeError(
                f"'{self.name}' of {self.options.label} was used outside every sharded forward, so only this rank's "
                "shard took part. Use it inside the forward of a sharded parent, or inside `with gathered(model):`. "
                "Even there, parameters() and references kept from earlier give shards: read it as module.weight. "
                "For an elementwise penalty on the shards, call model.set_allow_shard_gradients(True)."
            )


ParamGrads: TypeAlias = dict[FSDPParam, "Tensor | None"]


class FSDPParams:
    """The shards of one unit, and the gradients that it holds back from them. It is their `ParamOwner`."""

    def __init__(self, options: FSDPOptions) -> None:
        self.options, self.device, self.mesh = options, options.shard_device, options.mesh
        self.parameters: list[FSDPParam] = []
        self.shards: list[Tensor] = []
        self.compute_dtypes: list[str] = []
        self.converts = False  # whether weights differ from shards in dtype or device
        self.stacks = False  # whether any is cut along another dimension than its first
        self.shared_wholes: list[Tensor] | None = None  # the full weights, if the shards lie in pages that ranks share
        self.acts_full = False
        self.shown: Sequence[Tensor] = ()
        self.lookups = self.edits = 0
        self.lender: Callable[[int], Tensor] | None = None  # inside `gathered`
        self.has_lent = False  # whether the user has ever had a gathered weight
        self.overwritten: dict[int, bool] = {}  # by a shard's id: whether its rows are yet to be checked
        self.unsharded_accumulated_grads: ParamGrads = Totals()  # with sync off
        self.partial_reduce_outputs: ParamGrads = Totals()  # gradients of shards, with the all-reduce off
        self._writes = 0  # MindSpore's version counters miss ours
        self._shared_keys: list[int] = []
        self._keys: list[int] = []
        self._replaced: set[int] = set()

    @property
    def holds_gradients(self) -> bool:
        return bool(self.unsharded_accumulated_grads or self.partial_reduce_outputs)

    def __deepcopy__(self, memo: object) -> FSDPParams:
        return self

    def written(self) -> None:
        self._writes += 1

    def lend(self, shard: Tensor) -> Tensor | None:
        if self.lender is None:
            return None
        return self.lender(next(index for index, own in enumerate(self.shards) if own is shard))

    def edited(self, shard: Tensor, is_foreign: bool) -> None:
        self.edits += 1
        if is_foreign:
            self.overwritten.setdefault(id(shard), True)

    def before_step(self, check_sync: bool) -> None:
        for shard in self.shards if self.has_lent else ():
            catch_up(shard)
        if check_sync and self.holds_gradients:
            raise RuntimeError(
                f"The optimizer stepped while {self.options.label} still holds gradients back. Call "
                "set_requires_gradient_sync(True) before the last backward, or discard_deferred_gradients()."
            )

    def stop_acting_full(self) -> None:
        self.acts_full = False
        for shard in self.shards:
            act_whole(shard, False)

    def trainable(self) -> list[FSDPParam]:
        requires_grad = autograd.requires_grad
        with guards.unguarded():
            return [parameter for parameter in self.parameters if requires_grad(parameter.shard)]

    def add(self, parameter: FSDPParam) -> None:
        self.parameters.append(parameter)
        self.shards.append(parameter.shard)
        self.stacks |= bool(parameter.dim)
        set_owner(parameter.shard, self)

    def settle(self) -> None:
        """Move fresh shards to where they will stay. All ranks call it together."""
        if not self.shards or any(memory.device_of(shard) == "meta" for shard in self.shards):
            return
        self._describe()
        self._replaced.clear()
        if self.options.pins_shards:
            for shard in self.shards:
                modules.set_data(shard, memory.pinned(shard))
        shapes = [p.shape for p in self.parameters], [p.shard_shape for p in self.parameters]
        shared = (
            None
            if self.converts or self.stacks
            else self.options.shard_group.share(*shapes, self.compute_dtypes, f"sharding {self.options.label}")
        )
        self.shared_wholes = shared and shared[0]
        if shared:
            for shard, piece in zip(self.shards, shared[1]):
                memory.write(piece, shard)
                modules.set_data(shard, piece)
            self._shared_keys = list(map(memory.storage_key, self.shards))

    def replaced(self, shard: Tensor, was_deferred: bool) -> None:
        """When the last shard has new memory, they can be shared again."""
        self._replaced.add(id(shard))
        mark_parameter(shard)
        if was_deferred or len(self._replaced) == len(self.parameters):
            self.settle()

    def inspect(self) -> bool:
        """Notice what the user has done to the shards. True if they all still lie in the pages that ranks share."""
        with guards.unguarded():
            keys = list(map(memory.storage_key, self.shards))
        if keys != self._keys or not all(keys):
            for parameter in self.parameters:
                self._check(parameter)
            self._describe()
            self._keys = keys
        return keys == self._shared_keys

    @contextlib.contextmanager
    def uncast(self) -> Iterator[None]:
        """For forwards in the shards' own precision, whatever the policy says."""
        options = self.options
        dtypes = options.param_dtype, options.input_dtype
        options.param_dtype = options.input_dtype = None
        self._describe()
        try:
            yield
        finally:
            options.param_dtype, options.input_dtype = dtypes
            self._describe()

    def stamp(self) -> list[int]:
        """Changes when the framework sees a shard change."""
        with guards.unguarded():
            return [*memory.versions(self.shards), self._writes]

    def _describe(self) -> None:
        for parameter in self.parameters:
            parameter.dtype = memory.dtype_name(parameter.shard)
        self.compute_dtypes = [
            self.options.param_dtype if self.options.param_dtype and p.may_cast and p.dtype in FLOAT_DTYPES else p.dtype
            for p in self.parameters
        ]
        casts = self.compute_dtypes != [parameter.dtype for parameter in self.parameters]
        self.converts = casts or self.options.offloads

    def _check(self, parameter: FSDPParam) -> None:
        name, device = f"'{parameter.name}' of {self.options.label}", memory.device_of(parameter.shard)
        if device == "meta":
            raise RuntimeError(f"{name} is still on meta. Call hyper_parallel.materialize(model) after fully_shard.")
        if device != self.options.shard_device:
            raise RuntimeError(f"{name} was moved to '{device}'. Move it back to '{self.options.shard_device}'.")
        if (shape := memory.shape_of(parameter.shard)) != parameter.shard_shape:
            raise RuntimeError(
                f"{name} was given data of shape {shape}, but its shard has shape {parameter.shard_shape}. Set whole "
                "values with load_state_dict or hyper_parallel.load_full_state_dict."
            )


def fsdp_param_of(parameter: Tensor) -> FSDPParam | None:
    """Also for a parameter that its shard has replaced."""
    found: FSDPParam | None = vars(parameter).get(_ATTRIBUTE)
    return found


def _cut_by(mesh: DeviceMesh, dim: int, layout: Layout) -> Layout:
    *replicate, shard = mesh.axes
    return (layout.replicated(replicate[0]) if replicate else layout).split(shard, dim)
