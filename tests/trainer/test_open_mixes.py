"""Qwen3-MoE and DeepSeek-V3 in the seeded mixes of `tests.trainer.test_mixes`, some with LoRA or Muon."""

import random
import typing

import pytest

from hyper_parallel.pipeline.generators import usual_stages_per_rank
from hyper_parallel.trainer.config import AcceleratorConfig
from tests.models.open_models import YARN
from tests.trainer.runs import assert_same_gradients, every_gradient, small_config
from tests.trainer.test_mixes import cases, draw_mix
from tests.trainer.test_savings import packed_config

# With about one seed in a hundred, the optimizer blows rounding up past the tolerance after the first step.
SEEDS = {"torch": (0, 7), "mindspore": (26, 27)}
SCHEDULES = typing.get_args(AcceleratorConfig.model_fields["pp_schedule"].annotation)


def draw_open_mix(seed):
    ranks, changes = draw_mix(seed)
    draw, train, drawn = random.Random(f"open {seed}"), changes["train"], changes["model"]
    choose, layout = draw.choice, train["accelerator"]
    layout["ep"] = choose([n for n in (1, 2, 2, 3, 4) if layout["dp_shard"] % n == 0])
    layout["ep_chunks"] = choose((None, 2)) if layout["ep"] > 1 else None
    layout["pp_schedule"] = choose(SCHEDULES)
    stages = layout["pp"] * (usual_stages_per_rank(layout["pp_schedule"]) if layout["pp"] > 1 else 1)
    layers, groups = stages + choose((1, 2)), layout["ep"] * choose((1, 2))
    model = {key: drawn[key] for key in ("vocab_size", "hidden_size", "num_attention_heads", "tie_word_embeddings")}
    model |= {"num_hidden_layers": layers, "head_dim": 4, "moe_intermediate_size": 7, "num_experts": 3 * groups}
    model |= {"attention_bias": drawn["qkv_bias"], "norm_topk_prob": choose((True, False))}
    model |= {"router_aux_loss_coef": choose((0, 0.5)), "rope_scaling": choose((None, YARN))}
    if seed % 2:
        model |= {"name": "qwen3_moe", "mlp_only_layers": draw.sample(range(layers), choose((0, layers // 2)))}
        model |= {key: drawn[key] for key in ("num_key_value_heads", "sliding_window")}
        model["router_aux_loss_scope"] = choose(("layer", "model"))
    else:
        model |= {"name": "deepseek_v3", "num_key_value_heads": None, "first_k_dense_replace": draw.randrange(layers)}
        model |= {"q_lora_rank": choose((None, 5)), "kv_lora_rank": 7, "qk_nope_head_dim": 3}
        model |= {"v_head_dim": choose((5, 9)), "n_shared_experts": choose((0, 1, 2)), "router_bias_update_rate": 0.02}
        model |= {"n_group": groups, "topk_group": draw.randint(1, groups), "rope_interleave": choose((True, False))}
    model["lora"] = {"r": choose((0, 0, 3))}
    train["optimizer"]["name"] = choose(("adamw", "adamw", "muon"))
    return ranks, choose((small_config, packed_config)), changes | {"model": model}


@pytest.mark.parametrize(["backend", "seed"], list(cases(SEEDS)))
def test_a_mix_has_the_gradients_and_loads_of_one_process(on_all_ranks, pool, tmp_path, backend, seed):
    ranks, make_config, changes = draw_open_mix(seed)
    print(ranks, make_config.__name__, changes)
    alone = changes["train"] | {"accelerator": {}, "gradient_checkpointing": {}, "fused_loss": False}
    # Muon blows the backends' different rounding up past the tolerance, even on one process.
    reference = backend if alone["optimizer"]["name"] == "muon" else "torch"
    (expected,) = pool.shared(reference, 1).run(every_gradient, make_config(tmp_path, changes | {"train": alone}))
    rows_by_rank = on_all_ranks(backend, ranks, every_gradient, make_config(tmp_path, changes))
    assert_same_gradients(rows_by_rank, expected)
    assert [row["expert_load"] for row in rows_by_rank[0]] == [row["expert_load"] for row in expected]
