"""Muon in the trainer: each layout's updates, resuming, and the tools around a config."""

import itertools

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import nn
from hyper_parallel.errors import UsageError
from hyper_parallel.trainer import Trainer, load_config
from hyper_parallel.trainer.checks import fit_to_ranks
from hyper_parallel.trainer.idle_keys import idle_keys
from hyper_parallel.trainer.memory.estimate import memory_of
from hyper_parallel.trainer.memory.share import Share
from hyper_parallel.trainer.verify import Verification
from tests.contract.support import module_of, noise
from tests.harness.pool import ROOT
from tests.optim.muon_reference import assert_near
from tests.trainer.runs import small_config
from tests.verification.test_configs import report_of

MUON = {
    "train.optimizer": {"name": "muon", "eps": 1e-3, "ns_dtype": "float32", "lr_warmup_ratio": 0.3},
    "train.global_batch_size": 4,
    "train.micro_batch_size": 1,
    "train.max_steps": 3,
}
MODELS = {
    "llama": {"num_key_value_heads": 1, "tie_word_embeddings": True, "qkv_bias": True},
    "moe": {"name": "moe", "num_experts": 6, "router_aux_loss_coef": 0.0},
}
LAYOUTS = {
    "llama": [{"pp": 2, "tp": 2}, {"dp_replicate": 2, "tp": 2}, {"cp": 2}],
    "moe": [{"ep": 2, "tp": 2}, {"ep": 2}],
}


def weights_of(trainer):
    to_numpy = hp.get_platform().memory.to_numpy
    return {name: to_numpy(hp.full_tensor(p)) for name, p in trainer.named_parameters}


def updates(config, own=False):
    """What each step adds to this rank's weights."""
    options = {"lr": 0.01, "weight_decay": 0.01, "adamw_eps": 1e-3, "adjust_lr_fn": "match_rms_adamw"}
    trainer = Trainer(config, resume=False, optimizer=(lambda given: hp.Muon(given, **options)) if own else None)
    weights = [weights_of(trainer)]
    for _ in range(config.train.max_steps):
        row = trainer.step()
        assert [group["lr"] for group in trainer.optimizer.param_groups] == [row["lr"]] * 2
        weights.append(weights_of(trainer))
    return [{name: new[name] - old[name] for name in old} for old, new in itertools.pairwise(weights)]


def assert_same_updates(ranks, expected):
    assert {name for rank in ranks for name in rank[0]} >= set(expected[0])
    for rank in ranks:
        for found, wanted in zip(rank, expected, strict=True):
            for name in found.keys() & wanted.keys():
                assert_near(found[name], wanted[name], 2e-3, name)


@pytest.mark.parametrize(("backend", "model"), [("torch", "llama"), ("torch", "moe"), ("mindspore", "llama")])
def test_each_layout_and_backend_gives_the_updates_of_one_process(pool, pytestconfig, backend, model, tmp_path):
    config = small_config(tmp_path, {**MUON, "model": MODELS[model]})
    (expected,) = pool.shared((pytestconfig.getoption("backend") or ["torch"])[0], 1).run(updates, config)
    for layout in LAYOUTS[model][: 1 if backend == "mindspore" else None]:  # whose ranks are slow on few cores
        ranks = pool.shared(backend, 4).run(updates, config.with_values({"train.accelerator": layout}))
        assert_same_updates(ranks, expected)
    own = config.with_values({"train.optimizer": {"name": "adamw", "eps": 1e-8, "ns_dtype": None}})
    assert_same_updates(pool.shared(backend, 1).run(updates, own, True), expected)


def save_transformers_model(family, folder):
    import torch
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 256}
    sizes |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0} if family == "gpt2" else {}
    sizes |= {"num_local_experts": 5, "intermediate_size": 12, "num_key_value_heads": 1} if family == "mixtral" else {}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes, initializer_range=0.1, bos_token_id=0, eos_token_id=0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "family", "layouts"), [("torch", "gpt2", "tp pp"), ("torch", "mixtral", "tp ep")])
def test_models_of_transformers(pool, backend, family, layouts, tmp_path):
    pool.shared(backend, 1).run(save_transformers_model, family, tmp_path / "model")
    config = small_config(tmp_path, MUON)
    config = config.model_copy(update={"model": type(config.model)(name="hf", weights_path=str(tmp_path / "model"))})
    (expected,) = pool.shared(backend, 1).run(updates, config)
    layout = {"train.accelerator": dict.fromkeys(layouts.split(), 2)}
    assert_same_updates(pool.shared(backend, 4).run(updates, config.with_values(layout)), expected)


