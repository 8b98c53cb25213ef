"""What one rank saw in a few training steps, as plain arrays that another process or framework can compare."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from hyper_parallel.dtensor import DeviceMesh, DTensor, Partial, full_tensor
from hyper_parallel.platform import Module, Tensor, autograd, memory, modules, ops
from hyper_parallel.platform.common.tree import tree_leaves
from hyper_parallel.platform.common.walk import join_names, named_modules
from hyper_parallel.runtime.process_group import current_world
from hyper_parallel.transport.arrays import FLOAT_DTYPES, HALF_DTYPES, Array

SAMPLED_ROWS = 32  # of each output of a parallel run. The reference keeps all.
_MOST_CALLS = 16

Values = dict[str, Array]  # whole tensors, by the parameter's name


class Output(NamedTuple):
    """One tensor that a module returned, with all dims but the last flattened."""

    module: str
    position: int
    rows: Array
    # In an early pipeline stage, a container holds fewer modules than in the whole model and returns something else.
    members: int | None


@dataclass
class Recording:
    coordinate: dict[str, int] = field(default_factory=dict)  # on the mesh
    modules: dict[str, tuple[str, int]] = field(default_factory=dict)  # the class, and the count of modules in it
    outputs: list[Output] = field(default_factory=list)  # of the first step, in the order they were returned
    aliases: dict[str, str] = field(default_factory=dict)  # each name of a parameter -> its first
    weights: dict[int, Values] = field(default_factory=dict)  # by the steps taken
    gradients: list[Values] = field(default_factory=list)
    numbers: list[dict[str, float]] = field(default_factory=list)  # for each step, its loss and the like
    dtypes: set[str] = field(default_factory=set)  # of the outputs
    device: str = "cpu"
    shares_devices: bool = False

    def note_device(self, device: str) -> None:
        self.device, self.shares_devices = device, current_world().shares_devices


class Recorder:
    """All ranks call the same methods: gathering a whole tensor is a collective."""

    def __init__(
        self,
        parts: Sequence[Module],
        mesh: DeviceMesh | None,
        *,
        has_last_stage: bool = True,
        names: Mapping[int, str] | None = None,
    ) -> None:
        """Without a mesh it records the reference. `names`, by a module's id, replace its path in its part."""
        self._is_reference = mesh is None
        self.recording = Recording(dict(zip(mesh.mesh_dim_names or (), mesh.get_coordinate())) if mesh else {})
        self._modules: list[tuple[str, Module, int | None]] = []
        self._calls: dict[int, int] = {}
        found: dict[int, tuple[str, Tensor]] = {}
        for part in parts:
            is_whole = has_last_stage and part is parts[-1]
            seen: set[int] = set()
            for path, module in named_modules(modules, part, repeats=True):
                name = path if id(module) in seen else (names or {}).get(id(module), path)
                if id(module) not in seen:
                    seen.add(id(module))
                    members = sum(1 for _ in named_modules(modules, module))
                    self.recording.modules[name] = type(module).__name__, members
                    self._modules.append((name, module, None if is_whole else members))
                for key, parameter in modules.parameter_table(module).items():
                    if parameter is not None and key not in modules.statistics(module):
                        first, _ = found.setdefault(id(parameter), (join_names(name, key), parameter))
                        self.recording.aliases[join_names(name, key)] = first
        self._parameters = list(found.values())

    def watch_only(self, chosen: Sequence[Module]) -> None:
        self._modules = [entry for entry in self._modules if any(entry[1] is module for module in chosen)]

    @contextlib.contextmanager
    def watching_outputs(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for name, module, members in self._modules:
                # Both frameworks spell this alike.
                hooks.callback(cast(Any, module).register_forward_hook(partial(self._see, name, members)).remove)
            yield

    def note_weights(self) -> None:
        wholes = {name: _array(full_tensor(parameter)) for name, parameter in self._parameters}
        self.recording.weights[len(self.recording.gradients)] = wholes

    def note_gradients(self, parameters: Sequence[Tensor], grads: Sequence[Tensor | None], scale: float = 1.0) -> None:
        """A parameter with no gradient counts as having zeros."""
        given = dict(zip(map(id, parameters), grads))
        wholes = {}
        for name, parameter in self._parameters:
            if (grad := given.get(id(parameter))) is None:
                grad = memory.zeros(memory.shape_of(parameter), "float32", "cpu")
            wholes[name] = _array(full_tensor(ops.cast(grad, "float32"), like=parameter)) / scale
        self.recording.gradients.append(wholes)

    def _see(self, name: str, members: int | None, module: Module, inputs: object, output: object) -> None:
        self._calls[id(module)] = calls = self._calls.get(id(module), 0) + 1
        if autograd.backward_id() is None and (self._is_reference or calls <= _MOST_CALLS):
            with autograd.no_grad():  # a recompute must not count these ops among the module's
                autograd.untraced(self._keep, name, members, output)

    def _keep(self, name: str, members: int | None, output: object) -> None:
        if isinstance(output, DTensor):
            output = None if any(isinstance(each, Partial) for each in output.placements) else output.to_local()
        for position, tensor in enumerate(tree_leaves(output)):
            dtype = memory.dtype_name(tensor)
            # What has fewer dims is usually a statistic of this rank's samples.
            if dtype in FLOAT_DTYPES and tensor.ndim > 1 and all(tensor.shape):
                rows = _array(tensor).reshape(-1, tensor.shape[-1])
                if not self._is_reference and len(rows) > SAMPLED_ROWS:
                    rows = rows[np.linspace(0, len(rows) - 1, SAMPLED_ROWS).round().astype(int)]
                self.recording.outputs.append(Output(name, position, rows, members))
                self.recording.dtypes |= {dtype} & set(HALF_DTYPES)


def _array(tensor: Tensor) -> Array:
    return np.asarray(memory.to_numpy(tensor), np.float32)
