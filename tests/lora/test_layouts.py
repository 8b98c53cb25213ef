"""LoRA on our own layers gives one process's loss and gradients in every layout."""

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import models, nn
from hyper_parallel.core.axes import axes_of
from hyper_parallel.core.optimizer import step_optimizer
from hyper_parallel.nn.dropout import thinned
from hyper_parallel.platform import autograd, memory, modules
from hyper_parallel.platform.common.walk import named_parameters
from hyper_parallel.trainer import Trainer
from tests.families.compare import mesh_of
from tests.trainer.runs import assert_same_gradients, every_gradient, small_config

DENSE = {"model.lora": {"r": 3, "dropout": 0.2}, "model.num_key_value_heads": 1, "model.qkv_bias": True}
HEAD = {"model.lora": {"r": 1, "target_modules": ["lm_head", "1.mlp.down_proj"]}, "model.tie_word_embeddings": True}
EXPERTS = {
    "model": {"name": "moe", "num_experts": 6, "shared_expert_intermediate_size": 5},
    "model.lora": {"r": 2, "target_modules": ["v_proj", "gate", "gate_proj", "up_proj", "down_proj"]},
}
LATENT = {
    "model": {"name": "deepseek_v3", "num_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1},
    "model.args": {"q_lora_rank": 6, "kv_lora_rank": 5, "moe_intermediate_size": 6},
    "model.num_key_value_heads": None,
    "model.lora": {"r": 2, "dropout": 0.2},
}
FULL, SELECTIVE = ({"train.gradient_checkpointing.activation_checkpoint": mode} for mode in ("full", "selective"))
SHORT = {"train.max_steps": 3, "train.global_batch_size": 8, "train.optimizer.eps": 1e-4}


def layout(**sizes):
    return {"train.accelerator": sizes}


RUNS = {
    "dense": (DENSE, {1: [{}], 3: [layout(cp=3) | FULL], 4: [layout(tp=2, cp=2) | SELECTIVE, layout(tp=2, pp=2)]}),
    "latent": (LATENT, {2: [layout(tp=2)]}),
    "head": (HEAD, {2: [layout(tp=2, sequence_parallel=False), layout(pp=2, pp_schedule="zero_bubble")]}),
    "experts": (EXPERTS, {2: [layout(ep=2, ep_chunks=2)], 4: [layout(tp=2, ep=2) | FULL, layout(pp=2, ep=2)]}),
}


@pytest.mark.parametrize("kind", RUNS)
def test_the_trainer(on_all_ranks, plainly, tmp_path, backend, kind):
    model, layouts = RUNS[kind]
    config = small_config(tmp_path, SHORT | model)
    expected = plainly(config)
    assert all(".lora_" in name and grad.any() for name, grad in expected[-1]["grads"].items())
    for ranks, changes in layouts.items():
        for change in changes:
            assert_same_gradients(on_all_ranks(backend, ranks, every_gradient, config.with_values(change)), expected)


def test_muon_takes_each_experts_factors(on_all_ranks, first_backend, tmp_path):
    config = small_config(tmp_path, SHORT | EXPERTS | {"train.optimizer.name": "muon"})
    (expected,) = on_all_ranks(first_backend, 1, every_gradient, config)
    split = config.with_values(layout(tp=2, ep=2))
    assert_same_gradients(on_all_ranks(first_backend, 4, every_gradient, split), expected)


def test_dropout_changes_the_gradients_and_no_evaluation(plainly, tmp_path):
    config = small_config(tmp_path, SHORT | DENSE | {"data.eval_ratio": 0.3, "train.optimizer.lr": 0})
    dropped, plain = (plainly(config.with_values({"model.lora.dropout": p}))[0] for p in (0.5, 0))
    assert dropped["eval_loss"] == plain["eval_loss"] and dropped["grad_norm"] != pytest.approx(plain["grad_norm"])


@pytest.mark.ranks(1)
def test_dropout_drops_its_share_of_each_feature_independently():
    keys = memory.from_numpy(nn.dropout_keys(1, np.arange(4), 500), "cpu")
    ones = memory.from_numpy(np.ones((4, 500, 70), np.float32), "cpu")
    first, second = (memory.to_numpy(thinned(ones, keys, 0.3, nn.Init(name=name))).reshape(2000, 70) for name in "ab")
    assert np.abs(first.mean(0) - 0.7).max() < 0.04
    assert np.abs(np.corrcoef(first.T, second.T) - np.eye(140)).max() < 0.12


SIZES = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 1, "initializer_range": 0.2}


def trainable(model):
    return [weight for _, weight in named_parameters(modules, model) if autograd.requires_grad(weight)]


def loss_of(model, step, data_rank, device):
    ids = memory.from_numpy(np.random.default_rng([step, data_rank]).integers(37, size=(2, 11)), device)
    keys = memory.from_numpy(nn.dropout_keys(step, [2 * data_rank, 2 * data_rank + 1], 11), device)
    return model(ids, dropout_keys=keys, labels=ids).loss


