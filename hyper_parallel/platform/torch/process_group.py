"""Our groups as torch.distributed's own, so that its functions take them as `group=`.

The calls go over the group's link and through its checks. They need no default process group, and start none.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hyper_parallel.platform.api import Group, Incoming
from hyper_parallel.platform.torch import private
from hyper_parallel.platform.torch.comm import LIBRARIES
from hyper_parallel.platform.torch.memory import TorchMemory
from hyper_parallel.transport.arrays import ReduceOp
from hyper_parallel.transport.world import World

Wait = Callable[[], Sequence[Tensor]]
Tensors = Sequence[Tensor]

_MEMORY = TorchMemory()
_NUMBERS = itertools.count()
_CARRIED: dict[str, ReduceOp] = {"SUM": "sum", "AVG": "sum", "MAX": "max", "MIN": "min"}
_FOLDED: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "PRODUCT": torch.mul,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_CALLED_FROM_CPP = (
    *("allreduce", "allreduce_coalesced", "broadcast", "all_to_all_single", "alltoall_base"),
    *("all_gather_single_coalesced", "allgather_into_tensor_coalesced"),
    *("reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"),
)


class _Work(dist.Work):
    """Our groups give new tensors, and torch's write in place."""

    def __init__(self, outputs: Tensors, arrival: Wait) -> None:
        super().__init__()
        self._outputs, self._arrivals = list(outputs), [arrival]

    def wait(self, timeout: object = None) -> bool:
        while self._arrivals:
            results = self._arrivals.pop()()
            for output, result in zip(self._outputs, results):
                _MEMORY.alias(output).copy_(result.reshape(_MEMORY.shape_of(output)))
        return True

    is_completed = wait  # a link cannot be asked without waiting

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Any:
        future: Any = torch.futures.Future()
        future.set_result(self.result())
        return future


class _Registered(dist.ProcessGroup):
    """What the functional collectives find under a group's name. They call it from C++."""

    def __init__(self, group: TorchGroup) -> None:
        super().__init__(group.rank(), group.size)  # type: ignore[call-arg]
        self.group = group


def _forwarded(name: str) -> Callable[..., object]:
    return lambda self, *args: getattr(self.group, name)(*args)


for _name in _CALLED_FROM_CPP:
    setattr(_Registered, _name, _forwarded(_name))


