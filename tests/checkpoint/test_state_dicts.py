"""`get_state_dict` and its siblings, against one process and against torch's own."""

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import models
from hyper_parallel.checkpoint import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from hyper_parallel.core.optimizer import step_optimizer
from hyper_parallel.platform import autograd, memory, modules, ops
from hyper_parallel.platform.common.walk import named_parameters
from tests.native import native

SIZES = {"vocab_size": 7, "hidden_size": 4, "intermediate_size": 5, "num_hidden_layers": 1, "num_attention_heads": 2}
FULL = StateDictOptions(full_state_dict=True)


def built(device, seed=0, sharded=True):
    with hp.init_empty_weights():
        model = models.Llama(models.LlamaConfig(**SIZES, tie_word_embeddings=True, initializer_range=0.5), seed=seed)
    model = hp.fully_shard(model) if sharded else model
    return hp.materialize(model, device=device) if seed is not None else model


def weights(model):
    return [parameter for _, parameter in named_parameters(modules, model)]


def train(model, optimizer, device, steps):
    ids = memory.from_numpy(np.array([[1, 5, 2, 6]]), device)
    for _ in range(steps):
        _, grads = autograd.value_and_grad(lambda: ops.sum(ops.sin(model(ids))), weights(model))
        step_optimizer(optimizer, weights(model), grads)


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, (list, tuple)):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif memory.is_tensor(expected):
        assert tuple(found.shape) == tuple(expected.shape)
        np.testing.assert_allclose(memory.to_numpy(found), memory.to_numpy(expected), atol=2e-4, rtol=1e-3)
    else:
        assert found == (pytest.approx(expected) if isinstance(expected, float) else expected)


@pytest.mark.ranks(1, 2, links=("default", "simulated"))
def test_a_run_goes_on_from_each_kind_of_state(platform, device):
    kinds = [
        StateDictOptions(),
        StateDictOptions(cpu_offload=True, flatten_optimizer_state_dict=True),
        FULL,
        StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True),
    ]
    cases = [(lambda parameters: hp.AdamW(parameters, 0.01, eps=1e-3), kinds)]
    cases += [(native(platform).optimizers()[1], kinds[3:])] if device == "cpu" else []
    for make, own_kinds in cases:
        plain, model = built(device, sharded=False), built(device)
        plain_optimizer, optimizer = make(weights(plain)), make(weights(model))
        train(plain, plain_optimizer, device, 2), train(model, optimizer, device, 2)
        assert_same(get_state_dict(model, optimizer, options=FULL), get_state_dict(plain, plain_optimizer))
        train(plain, plain_optimizer, device, 1)
        for options in own_kinds:
            state, optimizer_state = get_state_dict(model, [optimizer], options=options)
            is_empty = options.broadcast_from_rank0 and hp.get_rank() > 0
            assert (not state, not optimizer_state) == (is_empty, is_empty)
            if not is_empty:
                head = state["lm_head.weight"]
                assert isinstance(head, hp.DTensor) != options.full_state_dict
                local = head if options.full_state_dict else head.to_local()
                assert memory.device_of(local) == ("cpu" if options.cpu_offload else device)
            fresh = make(weights(resumed := built(device, seed=1)))
            set_state_dict(resumed, fresh, model_state_dict=state, optim_state_dict=optimizer_state, options=options)
            train(resumed, fresh, device, 1)
            assert_same(get_state_dict(resumed, fresh, options=FULL), get_state_dict(plain, plain_optimizer))


@pytest.mark.ranks(2)
def test_choosing_keys_and_naming_what_does_not_fit(device):
    model, from_first = built(device), StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    modules.set_requires_grad(model.model.norm.weight, False)
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, ignore_frozen_params=True))
    inner = StateDictOptions(keep_submodule_prefixes=False)
    assert list(get_model_state_dict(model, submodules={model.model.norm}, options=inner)) == ["weight"]
    empty = built(device, seed=None)
    for change, message in ({}, "'model.norm.weight' is missing"), ({"lm_head.weight": np.ones(2)}, r"shape \(2,\)"):
        with pytest.raises(RuntimeError, match=message):
            set_model_state_dict(empty, {} if hp.get_rank() else state | change, options=from_first)
    from_first.strict = False
    keys = set_model_state_dict(empty, {} if hp.get_rank() else state | {"more": 1}, options=from_first)
    assert keys == (["model.norm.weight"], ["more"])
    assert_same(hp.full_state_dict(hp.materialize(empty)), hp.full_state_dict(model))
    with pytest.raises(RuntimeError, match="must go by names"):
        set_optimizer_state_dict(model, hp.AdamW(weights(model)), {"state": {0: {"step": 1}}, "param_groups": []})
    with pytest.raises(ValueError, match="needs full_state_dict"):
        get_model_state_dict(model, options=StateDictOptions(broadcast_from_rank0=True))


@pytest.mark.ranks(3, backends=("torch",))
def test_the_state_is_torchs():
    import torch
    from torch import nn
    from torch.distributed.checkpoint import state_dict as theirs

    class Counting(nn.Linear):
        count = 0

        def forward(self, x):
            self.count += 1
            return super().forward(x) * self.gain

        def get_extra_state(self):
            return {"count": self.count}

        def set_extra_state(self, state):
            self.count = state["count"]

    def run(shard, steps, kind):
        torch.manual_seed(steps)
        model = nn.Sequential(Counting(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
        model[0].gain, model[0].bias = nn.Parameter(torch.tensor(2.0)), None
        groups = [
            {"params": shard(model)[:2].parameters()},
            {"params": model[2].parameters(), "lr": 0.02 + steps / 100},
        ]
        optimizer = kind(groups, eps=1e-2)
        for _ in range(steps):
            model(torch.arange(15.0).view(5, 3).sin()).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
        return model, optimizer

    options = theirs.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    for kind in (torch.optim.AdamW, torch.optim.RMSprop):
        expected = theirs.get_state_dict(*run(lambda model: model, 3, kind))
        assert_same(get_state_dict(*run(hp.fully_shard, 3, kind), options=options), expected)
        fresh, (state, optimizer_state) = run(hp.fully_shard, 0, kind), ({}, {}) if hp.get_rank() else expected
        set_state_dict(*fresh, model_state_dict=state, optim_state_dict=optimizer_state, options=options)
        assert_same(get_state_dict(*fresh, options=options), expected)
    assert not get_optimizer_state_dict(*run(hp.fully_shard, 0, torch.optim.Adam))["state"]["2.bias"]["step"]


@pytest.mark.ranks(2, backends=("mindspore",))
def test_mindspore_saves_a_full_state_for_the_unsharded_cell(tmp_path):
    import mindspore
    from mindspore import nn

    def build(gain):
        model = nn.SequentialCell(nn.Dense(3, 5), nn.BatchNorm1d(5), hp.nn.Linear(5, 3, init=hp.nn.Init(gain)))
        model.gain = mindspore.Parameter(mindspore.Tensor(np.full(3, gain, "f")), name="another_name")
        return model

    model = hp.fully_shard(build(1))
    for index, state in enumerate([hp.full_state_dict(model), get_model_state_dict(model, options=FULL)]):
        mindspore.save_checkpoint(state, path := str(tmp_path / f"{hp.get_rank()}-{index}.ckpt"))
        plain = build(2)
        assert mindspore.load_param_into_net(plain, mindspore.load_checkpoint(path)) == ([], [])
        assert_same(hp.full_state_dict(plain), hp.full_state_dict(model))
