"""The fused loss and our ops in transformers' models, where a trial finds that they compute the same."""

import copy

import pytest

import hyper_parallel as hp
from hyper_parallel.core.wrap import WrapSlot, wrappers_of
from tests.families.compare import assert_trains_alike, batch, mesh_of
from tests.families.tiny import model_of
from tests.tensor_parallel.test_fused_loss import small_tiles

pytestmark = [pytest.mark.ranks(2, backends=("torch",)), pytest.mark.slow]


@pytest.mark.parametrize(
    ("family", "changes", "axis"),
    [
        ("gemma2", {"final_logit_softcapping": 0.3}, "tp"),
        ("cohere", {}, "cp"),
        ("granite", {"logits_scaling": 0.2}, "pp"),
        ("phi", {}, "tp"),
        ("mixtral", {"output_router_logits": True}, "dp"),
    ],
)
def test_caps_scales_biases_and_router_losses_are_fused(family, changes, axis, device):
    with small_tiles(16):
        model = assert_trains_alike(model_of(family, **changes), mesh_of(device, **{axis: 2}), fused_loss=True)
    inputs = {key: batch(0, 0)[key].to(device) for key in ("input_ids", "labels")}
    assert model(**inputs).logits is None and model(inputs["input_ids"]).logits.shape[:2] == (3, 13)


def test_a_head_that_does_more_is_refused(device):
    import torch

    model = model_of("llama")
    model.lm_head = torch.nn.Sequential(torch.nn.Tanh(), model.lm_head)
    with pytest.raises(ValueError, match="fused_loss needs a plain linear head"):
        hp.parallelize(model, fused_loss=True)
    model, ids = hp.parallelize(model_of("granite"), fused_loss=True), batch(0, 0)["input_ids"]
    model.config.logits_scaling *= 2
    with pytest.raises(ValueError, match="now turns a logit of 4 into"):
        model(ids, labels=ids)


@pytest.mark.parametrize(
    ("family", "changes", "replaced"),
    [
        ("qwen3", {"pad_token_id": 5}, {"mlp", "q_norm", "norm", "embed_tokens"}),
        ("gemma2", {}, set()),  # 1 + weight, gelu, and scaled embeddings
        ("llama", {"hidden_act": "gelu"}, {"norm", "embed_tokens"}),
        ("seed_oss", {"residual_dropout": 0.1}, {"norm", "embed_tokens"}),
    ],
)
def test_only_layers_that_compute_the_same_get_our_ops(family, changes, replaced, device):
    from hyper_parallel.models.transformers.kernels import use_our_ops

    whole, mesh = model_of(family, **changes), mesh_of(device, tp=2)
    use_our_ops(model := hp.parallelize(copy.deepcopy(whole), mesh))
    found = {name.rpartition(".")[2] for name, module in model.named_modules() if wrappers_of(module, WrapSlot.KERNEL)}
    assert found & {"mlp", "q_norm", "norm", "embed_tokens"} == replaced and "down_proj" in found
    if "residual_dropout" not in changes:
        assert_trains_alike(whole, mesh, model=model)


@pytest.mark.ranks(1, backends=("torch",))
def test_a_block_is_its_own_again_wherever_it_differs_from_the_one_that_was_tried():
    import torch
    from torch import nn

    from hyper_parallel.models.transformers.kernels import use_our_ops

    class Block(nn.Module):
        def __init__(self, act=nn.functional.silu, rate=0.0, in_eval=1, keeps=False):
            super().__init__()
            self.gate, self.up, self.down = (nn.Linear(4, 4) for _ in range(3))
            self.act, self.drop, self.in_eval, self.keeps = act, nn.Dropout(rate), in_eval, keeps

        def forward(self, value):
            inner = self.drop(self.act(self.gate(value)) * self.up(value))
            if self.keeps:
                self.kept = inner
            return self.down(inner if self.training else inner * self.in_eval)

    blocks = [Block(), Block(), Block(nn.functional.gelu), Block(rate=0.5), Block(in_eval=2), Block(keeps=True)]
    whole = nn.Sequential(*blocks).eval()
    use_our_ops(model := copy.deepcopy(whole))
    assert [bool(wrappers_of(block, WrapSlot.KERNEL)) for block in model] == [True] * 2 + [False] * 4
    whole[1].drop.p = model[1].drop.p = 1.0
    torch.testing.assert_close(model[:2].train()(value := torch.randn(3, 4)), whole[:2].train()(value))
