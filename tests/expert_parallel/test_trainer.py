"""`model.name: moe` in the trainer, against a plain loop in one process."""

import json

import numpy as np
import pytest

from tests.trainer.runs import (
    assert_same_curves,
    assert_same_gradients,
    every_gradient,
    small_config,
    train,
    train_plainly,
)

MOE = {"model.name": "moe", "model.num_experts": 4, "model.router_aux_loss_coef": 0.5, "train.max_steps": 3}
MOE |= {"model.router_z_loss_coef": 0.01, "model.router_bias_update_rate": 0.02, "train.micro_batch_size": 3}
LAYOUTS = {
    "ep in dp_shard": {"ep": 2, "ep_chunks": 2},
    "cp": {"ep": 2, "cp": 2},
    "tp": {"ep": 2, "tp": 2},
    "pp": {"ep": 2, "pp": 2, "pp_schedule": "zero_bubble", "ep_chunks": 2},
}


def laid_out(folder, **sizes):
    return small_config(folder, MOE | {f"train.accelerator.{key}": value for key, value in sizes.items()})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_loss_every_gradient_and_the_load_are_those_of_one_process(pool, backend, tmp_path, layout):
    config = laid_out(tmp_path, **LAYOUTS[layout])
    (expected,) = pool.shared(backend, 1).run(train_plainly, config)
    rows_by_rank = pool.shared(backend, 4).run(every_gradient, config)
    assert_same_gradients(rows_by_rank, expected)
    for rows in rows_by_rank:
        assert [row["expert_load"] for row in rows] == [row["expert_load"] for row in expected]


def test_a_run_resumes_at_another_ep_and_logs_the_load(pool, backend, tmp_path):
    (expected,) = pool.shared(backend, 1).run(train_plainly, laid_out(tmp_path))
    pool.shared(backend, 1).run(train, laid_out(tmp_path), 1)
    pool.shared(backend, 4).run(train, laid_out(tmp_path, ep=4))
    rows = list(map(json.loads, (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()))
    assert_same_curves(rows, expected)
    assert np.shape(rows[-1]["expert_load"]) == (2, 4)
    assert json.loads((tmp_path / "run" / "run.json").read_text())["bytes_sent"]["ep"] > 0
