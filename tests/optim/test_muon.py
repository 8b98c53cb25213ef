"""Muon on one process: its updates, its arguments, and which weights it takes."""

import contextlib
import inspect

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import nn
from hyper_parallel.models import DeepseekV3, DeepseekV3Config, Llama, LlamaConfig, MoE, MoEConfig
from hyper_parallel.platform.common.walk import named_parameters
from tests.contract.support import leaf, module_of, noise
from tests.optim.muon_reference import SETTINGS, assert_near, change

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 24}


def taken(optimizer, *parts):
    """The names of the weights that Muon has, and of those that AdamW has."""
    names = {id(p): name for part in parts for name, p in named_parameters(hp.get_platform().modules, part)}
    groups = optimizer.param_groups
    return [{names[id(p)] for g in groups if g["use_muon"] is flag for p in g["params"]} for flag in (True, False)]


def changes(platform, optimizer, steps=2):
    """For each parameter its start, its gradients and what they have added to it."""
    memory, parameters = platform.memory, optimizer.parameters
    starts = list(map(memory.to_numpy, parameters))
    grads = [[noise(i, step, shape=start.shape) for step in range(steps)] for i, start in enumerate(starts)]
    for step in range(steps):
        optimizer.step([memory.from_numpy(g[step], memory.device_of(p)) for g, p in zip(grads, parameters)])
    return {id(p): (start, g, memory.to_numpy(p) - start) for p, start, g in zip(parameters, starts, grads)}


@pytest.mark.ranks(1, backends=("torch",), links=("default", "simulated-cuda"))
def test_equals_torchs_own(device):
    import torch

    def run(kind, where, **options):
        shapes = [(24, 40), (40, 24), (24, 40), (16, 16), (1, 5)]
        weights = [torch.nn.Parameter(torch.tensor(noise(i, shape=s), device=where)) for i, s in enumerate(shapes)]
        optimizer = kind([{"params": weights[:3]}, {"params": weights[3:], "lr": 0.3, "ns_steps": 3}], **options)
        for step in range(4):
            for i, weight in enumerate(weights):
                grad = torch.tensor(noise(i, step, 1, shape=shapes[i]) * ((i, step) != (3, 0)), device=where)
                weight.grad = None if (i, step) == (0, 1) else grad
            optimizer.step()
        return [weight.detach().cpu().numpy() - noise(i, shape=shapes[i]) for i, weight in enumerate(weights)]

    ours, theirs = (list(inspect.signature(kind).parameters.values()) for kind in (hp.Muon, torch.optim.Muon))
    assert [(p.name, p.default) for p in ours[: len(theirs)]] == [(p.name, p.default) for p in theirs]
    on_host = device == "cpu"
    for options in (
        {"lr": 0.02},
        {"lr": torch.tensor(0.1), "nesterov": False, "momentum": 0.5, "adjust_lr_fn": "match_rms_adamw"},
        {"lr": 0.1, "weight_decay": 0, "ns_coefficients": (2.0, -1.5, 0.5), "eps": 10.0, "adjust_lr_fn": "original"},
    ):
        narrow = run(torch.optim.Muon, "cpu", **options)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # it has no option for that
            patch.setattr(torch, "bfloat16", torch.float32)  # later versions convert by this
            wide = run(torch.optim.Muon, "cpu", **options)
        for found, expected in zip(run(hp.Muon, device, **options, ns_dtype=None if on_host else "float32"), wide):
            assert_near(found, expected, 5e-5)
        found = run(hp.Muon, device, **options, ns_dtype=torch.bfloat16 if on_host else None)
        for one, expected, exact in zip(found, narrow, wide):
            assert_near(one, expected, 5e-2)
            assert np.abs(one - exact).max() > 1e-4 * np.abs(exact).max()  # it did iterate in bfloat16
    names = "original", "spectral_unclamped"  # torch has the second from a later version on
    clamped, unclamped = (run(hp.Muon, device, lr=0.1, weight_decay=0, adjust_lr_fn=name) for name in names)
    assert_near(unclamped[0], clamped[0] * (24 / 40) ** 0.5, 1e-4)
    assert_near(unclamped[1], clamped[1], 1e-4)


