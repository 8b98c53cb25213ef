"""Every schedule gives the loss and gradients of one process."""

import random

import numpy as np
import pytest

import hyper_parallel as hp
from tests.pipeline import toy
from tests.pipeline.test_plans import random_rows

CASES = [("gpipe", 1), ("1f1b", 1), ("interleaved", 2), ("zero_bubble", 1), ("zero_bubble", 2)]


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize(("name", "chunks"), CASES)
def test_training_equals_one_process(device, name, chunks):
    modules = toy.parts(hp.get_world_size() * chunks, device)
    for step, microbatches in enumerate((1, 2, 5)):
        schedule = toy.SCHEDULES[name](toy.own_stages(modules, device), microbatches, toy.mean_loss)
        ids, labels = toy.tokens(step, 7, 3 + step // 2, device)  # 7 rows do not divide
        value, expected = toy.one_process(modules, lambda: toy.mean_loss(toy.chain(modules, ids, gain=0.7), labels))  # noqa: B023
        losses = []
        logits = schedule.step(ids, target=labels, losses=losses, gain=0.7)
        is_last = schedule.stages[-1].is_last
        toy.assert_close(logits, toy.chain(modules, ids, gain=0.7) if is_last else None)
        assert len(losses) == microbatches * is_last
        toy.assert_step_equal(schedule, value, expected)
        toy.descend(toy.trainable(*modules), expected.values())


def divided_loss(logits, labels, tokens):
    return toy.summed_loss(logits, labels) / tokens


@pytest.mark.ranks(1, 3, links=("simulated",))
def test_the_looped_and_v_shaped_schedules_equal_one_process(device):
    rank, size = hp.get_rank(), hp.get_world_size()
    modules = toy.parts(2 * size, device)
    for step, (name, microbatches) in enumerate([("LoopedBFS", 2), ("InterleavedZeroBubble", 4), ("ZBVZeroBubble", 7)]):
        stages = toy.own_stages(modules, device, [rank, 2 * size - 1 - rank] if "ZBV" in name else None)
        schedule = hp.get_schedule_class(name)(stages, microbatches, divided_loss, scale_grads=False)
        ids, labels = toy.tokens(step, 8, 3, device)
        total = toy.counted(labels)
        value, expected = toy.one_process(modules, lambda: toy.summed_loss(toy.chain(modules, ids), labels) / total)  # noqa: B023
        schedule.step(ids, target=labels, loss_kwargs={"tokens": total})
        toy.assert_step_equal(schedule, value, expected)
        toy.descend(toy.trainable(*modules), expected.values())


@pytest.mark.ranks(2, links=("gloo", "stand-in"))
@pytest.mark.parametrize(("name", "chunks"), CASES[:4])
def test_unequal_token_counts_and_two_calls_of_four_equal_one_of_eight(device, name, chunks):
    """Shapes change, repeat until they are expected, and change again."""
    modules = toy.parts(hp.get_world_size() * chunks, device)
    shapes = [(1, 2), (2, 5), (2, 5), (2, 5), (3, 1), (1, 4), (1, 4), (2, 2)]
    batches = [toy.tokens(seed, *shape, device, ignored=0.2) for seed, shape in enumerate(shapes)]
    ids, labels = map(hp.Microbatches, zip(*batches))
    counts = np.array([toy.counted(each) for each in labels])
    total = int(counts.sum())
    assert len(set(counts)) > 3 and 0 in counts  # whose mean loss is NaN
    value, expected = toy.one_process(
        modules, lambda: sum(toy.summed_loss(toy.chain(modules, x), y) for x, y in batches) / total
    )
    stages = toy.own_stages(modules, device)
    weighted = toy.SCHEDULES[name](stages, 8, toy.mean_loss)
    outputs = weighted.step(ids, target=labels, loss_weights=counts / total)
    toy.assert_step_equal(weighted, value, expected)
    assert outputs is None or [tuple(output.shape[:2]) for output in outputs] == shapes

    halves = toy.SCHEDULES[name](stages, 4, lambda *pair: toy.summed_loss(*pair) / total, scale_grads=False)
    for half in slice(4), slice(4, 8):
        halves.step(hp.Microbatches(ids[half]), target=hp.Microbatches(labels[half]))
    for parameter, grad in zip(halves.parameters(), halves.take_gradients()):
        toy.assert_close(grad, expected[id(parameter)])


@pytest.mark.ranks(3, links=("stand-in",))
def test_any_plan_runs_over_an_ordered_channel(device):
    rng = random.Random(5)
    plans = [hp.PipelinePlan(rows) for rows in (random_rows(rng) for _ in range(30)) if len(rows) == 3]
    assert len(plans) > 3
    for plan in *plans[:4], *(hp.PipelinePlan.named(name, 3, 4, chunks) for name, chunks in CASES[1:4]):
        modules = toy.parts(plan.num_stages, device)
        stages = toy.own_stages(modules, device, {action.stage for action in plan.actions[hp.get_rank()]})
        ids, labels = toy.tokens(0, 6, 3, device)
        value, expected = toy.one_process(modules, lambda: toy.mean_loss(toy.chain(modules, ids), labels))  # noqa: B023
        schedule = hp.PipelineSchedule(stages, plan, toy.mean_loss)
        schedule.step(ids, target=labels)
        toy.assert_step_equal(schedule, value, expected)


@pytest.mark.ranks(2)
def test_precut_microbatches_count_equally_by_default(device):
    modules, batches = toy.parts(2, device), [toy.tokens(rows, rows, 3, device) for rows in (1, 4)]
    value, expected = toy.one_process(
        modules, lambda: sum(toy.mean_loss(toy.chain(modules, x), y) for x, y in batches) / 2
    )
    schedule = hp.Schedule1F1B(stage=toy.own_stages(modules, device)[0], n_microbatches=2, loss_fn=toy.mean_loss)
    ids, labels = map(hp.Microbatches, zip(*batches))
    assert schedule.step(ids, target=labels, return_outputs=False) is None
    toy.assert_step_equal(schedule, value, expected)


@pytest.mark.ranks(1, 3)
def test_evaluation_records_nothing_and_mixes_with_training(platform, device):
    modules = toy.parts(2 * hp.get_world_size(), device)
    ids, labels = toy.tokens(0, 8, 3, device)
    value, expected = toy.one_process(modules, lambda: toy.mean_loss(toy.chain(modules, ids), labels))
    recording = []

    def loss_fn(logits, labels):
        recording.append(platform.autograd.is_recording())
        return toy.mean_loss(logits, labels)

    stages = toy.own_stages(modules, device)
    schedule, is_last = hp.ScheduleInterleaved1F1B(stages, 4, loss_fn), stages[-1].is_last
    for _ in range(2):
        toy.assert_close(schedule.eval(ids), toy.chain(modules, ids) if is_last else None)
        assert schedule.loss is None
        schedule.eval(ids, target=labels)
        assert not is_last or float(schedule.loss) == pytest.approx(value, rel=1e-5)
        schedule.step(ids, target=labels)
        toy.assert_step_equal(schedule, value, expected)
    assert recording == ([False] * 4 + [True] * 4) * 2 * is_last
    toy.assert_close(hp.ScheduleGPipe(stages, 2).step(ids), toy.chain(modules, ids) if is_last else None)
    assert all(grad is None or not toy.array(grad).any() for grad in schedule.take_gradients())


@pytest.mark.ranks(2)
def test_keyword_arguments_are_untouched_unless_named(platform, device):
    seen = []

    def forward(self, x, *, table, mask, note, options):
        seen.append((table, toy.array(mask).tolist(), note, options))
        return x * self.weight

    stages = toy.own_stages([toy.module(forward, device, weight=(1,))] * 2, device)
    schedule = hp.Schedule1F1B(stages, 2, lambda y, _: platform.ops.sum(y), kwargs_chunk_spec={"mask": 1})
    table, options = toy.tensor(np.ones((4, 1)), device), {"sizes": [1, 2]}
    mask, note = toy.tensor([[1, 2, 3]], device), hp.Microbatches("ab")
    schedule.step(toy.tensor(np.ones((4, 1)), device), table=table, mask=mask, note=note, options=options)
    assert [call[1:3] for call in seen] == [([[1, 2]], "a"), ([[3]], "b")]
    assert all(call[0] is table and call[3] is options for call in seen)
    assert not platform.autograd.requires_grad(table)


@pytest.mark.ranks(2, links=("default", "gloo", "stand-in"))
@pytest.mark.parametrize("static", [False, True])
def test_tensors_of_every_kind_cross_unchanged(platform, device, static):
    memory = platform.memory
    values = [np.zeros((0, 3), "f"), np.array(2.5, "f"), np.array([True, False]), np.array([2**62]), np.ones(3, "e")]
    sent = [*(toy.tensor(v, device) for v in values), platform.ops.cast(toy.tensor([1.5], device), "bfloat16")]
    received = []
    modules = [toy.module(lambda self: sent), toy.module(lambda self, *tensors: received.append(tensors))]
    schedule = hp.ScheduleGPipe(toy.own_stages(modules, device), 4, static_shapes=static)
    assert schedule.eval() is None
    sent.pop(1)
    schedule.eval()
    assert [len(tensors) for tensors in received] == ([6] * 4 + [5] * 4) * hp.get_rank()
    for tensors in received[4:]:
        assert [memory.dtype_name(t) for t in tensors] == [memory.dtype_name(t) for t in sent]
        assert all(np.array_equal(toy.array(got), toy.array(want)) for got, want in zip(tensors, sent))
    assert all(float(tensors[1]) == 2.5 and tensors[1].ndim == 0 for tensors in received[:4])


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["1f1b", "zero_bubble"])
def test_frozen_stages_pass_gradients_only_where_needed(platform, device, name):
    for frozen in 0, 1, 2:
        modules = toy.parts(3, device)
        for parameter in toy.trainable(modules[frozen]):
            platform.modules.set_requires_grad(parameter, False)
        ids, labels = toy.tokens(0, 4, 3, device)
        value, expected = toy.one_process(modules, lambda: toy.mean_loss(toy.chain(modules, ids), labels))  # noqa: B023
        schedule = toy.SCHEDULES[name](toy.own_stages(modules, device), 4, toy.mean_loss, static_shapes=True)
        schedule.step(ids, target=labels)
        assert len(toy.assert_step_equal(schedule, value, expected)) > 0 or hp.get_rank() == frozen


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("name", ["interleaved", "zero_bubble"])
def test_auxiliary_losses_join_their_microbatch(platform, device, name):
    ops, count = platform.ops, 2 * hp.get_world_size()

    def forward(self, x):
        self.penalties.append(ops.mean(ops.linear(x, self.router) ** 2))
        return ops.sigmoid(ops.linear(x, self.weight))

    modules = [toy.module(forward, device, seed, weight=(3, 3), router=(2, 3)) for seed in range(count)]
    for each in modules:
        vars(each)["penalties"] = []
    rows, weights = np.random.default_rng(0).normal(size=(3, 2, 3)), [0.5, 2.0, 0.25]
    xs = hp.Microbatches(toy.tensor(row, device) for row in rows)

    def objective():
        losses = [ops.mean(toy.chain(modules, x)) + sum(each.penalties.pop() for each in modules) for x in xs]
        return sum(loss * weight for loss, weight in zip(losses, weights))

    value, expected = toy.one_process(modules, objective)
    stages = [
        hp.PipelineStage(modules[index], index, count, device, auxiliary_loss=modules[index].penalties.pop)
        for index in range(hp.get_rank(), count, hp.get_world_size())
    ]
    schedule = toy.SCHEDULES[name](stages, 3, lambda y, _: ops.mean(y))
    schedule.step(xs, loss_weights=weights if stages[-1].is_last else None)
    toy.assert_step_equal(schedule, value, expected)