def run_example(overrides, stop_after=None):
    small = "model.hidden_size=16 model.intermediate_size=12 data.max_seq_len=16 train.global_batch_size=4"
    words = f"{small} train.max_steps=4 train.device=cpu train.optimizer.eps=1e-3 {overrides}".split()
    try:
        trainer = Trainer(config := load_config(ROOT / "examples" / "muon.yaml", [f"--{word}" for word in words]))
    except UsageError as error:
        return str(error)
    rows, memory = trainer.run(stop_after), hp.get_platform().memory
    state = [value for own in trainer.optimizer.state.values() for key, value in own.items() if key != "step"]
    planned = memory_of(Share(fit_to_ranks(config, hp.get_world_size()), "shm")).optimizer
    assert not idle_keys(config) and planned == sum(4 * np.prod(memory.shape_of(tensor)) for tensor in state)
    return rows, weights_of(trainer)


def test_the_example_resumes_in_another_layout_and_backend_but_not_with_adamw(pool, pytestconfig, backend, tmp_path):
    other = next(
        (name for name in pytestconfig.getoption("backend") or ("torch", "mindspore") if name != backend), backend
    )
    folder = f"train.checkpoint.output_dir={tmp_path}/"
    ((rows, expected),) = pool.shared(backend, 1).run(run_example, f"{folder}whole")
    pool.shared(backend, 2).run(run_example, f"{folder}cut train.accelerator.tp=2", 2)
    for message in pool.shared(backend, 2).run(run_example, f"{folder}cut train.optimizer.name=adamw"):
        assert "holds the state of muon, but train.optimizer.name is adamw" in message
    later, found = pool.shared(other, 2).run(run_example, f"{folder}cut train.accelerator.ep=2")[0]
    assert [row["step"] for row in later] == [3, 4] and rows[-1]["loss"] < rows[0]["loss"]
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], 0, 2e-5, err_msg=name)


@pytest.mark.parametrize("backend", ["torch"])
def test_verify_passes_a_config_in_16_bits(pool, backend, tmp_path):
    changes = {"train.backend": backend, "train.accelerator.tp": 2, "train.mixed_precision.enabled": True}
    config = small_config(tmp_path, {**MUON, **changes, "train.optimizer.ns_dtype": "bfloat16"})
    report = report_of(pool, Verification(config, 2, 3))
    assert report.passed, str(report)


@pytest.mark.ranks(2)
def test_verify_hands_muon_a_model_whose_stages_share_a_hidden_matrix(platform):
    def stage(outputs):
        def forward(self, x):
            return self.own(platform.ops.tanh(self.shared(x)))

        return module_of(platform, forward, shared=nn.Linear(4, 4), own=nn.Linear(4, outputs, True))

    def make_model():
        model = module_of(platform, lambda self, x: self.late(self.early(x)), early=stage(4), late=stage(3))
        model.late.shared.weight = model.early.shared.weight
        return model

    def loss(output, target):
        return platform.ops.mean((output - target) ** 2)

    def pipelined(model, mesh):
        rank, ties = hp.get_rank(), {"shared": "shared.weight"}
        return hp.ScheduleGPipe(hp.PipelineStage((model.early, model.late)[rank], rank, 2, tied_weights=ties), 2, loss)

    def batch(step):
        return tuple(platform.memory.from_numpy(noise(step, shape=(8, width)), "cpu") for width in (4, 3))

    hp.verify(make_model, pipelined, batch, loss, mesh={"pp": 2}, make_optimizer=hp.Muon)


def test_muons_keys_are_idle_under_another_optimizer():
    adamw = load_config("demo", ["--train.optimizer.ns_steps=3"])
    assert idle_keys(adamw) == ["train.optimizer.ns_steps has no effect: train.optimizer.name is adamw."]
    muon = adamw.with_values({"train.optimizer": {"name": "muon", "eps": 1e-6}})
    assert not idle_keys(muon)
    (sentence,) = idle_keys(muon, has_own_optimizer=True)
    assert "optimizer.name and" in sentence and "ns_steps" in sentence