def assert_trains_alike(whole, model, device):
    data, right, found = axes_of(model).data, trainable(whole), trainable(model)
    rank, ranks = data.get_local_rank(), data.size()
    optimizers = [hp.AdamW(weights, 0.05, eps=1e-3) for weights in (right, found)]

    def take(step):
        _, wanted = autograd.value_and_grad(lambda: sum(loss_of(whole, step, r, device) for r in range(ranks)), right)
        _, grads = autograd.value_and_grad(lambda: loss_of(model, step, rank, device) * ranks, found)
        for weight, grad, expected in zip(found, grads, wanted, strict=True):
            np.testing.assert_allclose(*map(memory.to_numpy, (hp.full_grad(weight, grad), expected)), 2e-3, 2e-5)
        step_optimizer(optimizers[0], right, wanted)
        step_optimizer(optimizers[1], found, grads)

    for step in range(3):
        take(step)


@pytest.mark.ranks(2, links=("shm", "simulated"))
@pytest.mark.parametrize("axis", ["tp", "cp", "ep", "dp"])
def test_an_own_loop_may_adapt_before_or_after_it_splits(axis, device):
    def build():
        with hp.init_empty_weights():
            model = models.MoE(models.MoEConfig(**SIZES, num_experts=3, shared_expert_intermediate_size=7))
        return hp.materialize(model, device=device)

    mesh, options = mesh_of(device, **{axis: 2}), {"r": 2, "target_modules": ["experts", "o_proj"]}
    early = hp.parallelize(hp.apply_lora(build(), **options), mesh, recompute="full")
    assert_trains_alike(hp.apply_lora(build(), **options), early, device)
    with pytest.raises(ValueError, match="To adapt experts, call apply_lora first"):
        hp.apply_lora(late := hp.parallelize(build(), mesh), **options)
    assert_trains_alike(hp.apply_lora(build(), 3, dropout=0.3), hp.apply_lora(late, 3, dropout=0.3), device)


def costs_of_a_step(config):
    """The bytes of the weights, and those that a step sends."""
    trainer = Trainer(config, resume=False)
    loss, grads = trainer.gradients(trainer.batches.at(1))
    trainer.step()
    assert len(grads) == len(trainer.optimizer.state) == len(trainer.parameters)
    dtypes = {".lora_" in name: memory.dtype_name(weight) for name, weight in trainer.named_parameters}
    return loss, dtypes, sum(trainer.meshes.bytes_sent().values())


def test_frozen_weights_are_not_reduced_and_may_have_16_bits(on_ranks, tmp_path, backend):
    config = small_config(tmp_path, {"train.accelerator": {"dp_replicate": 2}, "train.micro_batch_size": None})
    *_, all_sent = on_ranks(backend, 2, costs_of_a_step, config)
    config = config.with_values({"model.lora": {"r": 1, "target_modules": ["q_proj"]}})
    loss, _, sent = on_ranks(backend, 2, costs_of_a_step, config)
    assert sent < all_sent / 50
    rounded, dtypes, _ = on_ranks(backend, 2, costs_of_a_step, config.with_values({"model.lora.base_dtype": "float16"}))
    assert dtypes == {True: "float32", False: "float16"} and 0 < abs(rounded - loss) < 1e-3 * loss


@pytest.mark.ranks(1)
def test_bad_arguments_change_nothing():
    model = models.MoE(models.MoEConfig(**SIZES))
    for arguments, message in (
        ({"r": 0}, "at least 1"),
        ({"r": -1}, "r: Input should be greater"),
        ({"target_modules": ["q_proj", "qproj"]}, "no 'qproj' that takes an adapter.*experts, gate, k_proj"),
        ({"target_modules": "embed_tokens"}, "no 'embed_tokens' that takes"),
        ({"target_modules": ["up_proj"]}, "Name both, or neither"),
        ({"target_modules": ["experts"], "dropout": 0.1}, "take no dropout"),
        ({"base_dtype": "int64"}, "base_dtype must be one of"),
    ):
        with pytest.raises(ValueError, match=message):
            hp.apply_lora(model, **arguments)
        assert len(trainable(model)) == len(list(named_parameters(modules, model)))
    with pytest.raises(ValueError, match="has adapters already"):
        hp.apply_lora(hp.apply_lora(model))
    with pytest.raises(TypeError, match="use PEFT's get_peft_model"):
        hp.apply_lora(nn.RMSNorm(3))
    with pytest.raises(ValueError, match="no module around"):
        hp.apply_lora(nn.LayerList([nn.Linear(2, 2)]), dropout=0.1)
    modules.set_training(model := hp.apply_lora(models.Llama(models.LlamaConfig(**SIZES)), dropout=0.1), True)
    ids = memory.zeros((1, 2), "int64", "cpu")
    with pytest.warns(UserWarning, match="given no dropout_keys"):
        autograd.value_and_grad(lambda: model(ids, labels=ids).loss, trainable(model))
