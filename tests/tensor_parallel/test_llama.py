import math
from functools import partial

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.models import Llama, LlamaConfig, MoE, MoEConfig
from hyper_parallel.models.llama_plan import context_parallel_plan, expert_parallel_plan, tensor_parallel_plan
from hyper_parallel.nn import dropout_keys
from hyper_parallel.tensor_parallel.layers import head_share
from tests.tensor_parallel import native
from tests.tensor_parallel.compare import assert_near, assert_trains_alike, randomize, sgd_step
from tests.tensor_parallel.test_styles import line

# Nothing here divides among 2, 3 or 4 ranks but the query heads.
AWKWARD = {"vocab_size": 37, "hidden_size": 14, "intermediate_size": 19, "num_hidden_layers": 1, "head_dim": 4}
EXTRAS = {"qkv_bias": True, "o_bias": True, "mlp_bias": True, "qk_norm": True, "hidden_dropout": 0.2}


def llama(device, **config):
    return native.placed(randomize(Llama(LlamaConfig(**AWKWARD | config))), device)


def batch(device, step, length=7):
    tokens = np.random.default_rng(step).integers(37, size=(2, length + 1))
    arrays = tokens[:, :-1], tokens[:, 1:], dropout_keys(step, np.arange(2), length)
    return [hp.get_platform().memory.from_numpy(array, device) for array in arrays]


@pytest.mark.ranks(1, 3, 4)
@pytest.mark.parametrize(
    ("kv_heads", "sequence_parallel", "recompute"), [(2, True, True), (12, True, False), (6, False, False)]
)
def test_llama_trains_as_one_process_does(platform, device, kv_heads, sequence_parallel, recompute):
    config = EXTRAS | {"num_attention_heads": 12, "num_key_value_heads": kv_heads, "tie_word_embeddings": recompute}
    mesh, reference, model = line(device), llama(device, **config), llama(device, **config)
    hp.parallelize_module(model, mesh, tensor_parallel_plan(model, sequence_parallel=sequence_parallel))
    if recompute:
        model.model.layers[0] = hp.checkpoint_wrapper(model.model.layers[0])

    def reference_loss(step):
        ids, labels, keys = batch(device, step)
        return platform.ops.cross_entropy(reference(ids, dropout_keys=keys), labels) / 14

    def loss(step):
        ids, labels, keys = batch(device, step)
        return hp.vocab_parallel_cross_entropy(model(ids, dropout_keys=keys), labels, mesh)

    assert_trains_alike(reference, model, reference_loss, loss)


@pytest.mark.ranks(4, backends=("torch",))
def test_a_hugging_face_llama_with_fewer_key_heads_than_ranks_needs_only_torch_s_plan(device):
    import transformers

    def build():
        config = transformers.LlamaConfig(**AWKWARD | {"hidden_size": 16}, num_attention_heads=8, num_key_value_heads=2)
        config._attn_implementation = "eager"
        return randomize(transformers.LlamaForCausalLM(config)).to(device)

    plan = dict.fromkeys(("**.[qkv]_proj", "**.gate_proj", "**.up_proj"), hp.ColwiseParallel())
    plan |= dict.fromkeys(("**.o_proj", "**.down_proj"), hp.RowwiseParallel())
    reference, model = build(), hp.parallelize_module(build(), line(device), plan)
    losses = [lambda step, net=net: net(ids := batch(device, step)[0], labels=ids).loss for net in (reference, model)]
    assert_trains_alike(reference, model, *losses)


@pytest.mark.ranks(3)
def test_query_heads_that_do_not_divide_are_refused(device):
    model = llama(device, num_attention_heads=4)
    with pytest.raises(ValueError, match=r"4 query heads of 'model.layers.0.self_attn.q_proj' do not divide among 3"):
        hp.parallelize_module(model, line(device), tensor_parallel_plan(model))


def test_every_query_head_meets_its_own_key_head():
    for heads in range(1, 37):
        divisors = [n for n in range(1, heads + 1) if heads % n == 0]
        for kv_heads, size in ((k, n) for k in divisors for n in divisors):
            shares = [head_share(heads, kv_heads, size, index) for index in range(size)]
            met = [share.held[used] for share in shares for used in share.used for _ in range(share.serves)]
            assert met == [head // (heads // kv_heads) for head in range(heads)]
            for share in shares:
                assert list(share.replicas) == [i for i in range(size) if shares[i].held == share.held]
                assert len(share.held) == kv_heads // math.gcd(kv_heads, size)


@pytest.mark.ranks(2)
def test_16_bits_stay_near_one_process_under_every_style(platform, device):
    config = MoEConfig(**AWKWARD, num_attention_heads=4, num_experts=2, o_bias=True)
    ids, labels, _ = batch(device, 0)

    def gradients(model, cut=lambda whole: whole, gather=lambda part: part):
        return sgd_step(model, lambda: platform.ops.cross_entropy(gather(model(cut(ids))), labels), 0)[1]

    expected = gradients(native.placed(randomize(MoE(config)), device))
    mesh = hp.init_device_mesh(device, (1, 2), mesh_dim_names=("alone", "both"))
    both, policy = mesh["both"], hp.MixedPrecisionPolicy("float16", "float32")
    for style in ("tensor", "context", "expert"):
        model, edges = native.placed(randomize(MoE(config)), device), ()
        if style == "tensor":
            hp.parallelize_module(model, both, tensor_parallel_plan(model, loss_parallel=False))
        elif style == "context":
            hp.parallelize_module(model, both, context_parallel_plan(model, "ring"))
            edges = partial(hp.shard_sequence, device_mesh=both), partial(hp.gather_sequence, device_mesh=both)
        else:
            hp.parallelize_module(model, both, expert_parallel_plan(model, chunks=2))
            hp.fully_shard(model.model.layers[0].mlp.experts, mesh=mesh["alone"], mp_policy=policy)
        hp.fully_shard(model, mesh=mesh["alone"] if style == "tensor" else both, mp_policy=policy)
        if style == "context":
            model.set_gradient_divide_factor(1)
        for name, grad in gradients(model, *edges).items():
            assert_near(grad, expected[name], f"{style}: {name}", tolerance=3e-2)


@pytest.mark.ranks(2, backends=("torch",))
def test_torch_compile_leaves_the_collectives_of_every_style_alone(platform, device):
    import torch

    config = MoEConfig(**AWKWARD, num_attention_heads=4, num_experts=2)
    mesh = hp.init_device_mesh(device, (1, 2), mesh_dim_names=("alone", "tp"))
    reference, model = (randomize(MoE(config)).to(device) for _ in range(2))
    hp.parallelize_module(model, mesh["tp"], tensor_parallel_plan(model, loss_parallel=False))
    hp.parallelize_module(model, mesh["alone"], context_parallel_plan(model) | expert_parallel_plan(model, chunks=2))

    def loss(net):
        return lambda step: platform.ops.cross_entropy(net(batch(device, step)[0]), batch(device, step)[1]) / 14

    assert_trains_alike(reference, model, loss(reference), loss(torch.compile(model, backend="eager")))
