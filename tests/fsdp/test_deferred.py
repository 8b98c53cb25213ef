"""Deferred building gives the weights of eager building, however the constructor initialises them."""

import copy
import tracemalloc

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import models
from tests.checkpoint.support import on_first


def state(model):
    return {name: hp.get_platform().memory.to_numpy(value) for name, value in hp.full_state_dict(model).items()}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=1e-6, err_msg=name)


def torch_habits():
    import torch
    from torch import nn

    class Habits(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(5, 7) for _ in range(12))
            self.table, self.conv = nn.Embedding(7, 5, padding_idx=2), nn.Conv1d(4, 4, 3)
            self.head, self.own = nn.Linear(5, 7), nn.Parameter(torch.Tensor(3, 2))
            self.gain = nn.Parameter(torch.ones(5) * 1e-5)
            self.large = nn.Parameter(torch.arange(300 * 301.0).view(300, 301).t())
            self.late = nn.Parameter(late := torch.empty(4))
            late.fill_(3)
            self.apply(lambda m: nn.init.normal_(m.bias, 2.0) if isinstance(m, nn.Linear) else None)
            self.any_name(*(layer.weight for layer in self.layers))
            self.copies = nn.ModuleList(copy.deepcopy(self.layers[0]) for _ in range(2))
            self.copies[1].weight.data.add_(1)
            self.derived = nn.Parameter(self.layers[1].weight.detach().norm(dim=1))
            self.register_buffer("start", self.layers[2].weight.detach() * 2)
            self.register_buffer("steps", torch.arange(3, device=self.gain.device))
            self.normed = nn.utils.parametrizations.weight_norm(copy.deepcopy(self.layers[1]))
            self.again = nn.Linear(5, 7, device="meta" if self.gain.is_meta else None)
            self.again.weight = self.table.weight

        @torch.no_grad()
        def any_name(self, a, b, c, d, e, f, g, h, i, j, k, m):
            nn.init.xavier_normal_(a), nn.init.trunc_normal_(b, std=0.5, a=-0.6, b=0.6), nn.init.orthogonal_(c)
            nn.init.eye_(d), nn.init.dirac_(self.conv.weight), nn.init.uniform_(self.own)
            e.data.normal_(std=3.0).clamp_(-1, 1), f.mul_(0.1), g[2:, 1].zero_(), g.T[0].fill_(4)
            h.data = torch.from_numpy(np.arange(35, dtype="f").reshape(7, 5))
            i.data = i.data * torch.linspace(0, 1, 5)
            j.div_(j.std().item()), k.normal_(generator=torch.Generator().manual_seed(5))
            m[m > 0] = 1
            if m.device.type != "meta":
                m.data.chunk(2)[1].copy_(torch.full((5,), 0.5))

    return Habits()


@pytest.mark.ranks(1, 3, backends=("torch",), links=("default", "simulated"))
def test_torch_constructors(device):
    import torch

    def afterwards(model):
        model.head.weight.data[0] = 9
        model.more = copy.deepcopy(model.head).double().float()
        return model

    torch.manual_seed(0)
    eager = state(afterwards(torch_habits()))
    with hp.init_empty_weights():
        model = torch_habits()
    assert all(parameter.is_meta for parameter in afterwards(model).parameters())
    found = state(hp.materialize(hp.fully_shard(model)))
    assert model.again.weight is model.table.weight and model.gain.device.type == device
    drawn = [name for name in eager if not np.allclose(found[name], eager[name], atol=1e-6)]
    assert not {"gain", "large", "late", "steps", "conv.weight", *(f"layers.{n}.weight" for n in (3, 7, 10))} & {*drawn}
    a, b, c, _, e, f, g, _, i, j, _, m = (found[f"layers.{n}.weight"] for n in range(12))
    assert np.abs(b).max() <= 0.6 < np.abs(e).max() == 1 and np.abs(f).max() < 0.045 and not i[:, 0].any()
    assert (g[:, 0] == 4).all() and not g[2:, 1].any() and g[:2, 1].all() and not found["table.weight"][2].any()
    assert set(m[:4][m[:4] > 0]) == {1} and (m[4:] == 0.5).all() and (found["more.weight"][0] == 9).all()
    expected = {"copies.0.weight": a, "copies.1.weight": a + 1, "derived": np.linalg.norm(b, axis=1), "start": 2 * c}
    expected["normed.parametrizations.weight.original0"] = expected["derived"][:, None]
    assert_same({name: found[name] for name in expected}, expected)
    np.testing.assert_allclose(c.T @ c, np.eye(5), atol=1e-5)
    assert j.std(ddof=1) == pytest.approx(1, abs=1e-5) and found["head.bias"].mean() > 0.5


