"""Shared tensors, the memory behind them, and what happens where there is none."""

import contextlib
import ctypes
import errno
import gc
import os
import resource
import sys
import time
import types
from pathlib import Path

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.runtime.process_group import current_world
from hyper_parallel.transport import mailbox, segments

MIB = 1 << 20


def mapped_bytes():
    lines = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:hyper" in line]
    return sum(int(end, 16) - int(start, 16) for start, end in (line.split("-") for line in lines))


def sum_of_ones(platform, count=4):
    tensor = platform.memory.from_numpy(np.ones(count, "float32"), "cpu")
    return platform.memory.to_numpy(platform.comm.group(None, "cpu").all_reduce([tensor], "summing")()[0])


@pytest.mark.ranks(2, 3)
def test_pieces_written_by_each_rank_make_up_the_wholes(platform, size):
    memory, group = platform.memory, platform.comm.group(range(size)[::-1], "cpu")
    rows, dtypes = -(-5 // size), ["float32", "bfloat16", "int64"]
    wholes, pieces = group.share([(5, 2), (), (0, 3)], [(rows, 2), (1,), (1, 3)], dtypes, "sharing")
    assert [memory.dtype_name(tensor) for tensor in wholes + pieces] == dtypes * 2
    assert not memory.to_numpy(wholes[0]).any()
    group.barrier("reading")
    for piece in pieces:
        memory.write(piece, memory.from_numpy(np.full(piece.shape, group.index + 1, "float32"), "cpu"))
    group.barrier("writing")
    assert memory.to_numpy(wholes[0]).tolist() == [[row // rows + 1] * 2 for row in range(5)]
    assert float(memory.to_numpy(wholes[1])) == 1
    assert tuple(wholes[2].shape) == (0, 3)


@pytest.mark.ranks(1, 2, links=("gloo",))
def test_nothing_is_shared_over_gloo_or_alone(platform):
    assert platform.comm.group(None, "cpu").share([(4,)], [(4,)], ["float32"], "sharing") is None


@pytest.mark.ranks(2, fresh=True)
def test_the_last_tensor_over_shared_pages_frees_them(platform):
    group, descriptors = platform.comm.group(None, "cpu"), len(os.listdir("/proc/self/fd"))
    for_good = mapped_bytes()  # the C library's slots
    wholes, pieces = group.share([(0,), (16 * MIB,)], [(0,), (8 * MIB,)], ["uint8"] * 2, "sharing")
    assert len(os.listdir("/proc/self/fd")) == descriptors
    platform.memory.host_array(pieces[1])[:] = 1
    group.barrier("writing")
    assert platform.memory.host_array(wholes[1]).all()
    del wholes
    assert mapped_bytes() - for_good >= 16 * MIB
    del pieces
    gc.collect()
    assert mapped_bytes() == for_good


@pytest.mark.ranks(2, fresh=True, backends=("torch",))
def test_blocks_are_reused_and_idle_ones_are_freed(platform):
    for_good = mapped_bytes()
    for _ in range(20):
        sum_of_ones(platform, MIB)
    assert 8 * MIB <= mapped_bytes() - for_good <= 16 * MIB
    mailbox._IDLE_SECONDS, deadline = 0.1, time.monotonic() + 20
    while mapped_bytes() > for_good and time.monotonic() < deadline:
        time.sleep(0.05)
    assert mapped_bytes() == for_good
    hp.barrier()
    assert (sum_of_ones(platform, MIB) == 2).all()


@pytest.mark.ranks(2, fresh=True)
def test_a_shortage_is_an_error_on_every_rank_and_the_job_goes_on(platform):
    group = platform.comm.group(None, "cpu")
    with pytest.raises(MemoryError, match="the host has less than that"):
        group.share([(2**50,)], [(2**49,)], ["uint8"], "sharing")
    resource.setrlimit(resource.RLIMIT_FSIZE, (8 * MIB, resource.RLIM_INFINITY))
    with pytest.raises(MemoryError, match=r"Cannot get 16\.0 MiB of shared memory"):
        group.share([(16 * MIB,)], [(8 * MIB,)], ["uint8"], "sharing")
    with pytest.raises(MemoryError, match="HYPER_PARALLEL_TRANSPORT=gloo"):
        sum_of_ones(platform, 4 * MIB)
    assert (sum_of_ones(platform) == 2).all()


@pytest.mark.ranks(3, joined=False)
@pytest.mark.parametrize("lacking", [0, 2])
def test_all_ranks_fall_back_to_gloo_aloud_if_one_has_no_shared_memory(platform, lacking):
    if hp.get_rank() == lacking:
        segments._libc = types.SimpleNamespace(memfd_create=lambda *_: ctypes.set_errno(errno.ENOSYS) * 0 - 1)
    with pytest.warns(match=f"rank {lacking}: .* use gloo") if hp.get_rank() == 0 else contextlib.nullcontext():
        assert (sum_of_ones(platform) == 3).all()
    assert current_world().transport_name == "gloo"
    hp.destroy_process_group()
    hp.init_process_group("shm")
    with pytest.raises(hp.CommunicationError, match=f"cannot work here: rank {lacking}: .*memfd_create"):
        sum_of_ones(platform)


@pytest.mark.ranks(2, joined=False)
def test_neither_python_nor_libc_needs_to_know_memfd_create(platform):
    vars(os).pop("memfd_create", None)
    if hp.get_rank():
        names = "syscall", "mmap", "munmap", "madvise"
        segments._libc = types.SimpleNamespace(**{name: getattr(segments._libc, name) for name in names})
    assert (sum_of_ones(platform) == 2).all() and current_world().transport_name == "shm"


@pytest.mark.ranks(2, joined=False)
def test_ranks_that_choose_different_transports_are_named(platform):
    hp.init_process_group(("shm", "gloo")[int(os.environ["RANK"])])
    with pytest.raises(hp.RankDivergenceError, match="opening the shm transport but rank 1 is opening the gloo"):
        sum_of_ones(platform)


@pytest.mark.ranks(2, joined=False, backends=("mindspore",))
def test_it_needs_no_torch_and_leaves_nothing_open(platform):
    for name in [name for name in sys.modules if name.split(".")[0] == "torch"]:
        sys.modules[name] = None
    before = sorted(os.listdir("/proc/self/fd"))
    assert (sum_of_ones(platform) == 2).all()
    hp.destroy_process_group()
    assert (sorted(os.listdir("/proc/self/fd")), mapped_bytes()) == (before, 0)


def hold_a_segment():
    sum_of_ones(hp.get_platform(), MIB)
    held = [path for path in Path("/proc/self/fd").iterdir() if path.exists() and "memfd:hyper" in os.readlink(path)]
    return {(path.stat().st_mode & 0o777, path.stat().st_nlink) for path in held}


def test_segments_are_private_and_have_no_name_that_could_outlive_a_kill(pool, backend):
    assert pool.shared(backend, 2).run(hold_a_segment) == [{(0o600, 0)}] * 2


@pytest.mark.ranks(8, fresh=True, backends=("torch",))
def test_eight_ranks_on_one_core_make_progress(platform):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    assert all((sum_of_ones(platform) == 8).all() for _ in range(300))
