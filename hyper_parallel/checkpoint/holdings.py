"""The tensors of a model that this rank holds: their names, and which part of the whole each one is."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from hyper_parallel.checkpoint.boxes import Box, bands
from hyper_parallel.core.params import write_part
from hyper_parallel.core.state_dict import named_tensors
from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.platform import Module, Shape, Tensor, memory, modules, platform_for
from hyper_parallel.transport.arrays import DTYPES, Array

# One module, the parts of one that a pipeline rank runs, or several by the prefix for their names.
Models = Module | Sequence[Module] | Mapping[str, Module]

BAND_BYTES = 16 << 20
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")  # the children that torch's own wrappers put in a name


@dataclass
class LocalShard:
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
        return [memory.device_of(self.tensor), *meshes]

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


def holdings(model: Models) -> list[LocalShard]:
    """Parameters and persistent buffers, each once. Two may have one name: the copies of a tie in two parts."""
    found: dict[int, LocalShard] = {}
    for root, part in parts_of(model):
        for path, module, key, tensor, is_parameter, is_persistent in named_tensors(part, repeats=True):
            if is_persistent:
                name = without_wrappers(".".join([root, path, modules.portable_key(module, key)]))
                held = found.get(id(tensor)) or found.setdefault(id(tensor), describe(tensor, is_parameter))
                held.names += [name] if name not in held.names else []
                held.places.append((module, key))
    return list(found.values())


def without_wrappers(name: str) -> str:
    return ".".join(step for step in name.split(".") if step and step not in _WRAPPERS)


def describe(tensor: Tensor, is_parameter: bool) -> LocalShard:
    layout = layout_of(tensor)
    if layout is None:
        shape = memory.shape_of(tensor)
        return LocalShard(tensor, is_parameter, shape, Box.whole(shape) if math.prod(shape) else None)
    runs = layout.box if layout.shape else ()  # a scalar is cut as if it had one dim
    box = Box(tuple(int(run.start) for run in runs), tuple(int(run.stop) for run in runs))
    return LocalShard(
        tensor, is_parameter, tuple(layout.shape), box if layout.local_count else None, layout.is_first_replica
    )


def make_writable(held: LocalShard, device: str | None = None) -> None:
    """Give a tensor contiguous memory if it has none. A parameter stays the same object."""
    tensor = held.tensor
    device = [*held.device_types, device or "cpu"][1]
    if held.is_parameter:
        write_part(tensor, None, device)
    if memory.device_of(tensor) == "meta":
        data = memory.zeros(memory.shape_of(tensor), memory.dtype_name(tensor), device)
    elif not memory.is_contiguous(tensor):
        data = memory.copy(tensor)
    else:
        return
    if held.is_parameter:
        modules.set_data(tensor, data)
    else:
        held.tensor = data
        for module, key in held.places:
            modules.buffer_table(module)[key] = data


def fill(tensor: Tensor, box: Box, read: Callable[[Box, Array], None]) -> None:
    """Write a tensor in place, a band at a time. `read` fills an array with a box of the whole."""
    dtype, start = DTYPES[memory.dtype_name(tensor)], 0
    own = memory.host_array(memory.alias(tensor)) if memory.device_of(tensor) == "cpu" else None
    for band in bands(box, BAND_BYTES // dtype.itemsize):
        # For a device, a new array each time: it may still be reading the last.
        values = np.empty(band.size, dtype) if own is None else own[start : start + band.size]
        read(band, values.reshape(band.shape))
        # On the host the values are in place, but the framework must count the tensor as changed.
        memory.write(tensor, memory.host_tensor(values if own is None else values[:1].copy()), start)
        start += band.size