@pytest.mark.ranks(2, backends=("torch",))
def test_torch_modules_get_their_gradients_on_grad(device):
    import torch
    from torch import nn

    torch.manual_seed(0)
    tail = nn.Sequential(
        nn.ReLU(inplace=True), nn.LayerNorm(8), nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True)
    )
    modules, x = [nn.Linear(3, 8).to(device), tail.to(device)], torch.randn(4, 5, 3, device=device)
    y = torch.randn(4, 5, 8, device=device)
    _, expected = toy.one_process(modules, lambda: nn.functional.mse_loss(toy.chain(modules, x), y))
    stage = hp.PipelineStage(modules[hp.get_rank()], hp.get_rank(), 2, torch.device(device))
    for schedule in hp.Schedule1F1B(stage, 2, nn.MSELoss()), hp.ScheduleZeroBubble(stage, 4, nn.MSELoss()):
        schedule.step(x, target=y)
    for parameter in stage.submod.parameters():
        toy.assert_close(parameter.grad, 2 * expected[id(parameter)])


@pytest.mark.ranks(2, backends=("mindspore",))
def test_mindspore_gradients_fit_its_own_optimizer(device):
    import mindspore
    from mindspore import nn

    mindspore.set_seed(0)
    np.random.seed(0)
    modules = [nn.SequentialCell(nn.Dense(3, 8), nn.Tanh()), nn.SequentialCell(nn.LayerNorm((8,)), nn.Dense(8, 2))]
    for seed, parameter in enumerate(toy.trainable(*modules)):
        parameter.set_data(toy.tensor(np.random.default_rng(seed).normal(size=parameter.shape), device))
    x, y = (toy.tensor(np.random.default_rng(width).normal(size=(4, width)), device) for width in (3, 2))
    _, expected = toy.one_process(modules, lambda: nn.MSELoss()(toy.chain(modules, x), y))
    stage = hp.PipelineStage(modules[hp.get_rank()], hp.get_rank(), 2)
    parameters = stage.submod.trainable_params()
    assert list(map(id, stage.parameters())) == list(map(id, parameters))
    wanted = [parameter - expected[id(parameter)] * 0.5 for parameter in parameters]
    wanted = list(map(toy.array, wanted))
    hp.ScheduleZeroBubble(stage, 2, nn.MSELoss()).step(x, target=y)
    nn.SGD(parameters, 0.5)(stage.take_gradients())
    for parameter, values in zip(parameters, wanted):
        np.testing.assert_allclose(toy.array(parameter), values, atol=1e-4)
