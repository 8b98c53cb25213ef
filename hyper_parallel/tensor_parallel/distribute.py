"""Lays out a module's parameters as a function of the user's says, and converts what goes in and out."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from hyper_parallel.core.params import owner_of, replace_parameter
from hyper_parallel.core.style import Change, ParallelStyle, Site, even_cut
from hyper_parallel.core.wrap import Method
from hyper_parallel.dtensor.dtensor import DTensor, handling
from hyper_parallel.dtensor.layout import Layout, layout_of
from hyper_parallel.dtensor.mesh import DeviceMesh, mesh_or_current
from hyper_parallel.dtensor.placements import Partial, Placement, Replicate, Shard
from hyper_parallel.platform import Module, Tensor, memory, modules, platform_for
from hyper_parallel.platform.common.tree import tree_leaves, tree_map
from hyper_parallel.platform.common.walk import join_names, named_modules
from hyper_parallel.tensor_parallel.parallelize import parallelize_module

M = TypeVar("M")
Partition = Callable[[str, Any, DeviceMesh], object]
_APPLIED = "_hyper_parallel_distributed"
_CUT = "_hyper_parallel_distributed_names"  # on a module. Layers that a style has split compute on their parts


def distribute_module(
    module: M,
    device_mesh: DeviceMesh | None = None,
    partition_fn: Partition | None = None,
    input_fn: Callable[..., Any] | None = None,
    output_fn: Callable[..., Any] | None = None,
) -> M:
    """Shard the parameters that `partition_fn` passes to `distribute_tensor` over a 1-D mesh, and replicate the rest.

    Called with DTensors, the module gathers them and its sharded parameters, computes as one process does, and returns
    DTensors. Called with plain tensors, it finds its sharded parameters as DTensors, and takes their `to_local()`.

    Args:
        partition_fn: Takes each submodule's name, the submodule and the mesh.
        input_fn: Takes the module, its positional arguments and the mesh. It returns new ones, or None.
        output_fn: Takes the module, its result and the mesh. It returns a new one, or None.
    """
    platform_for(module)
    mesh = mesh_or_current(device_mesh, "distribute_module")
    if mesh.ndim != 1:
        raise ValueError(f'distribute_module takes a 1-D mesh, not {mesh!r}. Slice it, as in mesh["tp"].')
    if vars(module).get(_APPLIED):
        raise RuntimeError(f"distribute_module was already called on this {type(module).__name__}. Call it once.")
    for name, hook in ("input_fn", input_fn), ("output_fn", output_fn):
        try:
            inspect.signature(hook or (lambda *_: None)).bind(module, (), mesh)
        except TypeError:
            raise ValueError(f"{name} must take three arguments: the module, its values and the mesh.") from None
    dims = {} if partition_fn is None else _sharded_dims(module, mesh, partition_fn)
    parallelize_module(module, mesh, {"**": _Distributed(dims, input_fn, output_fn)})
    vars(module)[_APPLIED] = True
    return module


def _sharded_dims(root: Module, mesh: DeviceMesh, partition_fn: Partition) -> dict[int, dict[str, int]]:
    """By the id of each module, the dimension along which to cut each of its parameters.

    A parameter cannot hold a DTensor. So meanwhile `distribute_tensor` only notes its placement, and gives the whole.
    """
    noted: list[tuple[Tensor, Tensor, Placement]] = []

    def note(tensor: Tensor, given: DeviceMesh, placements: tuple[Placement, ...]) -> Tensor:
        if given.mesh.tolist() != mesh.mesh.tolist() or isinstance(placements[0], Partial):
            raise ValueError(f"partition_fn may shard or replicate over {mesh!r}, not use {placements} on {given!r}.")
        noted.append((tensor, whole := memory.alias(tensor), placements[0]))
        return whole

    named = list(named_modules(modules, root))
    before = [(path, owner, *slot) for path, owner in named for slot in modules.parameter_table(owner).items()]
    dims: dict[int, dict[str, int]] = {}
    with handling("distribute_tensor", note):
        for path, owner in named:
            partition_fn(path, owner, mesh)
    placements: dict[int, Placement] = {}
    for path, owner, key, old in before:
        new = modules.parameter_table(owner).get(key)
        if old is None or new is None or new is old:
            continue
        if (found := next((each for each in noted if _is_same(each[0], old)), None)) is not None:
            replace_parameter(owner, key, old)  # so that ties, optimizers and requires_grad stay as they were
            placements[id(old)] = found[2]
        elif (found := next((each for each in noted if _is_same(each[1], new)), None)) is not None:
            placements[id(new)] = found[2]
        elif any(isinstance(each[2], Shard) for each in noted):
            raise ValueError(
                f"It is unknown how partition_fn laid out '{join_names(path, key)}'. Pass the parameter itself to "
                "distribute_tensor, and register the result."
            )
    for _, owner in named:
        for key, parameter in modules.parameter_table(owner).items():
            if isinstance(placement := placements.get(id(parameter)), Shard):
                dims.setdefault(id(owner), {})[key] = placement.dim
    return dims


def _is_same(tensor: Tensor, parameter: Tensor) -> bool:
    """Also true of its `.data`."""
    if tensor is parameter or memory.device_of(parameter) == "meta":
        return tensor is parameter
    is_shared = memory.storage_key(tensor) == memory.storage_key(parameter)
    return is_shared and memory.locate(tensor) == memory.locate(parameter)


class _Distributed(ParallelStyle):
    def __init__(self, dims: dict[int, dict[str, int]], input_fn: Method | None, output_fn: Method | None) -> None:
        self._dims, self._input_fn, self._output_fn = dims, input_fn, output_fn
        self._is_local = False  # whether the last call got plain tensors
        self._shown: set[int] = set()

    def plan(self, site: Site) -> Change:
        mesh, dims = site.mesh, self._dims.get(id(site.module), {})

        def inner(module: Module, call: Method, /, *args: object, **kwargs: object) -> object:
            with self._showing([module]):
                return call(*args, **kwargs)

        def outer(module: Module, call: Method, /, *args: object, **kwargs: object) -> object:
            if self._input_fn and (given := self._input_fn(module, args, mesh)) is not None:
                args = given if isinstance(given, tuple) else (given,)
            output = self._run(module, call, args, kwargs, mesh)
            changed = self._output_fn(module, output, mesh) if self._output_fn else None
            return output if changed is None else changed

        cuts = {key: even_cut(site, key, dim) for key, dim in dims.items()}
        around = outer if not site.name else inner if cuts else None
        return Change(cuts, around, lambda: vars(site.module).update({_CUT: tuple(cuts)} if cuts else {}))

    def _run(self, root: Module, call: Method, args: Any, kwargs: Any, mesh: DeviceMesh) -> object:
        inputs: list[Any] = tree_leaves((args, kwargs), DTensor)
        self._is_local = not inputs  # it stays, since a recomputed child runs again in backward
        args, kwargs = tree_map(DTensor.full_tensor, (args, kwargs), DTensor)
        # All at once, since a parent may read a child's weight without calling it.
        with self._showing([owner for _, owner in named_modules(modules, root)]):
            output = call(*args, **kwargs)
        return tree_map(lambda whole: self._laid_out(whole, inputs[0], mesh), output) if inputs else output

    def _laid_out(self, whole: Tensor, like: DTensor, mesh: DeviceMesh) -> DTensor:
        """With replicated weights, a result is sharded as the first argument was, if it has that dimension too."""
        result, placement = DTensor.from_local(whole, mesh, [Replicate()], shape=whole.shape), like.placements[0]
        if self._dims or not isinstance(placement, Shard):
            return result
        is_kept = tuple(whole.shape[: placement.dim + 1]) == like.shape[: placement.dim + 1]
        return result.redistribute(placements=[placement]) if is_kept else result

    @contextmanager
    def _showing(self, owners: list[Module]) -> Iterator[None]:
        """Lay wholes, or DTensors, over the sharded parameters. A lookup finds them before the parameter table."""
        hidden: list[tuple[Module, str, Tensor | None]] = []
        slots = [slot for owner in owners if id(owner) not in self._shown for slot in _sharded_slots(owner)]
        try:
            for owner, key, layout in slots:
                part = DTensor(getattr(owner, key), layout)
                shown = part if self._is_local else part.full_tensor()
                hidden.append((owner, key, vars(owner).get(key)))
                vars(owner)[key] = shown
                self._shown.add(id(owner))
            yield
        finally:
            for owner, key, earlier in hidden:
                del vars(owner)[key]
                vars(owner).update({} if earlier is None else {key: earlier})
                self._shown.discard(id(owner))


def _sharded_slots(owner: Module) -> Iterator[tuple[Module, str, Layout]]:
    """Without those that `fully_shard` has yet to gather: their module's own call comes to them."""
    for key, parameter in modules.parameter_table(owner).items():
        layout = None if parameter is None else layout_of(parameter)
        if parameter is None or layout is None or key not in vars(owner).get(_CUT, ()):
            continue
        if owner_of(parameter) is None or vars(owner).get(key, parameter) is not parameter:
            yield owner, key, Layout(layout.shape, layout.splits[:1])
