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
from hyper_parallel.transport.rendezvous import LOOPBACK, Address, FileBoard, FixedBoard, meet
from hyper_parallel.transport.world import World


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def free_port():
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


def outcomes(board, places, timeout=20, body=lambda world: world.monitor.barrier("meeting")):
    """Join as each (rank, size), rank 0 last, and give each one's error or result."""

    def join(rank, size):
        time.sleep(0.2 * (rank == 0))
        world = World(rank, size, rank, meet(board(), rank, size, timeout), None)
        try:
            return body(world)
        finally:
            world.close()

    with ThreadPoolExecutor(len(places)) as threads:
        futures = [threads.submit(join, *place) for place in places]
    return [future.exception() or future.result() for future in futures]


def test_ranks_meet_in_any_order_and_leave_no_file(tmp_path):
    port = free_port()
    for board in (lambda: FileBoard("job"), lambda: FixedBoard(LOOPBACK, port, "job")):
        assert outcomes(board, [(2, 3), (1, 3), (0, 3)]) == [None] * 3
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_what_a_killed_job_left_is_ignored():
    stale = FileBoard("job")
    stale.pin(Address(LOOPBACK, free_port(), "old"))
    with pytest.raises(hp.CommunicationError, match="Another job is starting"):
        FileBoard("job").pin(Address(LOOPBACK, 0, "new"))
    os.close(stale._file)  # as its death would
    assert outcomes(lambda: FileBoard("job"), [(1, 2), (0, 2)]) == [None, None]


def test_a_rank_that_is_looking_at_the_board_is_no_other_job():
    board, address = FileBoard("job"), Address(LOOPBACK, 1, "token")
    with board._path.open("w") as looking, ThreadPoolExecutor(1) as thread:
        fcntl.flock(looking, fcntl.LOCK_SH)
        pinning = thread.submit(board.pin, address)
        time.sleep(0.1)
        fcntl.flock(looking, fcntl.LOCK_UN)
        pinning.result()
    assert FileBoard("job").read() == address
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
    errors = outcomes(lambda: FileBoard("job"), places, timeout=1)
    assert all(isinstance(error, hp.CommunicationError) for error in errors)
    assert words in str(errors[0])


def test_a_busy_port_is_named():
    with socket.create_server((LOOPBACK, 0)) as busy:
        (error,) = outcomes(lambda: FixedBoard(LOOPBACK, busy.getsockname()[1], "job"), [(0, 2)])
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

    assert str(outcomes(lambda: FileBoard("job"), [(0, 2), (1, 2)], body=body)[1 - culprit]) == "bad shapes"


def test_jobs_before_close_can_still_talk():
    def body(world):
        taken = []
        world.before_close(lambda: world.monitor.publish(f"for {1 - world.rank}", f"from {world.rank}"))
        world.before_close(lambda: taken.append(world.monitor.take(f"for {world.rank}", "swapping")))
        return taken

    assert outcomes(lambda: FileBoard("job"), [(0, 2), (1, 2)], body=body) == [["from 1"], ["from 0"]]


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
