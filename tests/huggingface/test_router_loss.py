"""Our mixture of experts, from a Mixtral's folder, has the router loss that transformers gives each sequence."""

import json

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import models
from hyper_parallel.checkpoint import Checkpoint
from hyper_parallel.models.huggingface.config import to_hf_config
from hyper_parallel.platform.common.walk import named_parameters
from hyper_parallel.trainer import Config, Trainer
from tests import simulator
from tests.families.tiny import model_of
from tests.huggingface.support import IDS, edit_json
from tests.trainer.runs import TEXT, assert_same_gradients, every_gradient, small_config, train_plainly

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    """Its folder, and with the second sequence padded, its router loss and the gradients of that."""
    import torch

    model = model_of(
        "mixtral", vocab_size=256, num_hidden_layers=3, router_aux_loss_coef=0.5, output_router_logits=True
    )
    model.save_pretrained(folder := tmp_path_factory.mktemp("mixtral"))
    loss = sum(0.5 * model(torch.from_numpy(row[None])).aux_loss for row in (IDS[0], IDS[1, :-5])) / 2
    loss.backward()
    return folder, loss.item(), {name: p.grad.numpy() for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.ranks(1)
def test_the_value_and_the_gradients_and_the_export(mixtral, platform, tmp_path):
    folder, expected, gradients = mixtral
    model, padding = models.from_pretrained(folder), np.arange(23) >= np.array([[23], [18]])
    names, weights = zip(*named_parameters(platform.modules, model))

    def loss():
        ids, flags = (platform.memory.from_numpy(each, "cpu") for each in (IDS, padding))
        return 0 * model(ids, mask=hp.nn.AttentionMask(padding=flags)).sum() + hp.router_loss(model)

    value, grads = platform.autograd.value_and_grad(loss, weights)
    assert float(value) == pytest.approx(expected, rel=1e-6)
    compared = [(name, platform.memory.to_numpy(grad)) for name, grad in zip(names, grads) if name in gradients]
    assert sum(name.endswith("gate.weight") for name, _ in compared) == 3
    for name, grad in compared:
        if "experts" not in name:
            np.testing.assert_allclose(grad, gradients[name], 0, 1e-4 * np.abs(gradients[name]).max(), err_msg=name)

    for is_on in (True, False):
        models.save_pretrained(model, out := tmp_path / str(is_on))
        written = json.loads((out / "config.json").read_text())
        assert (written["router_aux_loss_coef"], written["output_router_logits"]) == (0.5, is_on)
        edit_json(out / "config.json", output_router_logits=False)
        model = models.from_pretrained(out)
        assert model.config.router_aux_loss_coef == 0
    from_scratch = to_hf_config(models.MoEConfig(num_hidden_layers=32, router_aux_loss_coef=0.01))
    assert (from_scratch["router_aux_loss_coef"], from_scratch["output_router_logits"]) == (0.16, False)


@pytest.mark.parametrize("layout", [{"pp": 2, "cp": 2}, {"pp": 2, "tp": 2, "pp_schedule": "zero_bubble"}])
def test_it_is_the_same_in_any_layout(pool, backend, tmp_path, layout):
    model = {"name": "moe", "num_experts": 4, "router_aux_loss_coef": 0.5, "router_aux_loss_scope": "model"}
    train = {"max_steps": 3, "micro_batch_size": 3, "gradient_checkpointing.activation_checkpoint": "full"}
    config = small_config(tmp_path, {"model": model, "train": train, "train.accelerator": layout})
    (expected,) = pool.shared(backend, 1).run(train_plainly, config)
    assert_same_gradients(pool.shared(backend, 4).run(every_gradient, config), expected)


def syncs_of_a_step(config):
    (trainer := Trainer(config, resume=False)).step()
    report = simulator.measure(trainer.step)
    assert not report.faults
    return report.syncs


@pytest.mark.parametrize("backend", ["torch"])
def test_on_a_device_it_waits_no_more_than_the_loss_of_each_layer(pool, backend, tmp_path):
    model = {"name": "moe", "num_experts": 4}
    config = small_config(tmp_path, {"model": model, "train.device": "npu", "train.accelerator.pp": 2})
    configs = [config.with_values({"model.router_aux_loss_scope": scope}) for scope in ("layer", "model")]
    each_layer, joint = (pool.shared(backend, 2, "simulated").run(syncs_of_a_step, each) for each in configs)
    assert joint == each_layer


@pytest.mark.ranks(1, backends=("torch",))
def test_a_run_keeps_the_loss_that_it_began_with(mixtral, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    values = {"model.weights_path": str(mixtral[0]), "train.checkpoint.output_dir": str(tmp_path / "run")}
    config = Config().with_values(values | {"data": {"train_path": str(tmp_path / "text.txt"), "max_seq_len": 8}})
    (trainer := Trainer(config.with_values({"model.router_aux_loss_scope": "layer"}))).run(1)
    extra = Checkpoint(path := tmp_path / "run" / "step-00000001").extra
    del extra["config"]["model"]["router_aux_loss_scope"]
    hp.save_checkpoint(path, trainer.parts, trainer.optimizer, extra=extra)
    assert Trainer(config).step()["loss"] == trainer.step()["loss"]
    assert Trainer(config, resume=False).config.model.router_aux_loss_scope == "model"
