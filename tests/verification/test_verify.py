"""verify passes correct plans, and names the module and the cause of planted faults."""

import json
from functools import partial

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.core.wrap import wrap_forward
from hyper_parallel.models import Llama
from hyper_parallel.models.llama_plan import context_parallel_plan, tensor_parallel_plan
from hyper_parallel.platform.common.collectives import even_ranges
from tests.pipeline import toy
from tests.pipeline.test_compositions import CONFIG as THREE_LAYERS

CONFIG = THREE_LAYERS.model_copy(update={"num_hidden_layers": 2, "num_key_value_heads": 1, "mlp_bias": True})


def llama():
    model = Llama(CONFIG)
    for number, parameter in enumerate(toy.trainable(model)):
        if parameter.ndim == 1:  # biases start at zero, where adding one twice would not show
            hp.get_platform().memory.write(parameter, toy.tensor(np.linspace(0.3, 0.5 + number / 50, *parameter.shape)))
    return model


def batch(step):
    return toy.tokens(step, 4, 6, "cpu")


def verified(plan, mesh, loss_fn=toy.mean_loss, **options):
    return hp.verify(llama, plan, batch, loss_fn, mesh=mesh, **{"check": False, "steps": 2, **options})


def shard(model, mesh, **options):
    for module in (*model.model.layers, model):
        hp.fully_shard(module, mesh=mesh, **options)


def split(model, mesh, **options):
    hp.parallelize_module(model, mesh["tp"], tensor_parallel_plan(model, **{"loss_parallel": False, **options}))


def split_and_shard(model, mesh):
    split(model, mesh)
    shard(hp.apply_activation_checkpointing(model, "selective"), mesh["dp"])


def cut_sequence(mode, model, mesh):
    hp.parallelize_module(model, mesh["cp"], context_parallel_plan(model, mode))
    shard(model, mesh["cp"])


def stages_of(model, mesh, tied=True):
    stages = []
    for index in range(mesh.get_local_rank("pp"), 4, 2):
        part = Llama(CONFIG, layers=even_ranges(2, 4)[index], first=index == 0, last=index == 3)
        hp.load_full_state_dict(part, hp.full_state_dict(model), strict=False)
        ties = {"words": "model.embed_tokens.weight"} if tied and index in (0, 3) else None
        stages.append(hp.PipelineStage(part, index, 4, group=mesh["pp"], tied_weights=ties))
    return hp.ScheduleZeroBubble(stages, 2, toy.mean_loss)


def sum_over_ranks(model, mesh):
    shard(model, mesh)
    model.set_gradient_divide_factor(1)


