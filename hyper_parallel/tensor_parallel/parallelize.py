"""Applies a plan of styles to a module tree."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from hyper_parallel.core.guards import guard_split
from hyper_parallel.core.style import Change, ParallelStyle, Site
from hyper_parallel.core.wrap import Wrapper, WrapSlot, forward_name, wrap_forward, wrappers_of
from hyper_parallel.dtensor.mesh import DeviceMesh, mesh_or_current
from hyper_parallel.dtensor.placements import Shard
from hyper_parallel.platform import Module, modules, platform_for
from hyper_parallel.platform.common.lengths import RecordCuts
from hyper_parallel.platform.common.walk import named_modules
from hyper_parallel.tensor_parallel.adapters import follow_inner_layer, inner_layer, odd_part_of
from hyper_parallel.tensor_parallel.blocks import watch_blocks
from hyper_parallel.tensor_parallel.drift import watch_drift
from hyper_parallel.tensor_parallel.dropout import guard_dropouts
from hyper_parallel.tensor_parallel.layers import keep_layers_called
from hyper_parallel.tensor_parallel.linear import ColwiseParallel, RowwiseParallel
from hyper_parallel.tensor_parallel.parameters import check_cuts, place_parameters
from hyper_parallel.tensor_parallel.prepare import PrepareModuleInput, PrepareModuleOutput
from hyper_parallel.tensor_parallel.regions import Gathering
from hyper_parallel.tensor_parallel.torch_styles import as_plan

M = TypeVar("M")
Plan = Mapping[str, ParallelStyle | Sequence[ParallelStyle]]


def parallelize_module(
    module: M,
    device_mesh: DeviceMesh | None = None,
    parallelize_plan: ParallelStyle | Plan | None = None,
    *,
    src_data_rank: int | None = 0,
    check: bool = True,
) -> M:
    """Change `module` in place so that the ranks of a 1-D mesh compute it together, and return it.

    A key of the plan names submodules: `*`, `?` and `[seq]` match within one level, `**` matches any number of
    levels, and "" is the module itself. Nothing is changed unless the whole plan is sound. Parameters take the values
    of the mesh's rank at index `src_data_rank`; with None, every rank must already hold the same.

    With `check`, a forward raises if a block computes something else than it would unsplit, or if parameters that the
    ranks share have moved apart.
    """
    platform_for(module)
    device_mesh = mesh_or_current(device_mesh, "parallelize_module")
    if device_mesh.ndim != 1:
        raise ValueError(f'parallelize_module takes a 1-D mesh, not {device_mesh!r}. Slice it, as in mesh["tp"].')
    if src_data_rank is not None and src_data_rank not in range(device_mesh.size()):
        raise ValueError(f"src_data_rank={src_data_rank!r} is not an index into {device_mesh!r}.")
    matches = _match(module, device_mesh, as_plan(parallelize_plan))
    adapted = [site for site, style in matches if _is_for_inner_layer(site, style)]
    for site in adapted:
        if odd := odd_part_of(site.module):
            raise TypeError(
                f"Of PEFT's adapters, a plan takes plain LoRA on linear layers, and {site.label} has {odd}. Use plain "
                "LoRA, or leave that layer out of the plan."
            )
    matches = [
        (replace(site, module=inner_layer(site.module)) if _is_for_inner_layer(site, style) else site, style)
        for site, style in matches
    ]
    changes: list[tuple[Site, Change]] = [(site, style.plan(site)) for site, style in matches]
    replicate = any(style.replicates_parameters for _, style in matches)
    places = replicate or any(change.cuts for _, change in changes)
    if places:
        place_parameters(module, device_mesh, check_cuts(module, device_mesh, changes), replicate, src_data_rank)
        if replicate:
            guard_dropouts(module, device_mesh)
    # A layer that is computed from its parts never calls what it replaces, so those go innermost.
    for (site, change), (_, style) in sorted(zip(changes, matches), key=lambda pair: not pair[0][1].cuts):
        if change.around is not None:
            _wrap(site.module, change.around, style)
    for site in adapted:
        follow_inner_layer(site.module)
    keep_layers_called(module, [site.name for site, _ in changes])
    if device_mesh.size() > 1:
        if replicate:
            watch_blocks(module, device_mesh, check)
        if check:
            watch_drift(module, device_mesh, changes, shares_samples=replicate)
    if device_mesh.device_type != "cpu" and device_mesh.size() > 1:
        _record_cuts(module)
    if places:
        guard_split(module)
    for _, change in changes:
        if change.finish is not None:
            change.finish()
    return module


def _is_for_inner_layer(site: Site, style: ParallelStyle) -> bool:
    """A plan that was written for a model also serves when PEFT has wrapped its layers."""
    return isinstance(style, (ColwiseParallel, RowwiseParallel)) and inner_layer(site.module) is not site.module


def _wrap(module: Module, around: Wrapper, style: ParallelStyle) -> None:
    """A style that gathers the features of the first result or argument ends a split region."""
    before, after = getattr(style, "prepare_module_input", style), getattr(style, "prepare_module_output", style)
    if isinstance(after, PrepareModuleOutput) and 0 in after.pairs and after.pairs[0][0] == Shard(-1):
        wrap_forward(module, Gathering(is_output=True))
    wrap_forward(module, around)
    if isinstance(before, PrepareModuleInput) and 0 in before.positional and before.positional[0][0] == Shard(-1):
        wrap_forward(module, Gathering(is_output=False))


def _record_cuts(root: Module) -> None:
    """Outside the root's own styles, even those of a later plan. With a forward set on the object, each layer asks."""
    if forward_name(root) not in vars(root) and not wrappers_of(root, WrapSlot.PLAN):
        wrap_forward(root, RecordCuts(), WrapSlot.PLAN)


