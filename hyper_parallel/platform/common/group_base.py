"""What all groups share: who is in them, checks on their arguments, and the count of their traffic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Generic

from hyper_parallel.errors import CommunicationError
from hyper_parallel.platform.api import Memory, Shape, T
from hyper_parallel.transport.world import World


class GroupBase(Generic[T]):
    queues_messages = False

    def __init__(self, world: World, ranks: tuple[int, ...], name: str, device_type: str, memory: Memory[T]) -> None:
        self.ranks, self.size, self.index = ranks, len(ranks), ranks.index(world.rank)
        self.name, self.device_type = name, device_type
        self._world, self._memory = world, memory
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

    def _check_inputs(self, tensors: Sequence[T], doing: str) -> None:
        if not self._open:
            raise CommunicationError(
                f"{self!r} belongs to a process group that was destroyed. Make the mesh, and what uses it, again."
            )
        memory = self._memory
        for tensor in tensors:
            # gloo would corrupt such a tensor without a word.
            if not memory.is_contiguous(tensor):
                raise ValueError(f"A tensor of shape {tuple(tensor.shape)} is not contiguous while {doing}. Copy it.")
            if memory.device_of(tensor) != self.device_type:
                raise ValueError(f"{self!r} got a tensor on '{memory.device_of(tensor)}' while {doing}. Move it.")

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
