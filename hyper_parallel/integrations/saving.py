"""Gives whole weights to the tools' own ways to save a model."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, cast

import torch

from hyper_parallel.core.objects import ObjectCollectives
from hyper_parallel.core.state_dict import named_tensors
from hyper_parallel.dtensor import DeviceMesh, DTensor
from hyper_parallel.dtensor.parts import broadcast, gather_whole
from hyper_parallel.fsdp.gathered import gathering
from hyper_parallel.fsdp.module import FSDPModule, own_class, units_in
from hyper_parallel.fsdp.param_group import FSDPParamGroup
from hyper_parallel.integrations import private
from hyper_parallel.integrations.sharded import outer_units, stages_around
from hyper_parallel.models.huggingface.private import ties_of
from hyper_parallel.platform import memory, modules
from hyper_parallel.runtime.process_group import DEFAULT_TIMEOUT, current_world
from hyper_parallel.transport.divergence import Failure

State = dict[str, Any]

# Seconds that rank 0 waits for the others to join a save. They may be in torch's barrier, where we cannot see them.
PATIENCE = 30.0


class _OfAllStages(State):
    """A state that needs nothing more from other ranks."""


def save_pretrained(call: Callable[..., None], model: Any, /, *args: Any, **kwargs: Any) -> None:
    """Around that of transformers and that of PEFT."""
    names = list(inspect.signature(call).parameters)[1:]
    options = {**dict(zip(names, args)), **kwargs}

    def write(state: State, is_alone: bool) -> None:
        with _under_own_names(model), _counting(model, state):
            call(model, **{**options, "state_dict": state, **({"is_main_process": True} if is_alone else {})})

    save_whole(model, options.get("state_dict"), write, "save_pretrained", options.get("save_embedding_layers", "auto"))


def save_whole(
    model: Any, state: State | None, write: Callable[[State, bool], None], tool: str, embeddings: object = "auto"
) -> None:
    """Call `write` on rank 0 alone with whole tensors. With nothing to gather, any rank that comes calls it."""
    state = model.state_dict() if state is None else state
    if isinstance(state, _OfAllStages):
        with _seeming_whole(model, state):
            return write(state, False)
    if stages_around(model):
        everyone = meet(tool)
        places, outline = _of_all_stages(model, state, everyone)
        with _seeming_whole(model, outline):
            keys = _saved_by_peft(model, outline, list(outline), embeddings) if is_peft_model(model) else outline
            whole = _from_stages(model, state, outline, {key: places[key] for key in keys}, everyone.rank == 0)
            return everyone.together(lambda: None if everyone.rank else write(whole, True))
    if units := _prompt_units(model):
        meet(tool)
    with torch.no_grad(), gathering(units):
        split = [key for key, value in state.items() if isinstance(value, DTensor)]
        if split and is_peft_model(model):
            split = _saved_by_peft(model, state, split, embeddings)
        if not (split or units):
            return write(state, False)
        everyone = meet(tool)
        whole = gathered_state(model, state, split, keep=everyone.rank == 0)
        everyone.together(lambda: None if everyone.rank else write(whole, True))


def _prompt_units(model: Any) -> list[FSDPParamGroup]:
    """PEFT saves what its prompt encoder returns, and not the weights. These are still to be gathered for that."""
    if not is_peft_model(model) or (encoder := getattr(model, "prompt_encoder", None)) is None:
        return []
    return [unit for unit in (*outer_units(encoder), *units_in(encoder)) if unit.parameters and not unit.scope]


def meet(tool: str) -> ObjectCollectives:
    """Wait for all ranks. A tool's users are used to calling it on the first alone."""
    doing, world = f"in {tool}, which all ranks must call for a sharded model", current_world()
    if world.size == 1 or world.rank or world.monitor.timeout != DEFAULT_TIMEOUT:
        return ObjectCollectives(doing)
    text = (
        f"rank 0 is {doing}, but the others have not come in {PATIENCE:g} s. Take the call out of any `if` on the "
        "rank: only rank 0 writes. If they are only slow, put a barrier before it."
    )
    timer = threading.Timer(PATIENCE, world.monitor.propose, [Failure("divergence", text)])
    timer.start()
    try:
        return ObjectCollectives(doing)
    finally:
        timer.cancel()


def gathered_state(model: Any, state: State, keys: Collection[str] | None = None, *, keep: bool = True) -> State:
    """With the DTensors at `keys` whole and on the host. A tied weight stays one tensor, as savers expect."""
    owners = {one.name: id(one.tensor) for one in named_tensors(model, repeats=True)}
    state, wholes = dict(state), dict[object, Any]()
    for key in [key for key in (state if keys is None else keys) if isinstance(state[key], DTensor)]:
        if (owner := owners.get(key, key)) not in wholes:
            whole = _whole(key, state[key])
            wholes[owner] = whole.cpu() if keep else None
        state[key] = wholes[owner]
    return state


