"""A run that cannot fit is refused with the plan's figure, and no other is."""

import json

import pytest
from pydantic import ByteSize

from hyper_parallel.cli import main
from hyper_parallel.errors import UsageError
from hyper_parallel.models.spec import get_model_spec
from hyper_parallel.runtime.host_memory import Limit, host_limits
from hyper_parallel.trainer import Trainer, load_config
from hyper_parallel.trainer.capacity import Need, check_fits_here, check_needs, need_of
from hyper_parallel.trainer.checks import fit_to_ranks
from tests.harness.pool import ROOT

GIB = 1 << 30
VOCABULARY = "--model.vocab_size=1000000000000"


def test_the_largest_example_is_refused_with_the_figure_of_the_plan(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hyper_parallel.cli.train.launch", lambda *_: pytest.fail("ranks were started"))
    example = [str(ROOT / "examples" / "llama3_405b.yaml"), "--train.device=cpu"]
    assert main(["train", *example, "--nproc=128"]) == 2 and "128 ranks together need" in capfd.readouterr().err
    alone = [*example, "--train.accelerator={tp: 1, pp: 1, pp_stages_per_rank: 1}"]
    assert main(["plan", *alone, "--world-size=1", "--json", "--transport=gloo"]) == 0
    peak = ByteSize(json.loads(capfd.readouterr().out)["memory"]["peak"]).human_readable(separator=" ")
    assert main(["train", *alone]) == 2 and f"by the plan, a rank needs {peak}, and " in capfd.readouterr().err


def test_the_check_can_be_switched_off():
    config = fit_to_ranks(load_config("demo", [VOCABULARY, "--train.device=cpu"]), 1)
    with pytest.raises(UsageError, match=r"set train\.check_memory to false"):
        check_fits_here(config, 1)
    check_fits_here(config.with_values({"train.check_memory": False}), 1)


@pytest.mark.ranks(2, links=("default", "simulated"))
def test_ranks_that_another_launcher_has_started_all_refuse(tmp_path, device):
    where = [f"--train.device={device}", f"--train.checkpoint.output_dir={tmp_path}"]
    holder = (
        "2 ranks together need .* and the (host|cgroup)"
        if device == "cpu"
        else "its npu device has 80.0 GiB|no known npu"
    )
    with pytest.raises(UsageError, match=holder):
        Trainer(load_config("demo", [VOCABULARY, *where]))
    tokens = "--train.global_batch_size=16000000", "--train.micro_batch_size=1", "--data.max_seq_len=100000"
    with pytest.raises(UsageError, match="for a step's tokens alone"):
        Trainer(load_config("demo", [*tokens, *where]))


@pytest.mark.slow
@pytest.mark.ranks(1, backends=("torch",))
def test_a_transformers_model_is_refused_before_its_weights_are_looked_for(tmp_path):
    sizes = {"vocab_size": 10**12, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "intermediate_size": 8, **sizes}))
    (tmp_path / "run.yaml").write_text("train: {device: cpu}")
    model = "--model.name=hf", f"--model.weights_path={tmp_path}", f"--train.checkpoint.output_dir={tmp_path / 'run'}"
    with pytest.raises(UsageError, match=r"a rank needs over 407.5 TiB"):  # 14 of the 16 bytes for each weight
        Trainer(load_config(tmp_path / "run.yaml", model))


def test_only_what_is_certain_counts():
    config = fit_to_ranks(load_config("demo", ["--model.hidden_size=1024", "--train.global_batch_size=1"]), 1)
    weights = 4 * (spec := get_model_spec("llama")).parameter_count(config.model)
    cases = {}, {"has_moments": False}, {"trains": False}
    adamw, other, idle = (need_of(config, spec, 0, "cpu", **case) for case in cases)
    # A step certainly holds the weights and their gradients, and under AdamW two moments.
    assert (
        idle.floor == weights < other.floor < 2 * weights and 3 * weights < adamw.floor < 4 * weights <= adamw.planned
    )


def test_ranks_add_up_only_where_they_share():
    need, own = Need(12 * GIB, 10 * GIB, 0), Limit("", "its device", 10 * GIB)
    first, second = (Limit(name, name, 20 * GIB) for name in ("first", "second"))
    check_needs([(need, [own, first])] * 2 + [(need, [own, second])] * 2)
    with pytest.raises(UsageError, match=r"3 ranks together need 36.0 GiB, and second has 20.0 GiB"):
        check_needs([(need, [own, first])] + [(need, [own, second])] * 3)


@pytest.mark.parametrize(
    ("cgroup", "files", "sizes"),
    [
        ("0::/job/task", {"job/task/memory.max": "max"}, []),
        ("0::/job/task", {"job/memory.max": 4 * GIB}, [12]),
        ("0::/job/task", {"job/task/memory.max": GIB, "job/task/memory.swap.max": 0, "memory.max": 5 * GIB}, [1, 13]),
        ("0::/", {"memory.max": 4 * GIB, "memory.swap.max": 100 * GIB}, [12]),
        ("0::/../other", {"memory.max": GIB}, []),
        ("5:cpu:/a\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": 4 * GIB}, [12]),
        ("4:memory:/", {"memory/memory.limit_in_bytes": GIB, "memory/memory.memsw.limit_in_bytes": 2 * GIB}, [2]),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, []),
    ],
)
def test_swap_and_cgroups_count(tmp_path, cgroup, files, sizes):
    files = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    files |= {"proc/self/cgroup": cgroup, "proc/meminfo": f"MemTotal: {16 << 20} kB\nSwapTotal: {8 << 20} kB"}
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert [limit.size / GIB for limit in host_limits(tmp_path) if limit.key] == [24, *sizes]
