"""Both host transports against numpy, on seeded random sizes and dtypes."""

import functools
import threading
import time

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.platform.api import Incoming
from hyper_parallel.runtime.process_group import current_world
from hyper_parallel.transport.arrays import DTYPES, HALF_DTYPES

LINKS = ("default", "gloo")
NAMES = ["float32", "float32", "float64", "bfloat16", "float16", "int64", "int8", "complex64"]


def values(seed, rank, count, dtype):
    return (np.random.default_rng([seed, rank]).standard_normal(count) * 9).astype("float32").astype(DTYPES[dtype])


def total(parts):
    wide = [part.astype("float32") for part in parts] if parts[0].dtype.name in HALF_DTYPES else parts
    return functools.reduce(np.add, wide).astype(parts[0].dtype)


def assert_bits(platform, tensors, expected):
    assert [tuple(t.shape) for t in tensors] == [array.shape for array in expected]
    assert [platform.memory.to_numpy(t).tobytes() for t in tensors] == [array.tobytes() for array in expected]


def start_random_case(platform, group, seed, sizes=(0, 1, 3, 16, 17, 1000, 70_001, 140_000)):
    """Start four collectives on the same random tensors, and return their waits with what they must give."""
    random, size, own = np.random.default_rng(seed), group.size, group.index
    pieces = random.choice(sizes, random.integers(0, 7)).tolist()
    counts = [max(0, piece * size - int(random.choice([0, 0, 1, piece + 1]))) for piece in pieces]
    dtypes = random.choice(NAMES, len(pieces)).tolist()
    data = [[values(seed + i, r, pieces[i] * size, dtypes[i]) for r in range(size)] for i in range(len(pieces))]
    wholes = [[array[:count] for array in arrays] for arrays, count in zip(data, counts)]
    sums = [total(arrays) for arrays in wholes]
    padded = [np.concatenate([s, np.zeros(p * size - s.size, s.dtype)]) for s, p in zip(sums, pieces)]
    own_pieces = [platform.memory.from_numpy(arrays[own][:p], "cpu") for arrays, p in zip(data, pieces)]
    own_wholes = [platform.memory.from_numpy(arrays[own], "cpu") for arrays in wholes]
    return [
        (
            group.all_gather(own_pieces, [(count,) for count in counts], "gathering"),
            [np.concatenate([a[:p] for a in arrays])[:count] for arrays, p, count in zip(data, pieces, counts)],
        ),
        (
            group.reduce_scatter(own_wholes, [(piece,) for piece in pieces], "scattering"),
            [array[own * p : (own + 1) * p] for array, p in zip(padded, pieces)],
        ),
        (group.all_reduce(own_wholes, "summing"), sums),
        (group.broadcast(own_wholes, seed % size, "spreading"), [arrays[seed % size] for arrays in wholes]),
    ]


@pytest.mark.ranks(2, 3, links=LINKS)
def test_random_collectives_give_the_bits_of_a_sum_in_rank_order(platform, size, link):
    groups = [platform.comm.group(ranks, "cpu") for ranks in (range(size), range(size)[::-1])]
    assert current_world().transport_name == {"default": "shm"}.get(link, link)
    order = np.random.default_rng(hp.get_rank())  # every rank waits in another order
    for seed in range(0, 24, 2):
        started = start_random_case(platform, groups[0], seed) + start_random_case(platform, groups[1], seed + 1)
        for number in order.permutation(len(started)):
            wait, expected = started[number]
            assert_bits(platform, wait(), expected)


@pytest.mark.ranks(3, backends=("torch",))
def test_a_gather_too_large_for_the_cache_has_wholes_that_end_anywhere(platform):
    group, sizes = platform.comm.group(None, "cpu"), [1_100_001, 5, 0, 7, 300_000, 70_000]
    wholes = [values(i, 0, 3 * size, "float32") for i, size in enumerate(sizes)]
    pieces = [platform.memory.from_numpy(np.split(whole, 3)[group.index], "cpu") for whole in wholes]
    expected = [whole[:count] for whole, count in zip(wholes, [2_400_000, 11, 0, 21, 300_001, 210_000])]
    assert_bits(platform, group.all_gather(pieces, [whole.shape for whole in expected], "gathering")(), expected)


