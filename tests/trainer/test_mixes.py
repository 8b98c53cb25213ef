"""Seeded mixes of every kind of parallelism, each against one process.

`HYPER_PARALLEL_TEST_MIXES=100-160` draws those seeds instead.
"""

import itertools
import math
import os
import random

import pytest

from tests.trainer.runs import assert_same_gradients, every_gradient, small_config

AXES = ("dp_replicate", "dp_shard", "tp", "cp", "pp")
SHAPES = [sizes for sizes in itertools.product((1, 2, 3, 4), repeat=5) if math.prod(sizes) <= 8 and sizes.count(1) < 4]
SEEDS = {"torch": range(10), "mindspore": range(10, 14)}


def draw_mix(seed):
    """The number of ranks, and the changes to the small config. Nothing divides evenly unless it has to."""
    draw = random.Random(seed)
    choose, coin = draw.choice, lambda: draw.random() < 0.5
    (shape,) = draw.choices(SHAPES, [4 if sizes.count(2) == 3 else 1 for sizes in SHAPES])
    layout = dict(zip(AXES, shape))
    heads = layout["tp"] * layout["cp"] * choose((1, 2))
    layout |= {
        "cp_mode": choose(("ring", "ulysses", "gather")),
        "pp_schedule": choose(("gpipe", "1f1b", "interleaved", "zero_bubble")),
        **{key: coin() for key in ("sequence_parallel", "reshard_after_forward", "reduce_every_micro_batch")},
    }
    stages = layout["pp"] * (2 if layout["pp"] > 1 and layout["pp_schedule"] == "interleaved" else 1)
    model = {
        **{"num_hidden_layers": stages + choose((0, 1)), "vocab_size": 257, "hidden_size": 10, "head_dim": 4},
        **{
            "num_attention_heads": heads,
            "num_key_value_heads": choose([n for n in (1, 2, 3, heads) if heads % n == 0]),
        },
        **{key: coin() for key in ("tie_word_embeddings", "qkv_bias", "qk_norm")},
        **{"hidden_dropout": choose((0, 0.1)), "sliding_window": choose((None, None, 5))},
    }
    if draw.random() < (0.6 if layout["dp_shard"] > 1 else 0.25):
        layout["ep"] = choose([n for n in (2, 3, 4) if layout["dp_shard"] % n == 0] or [1])
        model |= {"name": "moe", "num_experts": layout["ep"] * choose((2, 3)), "intermediate_size": 7}
        model["shared_expert_intermediate_size"] = choose((0, 5))
    micro, accumulated = choose((1, 2)), choose((1, 2, 3))
    train = {
        "accelerator": layout,
        "gradient_checkpointing": {"activation_checkpoint": choose(("off", "full", "selective"))},
        "global_batch_size": micro * accumulated * layout["dp_replicate"] * layout["dp_shard"],
        "micro_batch_size": micro,
        "optimizer": {"eps": 1e-4},  # or AdamW would blow the rounding of a gradient near zero up to a whole step
        "max_steps": 3,
        "seed": seed,
    }
    return math.prod(shape), {"model": model, "train": train, "data.max_seq_len": choose((13, 16))}


def cases(seeds_by_backend=SEEDS):
    first, _, last = os.environ.get("HYPER_PARALLEL_TEST_MIXES", "").partition("-")
    for backend, seeds in seeds_by_backend.items():
        chosen = range(int(first), int(last or first) + 1) if first else seeds
        yield from ((backend, seed) for seed in sorted(chosen, key=lambda seed: draw_mix(seed)[0]))  # to reuse ranks


@pytest.mark.parametrize(["backend", "seed"], list(cases()))
def test_a_mix_has_the_gradients_of_one_process(on_all_ranks, plainly, tmp_path, backend, seed):
    ranks, changes = draw_mix(seed)
    print(ranks, changes)
    config = small_config(tmp_path, changes)
    assert_same_gradients(on_all_ranks(backend, ranks, every_gradient, config), plainly(config))


def features(seed):
    train = draw_mix(seed)[1]["train"]
    layout = train["accelerator"]
    share = train["global_batch_size"] // layout["dp_replicate"] // layout["dp_shard"]
    others = {
        "recompute": train["gradient_checkpointing"]["activation_checkpoint"] != "off",
        "accumulation": share > train["micro_batch_size"],
    }
    return {axis for axis in (*AXES, "ep") if layout.get(axis, 1) > 1} | set(filter(others.get, others))


def test_the_seeds_cover_each_feature_on_each_backend_and_every_pair():
    wanted = {*AXES, "ep", "recompute", "accumulation"}
    for seeds in SEEDS.values():
        assert set().union(*map(features, seeds)) == wanted and max(draw_mix(seed)[0] for seed in seeds) == 8
    mixes = [features(seed) for seeds in SEEDS.values() for seed in seeds]
    assert [pair for pair in itertools.combinations(wanted, 2) if not any(set(pair) <= mix for mix in mixes)] == []
