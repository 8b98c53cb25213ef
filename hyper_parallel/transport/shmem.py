"""The optional C library of the shm transport: opens it if every rank can, and describes its arguments to it."""

from __future__ import annotations

import contextlib
import ctypes
import math
import struct
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel import native
from hyper_parallel.transport.arrays import DTYPES, HALF_DTYPES, Array, ReduceOp, reduce_into
from hyper_parallel.transport.mailbox import Mailbox
from hyper_parallel.transport.monitor import Monitor
from hyper_parallel.transport.plan import Plan

# These mirror csrc/shmem.
_VERSION = 1
_SIGNATURES: dict[str, tuple[str | None, str]] = {
    "board_bytes": ("", "i"),
    "pack": ("pp", ""),
    "post": (None, "i"),
    "add_sleepers": ("pi", ""),
    "finish": (None, "i"),
    "reduce": ("ppiiiiid", ""),
}
OPS, GATHER = {"sum": 0, "max": 1, "min": 2}, 3
POSTED_TO_SLEEPERS = 1
SLOT_BYTES = 256 << 10
_FLOATS = ("float64", "float32", *HALF_DTYPES)
_CODES = {
    DTYPES[name]: code for code, name in enumerate((*_FLOATS, "int64", "int32", "int16", "int8", "uint8", "bool"))
}

_HALVES = frozenset(DTYPES[name] for name in HALF_DTYPES)
_DOING = "setting up the shmem library"
window: Callable[[Any], Any] = (ctypes.c_char * 0).from_buffer  # ctypes passes it as the address of the bytes


class Layout(NamedTuple):
    call: Callable[..., bytes]  # takes `address`, the tag, the op, the scale and each input's address
    address: int
    nbytes: int  # of all its parcels
    can_scale: bool
    tables: tuple[object, ...]  # what the address leads to


class Boards:
    """The library, and the shared memory in which each rank has a board of slots."""

    def __init__(self, functions: dict[str, Any], memory: Array) -> None:
        self.functions = functions
        self.memory: Array | None = memory  # whoever calls the library holds it, since another thread may close
        self._first = address_of(memory)

    def describe_group(self, ranks: Sequence[int], index: int, is_crowded: bool) -> Any:
        boards = [self._first + rank * self.functions["board_bytes"]() for rank in ranks]
        return _table([len(ranks), index, is_crowded, *boards])

    def reduce_into(self, out: Array, parts: Sequence[Array], op: ReduceOp, scale: float) -> None:
        """For large arrays. numpy is as fast but for 16-bit floats, which it widens one at a time."""
        if out.dtype not in _HALVES:
            return reduce_into(out, parts, op, scale)
        pointers = struct.pack(f"{len(parts)}P", *map(address_of, parts))
        self.functions["reduce"](
            address_of(out), pointers, len(parts), 0, out.nbytes, _CODES[out.dtype], OPS[op], scale
        )


def describe_plan(plan: Plan, group: Any) -> Layout | None:
    """None unless it suits a slot. That depends only on what the tag covers, so ranks that are in step decide alike."""
    nbytes, dtypes = plan.nbytes * plan.runs, {dtype for _, dtype, _ in plan.results}
    if nbytes > SLOT_BYTES or not dtypes <= _CODES.keys():
        return None
    numbers = [ctypes.addressof(group), plan.nbytes, plan.runs, len(plan.sizes)]
    for (shape, dtype, result), offset, size, count in zip(plan.results, plan.offsets, plan.sizes, plan.counts):
        piece, given, whole = (elements * dtype.itemsize for elements in (size, count, math.prod(shape)))
        numbers += offset, piece, given, result, whole, _CODES[dtype]
    table, call = _table(numbers), struct.Struct(f"3qd{len(plan.sizes)}q").pack
    can_scale = all(dtype.name in _FLOATS for dtype in dtypes)
    return Layout(call, ctypes.addressof(table), nbytes, can_scale, (table, group))


def tag_of(call: bytes) -> int:
    return int(struct.unpack_from("2q", call)[1])


def _table(numbers: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(numbers))(*numbers)


def address_of(array: Array) -> int:
    """Of a flat, writable array, in a third of the time that `array.ctypes` takes."""
    return ctypes.addressof(window(array if array.dtype.isbuiltin == 1 else array.view(np.uint8)))


def open_library() -> dict[str, Any]:
    return native.open_component("shmem", _VERSION, _SIGNATURES)


def open_boards(monitor: Monitor, mailbox: Mailbox) -> Boards | None:
    """All ranks call it together. If any of them lacks the library or the memory, all go without."""
    ranks, functions, memory = tuple(range(monitor.size)), _library_if_any(), None
    note, peers = partial(monitor.ledger(ranks).note, _DOING), [rank for rank in ranks if rank != monitor.rank]

    def all_have(thing: object) -> bool:
        mailbox.post(peers, tag := note(), thing is not None)
        answers = [mailbox.collect(peer, tag)[0] for peer in peers]
        return thing is not None and all(answers)

    if not monitor.watch(partial(all_have, functions), _DOING, ranks) or functions is None:
        return None
    with contextlib.suppress(MemoryError):
        nbytes = len(ranks) * functions["board_bytes"]()
        memory = monitor.watch(partial(mailbox.share, ranks, nbytes, note()), _DOING, ranks)
    is_mapped = monitor.watch(partial(all_have, memory), _DOING, ranks)
    return Boards(functions, memory) if is_mapped and memory is not None else None


def _library_if_any() -> dict[str, Any] | None:
    try:
        return None if native.is_switched_off() else open_library()
    except FileNotFoundError:
        return None
    except OSError as error:
        text = f"{native.path_of('shmem')} does not load, so small collectives are slower: {error}."
        warnings.warn(f"{text} {native.HOW_TO_BUILD}", RuntimeWarning, stacklevel=2)
        return None
