import copy
import pickle

import numpy as np
import pytest

from hyper_parallel import nn
from hyper_parallel.models import Llama, LlamaConfig
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.common.walk import named_modules, named_parameters

SMALL = {
    "vocab_size": 19,
    "hidden_size": 16,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}
EXTRAS = {"head_dim": 6, "qkv_bias": True, "o_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
IDS = np.random.default_rng(0).integers(0, 19, (2, 7))


def tensor(array):
    return get_platform().memory.from_numpy(np.asarray(array), "cpu")


def values(result):
    return get_platform().memory.to_numpy(result)


def weights(model, repeats=False):
    return {name: values(p) for name, p in named_parameters(get_platform().modules, model, repeats=repeats)}


def loss_and_gradients(options):
    platform, model = get_platform(), Llama(LlamaConfig(**SMALL, **options), seed=3)
    names, parameters = zip(*named_parameters(platform.modules, model))
    keys = tensor(nn.dropout_keys(1, np.arange(2), 7))
    loss, grads = platform.autograd.value_and_grad(
        lambda: platform.ops.cross_entropy(model(tensor(IDS), dropout_keys=keys), tensor(IDS[::-1])), parameters
    )
    return {"loss": float(loss), **dict(zip(names, map(values, grads)))}


@pytest.mark.parametrize("options", [EXTRAS, {"qk_norm": True, "sliding_window": 3, "hidden_dropout": 0.3}])
def test_backends_agree_on_every_gradient(pool, pytestconfig, options):
    link = pytestconfig.getoption("link")
    ours, theirs = (pool.shared(b, 1, link, "cpu").run(loss_and_gradients, options)[0] for b in ("torch", "mindspore"))
    assert ours.keys() == theirs.keys()
    for name, value in ours.items():
        np.testing.assert_allclose(value, theirs[name], rtol=1e-4, atol=1e-4, err_msg=name)


@pytest.mark.ranks(1, backends=("torch",))
def test_gives_the_logits_of_transformers(platform):
    import transformers

    shared = {**SMALL, "head_dim": 6, "mlp_bias": True, "tie_word_embeddings": True}
    ours = Llama(LlamaConfig(**shared, qkv_bias=True, o_bias=True))
    for parameter in ours.parameters():
        parameter.data.normal_(std=0.3)
    theirs = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shared, attention_bias=True))
    theirs.load_state_dict(ours.state_dict())
    np.testing.assert_allclose(values(ours(tensor(IDS))), values(theirs(tensor(IDS)).logits), atol=1e-5)


@pytest.mark.ranks(1)
def test_parts_keep_their_names_and_weights(platform):
    config = LlamaConfig(**SMALL, **EXTRAS)
    whole = Llama(config, seed=1)
    last = Llama(config, seed=1, layers=[1], first=False)
    first = Llama(config, seed=1, layers=[0], last=False)
    assert whole.lm_head.weight is whole.model.embed_tokens.weight
    assert [name for name in weights(last) if "layers.0" in name] == []
    np.testing.assert_equal({**weights(first, True), **weights(last, True)}, weights(whole, True))
    np.testing.assert_allclose(values(last(first(tensor(IDS)))), values(whole(tensor(IDS))), atol=1e-6)
    name = "model.layers.0.mlp.up_proj.weight"
    assert not np.allclose(weights(Llama(config, seed=2))[name], weights(whole)[name])
    assert not np.allclose(weights(whole)[name.replace("0", "1")], weights(whole)[name])


@pytest.mark.ranks(1)
def test_packed_and_padded_rows_equal_separate_ones(platform):
    model = Llama(LlamaConfig(**SMALL))
    apart = [values(model(tensor(part))) for part in (IDS[:, :3], IDS[:, 3:])]
    positions, documents = np.tile([0, 1, 2, 0, 1, 2, 3], (2, 1)), np.tile([0, 0, 0, 1, 1, 1, 1], (2, 1))
    packed = model(tensor(IDS), tensor(positions), nn.AttentionMask(document_ids=tensor(documents)))
    np.testing.assert_allclose(values(packed), np.concatenate(apart, 1), atol=1e-5)
    padded = model(tensor(IDS), tensor(positions[0]), nn.AttentionMask(padding=tensor(documents == 0)))
    np.testing.assert_allclose(values(padded)[:, 3:], apart[1], atol=1e-5)


