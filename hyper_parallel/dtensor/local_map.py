"""Runs plain code on the ranks' parts, between declared layouts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from hyper_parallel.dtensor.dtensor import DTensor
from hyper_parallel.dtensor.mesh import DeviceMesh, as_mesh
from hyper_parallel.dtensor.placements import (
    Partial,
    Placement,
    Replicate,
    as_placement,
    checked_placements,
    is_placement,
)
from hyper_parallel.platform import autograd, memory
from hyper_parallel.platform.common.tree import tree_leaves

Placements = Sequence[Placement] | None


def local_map(
    func: Callable[..., Any] | None = None,
    out_placements: Placements | Sequence[Placements] = None,
    in_placements: Sequence[Placements] | None = None,
    in_grad_placements: Sequence[Placements] | None = None,
    device_mesh: DeviceMesh | None = None,
    *,
    redistribute_inputs: bool = False,
) -> Callable[..., Any]:
    """Wrap `func` so that it gets the local part of each DTensor argument, and its results become DTensors.

    `out_placements` is one list of placements, or a tuple of lists for a tuple of results; `in_placements` has one
    for each positional argument. None stands for a value that is not a DTensor. Along a mesh dimension where no result
    is replicated, the gradient of a replicated argument is summed, unless `in_grad_placements` says otherwise.
    """
    if func is None:
        settings = out_placements, in_placements, in_grad_placements, device_mesh
        return lambda func: local_map(func, *settings, redistribute_inputs=redistribute_inputs)
    name = getattr(func, "__name__", type(func).__name__)
    given: Any = out_placements
    is_single = given is None or all(is_placement(entry) for entry in given)
    outputs: list[Placements] = [given] if is_single else list(given)

    @functools.wraps(func)
    def mapped(*args: object, **kwargs: object) -> object:
        if tree_leaves([kwargs, [arg for arg in args if not isinstance(arg, DTensor)]], DTensor):
            raise TypeError(f"local_map({name}) takes each DTensor as a positional argument of its own.")
        meshes = [arg.device_mesh for arg in args if isinstance(arg, DTensor)]
        if not meshes:
            return func(*args, **kwargs)
        mesh = meshes[0] if device_mesh is None else as_mesh(device_mesh)
        if any(other.mesh.tolist() != mesh.mesh.tolist() for other in meshes):
            raise ValueError(f"local_map({name}) needs all its DTensors on {mesh!r}, but they are on {meshes}.")
        for label, lists in (("in_placements", in_placements), ("in_grad_placements", in_grad_placements)):
            if lists is not None and len(lists) != len(args):
                raise ValueError(f"local_map({name}) has {len(lists)} {label} for {len(args)} positional arguments.")
        if any(entry is not None and len(entry) != mesh.ndim for entry in outputs):
            raise ValueError(f"Each of the out_placements of local_map({name}) must have {mesh.ndim} placements.")
        results = func(*[local_part(index, arg) for index, arg in enumerate(args)], **kwargs)
        values = [results] if is_single or not isinstance(results, tuple | list) else results
        if len(values) != len(outputs):
            raise ValueError(f"local_map({name}) has {len(outputs)} out_placements for {len(values)} results.")
        wrapped = [_wrap(name, value, mesh, placements) for value, placements in zip(values, outputs)]
        return tuple(wrapped) if values is results else wrapped[0]

    def local_part(index: int, arg: object) -> object:
        if not isinstance(arg, DTensor):
            return arg
        if in_placements and in_placements[index] is not None:
            wanted = checked_placements(in_placements[index], len(arg.placements), arg.ndim)
            if wanted != arg.placements and not redistribute_inputs:
                raise ValueError(
                    f"Argument {index} of local_map({name}) lies as {arg.placements}, not as {wanted}. Redistribute "
                    "it, or pass redistribute_inputs=True."
                )
            arg = arg.redistribute(placements=wanted)
        elif any(isinstance(placement, Partial) for placement in arg.placements):
            raise ValueError(
                f"Argument {index} of local_map({name}) lies as {arg.placements}, so {name} would get one term of it. "
                "Redistribute it, or list Partial() in in_placements if that is meant."
            )
        if in_grad_placements and in_grad_placements[index] is not None:
            return arg.to_local(grad_placements=in_grad_placements[index])
        if not (arg.requires_grad and autograd.is_recording()):
            return arg.to_local()
        return arg.to_local(grad_placements=_gradient_placements(name, index, arg.placements, outputs))

    return mapped


def _gradient_placements(
    name: str, index: int, placements: Sequence[Placement], outputs: Sequence[Placements]
) -> list[Placement]:
    result = list(placements)
    for dim, placement in enumerate(placements):
        replicated = {isinstance(as_placement(output[dim]), Replicate) for output in outputs if output is not None}
        if isinstance(placement, Replicate) and False in replicated:
            if True in replicated:
                raise ValueError(
                    f"Along mesh dimension {dim}, some results of local_map({name}) are replicated and some are not, "
                    f"so it is unknown whether the gradient of argument {index} is summed. Pass in_grad_placements."
                )
            result[dim] = Partial()
    return result


def _wrap(name: str, value: Any, mesh: DeviceMesh, placements: Placements) -> object:
    if memory.is_tensor(value) == (placements is None):
        raise ValueError(
            f"{name} returned a {type(value).__name__} where out_placements has {placements}. Give a list of "
            "placements for each tensor, and None for anything else."
        )
    return value if placements is None else DTensor.from_local(value, mesh, placements)