@pytest.mark.ranks(1)
def test_a_model_of_ours_is_divided_by_what_its_weights_are(platform, device):
    # The vocabulary has the width of the feed-forward layers, so no shape gives the head away.
    for model in (
        Llama(LlamaConfig(**SIZES, qkv_bias=True, qk_norm=True)),
        Llama(LlamaConfig(**SIZES, tie_word_embeddings=True)),
        Llama(LlamaConfig(**SIZES), layers=[0], last=False),
        Llama(LlamaConfig(**SIZES), layers=[1], first=False),
        DeepseekV3(DeepseekV3Config(**SIZES)),  # its blocks are of two classes
        MoE(MoEConfig(**SIZES, num_experts=3, shared_expert_intermediate_size=8)),
    ):
        named = dict(named_parameters(platform.modules, model))
        optimizer = hp.Muon(model, **SETTINGS, adamw_lr=0.01)
        assert taken(optimizer, model)[0] == {name for name, p in named.items() if ".layers." in name and p.ndim == 2}
        assert list(map(id, optimizer.parameters)) == list(map(id, named.values()))
    moved = changes(platform, optimizer)
    for name in taken(optimizer, model)[0]:
        start, grads, found = moved[id(named[name])]
        shape = (3, 16, 24) if ".experts." in name else None
        assert_near(found, change(start, grads, shape, bool(shape) and "down" not in name), label=name)
    start, grads, found = moved[id(model.lm_head.weight)]
    plain = hp.AdamW([twin := leaf(platform, start, "cpu")], lr=0.01, weight_decay=SETTINGS["weight_decay"])
    for grad in grads:
        plain.step([platform.memory.from_numpy(grad, "cpu")])
    np.testing.assert_array_equal(found, platform.memory.to_numpy(twin) - start)

    hp.fully_shard(model)  # the experts are known without their model too
    experts = dict(named_parameters(platform.modules, model))["model.layers.0.mlp.experts.down_proj"]
    ((start, grads, found),) = changes(platform, hp.Muon([experts], **SETTINGS, ns_dtype="float32")).values()
    assert_near(found, change(start, grads, (3, 16, 24)))


@pytest.mark.ranks(1)
def test_a_users_own_model_and_groups(platform):
    if platform.name == "torch":
        from torch.nn import Conv2d, Embedding, Linear, MultiheadAttention
    else:
        from mindspore.nn import Conv2d, Embedding, MultiheadAttention
        from mindspore.nn import Dense as Linear

    def holding(**members):
        return module_of(platform, lambda self: None, **members)

    members = {
        "a": Embedding(20, 8),
        "b": Linear(8, 20),  # the head, though it is not the last
        "c": Conv2d(2, 4, 3),
        "d": MultiheadAttention(8, 2),
        "e": holding(w=leaf(platform, noise(0, shape=(8, 6)), "cpu")),
        "f": Linear(8, 1),
        "g": Linear(8, 8),
        "h": Linear(8, 8),
        "positions": leaf(platform, noise(1, shape=(5, 8)), "cpu"),
    }
    model = holding(**members)
    platform.modules.set_requires_grad(model.g.weight, False)
    with pytest.warns(UserWarning, match="Muon takes e.w and AdamW takes positions. To choose") as caught:
        muon, adamw = taken(hp.Muon(model), model)
    assert len(caught) == 1
    assert muon == {"d.in_proj_weight", "d.out_proj.weight", "e.w", "h.weight"} and "g.weight" not in adamw
    classifier = holding(first=Linear(4, 8), second=Linear(8, 3))
    assert taken(hp.Muon(classifier), classifier)[0] == {"first.weight"}

    groups = [
        {"params": [model.c.weight, model.b.weight], "use_muon": True},
        {"params": [model.e.w], "use_muon": False, "eps": 0.5},
        {"params": [model.h.weight, model.h.bias], "lr": 0.5, "eps": 0.25},
    ]
    optimizer = hp.Muon(groups, **SETTINGS, model=model, adamw_weight_decay=0)
    assert [(g["use_muon"], g["lr"], g["eps"], g["weight_decay"]) for g in optimizer.param_groups] == [
        (True, 0.05, 1e-7, 0.2),
        (False, 0.05, 0.5, 0),
        (True, 0.5, 0.25, 0.2),
        (False, 0.5, 1e-8, 0),
    ]
    if platform.name == "torch":
        import torch

        model.c.to(memory_format=torch.channels_last)
    start, grads, found = changes(platform, optimizer)[id(model.c.weight)]
    assert_near(found, change(start, grads, (1, 4, 18)))