def _match(root: Module, mesh: DeviceMesh, plan: ParallelStyle | Plan) -> list[tuple[Site, ParallelStyle]]:
    plan = {"": plan} if isinstance(plan, ParallelStyle) else plan
    if not isinstance(plan, Mapping) or not plan:
        raise TypeError(f"A plan is a style, or a dict from the names of submodules to styles, not {plan!r}.")
    found = dict(named_modules(modules, root, repeats=True))
    matches: dict[tuple[int, int], tuple[Site, ParallelStyle]] = {}  # a module may be shared under several names
    for key, value in plan.items():
        styles = value if isinstance(value, Sequence) else [value]
        if not (isinstance(key, str) and styles and all(isinstance(style, ParallelStyle) for style in styles)):
            raise TypeError(
                f"A plan maps names to hyper_parallel's styles, such as ColwiseParallel(), not {key!r}: {value!r}."
            )
        names = [name for name in found if matches_key(key, name)]
        if not names:
            guess = difflib.get_close_matches(key, found, n=1)
            hint = f" Did you mean {guess[0]!r}?" if guess else f" It has {', '.join(map(repr, list(found)[1:9]))}."
            raise ValueError(f"The plan's key {key!r} matches no submodule of {type(root).__name__}.{hint}")
        for name in names:
            site = Site(name, found[name], found.get(name.rpartition(".")[0]) if name else None, mesh)
            for style in styles:
                matches.setdefault((id(site.module), id(style)), (site, style))
    return list(matches.values())


def matches_key(key: str, name: str) -> bool:
    levels = name.split(".") if name else []
    reached = {0}  # how many of the name's levels the key so far can cover
    for pattern in key.split(".") if key else []:
        if pattern == "**":
            reached = set(range(min(reached), len(levels) + 1)) if reached else reached
        else:
            reached = {i + 1 for i in reached if i < len(levels) and fnmatch.fnmatchcase(levels[i], pattern)}
    return len(levels) in reached