@pytest.mark.ranks(1, 2, backends=("torch",))
def test_one_seed_gives_the_weights_of_an_eager_build():
    import torch
    from torch import nn

    def build():
        model = nn.Sequential(
            nn.Embedding(5, 4), nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6), 2, None, False)
        )
        return model.apply(lambda m: nn.init.trunc_normal_(m.weight) if isinstance(m, nn.Embedding) else None)

    torch.manual_seed(0)
    eager = state(build())
    with hp.init_empty_weights():
        build(), (model := build())
    torch.manual_seed(hp.get_rank())
    assert_same(state(hp.materialize(hp.fully_shard(model))), eager)
    with torch.inference_mode(), hp.init_empty_weights():
        model = build().double()
        torch.manual_seed(0)
        assert_same(state(hp.materialize(model)), eager)
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}


@pytest.mark.ranks(1, 3, backends=("torch",))
def test_writes_between_sharding_and_materialize():
    import torch
    from torch import nn

    def build():
        return nn.Sequential(*(nn.Linear(5, 7) for _ in range(4)), nn.LayerNorm(7))

    def initialised(model):
        a, b, c, d, norm = model
        model.apply(lambda m: nn.init.constant_(m.bias, 2) if isinstance(m, nn.Linear) else None)
        nn.init.trunc_normal_(a.weight), nn.init.xavier_uniform_(b.weight), nn.init.eye_(c.weight)
        d.weight.data.normal_(), d.weight.data[-2:].zero_()
        norm.bias.data = torch.arange(7.0)
        with torch.no_grad():
            b.weight[3], c.weight.T[0] = 1, 4
            b.bias *= 3
        return model

    torch.manual_seed(0)
    eager = state(initialised(build()))
    with hp.init_empty_weights():
        model = build()
    initialised(hp.fully_shard(model))
    torch.manual_seed(0)
    assert_same(state(hp.materialize(model)), eager)


@pytest.mark.ranks(2, backends=("torch",))
def test_what_cannot_be_known_is_named():
    import torch
    from torch import nn

    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 3)
            self.layer.weight.data.mul_(self.layer.weight.new_tensor([1.0, 2.0, 3.0]).unsqueeze(0))

    with torch.device("meta"):
        model = Scaled()
    with pytest.warns(UserWarning, match=r"layers of \w*Scaled were made on meta"):
        hp.materialize(hp.fully_shard(model))
    with hp.init_empty_weights():
        model = Scaled()
    with pytest.raises(RuntimeError, match=r"'layer\.weight' cannot get the values of an eager build"):
        hp.materialize(hp.fully_shard(model))