def whole_state(model: Any, tool: str, *, keep: bool = True) -> State:
    """All of a model's state, on the host of each rank that is to `keep` it."""
    everyone, state = meet(tool), model.state_dict()
    if not stages_around(model):
        return gathered_state(model, state, keep=keep)
    places, outline = _of_all_stages(model, state, everyone)
    return _from_stages(model, state, outline, places, keep)


def _of_all_stages(model: Any, state: State, everyone: ObjectCollectives) -> tuple[dict[str, int], State]:
    """For each key of any stage, the first stage that has it, and its tensor on meta."""
    stage = cast(DeviceMesh, stages_around(model)).get_local_rank()
    own = {key: [stage, str(value.dtype).removeprefix("torch."), list(value.shape)] for key, value in state.items()}
    found = everyone.consult_distinct(own, None, lambda tables, ranks: [_joined(tables)] * len(ranks))
    outline = {key: _on_meta(shape, getattr(torch, dtype)) for key, (_, dtype, shape) in found.items()}
    return {key: entry[0] for key, entry in found.items()}, outline


def _from_stages(model: Any, state: State, outline: State, places: dict[str, int], keep: bool) -> State:
    """The outline, with values at the keys of `places`."""
    stages, result = cast(DeviceMesh, stages_around(model)), _OfAllStages(outline)
    for key, stage in places.items():
        is_here = stage == stages.get_local_rank()
        value = state[key] if is_here else torch.empty_like(outline[key], device=stages.device_type)
        value = _whole(key, value) if isinstance(value, DTensor) else value
        value = broadcast(value, [stages], stage, f"gathering '{key}'", paced=True)
        if keep:
            result[key] = memory.copy(value, "cpu")
    for target, source in ties_of(model).items() if keep and not is_peft_model(model) else ():
        if target in places and source in places and torch.equal(result[target], result[source]):
            result[target] = result[source]
    return result


@contextlib.contextmanager
def _seeming_whole(model: Any, state: State) -> Iterator[None]:
    """PEFT asks each of its `modules_to_save` for its keys, and those of other stages have none."""
    owners, present = dict(model.named_modules(remove_duplicate=False)), model.state_dict()
    absent = [key.rpartition(".") for key in state if key not in present]
    added = [
        (modules.buffer_table(owners[path]), name, path + dot + name) for path, dot, name in absent if path in owners
    ]
    for table, name, key in added:
        table[name] = _on_meta(state[key].shape, state[key].dtype)
    try:
        yield
    finally:
        for table, name, _ in added:
            table.pop(name, None)


def _joined(tables: list[State]) -> State:
    joined: State = {}
    for key, entry in sorted((item for table in tables for item in table.items()), key=lambda item: item[1][0]):
        joined.setdefault(key, entry)
    return joined


def _on_meta(shape: Sequence[int], dtype: torch.dtype) -> Any:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def hash_module(call: Callable[..., str], module: Any) -> str:
    """TRL names its cache of reference log-probabilities by the weights."""
    digest = hashlib.sha256()
    for key, value in sorted(module.state_dict().items()):
        whole = _whole(key, value) if isinstance(value, DTensor) else value
        digest.update(str(whole.dtype).encode())
        digest.update(whole.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def is_peft_model(model: object) -> bool:
    return any(kind.__name__ == "PeftModel" and kind.__module__.startswith("peft.") for kind in type(model).__mro__)


def _whole(key: str, value: DTensor) -> Any:
    with torch.no_grad():
        return gather_whole(value.to_local(), value.layout, f"gathering '{key}'")


def _saved_by_peft(model: Any, state: State, split: list[str], embeddings: object) -> list[str]:
    """Those of the split tensors that PEFT would pick, so that a frozen base is never gathered."""
    pick = private.require("peft.get_peft_model_state_dict")
    empty = {key: _on_meta(state[key].shape, state[key].dtype) for key in split}
    keys, picked = {id(tensor): key for key, tensor in empty.items()}, []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the save itself gives them
        for adapter in model.peft_config:
            try:
                picked += pick(model, {**state, **empty}, adapter, save_embedding_layers=embeddings).values()
            except (NotImplementedError, RuntimeError):  # this kind of adapter looks at the values
                return split
    needed = {keys.get(id(tensor)) for tensor in picked if tensor.is_meta}
    return split if None in needed else [key for key in split if key in needed]


def _counting(model: Any, state: State) -> contextlib.AbstractContextManager[None]:
    """The index of several files says how many parameters the model has."""
    buffers = {name for name, buffer in model.named_buffers(remove_duplicate=False) if not buffer.is_meta}
    sizes = {id(value): value.numel() for key, value in state.items() if key not in buffers}
    return private.replaced(model, {"num_parameters": lambda: sum(sizes.values())})


@contextlib.contextmanager
def _under_own_names(model: Any) -> Iterator[None]:
    """The files name the model's class, which `fully_shard` has renamed."""
    renamed = [
        (m, type(m)) for m in model.modules() if isinstance(m, FSDPModule) and hasattr(type(m), "save_pretrained")
    ]
    for module, kind in renamed:
        module.__class__ = own_class(kind)
    try:
        yield
    finally:
        for module, kind in renamed:
            module.__class__ = kind
