"""Checkpoints of every format version so far still load. The files in fixtures/ must never be written again."""

from pathlib import Path

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.checkpoint import Checkpoint
from hyper_parallel.checkpoint.manifest import VERSION
from tests.checkpoint.support import SHAPES, assert_holds, build, make_optimizer, module_at, parameters, whole

FIXTURES = Path(__file__).with_name("fixtures")


def test_each_version_has_a_fixture():
    for version in range(1, VERSION + 1):
        Checkpoint(FIXTURES / f"version-{version}").verify()


@pytest.mark.ranks(2, 3)
def test_version_1_loads():
    """Two torch ranks saved it: rows of `build("rows", 1)` with a tied head, after an AdamW step at a rate of 0."""
    model = build("columns", 2)
    module_at(model, ["head"]).weight = model.embed.weight
    result = hp.load_checkpoint(FIXTURES / "version-1", model, optimizer := make_optimizer("ours", model))
    assert_holds(model, 1)
    assert result.extra == {"step": 1, "position": (3, 40)}
    assert result.rank_extra == ({"rank": hp.get_rank()} if hp.get_world_size() == 2 else None)
    assert optimizer.param_groups[0]["betas"] == (0.5, 0.75)
    for name in SHAPES:
        parameter = parameters(model)[name]
        state = optimizer.state[id(parameter)]
        moment = hp.get_platform().memory.to_numpy(hp.full_tensor(state["exp_avg"], like=parameter))
        np.testing.assert_array_equal(moment, whole(name, 100).astype(np.float32) / 2)
        assert state["step"] == 1


@pytest.mark.ranks(3)
def test_version_2_loads_onto_its_base_only():
    """Two torch ranks saved it: `build("rows", 1)` with only the embedding trainable."""
    with pytest.raises(hp.CheckpointError, match="the base has changed"):
        hp.load_checkpoint(FIXTURES / "version-2", build("columns", 2))
    model = build("columns", 1)
    hp.get_platform().memory.write(model.embed.weight, build("columns", 2).embed.weight)
    hp.load_checkpoint(FIXTURES / "version-2", model)
    assert_holds(model, 1)
