"""The collectives of a group, against numpy."""

import math
from unittest import mock

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.platform.api import Incoming
from hyper_parallel.platform.common import device_group
from hyper_parallel.transport.arrays import DTYPES

from .support import LINKS, assert_equal, covers, on_every_link, require, verifies

REDUCE = {"sum": np.sum, "max": np.max, "min": np.min}
SHAPES = [(), (0,), (1,), (5,), (2, 3), (3, 0), (4, 1, 2), (33,)]


def value(rank, number, shape, dtype):
    """Small whole numbers, which every dtype holds and adds exactly."""
    values = np.random.default_rng([rank, number]).integers(0, 2 if dtype == "bool" else 30, shape)
    return np.asarray(values * (1 + 2j) if dtype.startswith("complex") else values).astype(DTYPES[dtype])


def draws(device, count=12, without=()):
    """Seeded calls: an order of the ranks, and the shapes and dtypes of some tensors. The first holds every dtype."""
    rng = np.random.default_rng(0)
    lacking = ("float64", "complex64", "complex128") if device == "npu" else ()  # HCCL cannot reduce them
    dtypes = [dtype for dtype in DTYPES if dtype not in (*without, *lacking)]
    for number in range(count):
        chosen = list(rng.choice(dtypes[: 4 if number % 2 else None], rng.integers(1, 4))) if number else dtypes
        ranks = rng.permutation(hp.get_world_size()).tolist() if number > 1 else None
        yield ranks, [(SHAPES[rng.integers(len(SHAPES))], str(dtype)) for dtype in chosen]


def own_tensors(platform, device, specs):
    return [platform.memory.from_numpy(value(hp.get_rank(), i, *spec), device) for i, spec in enumerate(specs)]


def check(platform, wait, expected, inputs=(), specs=()):
    results = wait()
    assert len(results) == len(expected)
    for result, array in zip(results, expected):
        assert platform.memory.is_contiguous(result)
        assert platform.memory.dtype_name(result) == array.dtype.name
        assert_equal(platform, result, array, "layout.rank-order")
    for number, (tensor, spec) in enumerate(zip(inputs, specs)):
        assert_equal(platform, tensor, value(hp.get_rank(), number, *spec), "layout.no-alias")


@covers("comm.group", "Group.ranks", "Group.size", "Group.index", "Group.device_type", "Group.all_gather")
@verifies("layout.rank-order")
@on_every_link
def test_all_gather_joins_pieces_in_order_and_drops_the_excess(platform, device):
    for ranks, specs in draws(device):
        group, pieces = platform.comm.group(ranks, device), own_tensors(platform, device, specs)
        require(group.ranks == tuple(ranks or range(group.size)), "layout.rank-order", f"{ranks} made {group}")
        assert (group.ranks[group.index], group.device_type) == (hp.get_rank(), device)
        wholes = [np.concatenate([value(r, i, *spec).ravel() for r in group.ranks]) for i, spec in enumerate(specs)]
        wholes = [whole[: max(0, whole.size - i % 3)] for i, whole in enumerate(wholes)]
        check(platform, group.all_gather(pieces, [w.shape for w in wholes], "gathering"), wholes, pieces, specs)


def reduced(group, number, spec, op):
    return np.asarray(REDUCE[op]([value(rank, number, *spec) for rank in group.ranks], axis=0)).astype(DTYPES[spec[1]])


@covers("Group.all_reduce", "Group.reduce_scatter")
@verifies("layout.rank-order", "layout.no-alias")
@on_every_link
def test_reductions_take_ragged_wholes_of_any_dtype(platform, device):
    for op in REDUCE:
        for ranks, specs in draws(device, 8, without=() if op == "sum" else ("complex64", "complex128")):
            group, tensors = platform.comm.group(ranks, device), own_tensors(platform, device, specs)
            totals = [reduced(group, number, spec, op) for number, spec in enumerate(specs)]
            check(platform, group.all_reduce(tensors, "reducing", op), totals, tensors, specs)
            pieces = []
            for number, total in enumerate(totals):
                padded = np.zeros((group.size, math.ceil(total.size / group.size) + number % 2), total.dtype)
                padded.ravel()[: total.size] = total.ravel()
                pieces.append(padded[group.index])
            wait = group.reduce_scatter(tensors, [piece.shape for piece in pieces], "scattering", op)
            check(platform, wait, pieces, tensors, specs)


