"""Collectives as direct messages between all ranks of a group.

On gloo this is about four times as fast as its own all-gather and reduce-scatter, which make temporaries.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from hyper_parallel.transport.api import Message, Transport, Wait
from hyper_parallel.transport.arrays import Array, ReduceOp, reduce_into
from hyper_parallel.transport.pool import POOL

_OWN_MESSAGE_BYTES = 1 << 18  # from this size, a message of its own costs less than being copied into a shared one


class DirectChannel:
    def __init__(self, transport: Transport, ranks: tuple[int, ...], rank: int) -> None:
        self._exchange = transport.exchange
        self._index = ranks.index(rank)
        self._size = len(ranks)
        self._peers = [(index, peer) for index, peer in enumerate(ranks) if peer != rank]

    def all_gather(self, pieces: Sequence[Array], wholes: Sequence[Array], tag: int) -> Wait:
        sends, receives, to_unpack = [], [], []
        for number, members in enumerate(_bundles(pieces)):
            own = [pieces[i] for i in members]
            outgoing = _joined(own)
            for index, peer in self._peers:
                slots = [_slot(wholes[i], pieces[i].size, index) for i in members]
                incoming = slots[0]
                if len(slots) > 1 or incoming.size != outgoing.size:
                    incoming = _scratch(outgoing.size, outgoing.dtype)
                    to_unpack.append((incoming, own, slots))
                sends.append(Message(peer, outgoing, tag + number))
                receives.append(Message(peer, incoming, tag + number))
        arrival = self._exchange(sends, receives)
        for piece, whole in zip(pieces, wholes):
            slot = _slot(whole, piece.size, self._index)
            slot[:] = piece[: slot.size]

        def wait() -> None:
            arrival()
            for incoming, own, slots in to_unpack:
                _unpack(incoming, own, slots)

        return wait

    def reduce_scatter(
        self, wholes: Sequence[Array], pieces: Sequence[Array], op: ReduceOp, scale: float, tag: int
    ) -> Wait:
        sends, receives, to_reduce = [], [], []
        for number, members in enumerate(_bundles(pieces)):
            parts = [
                _joined([part for i in members for part in _padded_slot(wholes[i], pieces[i].size, index)])
                for index in range(self._size)
            ]
            for index, peer in self._peers:
                sends.append(Message(peer, parts[index], tag + number))
                parts[index] = _scratch(parts[index].size, parts[index].dtype)
                receives.append(Message(peer, parts[index], tag + number))
            to_reduce.append((parts, [pieces[i] for i in members]))
        return _then_reduce(self._exchange(sends, receives), to_reduce, op, scale)

    def all_reduce(
        self, inputs: Sequence[Array], outputs: Sequence[Array], op: ReduceOp, scale: float, tag: int
    ) -> Wait:
        if self._size > 2 and sum(array.nbytes for array in inputs) > _OWN_MESSAGE_BYTES:
            return self._all_reduce_in_two_rounds(inputs, outputs, op, scale, tag)
        sends, receives, to_reduce = [], [], []
        for number, members in enumerate(_bundles(inputs)):
            own = _joined([inputs[i] for i in members])
            parts = [own] * self._size
            for index, peer in self._peers:
                parts[index] = _scratch(own.size, own.dtype)
                sends.append(Message(peer, own, tag + number))
                receives.append(Message(peer, parts[index], tag + number))
            to_reduce.append((parts, [outputs[i] for i in members]))
        return _then_reduce(self._exchange(sends, receives), to_reduce, op, scale)

    def barrier(self, tag: int) -> Wait:
        return self.all_gather([np.zeros(1, np.uint8)], [np.empty(self._size, np.uint8)], tag)

    def _all_reduce_in_two_rounds(
        self, inputs: Sequence[Array], outputs: Sequence[Array], op: ReduceOp, scale: float, tag: int
    ) -> Wait:
        pieces = [_scratch(-(-array.size // self._size), array.dtype) for array in inputs]
        # The first round ends here: started in `wait`, the second would tie every rank to one order of waits.
        self.reduce_scatter(inputs, pieces, op, scale, tag)()
        return self.all_gather(pieces, outputs, tag + len(inputs))


def _then_reduce(arrival: Wait, jobs: list[tuple[list[Array], list[Array]]], op: ReduceOp, scale: float) -> Wait:
    def wait() -> None:
        arrival()
        for parts, outputs in jobs:
            if len(outputs) == 1:
                reduce_into(outputs[0], parts, op, scale)
            else:
                total = _scratch(parts[0].size, parts[0].dtype)
                reduce_into(total, parts, op, scale)
                _unpack(total, outputs, outputs)

    return wait


def _bundles(arrays: Sequence[Array]) -> list[list[int]]:
    """Which arrays travel together: the small ones of each dtype, and each large one alone."""
    bundles: dict[object, list[int]] = {}
    for i, array in enumerate(arrays):
        if array.size:
            bundles.setdefault(array.dtype.num if array.nbytes < _OWN_MESSAGE_BYTES else -1 - i, []).append(i)
    return list(bundles.values())


def _slot(whole: Array, size: int, index: int) -> Array:
    return whole[index * size : (index + 1) * size]


def _padded_slot(whole: Array, size: int, index: int) -> tuple[Array, ...]:
    slot = _slot(whole, size, index)
    return (slot,) if slot.size == size else (slot, np.zeros(size - slot.size, whole.dtype))


def _scratch(count: int, dtype: np.dtype[Any]) -> Array:
    return POOL.take(count * dtype.itemsize).view(dtype)


def _joined(arrays: Sequence[Array]) -> Array:
    if len(arrays) == 1:
        return arrays[0]
    return np.concatenate(arrays, out=_scratch(sum([array.size for array in arrays]), arrays[0].dtype))


def _unpack(joined: Array, pieces: Sequence[Array], slots: Sequence[Array]) -> None:
    start = 0
    for piece, slot in zip(pieces, slots):
        slot[:] = joined[start : start + slot.size]
        start += piece.size
