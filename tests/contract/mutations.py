"""The ways to break one member. They follow from its signature, except where the two tables below say otherwise."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Mapping, MappingView
from typing import NamedTuple

import numpy as np

import hyper_parallel as hp
from hyper_parallel.platform.api.training_state import ParameterState
from hyper_parallel.platform.common.device_group import DeviceGroup
from hyper_parallel.platform.common.group import SoloGroup
from hyper_parallel.platform.common.host_group import HostGroup
from hyper_parallel.platform.common.streams import HOST_STREAM, HostStream

from .members import MEMBERS, ROLES

LINK_KINDS = {"solo": SoloGroup, "host": HostGroup, "stand-in": DeviceGroup}
MADE_BY = {"Group": "comm.group", "OptimizerAccess": "training_state.optimizer", "OffloadedTensor": "device.offload"}


class Mutant(NamedTuple):
    member: str
    way: str  # "idle", "wrong", or "control": installed like the others, but changing nothing
    link: str = ""  # for a member of Group

    def __str__(self):
        return " ".join(filter(None, self))


def all_mutants():
    for member in MEMBERS.values():
        is_property = isinstance(member.declaration, property)
        ways = {"control": True, "idle": not is_property, "wrong": member.id not in ONLY_WAITS}
        for link in LINK_KINDS if member.role == "Group" else [""]:
            yield from (Mutant(member.id, way, link) for way, applies in ways.items() if applies)


def nudged(value):
    """A little off: a float by a thousandth, an integer by one, a flag inverted, and a sequence in its last item."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float | str):
        return value * 1.001 + 0.001 if isinstance(value, float) else value + ("x" if isinstance(value, str) else 1)
    if isinstance(value, np.ndarray):
        return np.asarray(value * 1.001 + 0.001, value.dtype) if value.dtype == np.float32 else value
    if isinstance(value, ParameterState):
        return ParameterState(nudged(value.tensors), value.scalars)
    if isinstance(value, Mapping):
        return {key: nudged(item) for key, item in value.items()}
    if isinstance(value, set | frozenset | MappingView):
        return list(map(nudged, value))
    if isinstance(value, list | tuple):
        items = [*value[:-1], *map(nudged, value[-1:])]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if inspect.isroutine(value) or hasattr(value, "_waits"):  # a device group's wait is an object
        return lambda *args: nudged(value(*args))
    memory = hp.get_platform().memory
    if not memory.is_tensor(value) or 0 in value.shape or memory.device_of(value) == "meta":
        return value
    if (dtype := memory.dtype_name(value)) == "bool":
        return ~value
    return value * 1.001 + 0.001 if dtype == "float32" else value + 1 if dtype == "int64" else value


def control(member):
    return lambda real, *args, **kwargs: real(*args, **kwargs)


def idle(member):
    """It hands back an argument of its result's type, or else the empty value of that type."""
    signature = inspect.signature(member.declaration)
    result, kinds = signature.return_annotation, [p.annotation for p in signature.parameters.values()][1:]
    if result == "Callable[[], list[T]]":
        return lambda real, given, *_, **__: (list(given) if isinstance(given, list | tuple) else [given]).copy
    if result in kinds:
        return lambda real, *args, **_: args[kinds.index(result)]
    if result == "R":
        return lambda real, function, *args, **kwargs: function(*args, **kwargs)
    empty = {"AbstractContextManager": contextlib.nullcontext, "bool": bool, "TypeGuard": bool, "int": int, "str": str}
    empty |= {"dict": dict, "Shape": tuple} | dict.fromkeys(("list", "Sequence", "Collection", "Iterator"), list)
    make = type(None) if result.endswith("| None") else empty.get(result.partition("[")[0], type(None))
    return lambda real, *_, **__: make()


def wrong(member):
    """It nudges its result, or its last argument if it has no result. A context is entered but never left."""
    function = getattr(member.declaration, "fget", member.declaration)
    result = inspect.signature(function).return_annotation
    if result.startswith("AbstractContextManager"):
        return lambda real, *args: contextlib.nullcontext(_never_left.enter_context(real(*args)))
    if result == "None":
        return with_nudged(-1)
    return lambda real, *args, **kwargs: nudged(real(*args, **kwargs))