@covers("Group.all_reduce", "Group.reduce_scatter")
@on_every_link
def test_16_bit_sums_do_not_overflow_before_they_are_scaled(platform, device):
    group = platform.comm.group(None, device)
    large = np.full(group.size, 49152, np.float16)  # two of them overflow
    # 256 + 1 rounds to 256, unless the host adds them in float32.
    step = 2 if group.queues_messages else 1
    small = np.full(group.size, step if group.index else 256, DTYPES["bfloat16"])
    tensors = [platform.memory.from_numpy(array, device) for array in (large, small)]
    expected = [large / 4 * group.size, np.full(group.size, (256 + step * (group.size - 1)) / 4).astype(small.dtype)]
    check(platform, group.all_reduce(tensors, "averaging", scale=0.25), expected)
    check(platform, group.reduce_scatter(tensors, [(1,), (1,)], "averaging", scale=0.25), [e[:1] for e in expected])
    assert_equal(platform, tensors[0], large, "layout.no-alias")


@covers("Group.all_gather", "Group.reduce_scatter")
@verifies("layout.no-alias", "layout.rank-order")
@on_every_link
@mock.patch.multiple(device_group, LARGE=600, LARGE_COALESCED=600)
def test_tensors_are_cast_on_their_way_whether_they_travel_alone_or_together(platform, device):
    rng, memory, floats = np.random.default_rng(1), platform.memory, ["float32", "float16", "bfloat16"]
    for number in range(10):
        group = platform.comm.group(rng.permutation(hp.get_world_size()).tolist() if number % 3 == 2 else None, device)
        counts = rng.choice([0, 1, 7, 300, 301, 1200, 1203], rng.integers(1, 5)).tolist()
        specs = [((count,), floats[rng.integers(1 + number % 3)]) for count in counts]
        dtypes, kept = ([floats[rng.integers(3)] if number % 2 else dtype for _ in specs] for dtype in floats[1::-1])
        pieces = own_tensors(platform, "cpu" if number % 4 else device, specs)
        wholes = [
            np.concatenate([value(r, i, spec[0], dtypes[i]) for r in group.ranks]) for i, spec in enumerate(specs)
        ]
        check(platform, group.all_gather(pieces, [w.shape for w in wholes], "gathering", dtypes), wholes, pieces, specs)

        tensors, expected = [memory.copy(piece, device) for piece in pieces], []
        for i, count in enumerate(counts):
            padded = np.zeros((group.size, math.ceil(count / group.size)), np.float32)
            padded.ravel()[:count] = reduced(group, i, ((count,), "float32"), "sum") / 2
            expected.append(padded[group.index].astype(DTYPES[kept[i]]))
        wait = group.reduce_scatter(tensors, [e.shape for e in expected], "scattering", "sum", 0.5, dtypes, kept)
        check(platform, wait, expected, tensors, specs)


@on_every_link
def test_nan_on_one_rank_reaches_all(platform, device):
    group = platform.comm.group(None, device)
    for op in REDUCE:
        for dtype in ("float32", "bfloat16"):
            arrays = np.array([[1, np.inf, -np.inf, rank] for rank in range(group.size)], np.float32)
            arrays[-1, 0] = np.nan
            tensor = platform.memory.from_numpy(arrays[group.index].astype(DTYPES[dtype]), device)
            (result,) = group.all_reduce([tensor], "reducing", op)()
            np.testing.assert_array_equal(platform.memory.to_numpy(result).astype(np.float32), REDUCE[op](arrays, 0))


@covers("Group.broadcast")
@verifies("layout.rank-order")
@on_every_link
def test_broadcast_comes_from_an_index(platform, device):
    for number, (ranks, specs) in enumerate(draws(device)):
        group, tensors = platform.comm.group(ranks, device), own_tensors(platform, device, specs)
        source = number % group.size
        expected = [value(group.ranks[source], i, *spec) for i, spec in enumerate(specs)]
        check(platform, group.broadcast(tensors, source, "broadcasting"), expected, tensors, specs)


@covers("Group.all_to_all")
@verifies("layout.rank-order")
@on_every_link
def test_all_to_all_takes_uneven_and_empty_runs(platform, device):
    for number, (ranks, ((row, dtype), *_)) in enumerate(draws(device)):
        group = platform.comm.group(ranks, device)
        counts = np.random.default_rng(number).integers(0, 3, (group.size, group.size))
        if number % 4 == 3:
            counts[0], counts[:, -1] = 0, 0  # one rank sends nothing, and one receives nothing
        runs = [[value(i, j, (count, *row), dtype) for j, count in enumerate(sent)] for i, sent in enumerate(counts)]
        tensor = platform.memory.from_numpy(np.concatenate(runs[group.index]), device)
        wait = group.all_to_all(tensor, counts[group.index].tolist(), counts[:, group.index].tolist(), "dealing")
        check(platform, wait, [np.concatenate([sent[group.index] for sent in runs])])