@pytest.mark.ranks(2, links=LINKS)
def test_overflow_is_a_result_and_not_an_error(platform):
    huge = [platform.memory.from_numpy(np.full(3, np.finfo(name).max, name), "cpu") for name in ("float16", "float32")]
    with np.errstate(all="raise"):
        results = platform.comm.group(None, "cpu").all_reduce(huge, "summing")()
        assert np.geterr()["over"] == "raise"
    assert all(np.isinf(platform.memory.to_numpy(result)).all() for result in results)


@pytest.mark.ranks(3)
def test_a_wait_ends_while_the_other_ranks_are_blocked_elsewhere(platform):
    tensor = platform.memory.from_numpy(np.ones(3_000_000, "float32"), "cpu")
    wait = platform.comm.group(None, "cpu").all_reduce([tensor], "summing")
    result = wait() if hp.get_rank() == 0 else None
    hp.barrier()
    assert_bits(platform, result or wait(), [np.full(3_000_000, 3, "float32")])


@pytest.mark.ranks(2, backends=("torch",))
def test_more_messages_than_a_pipe_holds_reach_a_rank_that_is_blocked_elsewhere(platform):
    group, count = platform.comm.group(None, "cpu"), 10_000
    if group.index == 0:
        group.exchange([(1, platform.memory.zeros((0,), "int64", "cpu"))] * count, [], "sending")()
        group.exchange([(1, platform.memory.from_numpy(np.array([i]), "cpu")) for i in range(1100)], [], "sending")()
    hp.barrier()
    if group.index == 1:
        assert len(group.exchange([], [Incoming(0, (0,), "int64")] * count, "receiving")()) == count
        numbers = group.exchange([], [Incoming(0, (1,), "int64")] * 1100, "receiving")()
        assert [int(number) for number in numbers] == list(range(1100))


@pytest.mark.ranks(2, backends=("torch",))
def test_two_threads_can_drive_a_group_each(platform):
    groups, sums = [platform.comm.group(ranks, "cpu") for ranks in ((0, 1), (1, 0))], ([], [])

    def drive(number):
        for step in range(50):
            tensor = platform.memory.from_numpy(np.array([step + number]), "cpu")
            sums[number].append(int(groups[number].all_reduce([tensor], "summing")()[0]))

    thread = threading.Thread(target=drive, args=(1,))
    thread.start()
    drive(0)
    thread.join()
    assert sums == (list(range(0, 100, 2)), list(range(2, 102, 2)))


@pytest.mark.ranks(2, fresh=True)
def test_a_message_of_another_size_is_named(platform):
    group = platform.comm.group(None, "cpu")
    with pytest.raises(hp.RankDivergenceError, match="rank 0 sent 12 bytes where rank 1 expects 16"):
        if group.index == 0:
            group.exchange([(1, platform.memory.zeros((3,), "float32", "cpu"))], [], "sending")()
        else:
            group.exchange([], [Incoming(0, (4,), "float32")], "receiving")()
        group.barrier("waiting")


@pytest.mark.ranks(2, fresh=True, backends=("torch",))
def test_a_message_from_a_rank_that_has_finished_is_not_awaited(platform):
    group, start = platform.comm.group(None, "cpu"), time.monotonic()
    if group.index == 1:
        hp.destroy_process_group()
        return
    with pytest.raises(hp.CommunicationError, match="lost contact with rank 1 while receiving: it has left"):
        group.exchange([], [Incoming(1, (4,), "float32")], "receiving")()
    assert time.monotonic() - start < 30
