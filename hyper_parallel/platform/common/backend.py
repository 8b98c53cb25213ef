"""The parts of a backend that are the same for both frameworks, and the errors that both raise."""

from __future__ import annotations

import functools
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Generic, TypeAlias

from hyper_parallel.platform.api import Module, Node, SavingNode, Shape, T
from hyper_parallel.platform.api.guards import StateDictHooks
from hyper_parallel.transport.arrays import DTYPES

ACTS_WHOLE, MARK = "_hyper_parallel_acts_whole", "_hyper_parallel_mark"
HELD = "_hyper_parallel_held_grad"  # on a parameter: a gradient that waits for the user to take it
DRAW_COUNTERS: list[object] = []  # the live counts of random ops that do not move the generators


class Total(ABC):
    """The mark of a number that was computed from the whole of a shard, such as its sum."""

    @abstractmethod
    def term(self, tensor: Any, ranks: Collection[int], is_sum: bool) -> Any:
        """What this rank brings to a collective among these ranks."""


def term_of(tensor: T, ranks: Collection[int], is_sum: bool = True) -> T:
    """What to add up over ranks in place of a tensor that the user has given."""
    mark = getattr(tensor, MARK, None)
    term: T = mark.term(tensor, ranks, is_sum) if mark and isinstance(mark, Total) else tensor
    return term


def private_names(framework: str, version: str, advice: str) -> Callable[[str, str], Any]:
    """A function that finds one, so that a version which lacks it fails at import."""

    def find(module: str, path: str) -> object:
        try:
            return functools.reduce(getattr, path.split("."), importlib.import_module(module))
        except (ImportError, AttributeError) as error:
            raise ImportError(
                f"hyper_parallel needs {module}.{path}, which {framework} {version} lacks. {advice}"
            ) from error

    return find


_Table: TypeAlias = dict[str, Any]  # of the framework's tensors


class ModuleTables:
    """A module keeps its children, parameters and buffers in dicts of these names."""

    _children: str
    _parameters: str
    _buffers: str

    def children(self, module: Module) -> Iterator[tuple[str, Module]]:
        return ((name, child) for name, child in vars(module)[self._children].items() if child is not None)

    def child_table(self, module: Module) -> dict[str, Module | None]:
        table: dict[str, Module | None] = vars(module)[self._children]
        return table

    def parameter_table(self, module: Module, replacement: _Table | None = None) -> _Table:
        if replacement is not None:
            vars(module)[self._parameters] = replacement
        table: _Table = vars(module)[self._parameters]
        return table

    def buffer_table(self, module: Module) -> _Table:
        table: _Table = vars(module)[self._buffers]
        return table

    def transient_buffers(self, module: Module) -> Collection[str]:
        names: Collection[str] = getattr(module, "_non_persistent_buffers_set")  # noqa: B009  # made on first use
        return names


class NodeCall(Generic[T]):
    """The first argument of a backend's one autograd Function, whose context is `ctx`. It does all the work."""

    def __init__(self, node: Node[T], constant: Collection[int]) -> None:
        self._node, self._constant, self._has_saved = node, constant, False

    @property
    def records_backward(self) -> bool:
        return isinstance(self._node, SavingNode) and self._node.records_backward

    def forward(self, ctx: Any, inputs: Sequence[T]) -> tuple[T, ...]:
        ctx.call, node = self, self._node
        outputs = tuple(node.forward(*inputs))
        if self._constant:
            ctx.mark_non_differentiable(*[outputs[i] for i in self._constant])
        if not isinstance(node, SavingNode):
            ctx.set_materialize_grads(False)
        elif node.saved:
            ctx.save_for_backward(*node.saved)
            node.saved, self._has_saved = (), True
        return outputs

    def backward(self, ctx: Any, grads: Sequence[T | None]) -> tuple[T | None, ...]:
        node = self._node
        if not isinstance(node, SavingNode):
            return None, *node.backward(*grads)
        node.saved, node.needed = ctx.saved_tensors if self._has_saved else (), ctx.needs_input_grad[1:]
        try:
            return None, *node.backward(*grads)
        finally:
            node.saved = ()


def unknown_dtype(value: object, framework: str) -> TypeError:
    return TypeError(f"{value!r} is not a supported dtype. Use one of {', '.join(DTYPES)}, or {framework}'s own.")


def changed_in_place(shape: Shape) -> RuntimeError:
    """Any saved-tensor hook turns off the framework's check against in-place changes, so the backends redo it."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace operation: a tensor of "
        f"shape {tuple(shape)}. Use the out-of-place form of that operation."
    )


def act_whole(parameter: object, is_on: bool) -> bool:
    was_on = bool(vars(parameter).pop(ACTS_WHOLE, False))
    vars(parameter).update({ACTS_WHOLE: True} if is_on else {})
    return was_on


def guard_state(
    module: Module,
    hooks: StateDictHooks[T],
    save_method: str,
    load_method: str,
    wants_wholes: Callable[[], bool] = bool,
) -> None:
    """Send a module's state dict through `hooks`. Both frameworks build theirs with the same two methods."""
    native_save, native_load = getattr(module, save_method), getattr(module, load_method)

    def save(destination: dict[str, object], prefix: str, keep_vars: bool) -> None:
        as_wholes = wants_wholes()
        destination.update({prefix + name: hooks.state(name, as_wholes) for name in hooks.parameters()})
        with hooks.hidden():
            native_save(destination, prefix, keep_vars)

    def load(state: dict[str, object], prefix: str, metadata: object, strict: bool, *reports: list[str]) -> None:
        missing, unexpected, errors = reports
        # The framework goes first, because its hooks may rename keys. It takes ours for unexpected.
        with hooks.hidden():
            native_load(state, prefix, metadata, strict, *reports)
        for name in hooks.parameters():
            key = prefix + name
            if key in unexpected:
                unexpected.remove(key)
            if key not in state:
                missing += [key] if strict else []
                continue
            try:
                hooks.load(name, state[key])
            except ValueError as error:
                errors.append(f"Cannot load '{key}': {error}.")

    vars(module).update({save_method: save, load_method: load})