class TorchGroup:
    """Both a `Group` and a process group. Three methods have a name in both, and tell them apart by their arguments.

    Only `isinstance` takes it for a `ProcessGroup`. Of a real subclass, torch.compile would refuse to read our members.
    """

    __class__: Any = dist.ProcessGroup

    def __init__(self, group: Group[Tensor], world: World) -> None:
        self._group, self.size, self.group_name = group, group.size, f"hyper_parallel/{next(_NUMBERS)}"
        self._device_types = [torch.device(group.device_type)]  # where the object collectives put their bytes
        self.backend = LIBRARIES[group.device_type]  # callers choose a device or an algorithm by it
        self._sends: list[tuple[int, Tensor]] = []
        self._receives: list[Incoming] = []
        self._batch: list[Wait] = []
        # Looked up on every call of ours, which `__getattr__` would slow down.
        names = "ranks", "index", "device_type", "all_gather", "all_reduce", "all_to_all", "exchange", "note"
        vars(self).update({name: getattr(group, name) for name in names})
        world.on_close(private.register_group(self, _Registered(self), group.ranks))
        for query in private.GROUP_SIZE_QUERIES:  # they would call `size`, which is a number here
            _answer(dist.distributed_c10d, query, "size")
        _answer(dist, "get_backend", "backend")
        # It alone asks the default group. If we started that, the user's own `init_process_group` would fail.
        if not dist.is_initialized():
            _answer(dist, "get_rank", "index")

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_group"), name)

    def __repr__(self) -> str:
        return repr(self._group)

    def __deepcopy__(self, memo: object) -> TorchGroup:
        return self

    def rank(self) -> int:
        return self._group.index

    def broadcast(self, tensors: Tensors, *args: Any, **kwargs: Any) -> Any:
        if not (args and isinstance(args[0], dist.BroadcastOptions)):
            return self._group.broadcast(tensors, *args, **kwargs)
        return _Work(tensors, self._group.broadcast(_plain(tensors), args[0].rootRank, self._doing("broadcast")))

    def reduce_scatter(self, *args: Any, **kwargs: Any) -> Any:
        if not (args and isinstance(args[-1], dist.ReduceScatterOptions)):
            return self._group.reduce_scatter(*args, **kwargs)
        (output,), (parts,), opts = args
        if len({part.numel() for part in _plain(parts)}) == 1:
            return self.reduce_scatter_single(output, _joined(parts), opts)
        arrival, sizes = self._reduced([_joined(parts)], opts, "reduce_scatter"), _sizes(parts)
        return _Work([output], lambda: [arrival()[0].split_with_sizes(sizes)[self._group.index]])

    def barrier(self, doing: Any = None, *, opts: object = None) -> Any:
        if isinstance(doing, str):
            return self._group.barrier(doing)
        self._group.barrier(self._doing("barrier"))
        return _Work([], list)

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Any:
        return _Work(tensors, self._reduced(tensors, opts, "all_reduce"))

    def reduce(self, tensors: Tensors, opts: Any) -> Any:
        return _Work(tensors if opts.rootRank == self._group.index else [], self._reduced(tensors, opts, "reduce"))

    def allgather(self, lists: Sequence[Tensors], inputs: Tensors, opts: object = None) -> Any:
        (outputs,), size = lists, self._group.size
        if len(set(_sizes(outputs))) > 1:
            return self._dealt(outputs, [*inputs] * size, "all_gather")
        self._check_counts(_sizes(outputs), _sizes(inputs) * size, "all_gather")
        arrival = self._gathered(inputs, "all_gather")
        return _Work(outputs, lambda: arrival()[0].unbind())

    def all_gather_single(self, output: Tensor, piece: Tensor, opts: object = None) -> Any:
        return self.all_gather_single_coalesced([output], [piece])

    def all_gather_single_coalesced(self, outputs: Tensors, pieces: Tensors, opts: object = None) -> Any:
        self._check_counts(_sizes(outputs), [count * self._group.size for count in _sizes(pieces)], "all_gather")
        return _Work(outputs, self._gathered(pieces, "all_gather"))

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any) -> Any:
        return self.reduce_scatter_single_coalesced([output], [whole], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, wholes: Tensors, opts: Any = None) -> Any:
        group, name = self._group, _op_name(opts)
        self._check_counts([count * group.size for count in _sizes(outputs)], _sizes(wholes), "reduce_scatter")
        if name in _FOLDED:
            arrival = self._reduced(wholes, opts, "reduce_scatter")
            return _Work(outputs, lambda: [whole.reshape(group.size, -1)[group.index] for whole in arrival()])
        shapes, doing = [(count,) for count in _sizes(outputs)], self._doing(f"reduce_scatter ({name})")
        scale = self._scale(name, wholes)
        return _Work(outputs, group.reduce_scatter(_plain(wholes), shapes, doing, _CARRIED[name], scale))

    def all_to_all_single(
        self, output: Tensor, whole: Tensor, received: Sequence[int], sent: Sequence[int], opts: object = None
    ) -> Any:
        size, (into, source) = self._group.size, map(_MEMORY.alias, (output, whole))
        sent, received = sent or [len(source) // size] * size, received or [len(into) // size] * size
        return _Work([output], self._group.all_to_all(source.contiguous(), sent, received, self._doing("all_to_all")))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: object = None) -> Any:
        return self._dealt(outputs, inputs, "all_to_all")

    def gather(self, lists: Sequence[Tensors], inputs: Tensors, opts: Any) -> Any:
        nothing, size = inputs[0].new_empty(0), self._group.size
        sent = [inputs[0] if index == opts.rootRank else nothing for index in range(size)]
        return self._dealt(lists[0] if lists else [nothing] * size, sent, "gather")

    def scatter(self, outputs: Tensors, lists: Sequence[Tensors], opts: Any) -> Any:
        nothing, size = outputs[0].new_empty(0), self._group.size
        received = [outputs[0] if index == opts.rootRank else nothing for index in range(size)]
        return self._dealt(received, lists[0] if lists else [nothing] * size, "scatter")

    def send(self, tensors: Tensors, peer: int, tag: int) -> Any:
        _refuse_tag(tag)
        self._sends += [(peer, tensor) for tensor in _plain(tensors)]
        return _Work([], self._posted())

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Any:
        _refuse_tag(tag)
        start = len(self._receives)
        self._receives += [Incoming(peer, _MEMORY.shape_of(t), _MEMORY.dtype_name(t)) for t in tensors]
        arrival = self._posted()
        return _Work(tensors, lambda: arrival()[start:])

    def recv_anysource(self, tensors: Tensors, tag: int) -> Any:
        raise ValueError(f"{self!r} cannot receive from just any rank. Pass `src`.")

    allreduce_coalesced = allreduce
    # Their names before torch 2.13.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def _get_backend(self, device: torch.device) -> object:
        """Later versions of `batch_isend_irecv` ask it whether it coalesces. `_posted` does that instead."""
        return None

    def _doing(self, call: str) -> str:
        self._start_messages()  # they were asked for first
        return f"calling torch.distributed.{call}"

    def _posted(self) -> Wait:
        """Where messages queue, two ranks that both send first would hang. So those before a wait start together."""
        batch = self._batch
        if not self._group.queues_messages:
            self._start_messages()

        def arrival() -> Tensors:
            if not batch:
                self._start_messages()
            return batch[0]()

        return arrival

    def _start_messages(self) -> None:
        if self._sends or self._receives:
            sends, receives, batch = self._sends, self._receives, self._batch
            self._sends, self._receives, self._batch = [], [], []
            wait = self._group.exchange(sends, receives, "calling torch.distributed.send or recv")
            batch.append(functools.cache(wait))

    def _gathered(self, pieces: Tensors, call: str) -> Wait:
        """One row for each rank."""
        shapes = [(self._group.size, count) for count in _sizes(pieces)]
        return self._group.all_gather(_plain(pieces), shapes, self._doing(call))

    def _reduced(self, tensors: Tensors, opts: object, call: str) -> Wait:
        name = _op_name(opts)
        if name in _FOLDED:
            arrival = self._gathered(tensors, f"{call} ({name})")
            return lambda: [functools.reduce(_FOLDED[name], rows.unbind()) for rows in arrival()]
        doing = self._doing(f"{call} ({name})")
        return self._group.all_reduce(_plain(tensors), doing, _CARRIED[name], self._scale(name, tensors))

    def _dealt(self, outputs: Tensors, inputs: Tensors, call: str) -> _Work:
        sizes = _sizes(outputs)
        arrival = self._group.all_to_all(_joined(inputs), _sizes(inputs), sizes, self._doing(call))
        return _Work(outputs, lambda: arrival()[0].split_with_sizes(sizes))

    def _scale(self, name: str, tensors: Tensors) -> float:
        if name == "AVG" and not all(tensor.is_floating_point() for tensor in tensors):
            raise TypeError("The average of integers is no integer. Cast them to floats, or use ReduceOp.SUM.")
        return 1 / self._group.size if name == "AVG" else 1.0

    def _check_counts(self, given: list[int], needed: list[int], call: str) -> None:
        if given != needed:
            raise ValueError(f"torch.distributed.{call} over {self!r} needs {needed} elements where it got {given}.")


