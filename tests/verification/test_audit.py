"""The first-step audit passes sound loops, and names what is wrong with others on every rank."""

import warnings

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import AuditError, FirstStepAudit
from hyper_parallel.trainer import Trainer
from tests.pipeline import toy
from tests.pipeline.test_compositions import CONFIG, Llama, llama, named, pipelined, sharder
from tests.trainer.runs import small_config


def native_optimizer(parameters, lr=0.1):
    """The framework's own SGD, and a function that steps it."""
    if hp.get_platform().name == "mindspore":
        from mindspore import nn

        for number, parameter in enumerate(parameters):
            parameter.name = f"weight{number}"
        optimizer = nn.SGD(parameters, lr)
        return optimizer, lambda grads: optimizer(tuple(grads))
    import torch

    def step(grads):
        for parameter, grad in zip(parameters, grads):
            parameter.grad = grad
        optimizer.step()

    optimizer = torch.optim.SGD(parameters, lr)
    return optimizer, step


def gradients(model, device):
    ids, labels = toy.tokens(hp.get_rank(), 2, 3, device)
    return list(toy.one_process([model], lambda: toy.mean_loss(model(ids), labels))[1].values())


def sharded(device, shape=None):
    return llama(device, sharder(hp.init_device_mesh(device, shape or (hp.get_world_size(),))))


@pytest.mark.ranks(1, 4)
def test_a_sound_loop_passes_with_the_native_optimizer(device):
    model = sharded(device, (2, 2) if hp.get_world_size() == 4 else None)
    optimizer, step = native_optimizer(toy.trainable(model))
    audit = FirstStepAudit(model, optimizer)
    step(gradients(model, device))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        audit.check()
    assert audit.done
    if hp.get_rank() == 0:
        audit.check()  # it needs no other rank any more


@pytest.mark.ranks(2)
def test_mistakes_before_the_step_are_named(platform, device):
    with hp.init_empty_weights():
        empty = Llama(CONFIG)
    with pytest.raises(AuditError, match=r"embed_tokens.weight', .* more are still on meta"):
        FirstStepAudit(empty, hp.AdamW(toy.trainable(empty)))
    model, other = sharded(device), llama(device)
    with pytest.raises(AuditError, match=r"(?s)in no optimizer.*shape \(11, 8\).*not in the model"):
        FirstStepAudit(model, hp.AdamW(toy.trainable(other)))
    other.lm_head.weight = platform.modules.new_parameter(platform.memory.copy(other.lm_head.weight))
    with pytest.raises(AuditError, match=r"'lm_head.weight' is not tied"):
        FirstStepAudit(other, hp.AdamW(toy.trainable(other)))
    if hp.get_rank():
        platform.memory.write(named(model)["model.norm.weight"], toy.tensor([np.nan], device))
    with pytest.raises(AuditError, match=r"'model.norm.weight' is not finite before.*On rank 1"):
        FirstStepAudit(model, hp.AdamW(toy.trainable(model)))


@pytest.mark.ranks(2)
def test_mistakes_in_the_step_are_named(platform, device):
    def audited(model, message, step=lambda optimizer, model: optimizer.step(gradients(model, device))):
        optimizer = hp.AdamW(toy.trainable(model))
        audit = FirstStepAudit(model, optimizer)
        step(optimizer, model)
        with pytest.raises(AuditError, match=message):
            audit.check()

    def untie(_, model):
        model.lm_head.weight = platform.modules.new_parameter(platform.memory.copy(model.lm_head.weight))

    audited(llama(device), "updated differently by the ranks that replicate it")
    audited(llama(device, seed=hp.get_rank()), "from the start")
    audited(llama(device), "'model.embed_tokens.weight' is no longer the parameter", untie)
    audited(sharded(device), "unchanged by the step, like every other", lambda *_: None)
    audited(sharded(device), "not finite after", lambda o, m: o.step([g * np.inf for g in gradients(m, device)]))


@pytest.mark.ranks(1)
def test_a_warm_up_from_zero_waits_and_an_idle_weight_only_warns(device):
    model = llama(device)
    optimizer = hp.AdamW(toy.trainable(model), lr=0.0)
    audit = FirstStepAudit(model, optimizer)
    optimizer.step(grads := gradients(model, device))
    audit.check()
    assert not audit.done
    optimizer.param_groups[0]["lr"] = 0.1
    optimizer.step([None, *grads[1:]])
    with pytest.warns(UserWarning, match=r"'model.embed_tokens.weight' is trainable but unchanged"):
        audit.check()
    assert audit.done


@pytest.mark.ranks(2)
@pytest.mark.parametrize("rates", [(0.1, 0.1), (0.1, 0.2)])
def test_the_copies_of_a_tie_across_stages_are_compared(device, rates):
    mesh = hp.init_device_mesh(device, (2,))
    schedule = pipelined(mesh, "interleaved")
    optimizer = hp.AdamW(schedule.parameters(), rates[hp.get_rank()])
    audit = FirstStepAudit([stage.submod for stage in schedule.stages], optimizer, pp_mesh=mesh)
    ids, labels = toy.tokens(0, 4, 3, device)
    schedule.step(ids, target=labels)
    optimizer.step(schedule.take_gradients())
    if rates[0] == rates[1]:
        audit.check()
    else:
        with pytest.raises(AuditError, match=r"'model.embed_tokens.weight' is updated differently"):
            audit.check()


def train_with_a_stale_optimizer(config):
    trainer = Trainer(config)
    trainer.optimizer.step = lambda grads: None
    try:
        return trainer.step()["step"]
    except AuditError as error:
        return str(error)


def test_the_trainer_audits_unless_told_not_to(pool, backend, tmp_path):
    ranks, config = pool.shared(backend, 2), small_config(tmp_path, {"train.accelerator.pp": 2})
    first, second = ranks.run(train_with_a_stale_optimizer, config)
    assert first == second and "unchanged by the step" in first
    assert ranks.run(train_with_a_stale_optimizer, config.with_values({"train.audit": False})) == [1, 1]
