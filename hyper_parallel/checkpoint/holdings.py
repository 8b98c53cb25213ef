"""The tensors of a model that this rank holds: their names, and which part of the whole each one is."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hyper_parallel.checkpoint.boxes import Box, bands
from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.dtensor.writing import BEFORE_WRITE
from hyper_parallel.platform import get_platform, platform_for
from hyper_parallel.platform.api import Module, Shape, Tensor
from hyper_parallel.platform.common.walk import join_names, named_modules
from hyper_parallel.transport.arrays import DTYPES, Array

# One module, the parts of one that a pipeline rank runs, or several by the prefix for their names.
Models = Module | Sequence[Module] | Mapping[str, Module]

BAND_BYTES = 16 << 20
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")  # the children that torch's own wrappers put in a name


@dataclass
class Held:
    tensor: Tensor
    is_parameter: bool
    shape: Shape  # of the whole
    box: Box | None  # None if this rank's part is empty
    is_first_replica: bool = True
    names: list[str] = field(default_factory=list)  # several if it is tied
    places: list[tuple[Module, str]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def device_types(self) -> list[str]:
        """Where it lies, then where its meshes compute."""
        layout = layout_of(self.tensor)
        meshes = [split.mesh.device_type for split in layout.splits] if layout else []
        return [get_platform().memory.device_of(self.tensor), *meshes]

    @property
    def is_whole(self) -> bool:
        return (self.box.size if self.box else 0) == math.prod(self.shape)


def parts_of(model: Models) -> list[tuple[str, Module]]:
    if isinstance(model, dict):
        parts = [(str(prefix), part) for prefix, part in model.items()]
    else:
        parts = [("", part) for part in (model if type(model) in (list, tuple) else [model])]  # type: ignore[attr-defined]
    if not parts:
        raise ValueError("No model was given. Pass a module, a list of pipeline parts, or a dict of modules.")
    for _, part in parts:
        platform_for(part)
    return parts


def holdings(model: Models) -> list[Held]:
    """Parameters and persistent buffers, each once. Two may have one name: the copies of a tie in two parts."""
    found: dict[int, Held] = {}
    for name, module, key, tensor, is_parameter in _walk(model):
        held = found.get(id(tensor)) or found.setdefault(id(tensor), describe(tensor, is_parameter))
        held.names += [name] if name not in held.names else []
        held.places.append((module, key))
    return list(found.values())


def describe(tensor: Tensor, is_parameter: bool) -> Held:
    layout = layout_of(tensor)
    if layout is None:
        shape = stored_shape(tensor)
        return Held(tensor, is_parameter, shape, Box.whole(shape) if math.prod(shape) else None)
    runs = layout.box if layout.shape else ()  # a scalar is cut as if it had one dim
    box = Box(tuple(int(run.start) for run in runs), tuple(int(run.stop) for run in runs))
    return Held(tensor, is_parameter, tuple(layout.shape), box if layout.local_count else None, layout.is_first_replica)


def stored_shape(tensor: Tensor) -> Shape:
    """With any padding."""
    memory = get_platform().memory
    return tuple((tensor if layout_of(tensor) is None else memory.alias(tensor)).shape)


def values_of(tensor: Tensor, box: Box, *, copy: bool) -> Array:
    """The elements without padding, flat. Unless `copy`, they may lie in the tensor's own memory."""
    memory = get_platform().memory
    tensor = memory.alias(tensor)
    if memory.device_of(tensor) == "cpu" and memory.is_contiguous(tensor):
        values = memory.host_array(tensor)[: box.size]
        return values.copy() if copy else values
    return memory.to_numpy(tensor).reshape(-1)[: box.size]


def make_writable(held: Held, device: str | None = None) -> None:
    """Give a tensor contiguous memory if it has none. A parameter stays the same object."""
    platform = get_platform()
    memory, tensor = platform.memory, held.tensor
    for prepare in BEFORE_WRITE if held.is_parameter else ():
        prepare(tensor)
    if memory.device_of(tensor) == "meta":
        device = [*held.device_types, device or "cpu"][1]
        data = memory.zeros(stored_shape(tensor), memory.dtype_name(tensor), device)
    elif not memory.is_contiguous(tensor):
        data = memory.copy(tensor)
    else:
        return
    if held.is_parameter:
        platform.modules.set_data(tensor, data)
    else:
        held.tensor = data
        for module, key in held.places:
            platform.modules.buffer_table(module)[key] = data


def fill(tensor: Tensor, box: Box, read: Callable[[Box, Array], None]) -> None:
    """Write a tensor in place, a band at a time. `read` fills an array with a box of the whole."""
    memory = get_platform().memory
    dtype, start = DTYPES[memory.dtype_name(tensor)], 0
    own = memory.host_array(memory.alias(tensor)) if memory.device_of(tensor) == "cpu" else None
    for band in bands(box, BAND_BYTES // dtype.itemsize):
        # For a device, a new array each time: it may still be reading the last.
        values = np.empty(band.size, dtype) if own is None else own[start : start + band.size]
        read(band, values.reshape(band.shape))
        # On the host the values are in place, but the framework must count the tensor as changed.
        memory.write(tensor, memory.host_tensor(values if own is None else values[:1].copy()), start)
        start += band.size


def _walk(model: Models) -> Iterator[tuple[str, Module, str, Any, bool]]:
    parts = parts_of(model)
    modules = get_platform().modules
    for root, part in parts:
        for path, module in named_modules(modules, part, repeats=True):
            prefix = join_names(root, ".".join(step for step in path.split(".") if step not in _WRAPPERS))
            buffers = [
                pair
                for pair in modules.buffer_table(module).items()
                if pair[0] not in modules.transient_buffers(module)
            ]
            for items, is_parameter in ((modules.parameter_table(module).items(), True), (buffers, False)):
                for key, tensor in items:
                    if tensor is not None:
                        yield join_names(prefix, modules.portable_key(module, key)), module, key, tensor, is_parameter
