"""How ranks find each other. A rank here is a thread with a real connection, over loopback."""

import fcntl
import os
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import hyper_parallel as hp
from hyper_parallel.runtime.process_group import current_world
from hyper_parallel.transport.door import Keys
from hyper_parallel.transport.rendezvous import LOOPBACK, FileBoard, FixedBoard, Venue, meet
from hyper_parallel.transport.world import World


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def free_port():
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


def local(rank):
    return Venue(FileBoard("job"))


def at_port(port):
    board = FixedBoard([LOOPBACK], port, Keys("job", b"secret"), LOOPBACK)
    return lambda rank: Venue(None if rank else FileBoard("job"), board)


def barrier(world):
    world.monitor.barrier("meeting")


def outcomes(venue, places, timeout=20, body=barrier):
    """Join as each (rank, size), rank 0 last, and give each one's error or result."""

    def join(rank, size):
        time.sleep(0.2 * (rank == 0))
        world = World(rank, size, rank, meet(venue(rank), rank, size, timeout), None)
        try:
            return body(world)
        finally:
            world.close()

    with ThreadPoolExecutor(len(places)) as threads:
        futures = [threads.submit(join, *place) for place in places]
    return [future.exception() or future.result() for future in futures]


def test_ranks_meet_in_any_order_and_leave_no_file(tmp_path):
    for venue in local, at_port(free_port()):
        assert outcomes(venue, [(2, 3), (1, 3), (0, 3)]) == [None] * 3
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_what_a_killed_job_left_is_ignored():
    stale = FileBoard("job")
    stale.open().close()
    with pytest.raises(hp.CommunicationError, match="Another job is starting"):
        FileBoard("job").open()
    os.close(stale._file)  # as its death would
    assert outcomes(local, [(1, 2), (0, 2)]) == [None, None]


def test_a_rank_that_is_looking_at_the_board_is_no_other_job():
    board = FileBoard("job")
    with board._path.open("w") as looking, ThreadPoolExecutor(1) as thread:
        fcntl.flock(looking, fcntl.LOCK_SH)
        opening = thread.submit(board.open)
        time.sleep(0.1)
        fcntl.flock(looking, fcntl.LOCK_UN)
        opening.result().close()
    assert [address.port for address in FileBoard("job").read()] == [opening.result().port]
    board.clear()


@pytest.mark.parametrize(
    ("places", "words"),
    [
        ([(0, 3), (1, 3)], "rank 2 did not join in 1 s"),
        ([(1, 2)], "rank 1 could not reach rank 0"),
        ([(0, 2), (1, 3)], "rank 1 expects 3 ranks but rank 0 expects 2"),
        ([(0, 3), (1, 3), (1, 3)], "two processes claim to be rank 1"),
    ],
)
def test_a_job_that_cannot_form_says_why(places, words):
    errors = outcomes(local, places, timeout=1)
    assert all(isinstance(error, hp.CommunicationError) for error in errors)
    assert words in str(errors[0])


def test_a_busy_port_is_named():
    with socket.create_server((LOOPBACK, 0)) as busy:
        (error,) = outcomes(at_port(busy.getsockname()[1]), [(0, 2)])
    assert "HYPER_PARALLEL_PORT" in str(error)


def test_a_folder_that_others_can_read_is_refused(tmp_path):
    folder = tmp_path / f"hyper-parallel-{os.getuid()}"
    folder.mkdir()
    folder.chmod(0o755)
    with pytest.raises(hp.CommunicationError, match="not a private folder"):
        FileBoard("job")


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_rank_can_stop_the_job_with_its_own_words_and_leave_at_once(culprit):
    def body(world):
        return world.fail("bad shapes") if world.rank == culprit else world.monitor.fetch("never", "waiting")

    assert str(outcomes(local, [(0, 2), (1, 2)], body=body)[1 - culprit]) == "bad shapes"


def test_jobs_before_close_can_still_talk():
    def body(world):
        taken = []
        world.before_close(lambda: world.monitor.send([1 - world.rank], "gift", f"from {world.rank}"))
        world.before_close(lambda: taken.append(world.monitor.receive("gift", "swapping", [1 - world.rank])))
        return taken

    assert outcomes(local, [(0, 2), (1, 2)], body=body) == [["from 1"], ["from 0"]]


def test_a_timeout_blames_the_rank_that_the_others_wait_for_in_turn():
    def dawdle(world):
        while not world.monitor.failure:
            time.sleep(0.05)

    def body(world):
        if world.rank in (3, 5):  # rank 5 holds up nobody
            return dawdle(world)
        if world.rank == 4:
            return world.monitor.receive("never", "receiving", [3])
        return world.monitor.barrier("meeting", (2, 4) if world.rank == 2 else (0, 1, 2))

    error = outcomes(local, [(rank, 6) for rank in range(6)], timeout=1.5, body=body)[0]
    assert isinstance(error, hp.RankTimeoutError) and len(lines := str(error).splitlines()) == 3
    assert lines[0].endswith("waited 1.5 s for rank 3 while meeting.") and lines[1].startswith("  rank 3 is in ")


@pytest.mark.ranks(2, joined=False, backends=("torch",))
def test_a_forked_worker_does_not_hide_its_ranks_death(platform):
    if os.environ["RANK"] == "1":
        if child := os.fork():  # the child is the rank, so that this process can still report
            os.waitpid(child, 0)
            return
        hp.barrier()
        if not os.fork():
            time.sleep(10)
        os._exit(1)
    hp.barrier()
    start = time.monotonic()
    with pytest.raises(hp.CommunicationError, match="rank 1 failed or was killed"):
        current_world().monitor.fetch("never", "waiting")
    assert time.monotonic() - start < 8