def with_nudged(position):
    def mutant(real, *args, **kwargs):
        args = list(args)
        args[position] = nudged(args[position])
        return real(*args, **kwargs)

    return mutant


def but(owner, **members):
    """Acts as `owner`, but for these."""
    return type("Altered", (), {"__getattr__": lambda self, name: members.get(name, getattr(owner, name))})()


def first_of(key, value):
    """The first value ever given under this key."""
    return _firsts.setdefault(key, value)


def role(name):
    return getattr(hp.get_platform(), name)


def or_ones(tensor):
    return role("memory").from_numpy(np.ones(3, np.float32), "cpu") if tensor is None else nudged(tensor)


def private_zeros(real, shapes, piece_shapes, dtypes, doing):
    return tuple([role("memory").zeros(*kind, "cpu") for kind in zip(each, dtypes)] for each in (shapes, piece_shapes))


def reseeding(real):
    role("device").manual_seed(0)
    return real()


_never_left, _firsts, _reads = contextlib.ExitStack(), {}, itertools.count()

# These only wait, or start early what is done anyway. They have no result to get wrong.
ONLY_WAITS = {
    "Group.barrier",
    "device.synchronize",
    "OffloadedTensor.prefetch",
    "Stream.wait_event",
    "Event.synchronize",
}

# Where the rule would give a result of the wrong type, which any use would catch. Each takes the real member first.
IDLE = {
    "ops.cat": lambda real, tensors, dim: tensors[0],
    "ops.norm": lambda real, tensors, order: role("memory").zeros((), "float32", "cpu"),
    "ops.split": lambda real, tensor, sizes, dim: [tensor] * len(sizes),
    "autograd.apply": lambda real, node, inputs, constant=(): node.forward(*inputs),
    "autograd.value_and_grad": lambda real, function, leaves: (real(function, leaves)[0], [None] * len(leaves)),
    "autograd.autocast_state": lambda real, module: contextlib.nullcontext,
    "autograd.backward_inputs": lambda real, *_: list,
    "modules.lazy_parameter": lambda real, shape, dtype, draw: (real(shape, dtype, lambda: np.zeros(shape))[0], True),
    "guards.begin_main_grad": lambda real, parameter: lambda grad: None,
    "Group.exchange": lambda real, *_: list,
}

