"""MindSpore on its stand-in NPU, with ranks on two hosts and no torch: so the host transport cannot even open."""

import contextlib
import os
import socket
import sys

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.trainer import Trainer
from tests.harness.rank import join
from tests.trainer.runs import small_config, train_plainly

A = "train.accelerator."
MOE = {"model.name": "moe", "model.num_experts": 4, "model.num_hidden_layers": 1}
# With the most waits in a step. All read the loss and the norm; a stage also reads a header, and experts their loads.
LAYOUTS = {
    "pp_tp": ({A + "pp": 2, A + "tp": 2, "model.hidden_dropout": 0.1}, 3),
    "fsdp_cp_ep": ({**MOE, A + "cp": 2, A + "ep": 2}, 4),
}


def join_from_two_hosts():
    sys.modules.update({name: None for name in ("torch", *sys.modules) if name.partition(".")[0] == "torch"})
    socket.gethostname = lambda: f"host{int(os.environ['RANK']) // 2}"
    join("simulated", "npu")


def train(config):
    from tests.harness import stand_in_device

    trainer, losses = Trainer(config), []
    for _ in range(config.train.max_steps):
        stand_in_device.syncs.clear()
        losses.append(trainer.step()["loss"])
    assert not stand_in_device.host_transport_is_open()
    assert all(map(stand_in_device.on_device, trainer.parameters))
    return losses, list(stand_in_device.syncs)


def own_loops():
    """A user's fresh Cells and Tensors still lie on the host."""
    import mindspore
    from mindspore import Tensor, nn

    from tests.harness import stand_in_device

    def model_and_loss():
        mindspore.set_seed(0)
        np.random.seed(0)
        model = nn.SequentialCell(nn.Dense(4, 6, activation="tanh"), *(nn.Dense(6, n) for n in (6, 6, 1)))
        return model, lambda: nn.MSELoss()(model(x), y)

    def trained(model, gradients):
        optimizer = hp.AdamW(model.trainable_params(), lr=0.1)
        for _ in range(3):
            optimizer.step(gradients())
        return {name: tensor.asnumpy() for name, tensor in hp.full_state_dict(model).items()}

    def gradients_of(model, loss):
        return lambda: mindspore.value_and_grad(loss, None, model.trainable_params())()[1]

    x, y = (Tensor(np.random.default_rng(n).standard_normal((8, n), np.float32)) for n in (4, 1))
    whole, loss = model_and_loss()
    assert not any(map(stand_in_device.on_device, whole.trainable_params()))
    expected = trained(whole, gradients_of(whole, loss))

    def check(state):
        for name, values in state.items():
            np.testing.assert_allclose(values, expected[name], 1e-4, 1e-5, err_msg=name)

    for offload in (None, hp.CPUOffloadPolicy()):
        model, loss = model_and_loss()
        hp.fully_shard(model, **{"offload_policy": offload} if offload else {})
        check(trained(model, gradients_of(model, loss)))
        assert {stand_in_device.on_device(shard) for shard in model.trainable_params()} == {not offload}

    model, loss = model_and_loss()
    hp.parallelize_module(
        model, hp.init_device_mesh("npu", (4,)), {"1": hp.ColwiseParallel(), "2": hp.RowwiseParallel()}
    )
    assert all(map(stand_in_device.on_device, model[1].trainable_params()))
    check(trained(model, gradients_of(model, loss)))

    part = model_and_loss()[0][hp.get_rank()]
    stage = hp.PipelineStage(part, hp.get_rank(), 4)
    schedule = hp.ScheduleGPipe(stage, n_microbatches=2, loss_fn=nn.MSELoss())
    state = trained(part, lambda: (schedule.step(x, target=y), stage.take_gradients())[1])
    check({f"{hp.get_rank()}.{name}": values for name, values in state.items()})
    assert stage.group.device_type == "npu" and not stand_in_device.host_transport_is_open()


@pytest.fixture(scope="module")
def ranks(pool):
    with contextlib.closing(pool.fresh("mindspore", 4)) as ranks:
        ranks.run(join_from_two_hosts)
        yield ranks


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["mindspore"])
def test_own_loops_match_one_process(ranks, backend):
    ranks.run(own_loops)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["mindspore"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_trainer_matches_one_process_on_the_cpu(pool, ranks, tmp_path, backend, layout):
    sizes = {"train.max_steps": 3, "train.global_batch_size": 4, "train.micro_batch_size": 2}
    changes, most_waits = LAYOUTS[layout]
    config = small_config(tmp_path, {**sizes, **changes})
    expected = [row["loss"] for row in pool.shared(backend, 1).run(train_plainly, config)[0]]
    for losses, waits in ranks.run(train, config.with_values({"train.device": "npu"})):
        np.testing.assert_allclose(losses, expected, 1e-5)
        assert len(waits) <= most_waits, waits