@pytest.mark.ranks(1)
def test_a_window_hides_older_tokens(platform):
    model = Llama(LlamaConfig(**{**SMALL, "num_hidden_layers": 1}, sliding_window=3))
    np.testing.assert_allclose(values(model(tensor(IDS)))[:, -1], values(model(tensor(IDS[:, -3:])))[:, -1], atol=1e-5)


class Doubled(Llama):
    def forward(self, inputs):
        return super().forward(inputs) * 2


@pytest.mark.ranks(1)
def test_a_subclass_is_a_native_module(platform):
    config = LlamaConfig(**SMALL, tie_word_embeddings=True)
    model, calls = Doubled(config), []
    expected = 2 * values(Llama(config)(tensor(IDS)))
    assert isinstance(model, platform.modules.base) and isinstance(model, Llama)
    assert set(model.state_dict()) == set(weights(model, repeats=True))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.lm_head.weight is twin.model.embed_tokens.weight is not model.lm_head.weight
        np.testing.assert_allclose(values(twin(tensor(IDS))), expected, atol=1e-6)
    model.model.layers[-1].self_attn.core.register_forward_hook(lambda _, args, output: calls.append(output.shape))
    np.testing.assert_allclose(values(model(tensor(IDS))), expected, atol=1e-6)
    assert calls == [(2, 4, 7, 4)]


@pytest.mark.ranks(1)
def test_deferred_building_allocates_nothing(platform):
    huge = LlamaConfig(vocab_size=128256, hidden_size=16384, intermediate_size=53248, num_attention_heads=128)
    with platform.modules.deferred_parameters():
        model = Llama(huge)
    assert {platform.memory.device_of(p) for _, p in named_parameters(platform.modules, model)} == {"meta"}


@pytest.mark.ranks(1)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_reset_draws_the_same_weights_again(platform, dtype):
    model = Llama(LlamaConfig(**SMALL, **EXTRAS), dtype=dtype)
    before = weights(model)
    assert {value.dtype.name for value in before.values()} == {dtype}
    for _, parameter in named_parameters(platform.modules, model):
        platform.memory.write(parameter, tensor(np.full(parameter.shape, 7, "f")))
    for _, layer in named_modules(platform.modules, model):
        if isinstance(layer, nn.WeightedLayer):
            layer.reset_parameters()
    np.testing.assert_equal(weights(model), before)


@pytest.mark.ranks(1)
def test_dropout_depends_on_name_step_and_position_only(platform):
    ones = np.ones((4, 64, 64), np.float32)

    def dropped(name="a", step=1, rows=slice(None), columns=slice(None)):
        keys = nn.dropout_keys(step, np.arange(4)[rows], 64)[:, columns]
        return values(nn.Dropout(0.25, init=nn.Init(name=name))(tensor(ones[rows, columns]), tensor(keys)))

    whole = dropped()
    np.testing.assert_allclose(np.unique(whole), [0, 4 / 3])
    assert (whole == 0).mean() == pytest.approx(0.25, abs=0.02)
    np.testing.assert_array_equal(dropped(rows=slice(1, 3), columns=slice(5, 9)), whole[1:3, 5:9])
    for other in (dropped(name="b"), dropped(step=2), *(np.roll(whole, 1, axis) for axis in range(3))):
        assert abs(np.corrcoef(whole.ravel(), other.ravel())[0, 1]) < 0.04
    np.testing.assert_array_equal(values(nn.Dropout(0.25)(tensor(ones))), ones)
    with pytest.raises(ValueError, match="one key a token"):
        nn.Dropout(0.25)(tensor(ones), tensor(IDS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden_size": 18}, "does not divide"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"head_dim": 5}, "even head_dim"),
    ],
)
def test_impossible_shapes_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        LlamaConfig(**{**SMALL, **options})
