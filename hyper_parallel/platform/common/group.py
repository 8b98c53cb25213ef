"""What all groups share, and the group of one rank, which has the same interface [leaf.size-one]."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Generic, cast

from hyper_parallel.errors import CommunicationError
from hyper_parallel.platform.api import Device, Incoming, Memory, Ops, Shape, T
from hyper_parallel.platform.common.backend import MARK, term_of
from hyper_parallel.platform.common.streams import SideCopy
from hyper_parallel.transport.arrays import ReduceOp
from hyper_parallel.transport.world import World


class GroupBase(Generic[T]):
    """Who is in a group, checks on its arguments, and the count of its traffic."""

    queues_messages = False

    def __init__(
        self, world: World, ranks: tuple[int, ...], name: str, device_type: str, memory: Memory[T], ops: Ops[T]
    ) -> None:
        self.ranks, self.size, self.index = ranks, len(ranks), ranks.index(world.rank)
        self.name, self.device_type = name, device_type
        self._world, self._memory, self._ops = world, memory, ops
        self._open = True
        world.on_close(self._close)

    def __repr__(self) -> str:
        return f"Group({self.name!r}, ranks={list(self.ranks)}, device_type={self.device_type!r})"

    def share(
        self, shapes: Sequence[Shape], piece_shapes: Sequence[Shape], dtypes: Sequence[str], doing: str
    ) -> tuple[list[T], list[T]] | None:
        return None

    def _close(self) -> None:
        self._open = False

    def _count(self, nbytes: int) -> None:
        """Add to what this rank has sent. All links count alike: as if each byte went straight to its reader."""
        self._world.bytes_sent[self.name] += nbytes

    def _check_inputs(self, tensors: Sequence[T], doing: str, *, or_host: bool = False) -> None:
        if not self._open:
            raise CommunicationError(
                f"{self!r} belongs to a process group that was destroyed. Make the mesh, and what uses it, again."
            )
        memory = self._memory
        for tensor in tensors:
            # gloo would corrupt such a tensor without a word.
            if not memory.is_contiguous(tensor):
                raise ValueError(f"A tensor of shape {tuple(tensor.shape)} is not contiguous while {doing}. Copy it.")
            if (device := memory.device_of(tensor)) != self.device_type and not (or_host and device == "cpu"):
                raise ValueError(
                    f"{self!r} got a tensor on '{device}' while {doing}. Move it, or make the mesh on '{device}'."
                )

    def _terms(self, tensors: Sequence[T], op: ReduceOp, scale: float) -> Sequence[T]:
        for tensor in tensors if op == "sum" else ():
            if hasattr(tensor, MARK):  # it seldom has
                return [term_of(each, self.ranks, scale == 1.0) for each in tensors]
        return tensors

    def _cast(self, tensors: Sequence[T], dtypes: Sequence[str]) -> list[T]:
        return list(map(self._ops.cast, map(self._memory.contiguous, tensors), dtypes))  # with no history

    def _check_pieces(self, pieces: Sequence[int], wholes: Sequence[int], doing: str) -> None:
        """The arguments are element counts."""
        if len(pieces) != len(wholes) or any(whole > piece * self.size for piece, whole in zip(pieces, wholes)):
            raise ValueError(f"{self.size} pieces of {list(pieces)} elements do not fill {list(wholes)} while {doing}.")

    def _check_rows(self, shape: Shape, send_rows: Sequence[int], receive_rows: Sequence[int]) -> int:
        """Check the arguments of an all-to-all, and return the elements in a row."""
        if not (
            len(send_rows) == len(receive_rows) == self.size
            and min(*send_rows, *receive_rows) >= 0
            and shape
            and sum(send_rows) == shape[0]
            and send_rows[self.index] == receive_rows[self.index]
        ):
            raise ValueError(
                f"An all-to-all of shape {tuple(shape)} among {self.size} ranks cannot send {list(send_rows)} and "
                f"receive {list(receive_rows)}. Give one size per rank; those sent must add up to the tensor's, and "
                "a rank receives from itself what it sends to itself."
            )
        return math.prod(shape[1:])

    def _check_peers(self, indices: Sequence[int], *, may_be_self: bool = False) -> None:
        for index in indices:
            if not 0 <= index < self.size or (index == self.index and not may_be_self):
                raise ValueError(f"{index} is not the index of {'a' if may_be_self else 'another'} rank in {self!r}.")


class SoloGroup(GroupBase[T]):
    def __init__(
        self, world: World, name: str, device_type: str, memory: Memory[T], ops: Ops[T], device: Device[T]
    ) -> None:
        super().__init__(world, (world.rank,), name, device_type, memory, ops)
        self._device = device

    def all_gather(
        self, pieces: Sequence[T], shapes: Sequence[Shape], doing: str, dtypes: Sequence[str] = ()
    ) -> Callable[[], list[T]]:
        self._check_inputs(pieces, doing, or_host=bool(dtypes))
        arrival = self._converted(pieces, dtypes)
        return lambda: list(map(self._memory.alias, arrival(), shapes))

    def reduce_scatter(
        self,
        wholes: Sequence[T],
        shapes: Sequence[Shape],
        doing: str,
        op: ReduceOp = "sum",
        scale: float = 1.0,
        dtypes: Sequence[str] = (),
        result_dtypes: Sequence[str] = (),
    ) -> Callable[[], list[T]]:
        self._check_inputs(wholes, doing)
        # Only rounding makes the dtype in between matter.
        skips = result_dtypes and list(dtypes) in ([], list(map(self._memory.dtype_name, wholes)))
        arrival = self._converted(wholes, result_dtypes if skips else dtypes)

        def finish() -> list[T]:
            sums = self._cast(arrival(), result_dtypes) if result_dtypes else arrival()
            sums = sums if scale == 1.0 else [self._scaled(whole, scale) for whole in sums]
            return [whole if whole.shape == shape else self._fit(whole, shape) for whole, shape in zip(sums, shapes)]

        return finish

    def all_reduce(
        self, tensors: Sequence[T], doing: str, op: ReduceOp = "sum", scale: float = 1.0
    ) -> Callable[[], list[T]]:
        self._check_inputs(tensors, doing)
        return [tensor if scale == 1.0 else self._scaled(tensor, scale) for tensor in tensors].copy

    def broadcast(self, tensors: Sequence[T], source: int, doing: str) -> Callable[[], list[T]]:
        self._check_peers([source], may_be_self=True)
        return self.all_reduce(tensors, doing)

    def all_to_all(
        self, tensor: T, send_rows: Sequence[int], receive_rows: Sequence[int], doing: str
    ) -> Callable[[], list[T]]:
        self._check_rows(tensor.shape, send_rows, receive_rows)
        return self.all_reduce([tensor], doing)

    def exchange(
        self, sends: Sequence[tuple[int, T]], receives: Sequence[Incoming], doing: str
    ) -> Callable[[], list[T]]:
        self._check_peers([*(peer for peer, _ in sends), *(expected.source for expected in receives)])
        return list

    def barrier(self, doing: str) -> None:
        pass

    def note(self, doing: str) -> None:
        pass

    def _converted(self, tensors: Sequence[T], dtypes: Sequence[str]) -> Callable[[], list[T]]:
        memory, kind, results = self._memory, self.device_type, list(tensors)
        if not dtypes or kind == "cpu":
            return (self._cast(tensors, dtypes) or results).copy
        changed = [i for i, t in enumerate(tensors) if (memory.dtype_name(t), memory.device_of(t)) != (dtypes[i], kind)]
        if not changed:
            return results.copy
        for i in changed:
            results[i] = memory.empty(memory.shape_of(tensors[i]), dtypes[i], kind)
        copy = SideCopy(self._device, kind, "pack", [results[i] for i in changed], [tensors[i] for i in changed])
        return lambda: copy.join() and results

    def _scaled(self, tensor: T, scale: float) -> T:
        dtype = self._memory.dtype_name(tensor)
        wide = self._ops.cast(self._memory.alias(tensor), "float32" if dtype == "bfloat16" else dtype)
        return self._ops.cast(cast(T, wide * scale), dtype)

    def _fit(self, whole: T, shape: Shape) -> T:
        self._check_pieces([math.prod(shape)], [math.prod(whole.shape)], "reduce-scattering")
        piece = self._memory.zeros(shape, self._memory.dtype_name(whole), self.device_type)
        self._memory.write(piece, whole)
        return piece