CORRECT = {
    "fully_shard": (shard, {"dp": 2}, {}),
    "a summed loss": (sum_over_ranks, {"dp": 2}, {"loss_fn": toy.summed_loss, "reduction": "sum"}),
    "float16": (partial(shard, mp_policy=hp.MixedPrecisionPolicy("float16", "float32")), {"dp": 2}, {}),
    "a split vocabulary": (
        partial(split, sequence_parallel=False, loss_parallel=True),
        {"tp": 2},
        {"parallel_loss_fn": hp.vocab_parallel_cross_entropy},
    ),
    **{mode: (partial(cut_sequence, mode), {"cp": 2}, {}) for mode in ("ring", "ulysses", "gather")},
    "a pipeline": (stages_of, {"pp": 2}, {}),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_plan_passes(name):
    plan, mesh, options = CORRECT[name]
    report = verified(plan, mesh, check=True, **options)
    compared = {(check.kind, check.name) for check in report.checks}
    assert {("output", ""), ("output", "model.layers.1.mlp.up_proj"), ("gradient", "model.norm.weight")} < compared
    assert str(report).endswith("PASSED") and json.loads(report.to_json())["departure"] is None


@pytest.mark.ranks(2, links=("simulated",))
def test_on_a_device_a_correct_plan_passes_and_a_fault_is_named(device):
    for name in ("fully_shard", "a split vocabulary", "ring"):
        plan, mesh, options = CORRECT[name]
        assert f"It ran on {device}." in verified(plan, mesh, check=True, device=device, **options).notes
    assert not verified(sum_over_ranks, {"dp": 2}, device=device)


@pytest.mark.ranks(4)
def test_plans_on_two_axes_pass():
    assert verified(split_and_shard, {"dp": 2, "tp": 2}, check=True)
    assert verified(shard, {"dp_replicate": 2, "dp_shard": 2}, check=True, steps=1)


class Backward:
    """Changes only the gradient."""

    def __init__(self, change):
        self.change = change

    def forward(self, x):
        return [hp.get_platform().memory.alias(x)]

    def backward(self, grad):
        return [self.change(grad)]


def after(module, change):
    wrap_forward(module, lambda _, call, *args, **kwargs: change(call(*args, **kwargs)))


def reduce_replicas_again(model, mesh):
    """Every rank already has the whole gradient, so the adjoint of this all-reduce counts it twice."""
    split(model, mesh, sequence_parallel=False)
    group = mesh.get_group()
    change = Backward(lambda grad: group.all_reduce([hp.get_platform().memory.contiguous(grad)], "summing")()[0])
    after(model.model.layers[0], lambda x: hp.get_platform().autograd.apply(change, [x])[0])


def forget_the_norms(model, mesh):
    plan = tensor_parallel_plan(model, loss_parallel=False)
    del plan["model.norm"]
    hp.parallelize_module(model, mesh, plan)


def forget_the_sum(model, mesh):
    plan = tensor_parallel_plan(model, sequence_parallel=False, loss_parallel=False)
    plan["model.layers.1.mlp.down_proj"] = hp.RowwiseParallel(output_layouts=hp.Partial())
    hp.parallelize_module(model, mesh, plan)
    after(model.model.layers[1].mlp.down_proj, lambda term: term.to_local())


def add_the_bias_twice(model, mesh):
    layer = model.model.layers[0].mlp.down_proj
    after(layer, lambda x: x + layer.bias)


def count_positions_locally(model, mesh):
    plan = context_parallel_plan(model, "gather")
    del plan["model"]
    hp.parallelize_module(model, mesh, plan)
    shard(model, mesh)


def untie(model, mesh):
    platform = hp.get_platform()
    model.lm_head.weight = platform.modules.new_parameter(platform.memory.copy(model.lm_head.weight))
    shard(model, mesh)


def cut_the_graph(model, mesh):
    after(model.model.layers[1].mlp, hp.get_platform().memory.alias)
    shard(model, mesh)


def swap_halves(model, mesh):
    weight = model.model.layers[0].mlp.up_proj.weight
    hp.get_platform().memory.write(weight, toy.tensor(np.roll(toy.array(weight), 3, 0)))


FAULTS = {  # the plan, its axis, and the kind, the name and the cause of the first departure
    "twice": (
        reduce_replicas_again,
        "tp",
        "gradient",
        "model.layers.0.mlp",
        "2.0 times the reference: the size of 'tp'",
    ),
    "no division": (sum_over_ranks, "dp", "gradient", "model.norm", "2.0 times the reference: the size of 'dp'"),
    "no reduction": (lambda *_: None, "dp", "gradient", "model.norm", "never averaged over 'dp'"),
    "norm": (forget_the_norms, "tp", "gradient", "model.norm", "never summed over 'tp'"),
    "terms": (forget_the_sum, "tp", "output", "model.layers.1.mlp.down_proj", "never summed over 'tp'"),
    "bias": (add_the_bias_twice, "tp", "output", "model.layers.0.mlp.down_proj", "off by the same vector"),
    "positions": (count_positions_locally, "cp", "output", "model.layers.0.self_attn.core", "counts positions"),
    "tie": (untie, "dp", "gradient", "model.embed_tokens", "the tie is broken"),
    "stages": (partial(stages_of, tied=False), "pp", "gradient", "model.embed_tokens", "never summed over 'pp'"),
    "detached": (cut_the_graph, "dp", "gradient", "model.layers.1.mlp.down_proj", "no gradient reaches it"),
    "order": (swap_halves, "tp", "weight", "model.layers.0.mlp.up_proj", "in another order"),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named(fault):
    plan, axis, kind, name, cause = FAULTS[fault]
    report = verified(plan, {axis: 2}, steps=1)
    first = report.departure
    assert not report and (first.kind, first.name[: len(name)]) == (kind, name) and cause in first.cause, str(report)
    assert first.cause in str(report) and json.loads(report.to_json())["departure"]["name"] == first.name


@pytest.mark.ranks(2)
def test_faults_of_the_loss_and_the_optimizer_are_named(platform):
    with pytest.raises(hp.VerificationError, match=r"(?s)the loss in step 1.*0.5 times the reference: 1 over .* 'dp'"):
        verified(shard, {"dp": 2}, toy.summed_loss, steps=1, check=True)

    def stale(parameters):
        is_sharded = toy.array(parameters[0]).shape != (toy.VOCAB, 8)
        copies = [platform.modules.new_parameter(platform.memory.zeros(p.shape, "float32", "cpu")) for p in parameters]
        return hp.AdamW(copies if is_sharded else parameters)

    first = verified(shard, {"dp": 2}, make_optimizer=stale).departure
    assert (first.kind, first.step) == ("weight", 1) and "the optimizer does not own" in first.cause


def native_model():
    from torch import nn

    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))