@pytest.mark.ranks(1)
def test_the_head_and_bare_matrices_are_told_in_any_order_and_part(platform):
    if platform.name == "torch":
        from torch.nn import Embedding, LayerNorm, Linear, ModuleList, Sequential
    else:
        from mindspore.nn import CellList as ModuleList
        from mindspore.nn import Dense as Linear
        from mindspore.nn import Embedding, LayerNorm
        from mindspore.nn import SequentialCell as Sequential

    def holding(**members):
        return module_of(platform, lambda self: None, **members)

    def matrix(*shape):
        return leaf(platform, noise(0, shape=shape), "cpu")

    def left_out(model, **options):
        return {name.partition(".")[0] for name in taken(hp.Muon(model, **options), model)[1] if "bias" not in name}

    def block():
        return holding(qkv=Linear(16, 48), out=Linear(16, 16))

    for blocks in (
        lambda: ModuleList([Linear(16, 16), Linear(16, 16)]),
        lambda: Sequential(Linear(16, 32), Linear(32, 16)),
        lambda: ModuleList([block()]),
    ):
        for outputs, has_table in (50, True), (50, False), (3, True):
            members = {"head": Linear(16, outputs), "blocks": blocks()}
            members |= {"table": Embedding(50, 16)} if has_table else {}
            for order in members.items(), reversed(members.items()):
                assert left_out(holding(**dict(order))) == members.keys() - {"blocks"}
    frozen = holding(head=Linear(16, 3), blocks=ModuleList([Linear(16, 16)]))
    platform.modules.set_requires_grad(frozen.head.weight, False)
    assert not left_out(frozen)
    assert left_out(Sequential(Embedding(64, 16), Linear(16, 64), Linear(64, 16), Linear(16, 5))) == {"0", "3"}
    for doubtful in (
        holding(table=Embedding(64, 16), up=Linear(16, 64), down=Linear(64, 16), head=Linear(16, 5)),
        holding(head=Linear(16, 16), blocks=ModuleList([block()])),
        holding(head=Linear(16, 3), other=Linear(16, 5)),
    ):
        with pytest.raises(ValueError, match=r"head.weight.*Name it, as in Muon\(model, head="):
            hp.Muon(doubtful)
        assert left_out(doubtful, head=doubtful.head) - {"table"} == {"head"}
    assert not left_out(doubtful, head=[])

    def blocks():
        return ModuleList([block(), block()])

    def heads(*widths):
        return ModuleList([Sequential(LayerNorm((16,)), Linear(16, width)) for width in widths])

    for more in {}, {"head": Linear(16, 50)}:  # a head for each codebook, or Medusa's
        model = holding(table=Embedding(50, 16), heads=heads(50, 50), blocks=blocks(), **more)
        assert left_out(model) == {"table", "heads", *more}
        assert not any(name.startswith("heads") for name in taken(hp.Muon(model), model)[0])
    side = Sequential(Linear(4, 32), Linear(32, 32))
    for doubtful in (
        holding(table=Embedding(50, 16), blocks=blocks(), head=Linear(16, 50), heads=heads(5, 5)),
        holding(stem=Linear(9, 16), film=Linear(4, 32), blocks=blocks(), head=Linear(16, 9)),
        holding(stem=Linear(9, 16), time=side, blocks=blocks(), head=Linear(16, 9)),
        holding(stem=Linear(9, 12), cell=holding(first=matrix(80, 12), second=matrix(80, 20)), head=Linear(20, 9)),
    ):
        with pytest.raises(ValueError, match=r"is among .*head"):
            hp.Muon(doubtful)
    if platform.name == "torch":
        import torch

        compiled = torch.compile(holding(table=Embedding(50, 16), blocks=blocks(), head=Linear(16, 50)))
        assert "_orig_mod.head.weight" in taken(hp.Muon(compiled), compiled)[1]
    for before, last in (
        (2, Sequential(Linear(16, 16), Linear(16, 50))),
        (0, Sequential(Linear(16, 16), Linear(16, 50))),
        (1, holding(out=Linear(16, 3), dense=Linear(16, 16))),
    ):
        tied = holding(table=Embedding(50, 16), blocks=ModuleList([block() for _ in range(before + 1)]))
        assert left_out(tied) == {"table"}
        stacked = holding(table=Embedding(50, 16), blocks=ModuleList([*(block() for _ in range(before)), last]))
        if isinstance(last, Sequential):  # it ends by scoring the vocabulary
            matrices, others = taken(hp.Muon(stacked), stacked)
            assert f"blocks.{before}.0.weight" in matrices and f"blocks.{before}.1.weight" in others
        else:
            with pytest.raises(ValueError, match=rf"among blocks.{before}.out.weight\. Name it"):
                hp.Muon(stacked)

    mixture = holding(w1=matrix(4, 16, 32), w2=matrix(4, 32, 16), router=Linear(16, 4))
    plain = holding(w=matrix(16, 32), v=matrix(32, 16), norm=LayerNorm([16]))
    model = Sequential(mixture, plain, Linear(16, 50))
    optimizer = hp.Muon(model, **SETTINGS)
    assert taken(optimizer, model)[0] == {"0.w1", "0.w2", "0.router.weight", "1.w", "1.v"}
    start, grads, found = changes(platform, optimizer, 1)[id(mixture.w1)]
    assert_near(found, change(start, grads, start.shape, True))


