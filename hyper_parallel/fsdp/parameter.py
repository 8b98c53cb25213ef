"""One parameter that `fully_shard` has cut along its first dimension."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from hyper_parallel.dtensor import DeviceMesh
from hyper_parallel.dtensor.layout import Layout, layout_of, set_layout
from hyper_parallel.dtensor.parts import from_first_rank, padded, padded_part
from hyper_parallel.dtensor.whole import gather_whole
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Tensor

if TYPE_CHECKING:
    from hyper_parallel.fsdp.unit import Unit

_ATTRIBUTE = "_hyper_parallel_sharded"


class ShardedParameter:
    """`shard` is the native leaf. `shape` is what the module computes with: all that tensor parallel left here."""

    def __init__(self, original: Tensor, name: str, unit: Unit, mesh: DeviceMesh, may_cast: bool) -> None:
        platform = get_platform()
        memory = platform.memory
        self.name, self.unit, self.may_cast = name, unit, may_cast
        self.shape, self.dtype = tuple(original.shape), memory.dtype_name(original)
        rows = (self.shape or (1,))[0]
        # Equal on all ranks and never empty: collectives need the one, and MindSpore's optimizers the other.
        self.shard_shape = (max(1, -(-rows // mesh.shape[-1])), *self.shape[1:])
        self.layout = _cut_by(layout_of(original) or Layout(self.shape), mesh)

        if memory.device_of(original) == "meta":
            data = memory.zeros(self.shard_shape, self.dtype, "meta")
        else:
            own = _cut_by(Layout(self.shape), mesh)
            values = from_first_rank(memory.alias(original), own, f"sharding '{name}' of shape {self.shape}")
            data = padded(own.cut(values), self.shard_shape, unit.shard_device)
        self._hooks: Collection[Callable[[Tensor], Tensor | None]] = platform.guards.take_gradient_hooks(original)
        self.shard = platform.modules.reshaped_parameter(original, data)
        set_layout(self.shard, self.layout)
        vars(original)[_ATTRIBUTE] = vars(self.shard)[_ATTRIBUTE] = self

        self.delivered: Tensor | None = None  # what the engine has handed to autograd, until the leaf gets it
        self.trusts_next_gradient = False
        self.is_watched = False
        if platform.autograd.requires_grad(self.shard):
            self.watch()

    def __deepcopy__(self, memo: object) -> ShardedParameter:
        return self

    def watch(self) -> None:
        """Check the gradients that reach the shard. A frozen one takes no hook, so this waits until it is trained."""
        if not self.is_watched:
            get_platform().guards.watch_gradient(self.shard, self._check_gradient)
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
        if grad is not delivered and not self._is_explained(grad, delivered):
            raise RuntimeError(
                f"'{self.name}' of {self.unit.label} was used outside every sharded forward, so only this rank's "
                "shard took part. Use it inside the forward of a sharded parent, or inside `with gathered(model):`. "
                "Even there, parameters() and references kept from earlier give shards: read it as module.weight. "
                "For an elementwise penalty on the shards, call model.set_allow_shard_gradients(True)."
            )
        return self.hooked(grad) if self._hooks else None

    def _is_explained(self, grad: Tensor, delivered: Tensor | None) -> bool:
        if self.unit.allows_shard_gradients or self.trusts_next_gradient:
            return True
        platform = get_platform()
        memory, ops = platform.memory, platform.ops
        if delivered is None:
            return not float(ops.norm([grad], 1))
        if memory.storage_key(grad) == memory.storage_key(delivered):
            return True
        # Autograd has summed several deliveries, as we did. An overflow is for the loss scaler to find.
        difference = ops.cast(memory.alias(grad), "float32") - ops.cast(delivered, "float32")
        rounding = 1e-6 if self.dtype in ("float32", "float64") else 2e-2
        return not float(ops.norm([difference], 1)) > rounding * float(ops.norm([delivered], 1))


def sharded_parameter_of(parameter: Tensor) -> ShardedParameter | None:
    """Also for a parameter that its shard has replaced."""
    found: ShardedParameter | None = vars(parameter).get(_ATTRIBUTE)
    return found


def _cut_by(layout: Layout, mesh: DeviceMesh) -> Layout:
    *replicate, shard = mesh.axes
    return (layout.replicated(replicate[0]) if replicate else layout).split(shard, 0)