def native_batch(step):
    import torch

    return torch.randn(4, 3), torch.randn(4, 2)


def shard_whole(model, mesh):
    hp.fully_shard(model, mesh=mesh)


def squared_error(output, target):
    return hp.get_platform().ops.mean((output - target) ** 2)


@pytest.mark.ranks(2, backends=("torch",))
def test_torch_modules_unseeded_in_a_pipeline_or_with_batch_norm():
    import torch
    from torch import nn

    def pipeline(model, mesh):
        stage = hp.PipelineStage([model[:2], model[2]][mesh.get_local_rank()], mesh.get_local_rank(), 2)
        return hp.Schedule1F1B(stage, 2, squared_error)

    sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    hp.verify(native_model, pipeline, native_batch, squared_error, mesh={"pp": 2}, make_optimizer=sgd)
    with pytest.raises(hp.VerificationError, match=r"(?s)output of '3'.*BatchNorm1d takes its statistics"):
        hp.verify(lambda: native_model().append(nn.BatchNorm1d(2)), shard_whole, native_batch, squared_error)
    with pytest.raises(ValueError, match="Turn dropout"):
        hp.verify(lambda: native_model().insert(2, nn.Dropout()), shard_whole, native_batch, squared_error)


@pytest.mark.ranks(2, backends=("mindspore",))
def test_mindspore_cells_with_their_own_optimizer():
    from mindspore import nn

    def make_batch(step):
        return toy.tensor(np.random.randn(4, 3)), toy.tensor(np.random.randn(4, 2))

    def make_model():
        return nn.SequentialCell(nn.Dense(3, 5), nn.Tanh(), nn.Dense(5, 2))

    hp.verify(make_model, shard_whole, make_batch, nn.MSELoss(), make_optimizer=partial(nn.SGD, learning_rate=0.1))


@pytest.mark.ranks(2)
def test_bad_batches_and_meshes_raise_on_all_ranks():
    with pytest.raises(ValueError, match="does not divide among 2"):
        hp.verify(llama, shard, lambda step: toy.tokens(step, 3, 2, "cpu"), toy.mean_loss, steps=1)
    with pytest.raises(TypeError, match="must return a pair"):
        hp.verify(llama, shard, lambda step: None, toy.mean_loss)
    with pytest.raises(TypeError, match="not the model"):
        hp.verify(llama(), shard, batch, toy.mean_loss)
    with pytest.raises(ValueError, match="needs 4 ranks, but this job has 2"):
        verified(shard, {"dp": 4})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": (2, 2)}, "size of each axis by name"),
        ({"mesh": {"dp": 64}}, "32 ranks at most"),
        ({"steps": 0}, "steps must be"),
        ({"tolerance": float("nan")}, "relative error"),
        ({"reduction": "none"}, "'mean' or 'sum'"),
        ({"make_optimizer": lambda parameters: None}, "top level of a file"),
    ],
)
def test_bad_arguments_are_refused_before_ranks_start(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hp.verify(llama, shard, batch, toy.mean_loss, **options)


@pytest.mark.slow
def test_it_starts_its_own_ranks_from_pytest(backend, monkeypatch):
    monkeypatch.setenv("HYPER_PARALLEL_PLATFORM", backend)
    with pytest.raises(hp.VerificationError, match=f"(?s)Llama on {backend}: dp 2.*the size of 'dp'") as caught:
        hp.verify(llama, sum_over_ranks, batch, toy.mean_loss, steps=1)
    assert caught.value.report.departure.name == "model.norm.weight"