def _plain(tensors: Tensors) -> list[Tensor]:
    return list(map(_MEMORY.contiguous, tensors))


def _sizes(tensors: Tensors) -> list[int]:
    return [_MEMORY.alias(tensor).numel() for tensor in tensors]


def _joined(tensors: Tensors) -> Tensor:
    return torch.cat([tensor.view(-1) for tensor in _plain(tensors)])


def _op_name(opts: Any) -> str:
    op = getattr(opts, "reduceOp", opts)
    name: str = "SUM" if op is None else getattr(op, "op", op).name
    if name not in _CARRIED and name not in _FOLDED:
        raise ValueError(f"A mesh's group reduces by {', '.join([*_CARRIED, *_FOLDED])}, not by {name}.")
    return name


def _refuse_tag(tag: int) -> None:
    if tag:
        raise ValueError(f"Messages between two ranks of a mesh's group match in order, not by tag={tag}. Drop it.")


@functools.cache
def _answer(owner: object, name: str, member: str) -> None:
    """Have one of torch's queries give this member for our groups."""
    theirs = getattr(owner, name)

    @functools.wraps(theirs)
    def query(*args: Any, **kwargs: Any) -> Any:
        group = args[0] if args else kwargs.get("group")
        return getattr(group, member) if type(group) is TorchGroup else theirs(*args, **kwargs)

    setattr(owner, name, query)
