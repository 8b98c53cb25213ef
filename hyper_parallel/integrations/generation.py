"""Keeps the ranks in step in transformers' `generate`, which each may finish at another length."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from hyper_parallel.core.axes import axes_of
from hyper_parallel.fsdp.gathered import gathering
from hyper_parallel.fsdp.module import FSDPModule, unit_of, units_in
from hyper_parallel.integrations import private
from hyper_parallel.integrations.sharded import DataRanks, axes_around, outer_units, refuse_stages
from hyper_parallel.platform import Group, autograd, memory

_OF_TEXT = {"decoder_input_ids", "encoder_outputs", "input_ids", "inputs_embeds", "use_cache"}
_STEPS = "_hyper_parallel_generating"


def generate(call: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    outer = outer_units(model)
    if not (outer or units_in(model)):  # only its assistant is sharded
        return call(model, *args, **kwargs)
    options = {**dict(zip(list(inspect.signature(call).parameters)[1:], args)), **kwargs}
    options["synced_gpus"] = False  # its own way asks over torch.distributed, which need not be running
    if _STEPS in vars(model):  # it is its own assistant
        return call(model, **options)
    if not axes_of(model):
        refuse_stages(model, "With adapters, generate", "Save the adapter, and load it into a model without that axis.")
    DataRanks.of(model).share_random_state()
    steps = _InStep(_groups_in_step(model))
    noting = {"prepare_inputs_for_generation": steps.noting(model.prepare_inputs_for_generation)}
    # generate enters no unit around the model, and calls an encoder outside the model's own.
    units = [*outer, unit_of(model)] if isinstance(model, FSDPModule) else outer
    with gathering(units):
        with private.replaced(model, noting), _announcing_calls(model, steps):
            result = call(model, **options)
        steps.accompany(model)
    return result


@contextlib.contextmanager
def _announcing_calls(model: Any, steps: _InStep) -> Iterator[None]:
    """Not only the loop over tokens calls the model: so do guidance, and a prefill in chunks."""
    own: type = type(model)
    vars(model)[_STEPS], model.__class__ = steps, _announcing(own)
    try:
        yield
    finally:
        del vars(model)[_STEPS]
        model.__class__ = own


@functools.cache
def _announcing(own: Any) -> type:
    def call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        steps = vars(model).get(_STEPS)
        if steps is None or steps.is_calling:  # a pipeline's schedule calls it again
            return own.__call__(model, *args, **kwargs)
        steps.is_calling = autograd.untraced(steps.any, True)
        try:
            return own.__call__(model, *args, **kwargs)
        finally:
            steps.is_calling = False

    return type(
        own.__name__, (own,), {"__call__": call, "__module__": own.__module__, "__qualname__": own.__qualname__}
    )


def _groups_in_step(model: Any) -> list[Group]:
    """Those that a forward communicates in. Inside `gathered`, sharding needs none."""
    axes = axes_around(model)
    meshes = [
        unit.options.mesh for unit in (*outer_units(model), *units_in(model)) if unit.parameters and not unit.scope
    ]
    meshes += filter(None, (axes.ep, axes.cp, axes.tp, axes.pp) if axes else ())
    groups = [axis.get_group() for mesh in dict.fromkeys(meshes) for axis in mesh.axes if axis.size() > 1]
    return list({group.ranks: group for group in groups}.values())


class _InStep:
    """A rank that has finished repeats its last call for the others, and leaves its cache and positions alone.

    transformers would go on generating, past the end of a static cache or of the table of positions.
    """

    def __init__(self, groups: list[Group]) -> None:
        self._groups, self.is_calling = groups, False
        self._last: dict[str, Any] = {}

    def noting(self, prepare: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
        cache = private.require("transformers.Cache")

        @functools.wraps(prepare)
        def noted(*args: Any, **kwargs: Any) -> dict[str, Any]:
            inputs = prepare(*args, **kwargs)
            given = inputs.keys() & _OF_TEXT if kwargs.get("is_first_iteration") else inputs  # images come only once
            keys = [key for key in given if not (isinstance(inputs[key], cache) or key.endswith("attention_mask"))]
            self._last = {key: inputs[key] for key in keys}
            return inputs

        return noted

    def accompany(self, model: Any) -> None:
        while self.any(False):
            with autograd.no_grad():
                model(**self._last, return_dict=True)

    def any(self, own: bool) -> bool:
        """Whether any rank is about to call the model."""
        if not self._groups:
            return own
        count = memory.zeros((1,), "float32", self._groups[0].device_type) + float(own)
        for group in self._groups:
            (count,) = group.all_reduce([count], "asking whether any rank still generates")()
        return bool(memory.to_numpy(count)[0])
