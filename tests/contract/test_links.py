"""How groups are made, what each kind of link promises, and the calls that move no data."""

import importlib
import time
from types import SimpleNamespace

import pytest

import hyper_parallel as hp
from hyper_parallel.errors import RankDivergenceError
from hyper_parallel.runtime.process_group import current_world
from hyper_parallel.transport.world import World

from .support import covers, on_every_link, on_one_rank, on_two_ranks


def new_comm(platform):
    return importlib.import_module(f"hyper_parallel.platform.{platform.name}").create().comm


@covers("comm.open")
@on_one_rank
def test_a_comm_starts_its_world_once_and_only_when_needed(platform):
    comm, started = new_comm(platform), []
    comm.open(lambda: started.append(World(0, 1, 0, None, None)) or started[0])
    assert not started
    assert comm.group(None, "cpu") is comm.group([0], "cpu")
    assert len(started) == 1


@covers("comm.attach")
@on_two_ranks
def test_an_attached_link_makes_the_groups(platform, device):
    comm = new_comm(platform)
    comm.attach(device, SimpleNamespace(group=lambda ranks, name: platform.comm.group(ranks, device, f"own {name}")))
    assert comm.group([1, 0], device, "pair") is platform.comm.group([1, 0], device, "own pair")


@covers("Group.queues_messages", "Group.share")
@on_every_link
def test_devices_queue_messages_and_only_shared_memory_shares(platform, device, size, link):
    group, on_host = platform.comm.group(None, device), device == "cpu" and link != "stand-in"
    assert group.queues_messages == (size > 1 and not on_host and not current_world().shares_devices)
    shared = group.share([(size,)], [(1,)], ["float32"], "sharing")
    assert (shared is not None) == (size > 1 and on_host and current_world().transport_name == "shm")


@covers("Group.barrier")
@on_every_link
def test_no_rank_leaves_a_barrier_before_the_last_has_come(platform, device, tmp_path):
    group = platform.comm.group(None, device)
    for late in range(group.size):
        if group.index == late:
            time.sleep(0.03)
            (tmp_path / str(late)).touch()
        group.barrier("waiting for a file")
        assert (tmp_path / str(late)).exists()


@covers("Group.note")
@pytest.mark.ranks(2, links=("default", "stand-in"), fresh=True)
def test_a_note_names_a_divergence(platform, device):
    group = platform.comm.group(None, device)
    with pytest.raises(RankDivergenceError, match=r"rank 0 is reading but rank 1 is writing\."):
        group.note(("reading", "writing")[group.index])
        group.barrier("meeting")
        hp.barrier()  # a device link checks its steps off the thread


@covers("Group.note")
@on_every_link
def test_a_note_moves_no_data(platform, device):
    group, before = platform.comm.group(None, device), current_world().bytes_sent.copy()
    assert group.note("taking a step") is None
    assert current_world().bytes_sent == before
