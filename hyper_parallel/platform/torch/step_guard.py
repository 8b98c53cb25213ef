"""Watches the steps and the state of torch's optimizers for sharded parameters."""

from __future__ import annotations

import inspect
import itertools
import sys
import weakref
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hyper_parallel.platform.api.guards import Layouts
from hyper_parallel.platform.common.intercepted import stack
from hyper_parallel.platform.torch import private, rehearsal
from hyper_parallel.platform.torch.autograd import TorchAutograd
from hyper_parallel.platform.torch.shards import OWN_CLASSES, Shard

_UNCOMPILED: Callable[..., Any] = TorchAutograd().uncompiled
_PARTS = "hyper_parallel_parts"  # in a parameter group, and so in the optimizer's state_dict


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _takes_no_norms(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def whole_state_is_wanted() -> bool:
    """Whether torch's `get_state_dict` or a sibling is asking, with `full_state_dict`. It gathers only its own."""
    if private.STATE_DICT_TOOLS not in sys.modules:
        return False
    frames = (frame for frame in stack(sys._getframe()) if frame.f_globals.get("__name__") == private.STATE_DICT_TOOLS)
    return any(getattr(frame.f_locals.get("info"), "full_state_dict", False) for frame in frames)


class StepGuard:
    def __init__(self, layouts: Layouts[Tensor]) -> None:
        self._layouts = layouts
        self._checked: weakref.WeakKeyDictionary[Optimizer, tuple[int, ...]] = weakref.WeakKeyDictionary()
        self._hooked: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._unmarked: dict[int, list[tuple[Tensor, type]]] = {}

    def register(self) -> None:
        register_optimizer_step_pre_hook(partial(_UNCOMPILED, self._before))
        register_optimizer_step_post_hook(partial(_UNCOMPILED, self._mark))

    def _before(self, optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        if rehearsal.is_twin(optimizer):
            return
        self._mark(optimizer)  # a subclass's step has called its base's
        parameters = _parameters(optimizer)
        self._layouts.before_step(lambda: parameters)
        count = sum(map(OWN_CLASSES.__contains__, map(type, parameters)))
        if self._checked.get(optimizer) != (stamp := (len(parameters), count, id(optimizer.state))):
            self._check(optimizer, parameters, any(map(callable, (*args[1:], *kwargs.values()))))
            self._checked[optimizer] = stamp
            private.wrap_steps(type(optimizer), self._step)
        # Ours run innermost, so that the user's hooks are guarded.
        before, after = (getattr(optimizer, name, None) for name in private.STEP_HOOKS)
        if before is not None and after is not None:
            before[_PARTS], after[_PARTS] = partial(_UNCOMPILED, self._enter), partial(_UNCOMPILED, self._mark)
            before.move_to_end(_PARTS)
            after.move_to_end(_PARTS, last=False)

    def _step(self, step: Callable[..., object], optimizer: Optimizer, /, *args: object, **kwargs: object) -> object:
        try:
            return step(optimizer, *args, **kwargs)
        except BaseException:
            _UNCOMPILED(self._mark, optimizer)
            raise

    def _enter(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        def guarded(closure: Callable[[], object]) -> object:
            self._mark(optimizer)
            try:
                return closure()
            finally:
                self._unmark(optimizer)

        self._unmark(optimizer)
        if inspect.isroutine(closure := kwargs.get("closure")) or isinstance(closure, partial):
            return args, {**kwargs, "closure": partial(guarded, closure)}
        return ((args[0], partial(guarded, args[1])), kwargs) if len(args) == 2 and inspect.isroutine(args[1]) else None

    def _unmark(self, optimizer: Optimizer) -> None:
        """The update is elementwise, so the step is local, and spared a few microseconds an op."""
        parameters = _parameters(optimizer)
        unmarked: list[tuple[Tensor, type]] = [(p, kind) for p in parameters if (kind := type(p)) in OWN_CLASSES]
        self._unmarked[id(optimizer)] = unmarked
        for parameter, kind in unmarked:
            parameter.__class__ = OWN_CLASSES[kind]
        if _takes_no_norms(optimizer):
            grads: list[Any] = [grad for parameter in parameters if type(grad := parameter.grad) is Shard]
            for grad in grads:
                grad.__class__ = Tensor
            unmarked += zip(grads, itertools.repeat(Shard))
        else:
            for parameter in parameters:
                if type(grad := parameter.grad) is Shard:
                    self._layouts.mark_gradient(grad, parameter, True)

    def _mark(self, optimizer: Optimizer, args: object = (), kwargs: object = None) -> None:
        unmarked = self._unmarked.pop(id(optimizer), ())
        for tensor, kind in unmarked:
            tensor.__class__ = kind
        for parameter, _ in () if _takes_no_norms(optimizer) else unmarked:
            if (grad := parameter.grad) is not None:
                self._layouts.mark_gradient(grad, parameter)

    def _check(self, optimizer: Optimizer, parameters: list[Tensor], has_closure: bool) -> None:
        if not (split := [parameter for parameter in parameters if self._layouts.of(parameter) is not None]):
            return
        groups, kind = optimizer.param_groups, type(optimizer)
        options = [{k: v != 0 if isinstance(v, float) else v for k, v in g.items() if k != "params"} for g in groups]
        key = (kind, repr(options)) if kind.__module__.startswith("torch.optim.") else object()
        rehearse = partial(rehearsal.rehearse, optimizer, has_closure)
        self._layouts.check_optimizer(kind.__name__, key, [group["params"] for group in groups], rehearse)
        for group in groups:
            self._claim(optimizer, group)
        self._cut_state(optimizer, split)
        if optimizer not in self._hooked and hasattr(optimizer, private.STATE_DICT_HOOKS):  # a wrapper may not
            self._hooked.add(optimizer)
            optimizer.register_state_dict_post_hook(self._mark_state)

    def _mark_state(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        as_wholes = whole_state_is_wanted()
        for group, packed in zip(optimizer.param_groups, saved.get("param_groups", ())):
            for parameter, key in zip(group["params"], packed["params"]):
                if isinstance(parameter, Shard) and isinstance(state := saved["state"].get(key), dict):
                    saved["state"][key] = {n: self._marked(n, v, parameter, as_wholes) for n, v in state.items()}

    def _marked(self, name: str, value: object, parameter: Tensor, as_whole: bool) -> object:
        with private.disable_subclasses():
            if name == "step" or type(value) is not Tensor or value.shape != parameter.shape:
                return value
            if as_whole:
                return self._layouts.gather(value, self._layouts.of(parameter))
            self._layouts.mark_state(alias := value.detach(), parameter)
            return alias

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
                if isinstance(value, Shard):  # it was loaded from a state_dict
                    with private.disable_subclasses():
                        state[key] = value.detach()
                elif (
                    key != "step"
                    and isinstance(value, Tensor)
                    and stored_shape != value.shape == self._layouts.shape(layout)
                ):
                    state[key] = self._layouts.cut(value, layout, parameter)
