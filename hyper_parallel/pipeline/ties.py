"""Keeps the copies of a weight equal across stages, such as an embedding that is also the head."""

from __future__ import annotations

import hashlib
import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hyper_parallel.core.grads import changing_gradients, gradient_places, hold_gradient, store_gradient
from hyper_parallel.core.params import write_part
from hyper_parallel.core.replicas import differs, folded
from hyper_parallel.dtensor.layout import Layout, Split, layout_of, set_layout
from hyper_parallel.dtensor.mesh import DeviceMesh
from hyper_parallel.pipeline.stage import PipelineStage
from hyper_parallel.pipeline.tie_search import Copies, gathered, search
from hyper_parallel.platform import Tensor, autograd, memory, modules, ops
from hyper_parallel.platform.common.collectives import zeros_like
from hyper_parallel.platform.common.walk import named_parameters

MOST_TIES = 255  # on one rank


class _Copy(NamedTuple):
    stage: PipelineStage
    name: str
    parameter: Tensor


class _Tie(NamedTuple):
    label: str
    copies: list[_Copy]  # this rank's separate parameters, the earliest stage's first
    mesh: DeviceMesh  # the ranks with a copy, the earliest stage's first


class _LaterCopy(Split):
    """Marks a weight of which an earlier stage on this rank holds a copy. That one counts."""

    @property
    def is_first_replica(self) -> bool:
        return False