@pytest.mark.ranks(1, backends=("torch",))
def test_both_optimizers_are_called_like_torchs():
    import torch

    for kind in hp.Muon, hp.AdamW:
        layer = torch.nn.Linear(3, 2, bias=False)
        optimizer, start = kind(layer.named_parameters()), layer.weight.detach().clone()

        def closure(layer=layer):
            (loss := layer.weight.sum()).backward()
            return loss

        assert optimizer.step(closure) == start.sum() > optimizer.step(closure=closure)
        optimizer.zero_grad(set_to_none=False)
        assert not layer.weight.grad.any()
        optimizer.zero_grad(set_to_none=True)
        assert layer.weight.grad is None
        with pytest.raises(NotImplementedError, match="get_optimizer_state_dict"):
            optimizer.state_dict()
        with pytest.raises(NotImplementedError, match="set_optimizer_state_dict"):
            optimizer.load_state_dict({})


FAMILIES = {
    "llama4_text": {"num_local_experts": 3, "head_dim": 8, "intermediate_size_mlp": 8, "num_key_value_heads": 2},
    "ernie4_5_moe": {"moe_num_experts": 3, "moe_k": 2, "moe_intermediate_size": 6, "num_key_value_heads": 2},
    "gpt2": {"n_positions": 16},
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2, "num_key_value_heads": 2, "head_dim": 8},
    "qwen2_moe": {"num_experts": 3, "moe_intermediate_size": 6, "shared_expert_intermediate_size": 8},
    "mamba": {"time_step_rank": 2},
}


