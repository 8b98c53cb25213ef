"""The ops that gave a tensor on meta its values, and their replay.

They are kept by storage, so a write through any view, or through `.data`, counts for the parameter.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.platform.torch import private

_COPIES = (torch.ops.aten.clone.default, torch.ops.aten.copy_.default, private.to_copy)
_META = torch.device("meta")
_numbers = itertools.count()


@dataclass(eq=False)
class Block:
    """The memory of one storage."""

    nbytes: int
    is_replaced: bool = False  # its parameter has got values from elsewhere, such as a file
    is_replayed: bool = False


@dataclass(frozen=True, eq=False)
class View:
    """A tensor at one moment: `step` was the last to write its block. With no block, its values are unknown."""

    block: Block | None
    step: Step | None
    dtype: torch.dtype
    place: tuple[Any, Any, Any]


@dataclass(eq=False)
class Step:
    function: Callable[..., Any]
    arguments: Any  # args and kwargs, with a View for each tensor
    inputs: list[View]
    outputs: list[View]
    is_random: bool
    generator: torch.Generator | None
    number: int = field(default_factory=lambda: next(_numbers))
    drawn_from: tuple[torch.device, Tensor] | None = None  # the generator's state, once it has run
    queue: deque[Step] | None = None


_histories: weakref.WeakKeyDictionary[Any, tuple[Block, Step | None]] = weakref.WeakKeyDictionary()


def block_of(tensor: Tensor) -> Block | None:
    return view_of(tensor).block if tensor.is_meta and tensor.layout == torch.strided else None


def view_of(tensor: Tensor) -> View:
    block, step = _histories.get(tensor.untyped_storage(), (None, None))
    return View(block, step, tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset()))


def begin(tensor: Tensor) -> None:
    """Start the history of new memory on meta."""
    storage = tensor.untyped_storage()
    _histories[storage] = Block(storage.nbytes()), None


def record(
    function: Callable[..., Any],
    arguments: tuple[Sequence[object], dict[str, object]],
    written: Sequence[Tensor] = (),
    made: Sequence[Tensor] = (),
    is_random: bool = False,
) -> None:
    """Note a call on meta tensors, which has changed those in `written` and returned the new ones in `made`."""
    for tensor in made:
        begin(tensor)
    viewed = private.tree_map_only(Tensor, view_of, arguments)
    leaves = private.tree_leaves(viewed)
    generator = next((leaf for leaf in leaves if isinstance(leaf, torch.Generator)), None)
    inputs = [leaf for leaf in leaves if isinstance(leaf, View)]
    step = Step(function, viewed, inputs, list(map(view_of, made)), is_random, generator)
    for tensor in (*written, *made):
        if block := block_of(tensor):
            block.nbytes = tensor.untyped_storage().nbytes()
            _histories[tensor.untyped_storage()] = block, step
    if generator is not None:  # its owner may go on to use it, or seed it again
        _run(_leading_to(step), generator.device)


def keep_order(tensors: Iterable[Tensor]) -> None:
    """Let these draw their random numbers in the recorded order, so that one seed gives an eager build's weights."""
    steps = _leading_to(*(view_of(tensor).step for tensor in tensors))
    queue = deque(step for step in steps if step.is_random and step.drawn_from is None)
    for step in queue:
        step.queue = queue


def is_unordered(tensor: Tensor) -> bool:
    steps = _leading_to(view_of(tensor).step)
    return any(step.is_random and step.drawn_from is None and step.queue is None for step in steps)


def replay(tensor: Tensor, device: torch.device) -> Tensor:
    """The same values each time. Floats that nothing has written are NaN."""
    view = view_of(tensor)
    steps = _leading_to(view.step)
    read = [view, *(each for step in steps for each in step.inputs)]
    if any(each.block is None for each in read):
        raise ValueError("it is computed from a tensor on meta whose values are unknown")
    if any(each.block and each.block.is_replaced for each in read) and any(map(_combines, steps)):
        raise ValueError("it is computed from another weight, which has since been given other values")
    return _over(view, _run(steps, device, view.block), device)


def _combines(step: Step) -> bool:
    return step.function not in _COPIES and len({view.block for view in (*step.inputs, *step.outputs)}) > 1


def _leading_to(*last: Step | None) -> list[Step]:
    found, pending = set[Step](), list(last)
    while pending:
        if (step := pending.pop()) is not None and step not in found:
            found.add(step)
            pending += [view.step for view in step.inputs]
    return sorted(found, key=lambda step: step.number)


def _run(steps: list[Step], device: torch.device, wanted: Block | None = None) -> dict[Block | None, Tensor]:
    memory: dict[Block | None, Tensor] = {}
    last_use = {view.block: step for step in steps for view in (*step.inputs, *step.outputs)}
    for step in steps:
        while step.queue and step.queue[0].number <= step.number:
            if (earlier := step.queue.popleft()) is not step and earlier.drawn_from is None:
                _run(_leading_to(earlier), device)
        _run_step(step, memory, step.drawn_from[0] if step.drawn_from else device)
        for view in (*step.inputs, *step.outputs):
            if last_use[view.block] is step and view.block is not wanted:
                memory.pop(view.block, None)
    return memory


def _run_step(step: Step, memory: dict[Block | None, Tensor], device: torch.device) -> None:
    args, kwargs = private.tree_map_only(View, lambda view: _over(view, memory, device), step.arguments)
    if kwargs.get("device") == _META:
        kwargs["device"] = device
    with torch.no_grad(), _drawing(step, device) if step.is_random else contextlib.nullcontext():
        result = step.function(*args, **kwargs)
        for view, value in zip(step.outputs, tensors_in(result)):
            _over(view, memory, device).copy_(value)


def _over(view: View, memory: dict[Block | None, Tensor], device: torch.device) -> Tensor:
    if view.block not in memory:
        count = view.block.nbytes // view.dtype.itemsize if view.block else 0
        blank = torch.nan if view.dtype.is_floating_point else 0
        memory[view.block] = torch.full((count,), blank, dtype=view.dtype, device=device)
    flat = memory[view.block] = memory[view.block].to(device)
    return flat.view(view.dtype).as_strided(*view.place)


@contextlib.contextmanager
def _drawing(step: Step, device: torch.device) -> Iterator[None]:
    """The first run moves the generator on. Later ones, as for a copied layer, draw the same and leave it alone."""
    if step.generator is not None:
        get_state, set_state = step.generator.get_state, step.generator.set_state
    else:
        owner: Any = torch if device.type == "cpu" else torch.get_device_module(device)
        get_state, set_state = owner.get_rng_state, owner.set_rng_state
    current = get_state()
    if step.drawn_from is None:
        step.drawn_from = device, current
        yield
        return
    set_state(step.drawn_from[1])
    try:
        yield
    finally:
        set_state(current)


def tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in private.tree_leaves(value) if isinstance(leaf, Tensor)]
