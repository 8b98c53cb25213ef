"""A Llama-3-style model under dp_shard 2 x cp 2 x tp 2 on eight ranks, against one process."""

import contextlib
from unittest import mock

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.models import Llama, LlamaConfig
from hyper_parallel.models.llama_plan import context_parallel_plan, tensor_parallel_plan
from hyper_parallel.nn import AttentionMask, dropout_keys
from hyper_parallel.platform.common import collectives
from tests.tensor_parallel import native
from tests.tensor_parallel.compare import Mismatch, assert_near, assert_replicas_are_bit_equal, randomize, sgd_step

LLAMA_3 = {"vocab_size": 101, "hidden_size": 256, "intermediate_size": 171, "num_hidden_layers": 2}
LLAMA_3 |= {"num_attention_heads": 8, "num_key_value_heads": 4, "rope_theta": 500000.0}
SMALL = LLAMA_3 | {"hidden_size": 32, "intermediate_size": 19, "num_hidden_layers": 1}
SAMPLES, LENGTH, RATE = 4, 19, 0.05


def batch(step):
    """Labels are shifted before anything is cut, and each rank has another number of them that count."""
    random = np.random.default_rng(step)
    tokens = random.integers(101, size=(SAMPLES, LENGTH + 1))
    labels = np.where(np.arange(LENGTH) < random.integers(12, size=(SAMPLES, 1)), -100, tokens[:, 1:])
    documents = np.cumsum(random.random((SAMPLES, LENGTH)) < 0.1, 1)
    return tokens[:, :-1], labels, documents, dropout_keys(step, np.arange(SAMPLES), LENGTH)


def loss_of(model, step, device, cut, cross_entropy):
    arrays = batch(step)
    ids, labels, documents, keys = (cut(hp.get_platform().memory.from_numpy(array, device)) for array in arrays)
    logits = model(ids, mask=AttentionMask(document_ids=documents), dropout_keys=keys)
    return cross_entropy(logits, labels) / float((arrays[1] != -100).sum())


def check(device, config, steps, mode="ring", balanced=False, recompute=False, sharded_over=("dp_shard", "cp")):
    platform = hp.get_platform()
    mesh = hp.init_device_mesh(device, (2, 2, 2), mesh_dim_names=("dp_shard", "cp", "tp"))

    def build():
        return native.placed(randomize(Llama(LlamaConfig(**config))), device)

    model = build()
    hp.parallelize_module(model, mesh["tp"], tensor_parallel_plan(model))
    plan = context_parallel_plan(model, mode, balanced_inputs=balanced, tensor_parallel_size=2)
    hp.parallelize_module(model, mesh["cp"], plan)
    if recompute:
        hp.apply_activation_checkpointing(model, "full")
    for module in (*model.model.layers, model):
        hp.fully_shard(module, mesh=mesh[sharded_over].flatten("weights"))
    model.set_gradient_divide_factor(1)

    def cut(tensor):
        return hp.shard_sequence(hp.shard_sequence(tensor, mesh["dp_shard"], 0), mesh["cp"], balanced=balanced)

    def cross_entropy(logits, labels):
        return hp.vocab_parallel_cross_entropy(logits, labels, mesh["tp"], reduction="sum")

    results = []
    for step in range(steps):
        own, grads = sgd_step(model, lambda step=step: loss_of(model, step, device, cut, cross_entropy), RATE)
        term = platform.memory.from_numpy(np.float32([own]), device)
        total = hp.DTensor.from_local(term, mesh["dp_shard", "cp"], [hp.Partial()] * 2).full_tensor()
        results.append((platform.memory.to_numpy(total)[0], grads if hp.get_rank() == 0 else None))
    assert_replicas_are_bit_equal(model)
    if hp.get_rank() == 0:
        compare(build(), results, device)


def compare(reference, results, device):
    cross_entropy = hp.get_platform().ops.cross_entropy
    for step, (loss, grads) in enumerate(results):
        expected, expected_grads = sgd_step(
            reference, lambda step=step: loss_of(reference, step, device, lambda whole: whole, cross_entropy), RATE
        )
        assert_near(loss, expected, f"the loss of step {step}", floor=0)
        assert grads.keys() == expected_grads.keys()
        for name, grad in grads.items():
            assert_near(grad, expected_grads[name], f"the gradient of {name} in step {step}", floor=0)


@pytest.mark.ranks(8, links=("default", "stand-in"))
def test_the_loss_and_every_gradient_are_those_of_one_process(device):
    check(device, LLAMA_3, steps=10)


@pytest.mark.ranks(8)
@pytest.mark.parametrize(("mode", "balanced"), [("ulysses", False), ("gather", True), ("ring", True)])
def test_so_they_are_with_ties_biases_dropout_one_key_head_and_recompute(device, mode, balanced):
    extras = {"tie_word_embeddings": True, "o_bias": True, "mlp_bias": True, "qk_norm": True, "hidden_dropout": 0.1}
    check(device, SMALL | extras | {"num_key_value_heads": 1, "sliding_window": 7}, 3, mode, balanced, recompute=True)


def caught(message):
    return pytest.raises(Mismatch, match=message) if hp.get_rank() == 0 else contextlib.nullcontext()


@pytest.mark.ranks(8)
def test_it_fails_without_the_sum_over_cp(device):
    with caught("the gradient of .* in step 0"):
        check(device, LLAMA_3, steps=1, sharded_over=("dp_shard",))


@pytest.mark.ranks(8)
def test_it_fails_with_the_gradients_of_norms_zeroed(device):
    def zeroed(self, *grads):
        return [grad * 0 for grad in grads]

    with (
        mock.patch.object(collectives._SumGradients, "backward", zeroed),
        caught("the gradient of .*norm.weight in step 0"),
    ):
        check(device, LLAMA_3, steps=1)
