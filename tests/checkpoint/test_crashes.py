"""Whatever ends a save, the last good checkpoint loads."""

import contextlib
import itertools
import os
import random
import resource
import signal
import subprocess
import sys
import time
import warnings
from unittest import mock

import pytest

import hyper_parallel as hp
from tests.checkpoint.support import assert_holds, build
from tests.harness.pool import clean_environment

LARGE = {f"layer{i}.weight": ((256, 256), "float32") for i in range(4)}


def save_until(folder, step, victim, point):
    """The points are the moments before and after each call into the operating system. Returns their number."""
    model, points = build("rows", step), itertools.count()

    def watch(frame, event, function):
        is_point = event in ("c_call", "c_return") and getattr(function, "__module__", None) == "posix"
        is_point = is_point and function.__name__ not in ("fspath", "stat", "lstat", "getpid")
        if is_point and next(points) == point and hp.get_rank() == victim:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)
    hp.save_checkpoint(folder, model, extra=step)
    sys.setprofile(None)
    if point is not None and hp.get_rank() == victim:
        os.kill(os.getpid(), signal.SIGKILL)  # this save had fewer points
    return next(points)


def run_doomed_job(folder, step, victim, point):
    """Fork two ranks from a process that has only imported, which is quick. Returns their exit statuses."""
    hp.get_platform()
    children = []
    for rank in range(2):
        if pid := os.fork():
            children.append(pid)
            continue
        try:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
            os.environ["TORCHELASTIC_RUN_ID"] += f".{step}"
            save_until(folder, step, victim, point)
            os._exit(0)
        except hp.CommunicationError:
            os._exit(3)
        finally:
            os._exit(1)
    return [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children]


def load_latest(run):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        latest = hp.latest_checkpoint(run)
    step = hp.load_checkpoint(latest.path, model := build("rows", 0)).extra
    assert_holds(model, step)
    return latest.path, step


def test_ranks_killed_at_50_seeded_points(pool, backend, tmp_path, request):
    generator, survivors, parent = random.Random(backend), pool.shared(backend, 2), pool.fresh(backend, 1)
    request.addfinalizer(parent.close)
    good, last, outcomes = tmp_path / "step-1", 1, set()
    early, late, others = [], [], []
    for replaces in (False, True):  # a new checkpoint takes other calls than a replacement
        counts = survivors.run(save_until, good, last, None, None)
        first, *middle, final = ((replaces, 0, point) for point in range(counts[0]))
        early, late = [*early, first], [*late, final]
        others += [*middle, *((replaces, 1, point) for point in range(counts[1]))]
    for step, (replaces, victim, point) in enumerate([*early, *late, *generator.sample(others, 46)], start=2):
        (statuses,) = parent.run(run_doomed_job, good if replaces else tmp_path / f"step-{step}", step, victim, point)
        assert statuses[victim] == -signal.SIGKILL and statuses[1 - victim] in (0, 3)
        (good, found), other = survivors.run(load_latest, tmp_path)
        assert found in (last, step) and other == (good, found), (victim, point)
        assert found == step or statuses[1 - victim], "a save that returned is on the disk"
        outcomes.add((replaces, found == step))
        last = found
    assert len(outcomes) == 4  # before and after the commit, of a new checkpoint and of a replacement


def latest_step(run):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return (latest := hp.latest_checkpoint(run)) and latest.extra


