"""One-sided tensors and signals on real ranks."""

import os
import socket

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import symmetric_memory
from hyper_parallel.transport.arrays import DTYPES


def tensor(platform, values, dtype="float32"):
    return platform.memory.from_numpy(np.array(values).astype(DTYPES[dtype]), "cpu")


def listed(platform, value):
    return platform.memory.to_numpy(value).tolist()


@pytest.mark.ranks(1, 2, 3, links=("default", "gloo"))
def test_put_and_get_reach_every_rank(platform, size):
    buffer, rank = symmetric_memory.zeros((size, 2)), hp.get_rank()
    local = buffer.local
    for peer in range(size):
        buffer.put(peer, tensor(platform, [rank, peer]), offset=2 * rank)
    buffer.barrier()
    assert listed(platform, local * 2) == [[2 * source, 2 * rank] for source in range(size)]
    last = size - 1
    copy = buffer.get(last)
    assert listed(platform, buffer.get(last, offset=2 * last)) == [last, last]
    assert listed(platform, buffer.get(last, offset=1, count=1)) == [last]
    assert listed(platform, buffer.get(last, count=0)) == []
    buffer.barrier()
    local[0, :] = 7.0  # the framework's own write
    buffer.barrier()
    assert listed(platform, buffer.peer(last))[0] == [7, 7]
    assert listed(platform, copy)[0] == [0, last]


@pytest.mark.ranks(2)
def test_every_dtype_and_odd_shapes(platform):
    other = 1 - hp.get_rank()
    for dtype in DTYPES:
        for shape in ((), (0, 2), (3,)):
            buffer = symmetric_memory.zeros(shape, dtype)
            buffer.put(other, tensor(platform, np.ones(shape), dtype))
            buffer.barrier()
            assert platform.memory.dtype_name(buffer.local) == dtype
            np.testing.assert_array_equal(platform.memory.to_numpy(buffer.get(other)), np.ones(shape, DTYPES[dtype]))


@pytest.mark.ranks(1)
def test_put_takes_views_even_of_its_own_target(platform):
    buffer = symmetric_memory.zeros(4)
    buffer.put(0, tensor(platform, [[1, 2], [3, 4]]).swapaxes(0, 1))
    buffer.put(0, buffer.local[:3], offset=1)
    assert listed(platform, buffer.local) == [1, 1, 3, 2]


@pytest.mark.ranks(1, 2, 3)
def test_data_is_there_when_its_signal_is(platform, size):
    buffer, signals, rank = symmetric_memory.zeros(50_000), symmetric_memory.signals(2), hp.get_rank()
    left, right = (rank - 1) % size, (rank + 1) % size
    for step in range(1, 30):
        buffer.put_with_signal(right, tensor(platform, np.full(50_000, 10 * step + rank)), signals, step)
        assert signals.wait(step, comparison="==") == step
        assert (platform.memory.to_numpy(buffer.local) == 10 * step + left).all()
        signals.add(left, index=1)
        signals.wait(step, index=1)


@pytest.mark.ranks(3)
def test_no_addition_is_lost_while_the_owner_is_blocked_elsewhere(platform):
    signals = symmetric_memory.signals()
    for _ in range(5000):
        signals.add(0, 2)
    hp.barrier()
    assert signals.read() == (30_000 if hp.get_rank() == 0 else 0)


@pytest.mark.ranks(4, fresh=True, backends=("torch",), links=("default", "gloo"))
def test_ranks_are_positions_in_a_sub_mesh(platform):
    mesh = hp.init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))["outer"]
    buffer, signals = symmetric_memory.zeros(1, "int64", mesh=mesh), symmetric_memory.signals(mesh=mesh)
    buffer.put_with_signal(1 - buffer.rank, tensor(platform, [hp.get_rank()], "int64"), signals, op="add")
    signals.wait()
    assert listed(platform, buffer.local) == [(hp.get_rank() + 2) % 4]
    with pytest.raises(ValueError, match="same mesh"):
        buffer.put_with_signal(0, buffer.local, symmetric_memory.signals())


@pytest.mark.ranks(1, 2)
def test_bad_arguments_write_nothing(platform, size):
    buffer, signals, ones = symmetric_memory.zeros(4), symmetric_memory.signals(2), tensor(platform, [1, 1])
    for error, words, call in [
        (ValueError, "rank .* not -1", lambda: buffer.put(-1, ones)),
        (ValueError, f"rank .* not {size}", lambda: buffer.get(size)),
        (ValueError, "2 elements from offset 3 do not fit", lambda: buffer.put(0, ones, offset=3)),
        (ValueError, "offset must be from 0 to 4", lambda: buffer.get(0, offset=-1)),
        (TypeError, "Cannot put int64", lambda: buffer.put(0, tensor(platform, [1], "int64"))),
        (TypeError, "not list", lambda: buffer.put(0, [1.0])),
        (ValueError, "index must be from 0 to 1", lambda: buffer.put_with_signal(0, ones, signals, index=2)),
        (ValueError, "Unknown signal op", lambda: buffer.put_with_signal(0, ones, signals, op="mul")),
        (ValueError, "value must be from", lambda: signals.set(0, 2**63)),
        (TypeError, "whole number", lambda: signals.add(0, 0.5)),
        (ValueError, "Unknown comparison", lambda: signals.wait(comparison="=")),
        (ValueError, "size must be from 0", lambda: symmetric_memory.zeros((-1,))),
        (TypeError, "not a supported dtype", lambda: symmetric_memory.zeros(1, "float")),
        (TypeError, "DeviceMesh", lambda: symmetric_memory.zeros(1, mesh=[0])),
    ]:
        with pytest.raises(error, match=words):
            call()
    buffer.barrier()
    assert (listed(platform, buffer.local), signals.read()) == ([0] * 4, 0)


@pytest.mark.ranks(1)
def test_a_lone_rank_does_not_wait_for_ever(platform):
    with pytest.raises(RuntimeError, match="no other rank to make it >= 1"):
        symmetric_memory.signals().wait()


@pytest.mark.ranks(2, fresh=True)
def test_unequal_shapes_are_named(platform):
    with pytest.raises(hp.RankDivergenceError, match="both allocating symmetric memory, but with different sizes"):
        symmetric_memory.zeros(4 + hp.get_rank())


@pytest.mark.ranks(2, joined=False, backends=("torch",))
def test_a_signal_that_never_comes_is_named(platform):
    hp.init_process_group(timeout=2)
    with pytest.raises(hp.RankTimeoutError, match="while waiting for signal 0 to be >= 3"):
        symmetric_memory.signals().wait(3)


@pytest.mark.ranks(3, joined=False, backends=("torch",))
def test_it_works_within_each_host_of_a_larger_job(platform):
    socket.gethostname = lambda: f"host{int(os.environ['RANK']) // 2}"
    with pytest.raises(hp.CommunicationError, match="ranks 0 and 2 are on different hosts"):
        symmetric_memory.zeros(1)
    platform.comm.attach("cpu")
    if hp.get_rank() < 2:
        signals = symmetric_memory.signals(mesh=hp.DeviceMesh("cpu", [0, 1]))
        signals.set(1 - signals.rank, 5)
        assert signals.wait() == 5
    hp.barrier()


@pytest.mark.ranks(2, joined=False)
def test_after_the_job_tensors_stay_and_signals_refuse(platform):
    buffer, signals = symmetric_memory.zeros(2), symmetric_memory.signals()
    hp.destroy_process_group()
    assert listed(platform, buffer.peer(0)) == [0, 0]
    with pytest.raises(hp.CommunicationError, match="was destroyed"):
        signals.add(0)
