"""Keeps the copies of a weight equal across stages, such as an embedding that is also the head."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hyper_parallel.core.grads import changing_gradients, gradient_places, hold_gradient, store_gradient
from hyper_parallel.core.params import write_part
from hyper_parallel.dtensor.layout import Layout, layout_of, set_layout
from hyper_parallel.dtensor.mesh import DeviceMesh
from hyper_parallel.pipeline.stage import PipelineStage
from hyper_parallel.platform import Tensor, autograd, memory
from hyper_parallel.platform.common.collectives import zeros_like

MOST_TIES = 255  # on one rank


class _Tie(NamedTuple):
    label: str
    stage: PipelineStage  # the earliest on this rank that holds it
    parameter: Tensor
    mesh: DeviceMesh  # the ranks with a copy, the earliest stage's first


class TiedWeights:
    def __init__(self, stages: Sequence[PipelineStage]) -> None:
        """All ranks of the pipeline make it together, also those with no tied weight."""
        group = stages[0].group
        local = _local_copies(stages)
        table = np.zeros((MOST_TIES, 3), np.int64)
        for row, (label, (parameter, holders)) in zip(table, local.items()):
            row[:] = _digest(label), holders[0].stage_index, _digest(self._description(parameter))
        piece = memory.from_numpy(table, group.device_type)
        (gathered,) = group.all_gather([piece], [(group.size, *table.shape)], "setting up a pipeline")()
        tables = memory.to_numpy(gathered)
        self._ties: list[_Tie] = []
        self._are_equal = False
        for label, (parameter, holders) in sorted(local.items()):
            places = np.argwhere(tables[:, :, 0] == _digest(label)).tolist()
            indices, descriptions, ranks = zip(*sorted((*tables[i, j, 1:].tolist(), group.ranks[i]) for i, j in places))
            if len(set(descriptions)) > 1:
                raise ValueError(
                    f"tied_weights: the copies of {label!r} on stages {list(indices)} differ. This one has "
                    f"{self._description(parameter)}. Build and shard them alike."
                )
            if len(ranks) == len(holders) == 1 < stages[0].num_stages:
                raise ValueError(
                    f"tied_weights: only stage {indices[0]} has the label {label!r}. Give it to each copy."
                )
            if len(ranks) > 1:
                mesh, layout = DeviceMesh(group.device_type, ranks, mesh_dim_names=("pp",)), _layout(parameter)
                if all(split.mesh != mesh for split in layout.splits):
                    set_layout(parameter, layout.replicated(mesh))  # so that it counts once in the gradient norm
                self._ties.append(_Tie(label, holders[0], parameter, mesh))

    def equalize(self) -> None:
        """Before the first step, and no earlier: the weights may not have had values."""
        for label, _, parameter, mesh in () if self._are_equal else self._ties:
            own = memory.copy(parameter, mesh.device_type)
            (values,) = mesh.get_group().broadcast([own], 0, f"copying the tied weight {label!r}")()
            write_part(parameter, values)
        self._are_equal = True

    def before_step(self) -> None:
        """Every copy holds the gradient of the earlier steps. Only one may bring it into this step's sum."""
        for tie in self._ties:
            if tie.stage.tied_parameters()[tie.label] is not tie.parameter:
                raise RuntimeError(f"The tied weight {tie.label!r} was replaced. Make the schedule after sharding.")
            if tie.mesh.get_local_rank() and (grads := gradient_places(tie.parameter)):
                self._overwrite(tie, grads, zeros_like(grads[0]))

    def sum_gradients(self) -> None:
        """After sharded gradients were reduced, so that the copies get the same bits."""
        for tie in self._ties:
            label, _, parameter, mesh = tie
            if not autograd.requires_grad(parameter):
                continue
            if not gradient_places(parameter):
                store_gradient(parameter, zeros := zeros_like(parameter))
                hold_gradient(parameter, zeros)
            grads = gradient_places(parameter)
            is_there = memory.device_of(grads[0]) == mesh.device_type
            own = memory.alias(grads[0]) if is_there else memory.copy(grads[0], mesh.device_type)
            self._overwrite(tie, grads, mesh.get_group().all_reduce([own], f"summing the gradient of {label!r}")()[0])

    def _overwrite(self, tie: _Tie, grads: Sequence[Tensor], values: Tensor) -> None:
        with changing_gradients([tie.parameter]):
            for grad in grads:
                memory.write(grad, values)

    def _description(self, parameter: Tensor) -> str:
        layout = _layout(parameter)
        return (
            f"shape {layout.shape}, the part {[(run.start, run.stop) for run in layout.box]}, dtype "
            f"{memory.dtype_name(parameter)} and requires_grad={autograd.requires_grad(parameter)}"
        )


def _local_copies(stages: Sequence[PipelineStage]) -> dict[str, tuple[Tensor, list[PipelineStage]]]:
    local: dict[str, tuple[Tensor, list[PipelineStage]]] = {}
    for stage in stages:
        for label, parameter in stage.tied_parameters().items():
            first, holders = local.setdefault(label, (parameter, []))
            if first is not parameter:
                raise ValueError(
                    f"tied_weights: stages {holders[0].stage_index} and {stage.stage_index} lie on one rank but hold "
                    f"separate copies of {label!r}. Let them share one parameter."
                )
            holders.append(stage)
    if len(local) > MOST_TIES:
        raise ValueError(f"A rank may tie {MOST_TIES} weights at most, not {len(local)}.")
    return local


def _layout(parameter: Tensor) -> Layout:
    return layout_of(parameter) or Layout(tuple(parameter.shape))


def _digest(text: str) -> int:
    return 1 + int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "big")
