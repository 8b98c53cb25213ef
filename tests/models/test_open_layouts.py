"""Qwen3-MoE and DeepSeek-V3 in the trainer's layouts, against one process, and as `plan` sizes them."""

import json
import warnings

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import models
from hyper_parallel.expert_parallel.balancing import routers_of
from hyper_parallel.planner.traffic import bytes_sent
from hyper_parallel.trainer import Trainer, load_config
from hyper_parallel.trainer.checks import checked
from hyper_parallel.trainer.memory.estimate import _saved_by_a_layer
from hyper_parallel.trainer.memory.share import Share
from hyper_parallel.trainer.verify import Verification
from tests import simulator
from tests.harness.pool import ROOT
from tests.models.open_models import DEEPSEEK, DEEPSEEK_V3, FP8, QWEN, QWEN3_30B, QWEN3_235B, YARN
from tests.planning.test_traffic import second_step
from tests.trainer.runs import TEXT, assert_same_curves, assert_same_gradients, command, every_gradient, small_config
from tests.trainer.test_savings import packed_config
from tests.verification.test_configs import report_of

RECOMPUTE = "train.gradient_checkpointing.activation_checkpoint"
_LOSS = {"router_aux_loss_coef": 0.5, "num_hidden_layers": 4, "vocab_size": 257}
# In four stages, Qwen's second and last have no experts, and DeepSeek's first two.
MODELS = {
    "qwen": {**QWEN, **_LOSS, "name": "qwen3_moe", "mlp_only_layers": [1, 3], "router_aux_loss_scope": "model"},
    "deepseek": {**DEEPSEEK, **_LOSS, "name": "deepseek_v3", "first_k_dense_replace": 2, "attention_bias": True}
    | {"rope_scaling": YARN | {"mscale_all_dim": 1.0}, "router_bias_update_rate": 0.02},
}
MODELS["deepseek, plain"] = MODELS["deepseek"] | {"q_lora_rank": None, "n_shared_experts": 0, "num_hidden_layers": 3}
# The first four are compared with their plans.
LAYOUTS = [
    ("deepseek", {"tp": 2, "cp": 2, "cp_mode": "ring"}, "selective"),
    ("qwen", {"pp": 2, "ep": 2, "pp_schedule": "zbv_zero_bubble"}, "full"),
    ("deepseek", {"tp": 2, "sequence_parallel": False, "cp": 2, "cp_mode": "ulysses"}, "off"),
    ("deepseek", {"pp": 2, "ep": 2, "pp_schedule": "zero_bubble"}, "off"),
    ("deepseek", {"pp": 2, "cp": 2, "cp_mode": "gather", "pp_schedule": "interleaved"}, "off"),
    ("deepseek, plain", {"tp": 2, "ep": 2, "ep_chunks": 2}, "off"),
    ("qwen", {"pp": 4, "pp_schedule": "gpipe"}, "off"),
    ("qwen", {"dp_replicate": 2, "tp": 2}, "off"),
]


def settings(model, layout=None, recompute="off"):
    train = {"global_batch_size": 4, "micro_batch_size": 2, "accelerator": layout or {}}
    return {"model": MODELS[model], "train": train, RECOMPUTE: recompute}


@pytest.fixture(scope="module")
def expected(pool, tmp_path_factory):
    """One process on torch, without the fused loss, serves both backends."""
    folder, alone = tmp_path_factory.mktemp("alone"), {"train.fused_loss": False}
    return {
        model: pool.shared("torch", 1).run(every_gradient, packed_config(folder, settings(model) | alone))[0]
        for model in MODELS
    }


def test_packed_documents_give_the_gradients_and_loads_of_one_process(pool, backend, expected, tmp_path):
    for model, layout, recompute in LAYOUTS:
        config = packed_config(tmp_path, settings(model, layout, recompute))
        rows_by_rank = pool.shared(backend, 4).run(every_gradient, config)
        assert_same_gradients(rows_by_rank, expected[model])
        loads = [[row["expert_load"] for row in rows] for rows in (rows_by_rank[0], expected[model])]
        assert loads[0] == loads[1], layout


@pytest.mark.parametrize("backend", ["torch"])
def test_the_planned_bytes_and_parameters_are_exact(pool, backend, tmp_path):
    for model, layout, recompute in LAYOUTS[:4]:
        config = checked(small_config(tmp_path, settings(model, layout, recompute)), 4)
        (tmp_path / "corpus.txt").write_text(TEXT * 50, encoding="utf-8")  # far from its end, which is padded
        sent, parameters = pool.shared(backend, 4).run(second_step, config)[0]
        planned = bytes_sent(Share(config, "shm"))
        assert planned.pop("ep") == pytest.approx(sent.pop("ep"), rel=0.35), layout  # the router decides
        assert planned == sent, layout
        assert models.get_model_spec(config.model.name).parameter_count(config.model) == parameters