@pytest.mark.slow
@pytest.mark.ranks(1, backends=("torch",))
def test_models_of_transformers(platform):
    import peft
    import transformers

    for family, extra in FAMILIES.items():
        config = transformers.AutoConfig.for_model(family, **SIZES, **extra, bos_token_id=0, eos_token_id=0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        with pytest.warns(UserWarning, match="AdamW takes .*A_log") if family == "mamba" else contextlib.nullcontext():
            named, optimizer = dict(model.named_parameters()), hp.Muon(model, **SETTINGS)
        others = ("embed", "wte", "wpe", "lm_head", "bias", "shared_expert_gate", "A_log", "conv1d")
        muon = {name for name, p in named.items() if p.ndim > 1 and not any(word in name for word in others)}
        assert taken(optimizer, model)[0] == muon, (family, taken(optimizer, model)[0] ^ muon)
        moved = changes(platform, optimizer, 1)
        for name in muon:
            start, grads, found = moved[id(named[name])]
            is_transposed = family == "gpt2" or (family in ("gpt_oss", "llama4_text") and ".experts." in name)
            assert_near(found, change(start, grads, start.shape * (start.ndim == 3), is_transposed), label=name)
    config = transformers.LlamaConfig(**SIZES, num_labels=3)
    model = transformers.LlamaForSequenceClassification(config)
    assert "score.weight" in taken(hp.Muon(model), model)[1]
    assert not any("proj" in name for name in taken(hp.Muon(model.model), model)[1])
    targets = ["q_proj", "embed_tokens", "lm_head"]
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), peft.LoraConfig(r=2, target_modules=targets))
    muon, adamw = taken(hp.Muon(model), model)
    assert len(muon) == len(adamw) == 4 and all("q_proj" in name for name in muon)


@pytest.mark.ranks(1)
def test_misuse_is_named_before_anything_moves(platform):
    matrix, vector, cube = (leaf(platform, noise(0, shape=shape), "cpu") for shape in ((3, 2), (3,), (2, 3, 4)))
    layer, optimizer = nn.Linear(2, 3), hp.Muon([matrix])
    optimizer.param_groups[0]["momentum"] = -1
    attempts = [
        (lambda: hp.Muon(iter([])), "no parameters"),
        (lambda: hp.Muon([matrix, matrix]), "twice"),
        (lambda: hp.Muon([matrix, vector]), r"shape \(3,\). Pass the model"),
        (lambda: hp.Muon([cube]), "Pass the model"),
        (lambda: hp.Muon([matrix], model=layer), "not in its model"),
        (lambda: hp.Muon([matrix], model="layer"), "not a str"),
        (lambda: hp.Muon([{"params": [matrix], "use_muon": "no"}]), "True or False"),
        (lambda: hp.Muon([matrix], lr=float("nan")), "lr must be"),
        (lambda: hp.Muon([matrix], eps=0), "would give NaN"),
        (lambda: hp.Muon([matrix], ns_steps=100), "ns_steps is 100"),
        (lambda: hp.Muon([matrix], ns_coefficients=(1, 2)), "three finite"),
        (lambda: hp.Muon([matrix], adjust_lr_fn="adam"), "match_rms_adamw"),
        (lambda: hp.Muon([matrix], ns_dtype="float16"), "bfloat16 or float32"),
        (lambda: hp.Muon(layer, adamw_betas=(0.9, 1)), "betas must be"),
        (lambda: optimizer.step([vector]), r"Parameter 0 has shape \(3, 2\)"),
        (lambda: optimizer.step([matrix]), "momentum must be"),
    ]
    if platform.name == "mindspore":
        attempts.append((lambda: hp.Muon([matrix], ns_dtype="bfloat16").step([matrix]), "Leave ns_dtype out"))
    for attempt, message in attempts:
        with pytest.raises((ValueError, TypeError), match=message):
            attempt()
    assert not optimizer.state
    np.testing.assert_array_equal(platform.memory.to_numpy(matrix), noise(0, shape=(3, 2)))


@pytest.mark.ranks(1, joined=False)
def test_it_needs_no_process_group(platform):
    ((start, grads, found),) = changes(platform, hp.Muon([nn.Linear(3, 5).weight], **SETTINGS)).values()
    assert_near(found, change(start, grads))
    assert not hp.is_initialized()
