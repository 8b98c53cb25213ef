"""A whole MoE under expert parallel and everything else, against one process."""

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import models
from hyper_parallel.nn import AttentionMask
from tests.tensor_parallel import native
from tests.tensor_parallel.compare import assert_near, parameters, randomize, to_numpy

CONFIG = models.MoEConfig(
    **{"vocab_size": 37, "hidden_size": 16, "intermediate_size": 11, "num_hidden_layers": 2, "num_experts": 5},
    **{"num_attention_heads": 4, "num_key_value_heads": 1, "shared_expert_intermediate_size": 5},
    **{"router_aux_loss_coef": 0.5, "router_z_loss_coef": 0.01, "router_bias_update_rate": 0.02},
)
SAMPLES, LENGTH = 4, 11


class Run:
    """With `sizes`, the ranks are (copies of the experts, ep, cp, tp)."""

    def __init__(self, device, sizes=None, chunks=None, recompute=None, seed=0):
        self.device, self.mesh = device, None
        model = self.model = native.placed(randomize(models.MoE(CONFIG), seed), device)
        self.alone = hp.DeviceMesh(device, [hp.get_rank()])
        if sizes:
            mesh = self.mesh = hp.init_device_mesh(device, sizes, mesh_dim_names=("copies", "ep", "cp", "tp"))
            self.samples, self.tokens = mesh["copies", "ep"].flatten(), mesh["copies", "ep", "cp"].flatten()
            hp.parallelize_module(model, mesh["tp"], models.tensor_parallel_plan(model))
            hp.parallelize_module(model, mesh["cp"], models.context_parallel_plan(model, "gather"))
            hp.parallelize_module(model, mesh["ep"], models.expert_parallel_plan(model, chunks=chunks))
            if recompute:
                hp.apply_activation_checkpointing(model, recompute)
            for layer in model.model.layers:
                hp.fully_shard(layer.mlp.experts, mesh=mesh["copies", "cp"].flatten())
                hp.fully_shard(layer, mesh=self.tokens)
            hp.fully_shard(model, mesh=self.tokens)
        self.parameters = parameters(model)
        self.optimizer = hp.AdamW(list(self.parameters.values()), 1e-2, eps=1e-3)

    def loss(self, step):
        """The mean of the ranks' values is the loss of one process."""
        platform, random = hp.get_platform(), np.random.default_rng(step)
        tokens, padding = random.integers(37, size=(SAMPLES, LENGTH + 1)), np.arange(LENGTH) >= [[11], [4], [9], [11]]
        arrays = tokens[:, :-1], np.where(padding, -100, tokens[:, 1:]), padding
        tensors = [platform.memory.from_numpy(array, self.device) for array in arrays]
        if self.mesh:
            tensors = [hp.shard_sequence(hp.shard_sequence(x, self.samples, 0), self.mesh["cp"]) for x in tensors]
        logits = self.model(tensors[0], mask=AttentionMask(padding=tensors[2]))
        if self.mesh:
            total = hp.vocab_parallel_cross_entropy(logits, tensors[1], self.mesh["tp"], reduction="sum")
            total = total * self.tokens.size()
        else:
            total = platform.ops.cross_entropy(logits, tensors[1])
        self.router_loss = hp.router_loss(self.model)
        return total / float((~padding).sum()) + self.router_loss

    def step(self, step):
        """Everything that must not depend on the layout."""
        platform, leaves = hp.get_platform(), list(self.parameters.values())
        loss, grads = platform.autograd.value_and_grad(lambda: self.loss(step), leaves)
        found = {name: to_numpy(hp.full_grad(p, grad)) for (name, p), grad in zip(self.parameters.items(), grads)}
        found["the norm"] = float(hp.clip_grad_norm_(leaves, 0.5, grads=grads))
        self.optimizer.step(grads)
        holders = self.tokens if self.mesh else self.alone
        for name, value in (("the loss", loss), ("the router loss", self.router_loss)):
            term = platform.memory.alias(value).reshape((1,))
            found[name] = to_numpy(hp.DTensor.from_local(term, holders, [hp.Partial("avg")]).full_tensor())
        found["the bias"] = to_numpy(self.model.model.layers[1].mlp.gate.expert_bias)
        return found | hp.balance_experts(self.model, holders)


def assert_steps_alike(run, reference, steps):
    for step in steps:
        found = run.step(step)
        for name, expected in reference.step(step).items():
            assert_near(found[name], expected, f"{name} in step {step}", tolerance=3e-4)


@pytest.mark.ranks(8)
@pytest.mark.parametrize(
    ("sizes", "chunks", "recompute"), [((1, 2, 2, 2), 2, "full"), ((2, 2, 1, 2), None, "selective")]
)
def test_nothing_changes_with_ep_dp_cp_or_tp(device, sizes, chunks, recompute):
    assert_steps_alike(Run(device, sizes, chunks, recompute), Run(device), range(3))


@pytest.mark.ranks(4)
@pytest.mark.slow
def test_a_checkpoint_loads_at_another_ep(device, tmp_path):
    reference, run = Run(device), Run(device, (1, 4, 1, 1), chunks=2, recompute="selective")
    for step, (sizes, chunks) in enumerate([((2, 2, 1, 1), 3), ((2, 1, 2, 1), None)]):
        assert_steps_alike(run, reference, [step])
        hp.save_checkpoint(tmp_path / str(step), run.model, run.optimizer)
        run = Run(device, sizes, chunks, seed=1)
        hp.load_checkpoint(tmp_path / str(step), run.model, run.optimizer)
    assert_steps_alike(run, reference, [2, 3])
