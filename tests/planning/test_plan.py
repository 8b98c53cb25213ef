"""The planner's arithmetic, its search and its command."""

import json
import random
import subprocess
import sys

import pytest

import hyper_parallel as hp
from hyper_parallel.cli import main
from hyper_parallel.cli.plan import parse_size
from hyper_parallel.trainer.memory.share import bubble, in_flight
from tests.harness.pool import ROOT, clean_environment

LARGE = str(ROOT / "examples" / "llama3_405b.yaml")


def planned(capsys, *arguments, status=0):
    assert main(["plan", *arguments, "--json"]) == status
    return json.loads(capsys.readouterr().out)


def test_bubbles_and_activations_in_flight_are_the_simulators():
    rng = random.Random(0)
    for _ in range(200):
        name, ranks = rng.choice(["gpipe", "1f1b", "interleaved", "zero_bubble"]), rng.randint(2, 5)
        sizes = name, ranks, rng.randint(1, 40), 1 if name == "1f1b" else rng.randint(1, 3)
        plan = hp.PipelinePlan.named(*sizes)
        assert bubble(*sizes) == pytest.approx(plan.simulate().bubble), sizes
        assert [in_flight(*sizes, rank) for rank in range(ranks)] == plan.peak_in_flight, sizes


def test_the_largest_llama_is_planned_without_a_framework():
    code = (
        "import sys; from hyper_parallel.cli import main; status = main(sys.argv[1:]);"
        "assert not {'torch', 'mindspore'} & set(sys.modules); sys.exit(status)"
    )
    command = [sys.executable, "-c", code, "plan", LARGE, "--world-size=16384", "--memory=80GiB", "--json"]
    result = json.loads(subprocess.run(command, env=clean_environment(), capture_output=True, check=True).stdout)
    assert result["parameters"] == 405_853_388_800 and result["bubble"] == pytest.approx(15 / (4 * 16))
    assert len(result["best"]) == 5 and all(each["memory"]["peak"] <= 80 << 30 for each in result["best"])
    times = [each["seconds_per_step"] for each in result["best"]]
    assert times == sorted(times)


def test_a_listed_layout_is_what_its_overrides_give(capsys):
    loose = planned(capsys, "demo", "--world-size=4", "--memory=1GiB", "--top=100")
    limit = min(each["memory"]["peak"] for each in loose["best"]) - 1
    tight = planned(capsys, "demo", "--world-size=4", f"--memory={limit}B")
    for best in loose["best"][0], *tight["best"]:
        flags = [f"--{key}={json.dumps(value)}" for key, value in best["overrides"].items()]
        again = planned(capsys, "demo", "--world-size=4", *flags)
        assert {key: again[key] for key in best} == best
    assert {each["overrides"]["train.gradient_checkpointing.activation_checkpoint"] for each in tight["best"]} != {
        "off"
    }


def test_sharding_divides_the_state(capsys):
    one, four = (planned(capsys, "demo", f"--world-size={size}") for size in (1, 4))
    assert one["memory"]["weights"] == 4 * one["parameters"] == 4 * four["memory"]["weights"]
    assert one["memory"]["optimizer"] == 8 * one["parameters"] and not any(one["bytes_sent"].values())


def test_the_text_says_when_nothing_fits(capsys):
    assert main(["plan", "demo", "--world-size=2", "--memory=1KiB"]) == 1
    assert "No layout fits 1.0 KiB: the smallest needs" in capsys.readouterr().out
    assert main(["plan", "demo", "--world-size=2", "--memory=1GB", "--train.accelerator.tp=4"]) == 0
    assert "own layout is not possible" in (text := capsys.readouterr().out) and "--train.accelerator.tp=" in text


def test_sizes_are_read_in_both_units():
    sizes = {"80GiB": 80 << 30, "64 GB": 64 * 10**9, "1.5mib": 3 << 19, "2T": 2 * 10**12, "7B": 7}
    assert {text: parse_size(text) for text in sizes} == sizes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--world-size=0"], "--world-size must be from 1"),
        (["--world-size=5", "--train.accelerator.tp=2"], "needs a multiple of 2 ranks"),
        (["--world-size=2", "--memory=80"], "with its unit"),
        (["--world-size=2", "--memory=0GB"], "with its unit"),
        (["--world-size=2", "--tflops=nan"], "--tflops must be over 0"),
        (["--world-size=2", "--model.name=hf"], "hf needs model.weights_path"),
    ],
)
def test_bad_input_is_named(arguments, message, capsys):
    assert main(["plan", "demo", *arguments]) == 2
    assert message in capsys.readouterr().err
