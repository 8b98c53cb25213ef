"""Any number of data-parallel ranks takes any global batch, with the gradients of one process."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest

from hyper_parallel.cli import main
from hyper_parallel.data.balance import Balance
from hyper_parallel.data.samples import Concatenated
from hyper_parallel.models.llama_spec import MoESpec
from hyper_parallel.models.spec import get_model_spec
from hyper_parallel.runtime.process_group import current_world
from hyper_parallel.trainer import Config, Trainer
from hyper_parallel.trainer.checks import fit_to_ranks
from hyper_parallel.trainer.parallel_dims import batches_of
from hyper_parallel.trainer.run_files import read_metrics
from hyper_parallel.trainer.verify import shrunk
from tests.devices.test_layouts import EP, MOE, new_trainer
from tests.trainer.runs import TEXT, assert_same_curves, assert_same_gradients, every_gradient, small_config, train
from tests.trainer.test_packing import chat_config, each_chat_alone

SHORT = {"train.max_steps": 3, "train.optimizer.eps": 1e-3, "model.hidden_dropout": 0.1}
EXPERTS = {"name": "moe", "num_experts": 6, "router_aux_loss_coef": 0.5, "router_z_loss_coef": 0.1}
EXPERTS |= {"router_bias_update_rate": 0.01}


def batch_of(size, micro, **layout):
    return {"train": {"global_batch_size": size, "micro_batch_size": micro, "accelerator": layout}}


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (3, [batch_of(1, None), batch_of(7, 2, dp_replicate=3), batch_of(4, 1, ep=3) | {"model": EXPERTS}]),
        (4, [batch_of(5, 2, pp=2, ep=2) | {"model": EXPERTS | {"router_aux_loss_scope": "model"}}]),
    ],
    ids=["data", "pipeline"],
)
def test_the_gradients_are_those_of_one_process(on_all_ranks, plainly, tmp_path, backend, ranks, changes):
    for each in changes:
        config = small_config(tmp_path, SHORT).with_values(each)
        found, expected = on_all_ranks(backend, ranks, every_gradient, config), plainly(config)
        assert_same_gradients(found, expected)
        assert [row.get("expert_load") for row in found[0]] == [row.get("expert_load") for row in expected]


def test_beside_split_sequences_and_layers(on_all_ranks, plainly, tmp_path, first_backend):
    for each in batch_of(3, 1, cp=2) | {"model": EXPERTS}, batch_of(1, 4, tp=2):
        config = small_config(tmp_path, SHORT).with_values(each)
        assert_same_gradients(on_all_ranks(first_backend, 4, every_gradient, config), plainly(config))


def test_packed_documents_too(on_all_ranks, on_ranks, first_backend, tmp_path, backend):
    config = chat_config(tmp_path, {"train.micro_batch_size": 1})
    expected = on_ranks(first_backend, 1, each_chat_alone, config)
    assert_same_gradients(on_all_ranks(backend, 3, every_gradient, config), expected)


class RoutesPadding(MoESpec):
    name = "routes_padding"

    def keywords(self, model, extras):
        return {key: value for key, value in extras.items() if key != "mask"}


def gradients_with_routed_padding(config):
    return every_gradient(config, model_spec=RoutesPadding())


def test_a_model_that_routes_padding_counts_none_of_the_added_rows(on_all_ranks, tmp_path, first_backend):
    model = {key: value for key, value in EXPERTS.items() if key != "name"}
    config = small_config(tmp_path, SHORT | {"model": model, "train.global_batch_size": 5})
    (expected,) = on_all_ranks(first_backend, 1, gradients_with_routed_padding, config)
    for ranks, layout in (3, {"ep": 3}), (4, {"pp": 2, "pp_schedule": "zero_bubble"}):
        laid_out = config.with_values({"train.accelerator": layout})
        found = on_all_ranks(first_backend, ranks, gradients_with_routed_padding, laid_out)
        assert_same_gradients(found, expected)
        assert [row["expert_load"] for row in found[0]] == [row["expert_load"] for row in expected]


@pytest.mark.slow
@pytest.mark.ranks(3, backends=("torch",))
def test_a_transformers_router_loss(tmp_path, device):
    from tests.families.test_trainer import ROUTER_LOSS, assert_trains_alike, config_for
    from tests.families.tiny import model_of

    whole = model_of("mixtral", vocab_size=257, num_hidden_layers=2, **ROUTER_LOSS)
    assert_trains_alike(whole, config_for(whole, tmp_path, device, {}))  # four micro-batches on three ranks


def test_a_run_loses_ranks_and_regains_them_on_the_same_curve(on_ranks, plainly, tmp_path, backend):
    (tmp_path / "held.txt").write_text(TEXT[:90], encoding="utf-8")
    changes = {"data.eval_path": str(tmp_path / "held.txt"), "train.logging.eval_steps": 1, "train.max_steps": 4}
    config = small_config(tmp_path, changes | batch_of(4, None))
    for step, ranks in enumerate((4, 3, 1, 3), 1):
        on_ranks(backend, ranks, train, config, step)
    rows, expected = read_metrics(tmp_path / "run"), plainly(config)
    assert_same_curves(rows, expected)
    assert [row["eval_loss"] for row in rows] == pytest.approx([row["eval_loss"] for row in expected], rel=1e-4)


def losses(settings, folder, device):
    trainer = new_trainer(settings, device, folder)
    return [trainer.step()["loss"] for _ in range(3)]


@pytest.mark.ranks(2, backends=("torch",), links=("simulated",))
def test_on_a_device(tmp_path, device):
    for settings in f"{MOE} {EP} train.global_batch_size=1", "train.global_batch_size=3 train.micro_batch_size=1":
        assert losses(settings, tmp_path, device) == pytest.approx(losses(settings, tmp_path, "cpu"), rel=1e-4)


@pytest.mark.ranks(1, backends=("torch",))
def test_every_sample_has_one_place_and_idle_micro_batches_come_last():
    draw, samples = random.Random(0), Concatenated(np.arange(1, 202), 2, np.arange(100) % 3)
    for _ in range(150):
        size, ranks, given = draw.randint(1, 30), draw.randint(1, 9), draw.choice([None, 1, 2, 3, 8])
        spec = draw.choice([get_model_spec("llama"), RoutesPadding()])
        config = Config().with_values(batch_of(size, given) | {"train.device": "cpu", "data.max_seq_len": 2})
        config = fit_to_ranks(config, ranks, spec)
        micro, seen = config.train.micro_batch_size, []
        assert micro <= (given or size) and fit_to_ranks(config, ranks, spec) == config
        for rank in range(ranks):
            batch = replace(batches_of(samples, config, rank, ranks), balance=Balance(ranks, micro, 0, 1)).at(1)
            firsts = [each.input_ids[:, 0].tolist() for each in batch.micro_batches]
            assert [any(row) for row in firsts] == [True] * (len(firsts) - batch.idle) + [False] * batch.idle
            assert spec.name == "llama" or all(all(row) == any(row) for row in firsts)
            seen += [first // 2 for row in firsts for first in row if first]
        assert sorted(seen) == sorted(samples.chosen(np.arange(size), config.train.seed))


def test_the_plan_counts_the_padding_and_verify_keeps_it(on_ranks, first_backend, tmp_path, capsys):
    config = small_config(tmp_path, batch_of(7, 1) | {"train.max_steps": 2})
    (tmp_path / "run.yaml").write_text(config.model_dump_json())
    assert main(["plan", str(tmp_path / "run.yaml"), "--world-size=3", "--json", "--memory=1GB"]) == 0
    planned, (transport, sent) = json.loads(capsys.readouterr().out), on_ranks(first_backend, 3, sent_in_a_step, config)
    assert planned["microbatches"] == 3 and planned["best"]
    assert transport != planned["transport"] or planned["bytes_sent_per_step"] == sent
    sizes = [shrunk(config.with_values(batch_of(size, 1)), 3, [], "").train.global_batch_size for size in (2, 99, 100)]
    assert sizes == [2, 6, 5]


def sent_in_a_step(config):
    trainer = Trainer(config, resume=False)
    trainer.step()
    trainer.meshes.forget_traffic()
    trainer.step()
    return current_world().transport_name, trainer.meshes.bytes_sent()
