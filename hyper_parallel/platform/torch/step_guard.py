"""Watches every torch optimizer step for sharded parameters."""

from __future__ import annotations

import weakref
import zlib
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hyper_parallel.platform.api.guards import Layouts
from hyper_parallel.platform.common.optimizer_names import refuse_unless_elementwise
from hyper_parallel.platform.torch import private
from hyper_parallel.platform.torch.shard_grad import ShardGrad

_PARTS = "hyper_parallel_parts"  # in a parameter group, and so in the optimizer's state_dict


class StepGuard:
    def __init__(self, layouts: Layouts[Tensor]) -> None:
        self._layouts = layouts
        self._checked: weakref.WeakKeyDictionary[Optimizer, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._unmarked: weakref.WeakKeyDictionary[Optimizer, list[Tensor]] = weakref.WeakKeyDictionary()

    def register(self) -> None:
        register_optimizer_step_pre_hook(self._before)
        register_optimizer_step_post_hook(self._after)

    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._layouts.before_step(lambda: parameters)
        split = [parameter for parameter in parameters if self._layouts.of(parameter) is not None]
        if split and self._checked.get(optimizer) != (len(split), id(optimizer.state)):
            refuse_unless_elementwise(optimizer)
            for group in optimizer.param_groups:
                self._claim(optimizer, group)
            self._cut_state(optimizer, split)
            self._checked[optimizer] = len(split), id(optimizer.state)
        if type(optimizer).__module__.startswith("torch.optim."):
            # These take no norms, and the subclass would cost them a few microseconds an op.
            grads: list[Any] = [grad for parameter in split if type(grad := parameter.grad) is ShardGrad]
            for grad in grads:
                grad.__class__ = Tensor
            self._unmarked.setdefault(optimizer, []).extend(grads)

    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        for grad in self._unmarked.pop(optimizer, ()):
            grad.__class__ = ShardGrad

    def _claim(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        """Shards have one shape on all ranks, so a state_dict that the first rank saved would load on any."""
        split = [(p, layout) for p in group["params"] if (layout := self._layouts.of(p)) is not None]
        parts = f"{zlib.crc32(' '.join(self._layouts.place(layout) for _, layout in split).encode()):08x}"
        if group.get(_PARTS, parts) != parts and any(
            isinstance(value, Tensor) and value.ndim and value.shape != self._layouts.shape(layout)
            for parameter, layout in split
            for value in optimizer.state.get(parameter, {}).values()
        ):
            raise RuntimeError(
                f"This {type(optimizer).__name__} was loaded with the state of another rank's shards: an optimizer's "
                "state_dict holds only one rank's part. Use hyper_parallel.save_checkpoint and load_checkpoint, or "
                "keep a file for each rank."
            )
        group[_PARTS] = parts

    def _cut_state(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        """An optimizer that was built or loaded for whole parameters holds whole state."""
        for parameter in parameters:
            layout, state = self._layouts.of(parameter), optimizer.state.get(parameter, {})
            with private.disable_subclasses():
                stored_shape = parameter.shape
            for key, value in state.items():
                if (
                    key != "step"
                    and isinstance(value, Tensor)
                    and stored_shape != value.shape == self._layouts.shape(layout)
                ):
                    state[key] = self._layouts.cut(value, layout, parameter)
