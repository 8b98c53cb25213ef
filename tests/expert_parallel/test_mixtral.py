"""Our MoE gives the logits of transformers' Mixtral, and transformers gives ours."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import hyper_parallel as hp
from hyper_parallel import models
from hyper_parallel.checkpoint import CheckpointMismatchError, holdings
from tests.huggingface.support import SIZES, edit_json, our_logits, reference_logits


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    """A folder that holds it as the hub does and with fused experts, and its logits."""
    import torch
    import transformers

    root = tmp_path_factory.mktemp("mixtral")
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, num_local_experts=5)).eval()
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(root / "hub", max_shard_size="50KB")
    model.config.save_pretrained(root / "fused")
    save_file({key: value.numpy() for key, value in model.state_dict().items()}, root / "fused" / "model.safetensors")
    return root, reference_logits(model)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-4)


def load_and_export(root, expected, out):
    mesh = hp.init_device_mesh("cpu", (2, 2), mesh_dim_names=("ep", "tp"))
    for name in ("hub", "fused"):
        assert_close(our_logits(models.from_pretrained(root / name)), expected)
        with hp.init_empty_weights():
            model = models.MoE(models.pretrained_config(root / name))
        hp.parallelize_module(model, mesh["tp"], models.tensor_parallel_plan(model, loss_parallel=False))
        hp.parallelize_module(model, mesh["ep"], models.expert_parallel_plan(model))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(holdings, "BAND_BYTES", 1000)  # bands that start and end inside experts
            assert models.load_pretrained(model, root / name) == ([], [])
        assert_close(our_logits(model), expected)
    models.save_pretrained(model, out)


def test_into_spread_experts_and_out_again(pool, backend, mixtral, tmp_path):
    pool.shared(backend, 4).run(load_and_export, *mixtral, tmp_path)
    assert_close(reference_logits(tmp_path), mixtral[1])


@pytest.mark.ranks(1)
def test_what_would_change_the_logits_is_refused(mixtral, tmp_path):
    hub = mixtral[0] / "hub"
    config = models.pretrained_config(hub)
    for change in ({"num_experts_per_tok": 1}, {"norm_topk_prob": False}):
        with pytest.raises(CheckpointMismatchError, match=next(iter(change))):
            models.load_pretrained(models.MoE(config.model_copy(update=change)), hub)
    with pytest.raises(ValueError, match="Only a mixture of experts like Mixtral"):
        models.save_pretrained(models.MoE(config.model_copy(update={"router_bias_update_rate": 0.1})), tmp_path / "out")
    shutil.copytree(hub, tmp_path / "edited")
    edit_json(tmp_path / "edited" / "config.json", intermediate_size=45)
    with pytest.raises(CheckpointMismatchError, match=r"w1.weight' of shape \(45, 32\), but it has shape"):
        models.from_pretrained(tmp_path / "edited")
    edit_json(tmp_path / "edited" / "config.json", router_jitter_noise=0.1)
    with pytest.raises(ValueError, match="router_jitter_noise"):
        models.from_pretrained(tmp_path / "edited")
