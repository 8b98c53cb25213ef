"""The trace of collectives and waits, and the command that joins the ranks' files."""

import contextlib
import json
import threading
import time
from collections import Counter

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.cli import main
from hyper_parallel.errors import UsageError
from hyper_parallel.runtime.process_group import current_world
from hyper_parallel.transport import trace
from tests.contract import test_sharding


def joined(folder):
    assert main(["trace", str(folder)]) == 0
    return json.loads((folder / "trace.json").read_text())


def train():
    test_sharding.test_native_optimizers_train_the_shards(hp.get_platform(), "cpu")
    sent = sum(current_world().bytes_sent.values())
    hp.destroy_process_group()
    return sent


@pytest.mark.parametrize(("ranks", "link"), [(1, "default"), (2, "default"), (2, "stand-in")])
def test_a_traced_job_trains_alike_and_every_call_is_there(pool, backend, tmp_path, ranks, link):
    (tmp_path / "rank2.json").write_text('{"name": "from an earlier, larger job", "pid": 3}\n')
    with contextlib.closing(pool.fresh(backend, ranks, link, HYPER_PARALLEL_TRACE=str(tmp_path))) as job:
        sent = job.run(train)
    events = joined(tmp_path)
    assert {event["pid"] for event in events} == set(range(1, ranks + 1))
    for rank in range(ranks):
        own, stack = [event for event in events if event["pid"] == rank + 1], []
        assert own[0]["args"]["name"] == f"rank {rank}"
        assert [event["ts"] for event in own] == sorted(event["ts"] for event in own)
        for event in own:
            if event["ph"] == "B":
                stack.append(event["name"])
            elif event["ph"] == "E":
                assert stack.pop() == event["name"]
        began, ended = (Counter(e["id2"]["local"] for e in own if e["ph"] == phase) for phase in "be")
        assert not stack and began == ended and set(began.values()) == {1}
        assert sum(event.get("args", {}).get("bytes_sent", 0) for event in own) == sent[rank]
        names = {event["name"] for event in own}
        assert any(name.startswith("reduce_scatter: ") and "'block'" in name for name in names), names
        assert any(name.startswith("wait: ") and "'block'" in name for name in names), names


def start_waiting_for_rank_1():
    platform = hp.get_platform()
    group = platform.comm.group(None, "cpu")
    if hp.get_rank() == 0:
        wait = group.all_reduce([platform.memory.from_numpy(np.ones(2), "cpu")], doing="summing")
        threading.Thread(target=wait, daemon=True).start()


def test_a_rank_that_hangs_shows_where(pool, backend, tmp_path):
    with contextlib.closing(pool.fresh(backend, 2, "default", HYPER_PARALLEL_TRACE=str(tmp_path))) as job:
        job.run(start_waiting_for_rank_1)
        deadline = time.monotonic() + 30
        while "wait: " not in (tmp_path / "rank0.json").read_text() and time.monotonic() < deadline:
            time.sleep(0.05)
        last = [event for event in joined(tmp_path) if event["pid"] == 1][-1]
    assert (last["ph"], last["name"]) == ("B", "wait: summing")


def test_a_file_cut_anywhere_keeps_its_whole_events_and_a_missing_rank_is_named(tmp_path, capsys):
    tracer, path = trace.Tracer(tmp_path, 0, 3), tmp_path / "rank0.json"
    header = path.stat().st_size
    for name in ('a "quoted"\nname', "é"):
        tracer.add("B", name)
    tracer.flush()
    whole = path.read_bytes()
    assert len(json.loads(whole.rstrip(b",\n") + b"]")) == 4
    for end in range(header, len(whole)):
        path.write_bytes(whole[:end])
        assert trace.join_traces(tmp_path, tmp_path / "all.json") == [1, 2]
        assert len(json.loads((tmp_path / "all.json").read_text())) == whole[: end + 2].count(b",\n")
    joined(tmp_path)
    assert "No trace of ranks 1, 2" in capsys.readouterr().err


def test_a_trace_stops_at_its_limit_or_when_it_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "MOST_EVENTS", 10)
    tracer = trace.Tracer(tmp_path, 0, 1)
    for _ in range(20):
        tracer.add("B", "step")
    tracer.flush()
    assert len(joined(tmp_path)) == 10
    tracer = trace.Tracer(tmp_path / "gone", 0, 1)
    (tmp_path / "gone").rename(tmp_path / "moved")
    tracer.add("B", "step")
    with pytest.warns(RuntimeWarning, match="ends here"):
        tracer.flush()


def test_bad_places_get_one_line(tmp_path, capsys):
    trace.Tracer(tmp_path, 0, 1)
    with pytest.raises(UsageError, match="Set HYPER_PARALLEL_TRACE to a folder"):
        trace.Tracer(tmp_path / "rank0.json", 0, 1)
    for words, message in [
        ([tmp_path / "absent"], "holds no trace of rank 0"),
        ([tmp_path, "-o", tmp_path / "rank0.json"], "one of the ranks' traces"),
        ([tmp_path, "-o", tmp_path], "is a folder"),
        ([tmp_path, "-o", tmp_path / "absent" / "x"], "No such file"),
    ]:
        assert main(["trace", *map(str, words)]) == 2
        assert message in capsys.readouterr().err