@pytest.mark.ranks(2, backends=("torch",))
def test_transformers_and_peft(tmp_path):
    import peft
    import torch
    import transformers

    sizes = {"vocab_size": 67, "n_embd": 64, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    config, lora = transformers.GPT2Config(**sizes), {"r": 8, "fan_in_fan_out": True}
    base = transformers.GPT2LMHeadModel(config)
    on_first(lambda: base.save_pretrained(tmp_path))
    plain_meta = [
        peft.LoraConfig(target_modules=["c_attn", "wpe"], modules_to_save=["ln_f"], **lora),
        peft.LoraConfig(init_lora_weights="gaussian", **lora),
        peft.LoraConfig(init_lora_weights=False, **lora),
    ]
    others = [peft.IA3Config(fan_in_fan_out=True), peft.LoraConfig(use_dora=True, **lora)]
    for context, adapters in (hp.init_empty_weights, plain_meta + others), (lambda: torch.device("meta"), plain_meta):
        for adapter in adapters:
            eager = state(peft.get_peft_model(copy.deepcopy(base), copy.deepcopy(adapter)))
            for fill in (hp.materialize, lambda model: models.load_pretrained(model, tmp_path)):
                with context():
                    model = transformers.GPT2LMHeadModel(config)
                hp.fully_shard(model := peft.get_peft_model(model, copy.deepcopy(adapter)))
                if getattr(adapter, "use_dora", False) and fill is not hp.materialize:
                    with pytest.raises(RuntimeError, match=r"magnitude.*computed from another weight"):
                        fill(model)
                    continue
                fill(model)
                for name, values in state(model).items():
                    spread = eager[name].std()
                    assert abs(values.std() - spread) <= 0.3 * spread >= abs((values - eager[name]).mean()), name


def mindspore_habits():
    import mindspore
    from mindspore import Tensor, nn, ops
    from mindspore.common.initializer import Constant, Normal, initializer

    layers = [nn.Dense(4, 6, bias_init="ones") for _ in range(11)]
    a, b, c, d, e, f, g, h, i, j, k = weights = [layer.weight for layer in layers]
    for weight in weights:
        weight.set_data(initializer(Constant(7.0), weight.shape, weight.dtype))
    values = Tensor(np.arange(24, dtype="f").reshape(6, 4))
    b.set_data(values), c.set_data(c * 0.1), ops.assign(d, values), ops.assign_add(e, values)
    f.copy_(values), g.assign_value(values), h.set_data(initializer(3, (6, 4), mindspore.float16))
    i[2], j.data = 0, values + 1
    k.set_data(initializer(Normal(2.0), k.shape))
    layers[1].bias = a.clone()
    layers += [copy.deepcopy(layers[0]), copy.deepcopy(layers[10]), nn.Embedding(5, 3, False, "ones", padding_idx=1)]
    return nn.SequentialCell(layers)


@pytest.mark.ranks(1, 3, backends=("mindspore",), links=("default", "stand-in"))
def test_mindspore_constructors():
    from mindspore import ops
    from mindspore.common.initializer import initializer

    eager = mindspore_habits()
    with hp.init_empty_weights():
        model = mindspore_habits()
    for each in (eager, model):
        each[0].bias.set_data(initializer(5, (6,)))
    expected, found = state(eager), state(hp.materialize(hp.fully_shard(model)))
    assert 1 < found["10.weight"].std() < 3
    assert_same(found, expected | dict.fromkeys(("10.weight", "12.weight"), found["10.weight"]))
    with pytest.raises(RuntimeError, match=r"no values yet.*init_data"), hp.init_empty_weights():
        ops.mul(mindspore_habits()[0].weight, 2.0)


@pytest.mark.ranks(1)
def test_given_values_are_not_held_in_memory(platform):
    def values(seed):
        return np.random.default_rng(seed).random((512, 512), np.float32)

    def build(seed):
        if platform.name == "torch":
            layer = hp.nn.Linear(512, 512)
            layer.weight.data = platform.memory.host_tensor(values(seed))
            layer.weight.data.mul_(1)
        else:
            (layer := hp.nn.Linear(512, 512)).weight.set_data(platform.memory.host_tensor(values(seed)))
        return layer

    tracemalloc.start()
    with hp.init_empty_weights():
        build(0)
        before = tracemalloc.get_traced_memory()[0]
        model = hp.nn.LayerList(map(build, range(8)))
    held = tracemalloc.get_traced_memory()[0] - before
    tracemalloc.stop()
    assert held < 1 << 20 and {platform.memory.device_of(layer.weight) for layer in model} == {"meta"}
    assert_same(state(hp.materialize(model)), {f"{seed}.weight": values(seed) for seed in range(8)})
