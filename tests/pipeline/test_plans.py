"""Schedules as data: the checker, the simulator and the drawings. No ranks are needed."""

import itertools
import random
import re
from xml.etree import ElementTree

import pytest

import hyper_parallel as hp
from hyper_parallel import PipelinePlan
from hyper_parallel.cli import main
from hyper_parallel.pipeline.actions import Action, Message
from hyper_parallel.pipeline.p2p import Spec, decode, encode
from hyper_parallel.pipeline.program import Receive, Send, check_channels, lower
from hyper_parallel.platform.common.collectives import even_ranges
from hyper_parallel.transport.arrays import DTYPES
from tests.harness.pool import ROOT


def test_every_generated_schedule_passes_the_checker():
    rng = random.Random(0)
    for _ in range(300):
        name = rng.choice(["gpipe", "1f1b", "interleaved", "zero_bubble"])
        p, m, v = rng.randint(1, 9), rng.randint(1, 20), 1 if name == "1f1b" else rng.randint(1, 4)
        plan = PipelinePlan.named(name, p, m, v)
        assert (len(plan.actions), plan.n_microbatches, plan.num_stages) == (p, m, p * v)
        assert PipelinePlan(str(plan)) == plan
        PipelinePlan([action for action in row if action.kind == "F"] for row in plan.actions)  # what `eval` runs


def test_bubbles_match_the_published_formulas():
    rng = random.Random(1)
    for _ in range(60):
        p, v = rng.randint(1, 8), rng.randint(2, 4)
        m, costs = rng.randint(p, 4 * p), [rng.uniform(0.5, 2) for _ in range(3)]
        plain, split = PipelinePlan.named("1f1b", p, m), PipelinePlan.named("zero_bubble", p, m)
        assert plain.simulate(*costs).bubble == pytest.approx((p - 1) / m)
        assert PipelinePlan.named("gpipe", p, m).simulate(*costs).bubble == pytest.approx((p - 1) / m)
        assert split.simulate().bubble == pytest.approx((p - 1) / m / 3)
        assert plain.peak_in_flight == list(range(p, 0, -1))
        assert max(split.peak_in_flight) == p
        m -= m % p
        assert PipelinePlan.named("interleaved", p, m, v).simulate(*costs).bubble == pytest.approx((p - 1) / (v * m))


def test_a_v_never_idles_once_it_has_started_and_holds_what_1f1b_holds(capsys):
    for p in range(1, 8):
        for m in (1, p, 2 * p, 2 * p + 1, 5 * p):
            plan = PipelinePlan.named("zbv_zero_bubble", p, m, 2)
            assert [{action.stage for action in row} for row in plan.actions] == [{r, 2 * p - 1 - r} for r in range(p)]
            assert max(plan.peak_in_flight) <= 2 * p
            assert m < 2 * p or plan.simulate().makespan == 6 * m + p - 1
            PipelinePlan([action for action in row if action.kind == "F"] for row in plan.actions)
    with pytest.raises(ValueError, match="two stages a rank"):
        PipelinePlan.named("zbv_zero_bubble", 2, 4, 3)
    for name, time in ("zbv_zero_bubble", 51), ("looped_bfs", 57), ("interleaved_zero_bubble", 51):
        assert main(["schedule", name]) == 0 and f"time {time}," in capsys.readouterr().out


def test_schedules_are_found_by_their_names_in_torch_and_here():
    for name in ("GPipe", "1F1B", "Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble", "ZBVZeroBubble"):
        found = hp.get_schedule_class(name)
        assert found is hp.get_schedule_class(name.lower()) is getattr(hp, f"Schedule{name}")
        assert issubclass(found, hp.PipelineScheduleSingle) == (name in ("GPipe", "1F1B"))
        assert issubclass(found, hp.PipelineScheduleMulti) != issubclass(found, hp.PipelineScheduleSingle)
    assert hp.get_schedule_class("interleaved") is hp.ScheduleInterleaved1F1B
    with pytest.raises(ValueError, match=r"Unknown pipeline schedule 'DualPipeV'\. Use one of GPipe"):
        hp.get_schedule_class("DualPipeV")


def random_rows(rng):
    """Stages on any ranks, with their passes in any order that one process could run."""
    ranks, microbatches = rng.randint(1, 4), rng.randint(1, 5)
    homes = [*range(ranks), *(rng.randrange(ranks) for _ in range(rng.randint(0, 4)))]
    rng.shuffle(homes)
    chains = [
        [Action(s, "F", i) for s in range(len(homes))]
        + [Action(s, rng.choice("BI"), i) for s in reversed(range(len(homes)))]
        for i in range(microbatches)
    ]
    rows = [[] for _ in range(ranks)]
    while chains := [chain for chain in chains if chain]:
        action = rng.choice(chains).pop(0)
        rows[homes[action.stage]].append(action)
        if action.kind == "I":
            chains.append([action._replace(kind="W")])
    return rows


def test_any_runnable_order_gets_messages_that_cannot_deadlock():
    rng = random.Random(2)
    for _ in range(300):
        rows = random_rows(rng)
        programs = lower(PipelinePlan(rows).actions)
        assert [[step for step in program if isinstance(step, Action)] for program in programs] == rows


