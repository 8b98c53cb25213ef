import math

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.models import Llama, LlamaConfig
from hyper_parallel.models.llama_plan import tensor_parallel_plan
from hyper_parallel.nn import dropout_keys
from hyper_parallel.tensor_parallel.heads import head_share
from tests.tensor_parallel import native
from tests.tensor_parallel.compare import assert_trains_alike, randomize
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