def test_a_first_save_that_is_killed_does_not_pass_for_a_lost_one(pool, tmp_path, request):
    survivors, parent, outcomes = pool.shared("torch", 2), pool.fresh("torch", 1), set()
    request.addfinalizer(parent.close)
    counts = survivors.run(save_until, tmp_path / "counted" / "step-1", 1, None, None)
    points = [(0, point) for point in range(counts[0], 0, -counts[0] // 6)] + [(1, counts[1] // 2)]
    for step, (victim, point) in enumerate(points):
        parent.run(run_doomed_job, tmp_path / str(step) / "step-1", step, victim, point)
        found, _ = survivors.run(latest_step, tmp_path / str(step))
        outcomes.add((found == step, any(tmp_path.glob(f"{step}/*/shard-*"))))
    assert {(True, True), (False, True)} <= outcomes


def save_on_a_slow_disk(folder):
    hp.init_process_group(timeout=1)
    model, fsync = build("rows", 1), os.fsync

    def slowly(descriptor):  # rank 1's shard, and then rank 0's manifest, take longer than any wait may
        if os.fstat(descriptor).st_size and ("shard-", "manifest-")[1 - hp.get_rank()] in name_of(descriptor):
            time.sleep(3.3)
        fsync(descriptor)

    def name_of(descriptor):
        return os.path.basename(os.readlink(f"/proc/self/fd/{descriptor}"))

    with mock.patch("os.fsync", slowly):
        pending = hp.save_checkpoint(folder, model, background=True)
        hp.barrier()
        pending.wait()
    hp.load_checkpoint(folder, model := build("rows", 2))
    assert_holds(model, 1)


def test_a_save_may_take_longer_than_the_timeout(pool, tmp_path):
    with contextlib.closing(pool.fresh("torch", 2)) as ranks:
        ranks.run(save_on_a_slow_disk, tmp_path)


@contextlib.contextmanager
def files_limited_to(size):
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size or previous[0], previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


@pytest.mark.ranks(2)
def test_a_failed_write_is_raised_on_all_ranks_and_leaves_nothing(tmp_path):
    hp.save_checkpoint(tmp_path, build("rows", 1, LARGE))
    before, model = sorted(tmp_path.iterdir()), build("rows", 2, LARGE)
    for victim, limit, extra, message in (
        (1, 100_000, None, "shard.*on rank 1"),
        (0, 1 << 20, "x" * (2 << 20), "mani"),
    ):
        with files_limited_to(hp.get_rank() == victim and limit), pytest.raises(hp.CheckpointError, match=message):
            hp.save_checkpoint(tmp_path, model, extra=extra)
        hp.barrier()
        assert sorted(tmp_path.iterdir()) == before
    hp.load_checkpoint(tmp_path, model)
    assert_holds(model, 1, LARGE)


def fill_the_disk(folder):
    hp.save_checkpoint(f"{folder}/step-1", build("rows", 1, LARGE))
    for name in ("step-1", "step-2"):
        with pytest.raises(hp.CheckpointError, match=r"No space left on device\. Free some"):
            hp.save_checkpoint(f"{folder}/{name}", build("rows", 2, LARGE))
        hp.load_checkpoint(hp.latest_checkpoint(folder).path, model := build("rows", 3, LARGE))
        assert_holds(model, 1, LARGE)
    hp.save_checkpoint(f"{folder}/step-2", build("rows", 2, LARGE), background=True)  # nobody waits for it
    print("the last good checkpoint loads")


def test_a_full_disk(backend, tmp_path):
    """On a real file system that holds one checkpoint and a half, in a mount namespace of its own."""
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1600k tmpfs "$0" && exec "$@"', tmp_path]
    if sys.platform != "linux" or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("this host allows no mount namespace")
    command = [*mounted, sys.executable, "-m", "hyper_parallel", "run", "-n", "2", "-m", __name__, tmp_path]
    done = subprocess.run(
        command, env=clean_environment(HYPER_PARALLEL_PLATFORM=backend), capture_output=True, text=True
    )
    assert "the last good checkpoint loads" in done.stdout, done.stderr
    assert done.returncode == 1 and "No space left on device" in done.stderr


@pytest.mark.ranks(1, 2)
def test_a_background_save_keeps_the_values_of_its_moment(tmp_path, platform):
    model, extra = build("rows", 1, LARGE), {"step": 1}
    pending = hp.save_checkpoint(tmp_path, model, extra=extra, background=True)
    extra["step"] = 2
    platform.memory.write(model.layer3.weight, model.layer0.weight)
    for _ in range(5):
        hp.full_tensor(model.layer0.weight)  # collectives go on meanwhile
    pending.wait()
    assert pending.done() and hp.load_checkpoint(tmp_path, model).extra == {"step": 1}
    assert_holds(model, 1, LARGE)


@pytest.mark.ranks(2, fresh=True)
def test_the_error_of_a_background_save_surfaces(tmp_path):
    model = build("rows", 1, LARGE)
    for notice in (lambda save: save.wait(), lambda save: hp.save_checkpoint(tmp_path / "next", build("rows", 1))):
        with files_limited_to(hp.get_rank() and 100_000), pytest.raises(hp.CheckpointError, match="on rank 1"):
            notice(hp.save_checkpoint(tmp_path / "failed", model, background=True))
    hp.save_checkpoint(tmp_path / "last", model, background=True)
    hp.destroy_process_group()
    assert [path.parent.name for path in tmp_path.glob("*/manifest.json")] == ["last"]


if __name__ == "__main__":
    fill_the_disk(sys.argv[1])