@pytest.mark.ranks(1, backends=("torch",))
def test_a_layer_keeps_about_what_is_planned_and_its_operations_are_counted(platform, tmp_path):
    for name in MODELS:
        config = checked(small_config(tmp_path, settings(name) | {"data.max_seq_len": 96}), 1)
        spec, share, saved, marks = models.get_model_spec(config.model.name), Share(config, "gloo"), [], []
        model = spec.model_class(spec.configure(config.model), layers=[2])
        for register in model.model.layers[2].register_forward_pre_hook, model.model.layers[2].register_forward_hook:
            register(lambda *_, marks=marks, saved=saved: marks.append(len(saved)))
        with platform.autograd.swap_saved(saved.append):
            model(platform.memory.from_numpy(np.arange(192).reshape(2, 96), "cpu"))
        sizes = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in saved[slice(*marks)]}
        weights = {weight.data_ptr() for weight in model.parameters()}
        measured = sum(size for address, size in sizes.items() if address not in weights)
        assert _saved_by_a_layer(share, share.feed_forwards[2]) == pytest.approx(measured, rel=0.15), name
    cost = Trainer(config.with_values({"data.max_seq_len": 8}), resume=False)._cost
    attention, mixture = 24 * (4 * 14 + 18) + 10 * 4 * 11 + 4 * 5 * 24, 24 * (12 + 3 * 3 * 12)
    assert cost.per_token == 6 * (3 * attention + 2 * 3 * 24 * 22 + mixture + 24 * 257)
    assert cost.attention == [(6 * 4 * (14 + 5), None)] * 3


def test_the_configs_on_the_hub_have_their_published_sizes(tmp_path):
    examples = ROOT / "examples"
    for given, example, ranks, count in [
        (QWEN3_30B, examples / "qwen3_30b_a3b.yaml", 32, 30_532_122_624),
        (QWEN3_235B, None, 8, 235_093_634_560),
        (DEEPSEEK_V3 | {"quantization_config": FP8}, examples / "deepseek_v3.yaml", 2048, 671_026_404_352),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(given))
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            assert command("plan", tmp_path, "--world-size=8").startswith(f"{given['model_type']} with {count:,} ")
        assert any("not quantized" in str(each.message) for each in heard) == ("quantization_config" in given)
        if example:
            planned = json.loads(command("plan", example, f"--world-size={ranks}", "--json"))
            assert planned["parameters"] == count and planned["memory"]["peak"] < 80 << 30


@pytest.mark.parametrize("example", ["qwen3_30b_a3b.yaml", "deepseek_v3.yaml"])
@pytest.mark.parametrize("backend", ["torch"])
def test_the_example_passes_verify(pool, backend, example):
    small = ["--data.max_seq_len=16", "--model.num_attention_heads=4", "--train.global_batch_size=4"]
    small += ["--train.accelerator.ep=2", *["--train.accelerator.pp=2"] * ("deepseek" in example)]
    verification = Verification(load_config(ROOT / "examples" / example, [*small, f"--train.backend={backend}"]), 4, 2)
    assert "model is shrunk" in " ".join(verification.notes)
    assert (report := report_of(pool, verification)).passed, str(report)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch"])
def test_compiled(pool, backend, expected, tmp_path):
    compiled = {"train.compile": True, "train.compile_backend": "aot_eager"}
    config = packed_config(tmp_path, settings("deepseek") | compiled)
    assert_same_gradients(pool.shared(backend, 1).run(every_gradient, config), expected["deepseek"])


def steps_in_16_bits(config):
    rows = [(trainer := Trainer(config, resume=False)).step(), trainer.step()]
    biases = [router.e_score_correction_bias for _, router in routers_of(trainer.parts[0])]
    assert {hp.get_platform().memory.dtype_name(each) for each in biases} == {"float32"}
    return rows


@pytest.mark.parametrize("backend", ["torch"])
def test_mixed_precision(pool, backend, expected, tmp_path):
    config = packed_config(tmp_path, settings("deepseek", {"tp": 2}) | {"train.mixed_precision.enabled": True})
    assert_same_curves(pool.shared(backend, 2).run(steps_in_16_bits, config)[0], expected["deepseek"][:2], 0.05)


def steps_and_syncs(config):
    rows = [(trainer := Trainer(config, resume=False)).step(), trainer.step()]
    report = simulator.measure(lambda: rows.append(trainer.step()), warm_ups=0)
    assert not report.faults and not report.warnings
    return rows, report.syncs


@pytest.mark.parametrize("backend", ["torch"])
def test_on_a_device_the_host_waits_only_for_the_experts(pool, backend, expected, tmp_path):
    for model in ("qwen", "deepseek"):
        config = packed_config(tmp_path, settings(model, {"ep": 2}) | {"train.device": "npu"})
        for rows, syncs in pool.shared(backend, 2, "simulated").run(steps_and_syncs, config):
            assert_same_curves(rows, expected[model])
            # One for each of two mixtures, one for the load, and two of the trainer's.
            assert syncs.total() == 2 + 1 + 2, syncs
