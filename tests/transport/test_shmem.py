"""The shm transport's C library against its portable twin. Each test gives its ranks the library, or takes it away."""

import itertools
import os
import signal
import threading
import time
import warnings

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import native
from hyper_parallel.platform.common.shmem_group import ShmemGroup
from hyper_parallel.runtime.process_group import current_world
from hyper_parallel.transport import mailbox, shmem
from hyper_parallel.transport.arrays import DTYPES, HALF_DTYPES, reduce_into
from tests.transport.test_collectives import assert_bits, start_random_case
from tests.transport.test_shared_memory import sum_of_ones


def join(folder, is_native=True):
    native.FOLDER = folder
    os.environ.pop(native.SWITCH, None)
    hp.init_process_group("shm")
    group = hp.get_platform().comm.group(None, "cpu")
    assert isinstance(group, ShmemGroup) == is_native
    return group


def number(value):
    return [hp.get_platform().memory.from_numpy(np.array([value]), "cpu")]


@pytest.mark.parametrize("name", [name for name in DTYPES if not name.startswith("complex")])
def test_reductions_give_the_bits_of_numpy(components, monkeypatch, name):
    monkeypatch.setattr(native, "FOLDER", components)
    reduce, dtype, random = shmem.open_library()["reduce"], DTYPES[name], np.random.default_rng(0)
    if name in HALF_DTYPES:  # every value there is
        parts = [random.permutation(1 << 16).astype(np.uint16).view(dtype) for _ in range(3)]
    else:
        parts = [
            random.integers(2 if name == "bool" else 256, size=1031 * dtype.itemsize, dtype="u1") for _ in range(3)
        ]
        parts = [part.view(dtype) for part in parts]
    scales = (1.0, 1 / 3, 0.5, 1e-4) if "float" in name else (1.0,)
    for count, op, scale in itertools.product((2, 3), shmem.OPS, scales):
        expected, found = np.empty_like(parts[0]), parts[1].copy()  # it may write over a part
        reduce_into(expected, parts[:count], op, scale)
        pointers = np.array([shmem.address_of(part) for part in (parts[0], found, parts[2])]).tobytes()
        reduce(shmem.address_of(found), pointers, count, 0, found.nbytes, shmem._CODES[dtype], shmem.OPS[op], scale)
        with np.errstate(invalid="ignore"):
            # Which NaN comes out, and which zero is the larger, differs between numpy's own builds too.
            free = np.isnan(expected) & np.isnan(found) | ((expected == 0) & (found == 0) & (op != "sum"))
        assert found[~free].tobytes() == expected[~free].tobytes(), (count, op, scale)


@pytest.mark.ranks(3, joined=False)
def test_random_collectives_with_more_in_flight_than_there_are_slots(platform, components):
    join(components)
    groups = [platform.comm.group(ranks, "cpu") for ranks in ((0, 1, 2), (2, 0, 1))]
    order = np.random.default_rng(hp.get_rank())  # every rank waits in another order, and so has other slots free
    for first, cases in (0, 2), (2, 24), (26, 6):
        seeds = range(first, first + cases)
        started = [each for s in seeds for each in start_random_case(platform, groups[s % 2], s, (0, 1, 3, 17, 1000))]
        for index in order.permutation(len(started)):
            wait, expected = started[index]
            assert_bits(platform, wait(), expected)
    for seed in range(30, 34):  # large ones, which take only its reduction
        for wait, expected in start_random_case(platform, groups[0], seed):
            assert_bits(platform, wait(), expected)


@pytest.mark.ranks(2, joined=False)
def test_small_calls_need_no_block_and_a_sleeper_is_woken(platform, components):
    group = join(components)
    mailbox._NAP_MILLISECONDS = 10**6  # only a note can end its sleep
    for step in range(40):
        time.sleep(0.02 * (step % 10 == group.index))
        assert int(group.all_reduce(number(step + group.index), "comparing", "max")()[0]) == step + 1
        group.barrier("meeting")
    assert not current_world().transport().mailbox._outbox.blocks


@pytest.mark.ranks(2, joined=False, backends=("torch",))
def test_tensors_whose_memory_is_not_their_values(platform, components):
    import torch

    class Marked(torch.Tensor):
        pass

    group = join(components)
    for tensor in (torch.tensor([1j]).conj().imag, torch.tensor([-1.0]).as_subclass(Marked), torch.tensor([-1.0])):
        assert group.all_reduce([tensor], "summing")()[0].tolist() == [-2]
    with pytest.raises(ValueError, match="not contiguous"):
        group.all_reduce([torch.ones(2, 2).T], "summing")


@pytest.mark.ranks(3, joined=False, backends=("torch",))
@pytest.mark.parametrize("lack", ["missing", "broken"])
def test_all_go_without_it_if_one_rank_lacks_it(platform, components, tmp_path, lack):
    is_lacking = os.environ["RANK"] == {"missing": "0", "broken": "2"}[lack]
    if is_lacking and lack == "broken":
        (tmp_path / native.path_of("shmem").name).write_bytes(
            (components / native.path_of("multicore").name).read_bytes()
        )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        group = join(tmp_path if is_lacking else components, is_native=False)
    assert any("does not load" in str(warning.message) for warning in caught) == (is_lacking and lack == "broken")
    for seed in range(4):
        for wait, expected in start_random_case(platform, group, seed):
            assert_bits(platform, wait(), expected)


FAULTS = {
    "sizes": (hp.RankDivergenceError, "both summing, but with different sizes"),
    "large": (hp.RankDivergenceError, "both summing, but with different sizes"),
    "doing": (hp.RankDivergenceError, "rank 0 is summing but rank 1 is meeting"),
    "late": (hp.RankTimeoutError, "for rank 1 while summing"),
    "gone": (hp.CommunicationError, "rank 1"),
}


@pytest.mark.ranks(2, joined=False, backends=("torch",))
@pytest.mark.parametrize("fault", FAULTS)
def test_failures_are_named(platform, components, fault):
    group, (kind, text) = join(components), FAULTS[fault]
    if fault == "gone" and group.index == 1:
        return current_world().close(clean=False)
    if fault == "late":
        current_world().monitor.barrier("reporting the steps so far")
    if fault == "late" and group.index == 0:
        current_world()._meeting.coordinator._detector._timeout = 0.2  # only now, since joining may take longer
    with pytest.raises(kind, match=text):
        if group.index == 0:
            sum_of_ones(platform)
        elif fault == "doing":
            group.barrier("meeting")
        elif fault == "late":
            current_world().monitor.fetch("nothing", "idling")
        else:
            sum_of_ones(platform, 5 if fault == "sizes" else 1 << 20)


@pytest.mark.ranks(2, joined=False, backends=("torch",))
def test_a_wait_can_be_interrupted_and_one_after_the_end_is_an_error(platform, components):
    group = join(components)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if group.index == 0:
        with pytest.raises(KeyboardInterrupt):
            wait = group.all_reduce(number(1), "summing")
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            wait()
    current_world().monitor.publish(f"interrupted/{group.index}", "")
    current_world().monitor.fetch("interrupted/0", "idling")
    if group.index == 1:
        assert int(group.all_reduce(number(1), "summing")()[0]) == 2
    unfinished = group.all_reduce(number(1), "summing")
    hp.destroy_process_group()
    for call in (unfinished, lambda: group.all_reduce(number(1), "summing")):
        with pytest.raises(hp.CommunicationError, match="destroyed"):
            call()