class TiedWeights:
    def __init__(self, stages: Sequence[PipelineStage]) -> None:
        """All ranks of the pipeline make it together, also those with no tied weight."""
        self._stages, self._group = {stage.stage_index: stage for stage in stages}, stages[0].group
        self._are_equal = False
        self._likely: list[Copies] = []
        self._steps = 0
        self._connect()

    def equalize(self) -> None:
        """Before the first step, and no earlier: the weights may not have had values."""
        if self._are_equal:
            return
        if self._was_deferred:
            self._connect()
        for label, copies, mesh in self._ties:
            own = memory.copy(copies[0].parameter, mesh.device_type)
            (values,) = mesh.get_group().broadcast([own], 0, f"copying the tied weight {label!r}")()
            for copy in copies:
                write_part(copy.parameter, values)
        self._are_equal = True

    def before_step(self) -> None:
        """Every copy holds the gradient of the earlier steps. Only one may bring it into this step's sum."""
        self._warn_of_trained()
        for label, copies, mesh in self._ties:
            for index, (stage, name, parameter) in enumerate(copies):
                if _copy(stage, name).parameter is not parameter:
                    raise RuntimeError(f"The tied weight {label!r} was replaced. Make the schedule after sharding.")
                if (index or mesh.get_local_rank()) and (grads := gradient_places(parameter)):
                    _overwrite(parameter, zeros_like(grads[0]))

    def sum_gradients(self) -> None:
        """After sharded gradients were reduced, so that the copies get the same bits."""
        for label, copies, mesh in self._ties:
            if not autograd.requires_grad(copies[0].parameter):
                continue
            own, *others = (_gradient(copy.parameter, mesh.device_type) for copy in copies)
            (total,) = mesh.get_group().all_reduce([sum(others, own)], f"summing the gradient of {label!r}")()
            for copy in copies:
                _overwrite(copy.parameter, total)

    def refuse_likely_ties(self) -> None:
        """After steps 1, 2, 4 and so on, if they differ: the user may keep them equal. An unused copy does no harm."""
        self._steps += 1
        if not self._likely or self._steps.bit_count() != 1:
            return
        own = [[*each, self._values(*each)] for copies in self._likely for each in copies if self._has_gradient(*each)]
        reports = gathered(own, self._group, "looking for tied weights")
        trained = {(index, name): values for report in reports for index, name, values in report}
        for copies in self._likely:
            used = [(index, name) for index, name in copies if (index, name) in trained]
            rows = [trained[each] for each in used]
            if len(used) > 1 and (len({row[0] for row in rows}) > 1 or differs(np.array([row[1:] for row in rows]))):
                raise ValueError(
                    f"{_listed(used)} look like copies of one tied weight, which drift apart. Give each of those "
                    "stages tied_weights={'label': 'its name there'}, or tied_weights={} if they are separate weights."
                )

    def _values(self, index: int, name: str) -> list[float]:
        parameter = _copy(self._stages[index], name).parameter
        sums = folded(parameter, layout_of(parameter), memory.device_of(parameter))
        return list(map(float, memory.to_numpy(sums)))

    def _has_gradient(self, index: int, name: str) -> bool:
        grads = gradient_places(_copy(self._stages[index], name).parameter) if index in self._stages else ()
        return any(float(ops.norm([memory.alias(grad)], math.inf)) for grad in grads[:1] if all(grad.shape))

    def _warn_of_trained(self) -> None:
        """They are not tied unasked, since a user who sums their gradients would then count them twice."""
        for found in list(self._unnamed):
            index, name = found[0]
            if autograd.requires_grad(_copy(self._stages[index], name).parameter):
                self._unnamed.remove(found)
                warnings.warn(
                    f"{_listed(found)} are one tied weight. Name them in tied_weights, or if you sum their gradients "
                    "yourself, pass tied_weights={}.",
                    stacklevel=2,
                )

    def _connect(self) -> None:
        certain, likely, self._was_deferred = search(list(self._stages.values()))
        self._likely, group, local = certain + likely, self._group, self._local_copies()
        self._unnamed = [found for found in certain if found[0][0] in self._stages]
        self._warn_of_trained()
        table = np.zeros((MOST_TIES, 3), np.int64)
        for row, (label, copies) in zip(table, local.items()):
            descriptions = sorted({_description(copy.parameter) for copy in copies})
            row[:] = _digest(label), copies[0].stage.stage_index, _digest(descriptions[0]) * (len(descriptions) == 1)
        piece = memory.from_numpy(table, group.device_type)
        tables = memory.to_numpy(group.all_gather([piece], [(group.size, *table.shape)], "setting up a pipeline")()[0])
        self._ties: list[_Tie] = []
        for label, copies in sorted(local.items()):
            places = np.argwhere(tables[:, :, 0] == _digest(label)).tolist()
            indices, digests, ranks = zip(*sorted((*tables[i, j, 1:].tolist(), group.ranks[i]) for i, j in places))
            if len(set(digests)) > 1 or 0 in digests:
                stages = sorted({*indices, *(copy.stage.stage_index for copy in copies)})
                raise ValueError(
                    f"tied_weights: the copies of {label!r} on stages {stages} differ. This one has "
                    f"{_description(copies[0].parameter)}. Build and shard them alike."
                )
            if len(ranks) == len(copies) == 1 < copies[0].stage.num_stages:
                raise ValueError(
                    f"tied_weights: only stage {indices[0]} has the label {label!r}. Give it to each copy."
                )
            separate = list({id(copy.parameter): copy for copy in copies}.values())
            if len(ranks) > 1 or len(separate) > 1:
                self._tie(_Tie(label, separate, DeviceMesh(group.device_type, ranks, mesh_dim_names=("pp",))))

    def _tie(self, tie: _Tie) -> None:
        """The layouts make it count once in the gradient norm."""
        if self._group.size == 1:  # a norm is then taken without the pipeline's mesh
            raise ValueError(
                f"tied_weights: stages {tie.copies[0].stage.stage_index} and {tie.copies[1].stage.stage_index} lie on "
                f"the only rank but hold separate copies of {tie.label!r}. Let them share one parameter."
            )
        for index, copy in enumerate(tie.copies):
            layout, split = _layout(copy.parameter), (_LaterCopy if index else Split)(tie.mesh)
            if all(other.mesh != tie.mesh for other in layout.splits):
                set_layout(copy.parameter, Layout(layout.shape, (*layout.splits, split)))
        self._ties.append(tie)

    def _local_copies(self) -> dict[str, list[_Copy]]:
        local: dict[str, list[_Copy]] = {}
        for stage in self._stages.values():
            for label, name in stage.tied_weights.items():
                local.setdefault(str(label), []).append(_copy(stage, name))
        if len(local) > MOST_TIES:
            raise ValueError(f"A rank may tie {MOST_TIES} weights at most, not {len(local)}.")
        return local


def _copy(stage: PipelineStage, name: str) -> _Copy:
    return _Copy(stage, name, dict(named_parameters(modules, stage.submod, repeats=True))[name])


def _gradient(parameter: Tensor, device: str) -> Tensor:
    if not gradient_places(parameter):
        store_gradient(parameter, zeros := zeros_like(parameter))
        hold_gradient(parameter, zeros)
    grad = gradient_places(parameter)[0]
    return memory.alias(grad) if memory.device_of(grad) == device else memory.copy(grad, device)


def _overwrite(parameter: Tensor, values: Tensor) -> None:
    with changing_gradients([parameter]):
        for grad in gradient_places(parameter):
            memory.write(grad, values)


def _description(parameter: Tensor) -> str:
    layout = _layout(parameter)
    return (
        f"shape {layout.shape}, the part {[(run.start, run.stop) for run in layout.box]}, dtype "
        f"{memory.dtype_name(parameter)} and requires_grad={autograd.requires_grad(parameter)}"
    )


def _listed(copies: Copies) -> str:
    return " and ".join(f"{name!r} of stage {index}" for index, name in copies)


def _layout(parameter: Tensor) -> Layout:
    return layout_of(parameter) or Layout(tuple(parameter.shape))


def _digest(text: str) -> int:
    return 1 + int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "big")