@covers("Group.exchange")
@verifies("layout.rank-order")
@on_every_link
def test_messages_match_in_order_however_they_are_batched(platform, device):
    for ranks, specs in draws(device):
        group, tensors = platform.comm.group(ranks, device), own_tensors(platform, device, specs)
        group.note("about to pass messages")
        others = [index for index in range(group.size) if index != group.index]
        sends = [(peer, tensor) for peer in others for tensor in tensors]
        expected = [value(group.ranks[peer], i, *spec) for peer in others for i, spec in enumerate(specs)]
        wait = group.exchange(sends, [Incoming(peer, *spec) for peer in others for spec in specs], "swapping")
        check(platform, wait, expected, tensors, specs)
        if group.index == 1:
            for number, spec in enumerate(specs):
                wait = group.exchange([], [Incoming(0, *spec)], "receiving")
                check(platform, wait, [value(group.ranks[0], number, *spec)])
        elif group.index == 0 and group.size > 1:
            check(platform, group.exchange([(1, tensor) for tensor in tensors], [], "sending"), [])
        group.barrier("between draws")


@pytest.mark.ranks(2, links=LINKS)
def test_a_send_passes_a_waiting_receive_unless_messages_queue(platform, device):
    if hp.get_rank() > 1:
        return
    group = platform.comm.group([0, 1], device)
    peer, own = 1 - group.index, platform.memory.from_numpy(np.array([group.index]), device)
    if group.queues_messages and group.index:
        sent = group.exchange([(peer, own)], [], "sending")
        received = group.exchange([], [Incoming(peer, (1,), "int64")], "receiving")
    else:
        received = group.exchange([], [Incoming(peer, (1,), "int64")], "receiving")
        sent = group.exchange([(peer, own)], [], "sending")
    check(platform, received, [np.array([peer])])
    check(platform, sent, [])


@pytest.mark.ranks(3, links=LINKS)
def test_only_its_members_make_and_use_a_group(platform, device):
    for ranks in ([1, 0], [0, 2], [2, 1]):
        if hp.get_rank() in ranks:
            piece = platform.memory.from_numpy(np.array([hp.get_rank()]), device)
            check(
                platform, platform.comm.group(ranks, device).all_gather([piece], [(2,)], "pairing"), [np.array(ranks)]
            )


@verifies("layout.stream-safe")
@on_every_link
def test_calls_in_flight_keep_their_buffers_and_end_in_any_order(platform, device):
    group, memory, count = platform.comm.group(None, device), platform.memory, 20_000

    def fresh(number):  # dropped at once, and still being computed where ops are asynchronous
        return memory.from_numpy(np.full(count, number + 10 * group.index, np.float32), device) * 2.0

    waits = [group.all_gather([fresh(number)], [(group.size, count)], "gathering") for number in range(4)]
    waits += [group.all_reduce([fresh(number)], "reducing") for number in range(4)]
    results = [wait()[0] for wait in reversed(waits)][::-1]
    group.all_gather([fresh(99)], [(group.size, count)], "reusing whatever is free")()
    for number in range(4):
        rows = np.repeat(2.0 * (number + 10 * np.arange(group.size)), count).reshape(group.size, count)
        assert_equal(platform, results[number], rows, "layout.stream-safe")
        assert_equal(platform, results[4 + number], rows.sum(0), "layout.stream-safe")


@covers("Group.broadcast", "Group.all_to_all", "Group.exchange")
@on_every_link
def test_bad_arguments_are_refused_before_anything_is_sent(platform, device):
    group, tensor = platform.comm.group(None, device), platform.memory.zeros((2, 3), "float32", device)
    with pytest.raises(ValueError, match="not contiguous"):
        group.all_reduce([platform.ops.transpose(tensor, 0, 1)], "reducing")
    with pytest.raises(ValueError, match="not the index"):
        group.broadcast([tensor], group.size, "broadcasting")
    with pytest.raises(ValueError, match="cannot send"):
        group.all_to_all(tensor, [5] * group.size, [5] * group.size, "dealing")
    with pytest.raises(ValueError, match="not the index"):
        group.exchange([(group.index, tensor)], [], "sending")
    with pytest.raises(ValueError, match="distinct ranks"):
        platform.comm.group([0, 0, 1, 2], device)
    check(platform, group.all_reduce([tensor], "reducing"), [np.zeros((2, 3), np.float32)])


@covers("Group.share")
@verifies("layout.write-through")
@on_every_link
def test_shared_wholes_show_every_ranks_piece_or_no_rank_has_them(platform, device):
    group, memory = platform.comm.group(None, device), platform.memory
    shared = group.share([(2 * group.size - 1, 3)], [(2, 3)], ["float32"], "sharing")
    agreed = group.all_reduce([memory.from_numpy(np.array([shared is None], np.float32), device)], "comparing")()
    assert memory.to_numpy(agreed[0]).tolist() == [group.size if shared is None else 0]
    if shared is not None:
        (whole,), (piece,) = shared
        memory.write(piece, memory.from_numpy(np.full((2, 3), group.index + 1, np.float32), device))
        group.barrier("having written")
        expected = np.repeat(np.arange(group.size) + 1, 6).reshape(-1, 3)[:-1]
        assert_equal(platform, whole, expected, "layout.write-through")