# Where a nudge would change nothing, or would not be slight.
WRONG = {
    "ops.adamw": lambda real, *args: real(*args[:-1], args[-1]._replace(step=args[-1].step + 1)),
    "memory.storage_key": lambda real, tensor: role("memory").address(tensor),
    "memory.locate": lambda real, view: (*real(view)[:-1], 0),
    "memory.version": lambda real, tensor: real(tensor) + next(_reads),
    "memory.mark_changed": lambda real, tensors: real(tensors[:-1]),
    "autograd.backward_id": lambda real: None if real() is None else 0,
    "autograd.after_backward": lambda real, callback: callback(),
    "autograd.before_backward": lambda real, tensor, callback: real(tensor, callback) or real(tensor, callback),
    "autograd.autocast_state": lambda real, module: role("autograd").record,
    "autograd.backward": with_nudged(1),
    "autograd.backward_inputs": with_nudged(1),
    "modules.base": lambda real: object,
    "modules.call_name": lambda real: role("modules").forward_name,
    "modules.children": lambda real, module: reversed(list(real(module))),
    "modules.child_table": lambda real, module: copy.copy(real(module)),
    "modules.parameter_table": lambda real, *args: copy.copy(real(*args)),
    "modules.buffer_table": lambda real, module: copy.copy(real(module)),
    "modules.state_tables": lambda real, module: list(map(copy.copy, real(module))),
    "modules.facts": lambda real, module: (f := real(module)) and dataclasses.replace(f, rate=nudged(f.rate)),
    "modules.new_parameter": with_nudged(0),
    "modules.reshaped_parameter": with_nudged(1),
    "modules.initial_value": lambda real, *args: or_ones(real(*args)),
    "modules.grad": lambda real, parameter: or_ones(real(parameter)),
    "comm.open": lambda real, start_world: real(lambda world=start_world(): world),  # noqa: B008
    "comm.group": lambda real, ranks, *args: real(ranks and sorted(ranks), *args),
    "comm.attach": lambda real, device_type, link=None: real(device_type),
    "device.available": lambda real: real() * 2,
    "device.current_stream": lambda real, device_type: HostStream(),
    "device.side_stream": lambda real, device_type, name: HostStream(),
    "Stream.record_event": lambda real: but(real(), query=bool),
    "memory.empty": lambda real, shape, dtype, device, **options: real(shape, "float32", device, **options),
    "device.select": lambda real, device_type, local_rank: real("cpu", local_rank),
    "device.rng_state": lambda real: first_of("state", real()),
    "device.set_rng_state": lambda real, state: real(first_of("state", state)),
    "device.repeatable_draws": reseeding,
    "device.seeded_draws": lambda real, seed: real(seed + 1),
    "device.offload": lambda real, tensor: real(tensor) and real(nudged(tensor)),
    "guards.install": lambda real, to: real(but(to, dispatch=lambda call: nudged(to.dispatch(call)))),
    "guards.guard_module": lambda real, m, to: real(m, but(to, load=functools.partial(with_nudged(1), to.load))),
    "guards.guard_entry": lambda real, wrapper: real(functools.partial(wrapper)),
    "guards.refresh": lambda real, module: [real(child) for _, child in role("modules").children(module)],
    "guards.mark_gradients": lambda real, parameters: real(parameters[:-1]),
    "guards.begin_main_grad": lambda real, parameter: functools.partial(with_nudged(0), real(parameter)),
    "training_state.optimizer": lambda real, optimizer: real(optimizer) or optimizer,
    "Group.ranks": lambda real: real()[::-1] if len(real()) > 1 else nudged(real()),
    "Group.share": private_zeros,
}


class FaultyMutant(BaseException):
    """The mutation itself went wrong, which kills nothing. No test catches it."""


def install(mutant):
    platform, member = hp.get_platform(), MEMBERS[mutant.member]
    table, rule = {"idle": (IDLE, idle), "wrong": (WRONG, wrong), "control": ({}, control)}[mutant.way]
    change = checked(table.get(member.id) or rule(member))
    if member.role in MADE_BY:
        install_on_results(platform, member, change, LINK_KINDS.get(mutant.link, object))
        return
    owner = getattr(platform, member.role) if member.role in ROLES else platform
    owner = HOST_STREAM if member.role in ("Stream", "Event") else owner
    real = inspect.getattr_static(type(owner), member.name)
    if isinstance(member.declaration, property):
        read = real.fget if isinstance(real, property) else lambda self: real
        replacement = property(lambda self: change(functools.partial(read, self)))
    else:

        def replacement(self, *args, **kwargs):  # a compiler would take a bound method for this one, by its name
            return change(functools.partial(real, self), *args, **kwargs)

    setattr(type(owner), member.name, replacement)


def install_on_results(platform, member, change, kind):
    """Callers get the broken member. The object itself goes on using the real one."""
    maker = MEMBERS[MADE_BY[member.role]]
    owner = type(getattr(platform, maker.role))
    make = getattr(owner, maker.name)

    @functools.cache
    def altered(made):
        if made is None or not isinstance(made, kind):
            return made
        real = getattr(made, member.name)
        is_property = isinstance(member.declaration, property)
        return but(made, **{member.name: change(lambda: real) if is_property else functools.partial(change, real)})

    setattr(owner, maker.name, lambda *args, **kwargs: altered(make(*args, **kwargs)))


def checked(change):
    """Tells an error of the mutation from one that the real member raised inside it."""

    def mutant(real, *args, **kwargs):
        raised = []

        def watched(*args, **kwargs):
            try:
                return real(*args, **kwargs)
            except Exception as error:
                raised.append(error)
                raise

        try:
            return change(watched, *args, **kwargs)
        except Exception as error:
            if error in raised:
                raise
            raise FaultyMutant(repr(error)) from error

    return mutant