def test_a_shuffled_schedule_is_accepted_or_refused_by_name():
    rng, refused = random.Random(3), 0
    for _ in range(300):
        rows = random_rows(rng)
        row = rng.choice(rows)
        row.insert(rng.randrange(len(row)), row.pop(rng.randrange(len(row))))
        try:
            PipelinePlan(rows)
        except ValueError as error:
            assert re.search("would deadlock: rank|It needs F and then B", str(error))
            refused += 1
    assert 50 < refused < 290


def test_the_channel_check_catches_two_ranks_that_both_send_first():
    programs = lower(PipelinePlan.named("1f1b", 2, 2).actions)
    send, receive = Send(Message(1, 0, 0), 0), Receive(Message(0, 1, 1), 0)
    programs[1].remove(receive)
    programs[1].insert(programs[1].index(send) + 1, receive)
    with pytest.raises(ValueError, match=r"ordered channel: rank 0 sends the activations .* rank 1 sends the grad"):
        check_channels(programs)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["0F0 0B0 0F1 0B1", "1F0 1F1 1B0 1B1"], "deadlock: rank 0 waits at 0B0 for .*; rank 1 waits at 1F1"),
        (["1F0 0F0 1B0 0B0"], "deadlock: rank 0 waits at 1F0"),
        (["0F0 0B0", "1F0"], r"micro-batch 0 on stage 1, the schedule has 1F0 \(forward\)\."),
        (["0F0 0I0"], "or F, I and W"),
        (["0F0 0B0 0B0"], "each once"),
        (["0F999999999 0B999999999"], "micro-batch 0 on stage 0, the schedule has nothing"),
        (["0F0", "0B0"], "stage 0 on ranks 0 and 1"),
        (["0F0 0B0", ""], "rank 1 nothing to do"),
        ([], "empty"),
        (["0X0"], "'0X0' is not an action"),
        ([[(0, "F", -1)]], "is not an action"),
    ],
)
def test_a_bad_schedule_is_refused(rows, message):
    with pytest.raises(ValueError, match=message):
        PipelinePlan(rows)


def test_bad_sizes_are_refused():
    for arguments, message in [
        (("2f2b", 2, 2), "Unknown pipeline schedule"),
        (("1f1b", 2, 0), "n_microbatches must be"),
        (("1f1b", 2, 2, 2), "Use the interleaved"),
        (("gpipe", 2, 10**12), "actions at most"),
    ]:
        with pytest.raises(ValueError, match=message):
            PipelinePlan.named(*arguments)


def test_headers_and_runs_keep_everything():
    rng = random.Random(4)
    for _ in range(200):
        shapes = [tuple(rng.randrange(2**40) for _ in range(rng.randrange(6))) for _ in range(rng.randrange(60))]
        specs = tuple(rng.choice([None, Spec(s, rng.choice(list(DTYPES)), rng.random() < 0.5)]) for s in shapes)
        assert decode(encode(specs)) == specs
        length, count = rng.randrange(50), rng.randint(1, 9)
        runs = [even_ranges(length, count)[index] for index in range(count)]
        assert [i for run in runs for i in run] == list(range(length))
        assert len(runs) == count and len(runs[0]) - len(runs[-1]) in (0, 1)
    with pytest.raises(ValueError, match="too many"):
        encode((Spec((1, 1), "bool", False),) * 128)


def test_a_timeline_shows_each_action_where_it_runs():
    timeline = PipelinePlan.named("1f1b", 2, 2).simulate()
    assert str(timeline).splitlines() == [
        "rank 0 F0 F1 ......B0--- ...B1---",
        "rank 1 ...F0 B0--- F1 B1--- ......",
    ]
    texts = [node.text for node in ElementTree.fromstring(timeline.svg()) if node.tag.endswith("text")]
    assert texts[:5] == ["rank 0", "F0", "F1", "B0", "B1"]
    assert len(str(PipelinePlan.named("gpipe", 2, 2).simulate(1e-30, 1, 1e30))) < 1000


@pytest.mark.parametrize("name", ["gpipe", "1f1b", "interleaved", "zero_bubble"])
def test_the_command_draws_the_pictures_in_the_docs(name, tmp_path, capsys):
    assert main(["schedule", name, "--svg", str(tmp_path / "out.svg")]) == 0
    assert capsys.readouterr().out.count("rank ") == 4
    assert (tmp_path / "out.svg").read_text() == (ROOT / f"docs/images/pipeline_{name}.svg").read_text()


def test_the_command_checks_a_file(tmp_path, capsys):
    (path := tmp_path / "plan.txt").write_text("0F0 0B0 0F1 0B1\n1F0 1F1 1B0 1B1\n")
    assert main(["schedule", str(path)]) == 2
    assert "would deadlock" in capsys.readouterr().err
    assert main(["schedule", str(tmp_path / "missing")]) == 2
    assert "neither a file nor" in capsys.readouterr().err


def test_the_looped_schedules_have_their_documented_bubbles():
    for p, v, rounds in itertools.product((1, 2, 3, 5), (2, 3), (1, 2, 4)):
        m = p * rounds
        looped, split = (PipelinePlan.named(name, p, m, v) for name in ("looped_bfs", "interleaved_zero_bubble"))
        assert looped.simulate().bubble == pytest.approx((p - 1) / (v * m))
        assert split.simulate().bubble == pytest.approx((p - 1) / (3 * v * m))
        assert all(held <= (v + 2) * p - 1 - r for r, held in enumerate(split.peak_in_flight))
