"""Mistakes are named, and a failing stage leaves no rank waiting."""

import time

import numpy as np
import pytest

import hyper_parallel as hp
from tests.pipeline import toy


class Failing:
    def forward(self, x):
        return (hp.get_platform().memory.alias(x),)

    def backward(self, grad):
        raise KeyError("no luck")


@pytest.mark.ranks(3, fresh=True)
@pytest.mark.parametrize(("culprit", "when"), [(0, "backward"), (2, "forward")])
def test_a_stage_that_raises_stops_all_ranks(platform, device, culprit, when):
    def forward(self, x, number):
        if (hp.get_rank(), number) == (culprit, 1):
            if when == "forward":
                raise KeyError("no luck")
            return platform.autograd.apply(Failing(), [x * self.weight])[0]
        return x * self.weight

    stages = toy.own_stages([toy.module(forward, device, weight=(2,))] * 3, device)
    schedule = hp.Schedule1F1B(stages, 8, lambda y, _: platform.ops.sum(y))
    started, kind = time.monotonic(), hp.PipelineError if hp.get_rank() == culprit else hp.CommunicationError
    with pytest.raises(kind, match=f"(?s)Stage {culprit} failed in the {when} pass of micro-batch 1: .*no luck"):
        schedule.step(toy.tensor(np.ones((8, 2)), device), number=hp.Microbatches(range(8)))
    assert time.monotonic() - started < 30  # the timeout is 120 s


@pytest.mark.ranks(1, fresh=True)
def test_a_failure_points_to_keyword_arguments_that_were_not_cut(platform, device):
    part = toy.module(lambda self, x, mask: x * mask * self.weight, device, weight=(2,))
    schedule = hp.Schedule1F1B(toy.own_stages([part], device), 2, lambda y, _: platform.ops.sum(y))
    x = toy.tensor(np.ones((4, 2)), device)
    with pytest.raises(hp.PipelineError, match=r"kwargs_chunk_spec=\{'mask': 0\}"):
        schedule.step(x, mask=x)


@pytest.mark.ranks(2, fresh=True)
def test_a_batch_that_cannot_be_cut_stops_the_other_ranks_too(device):
    schedule = hp.Schedule1F1B(toy.own_stages(toy.parts(2, device), device), 4, toy.mean_loss)
    with pytest.raises(hp.CommunicationError if hp.get_rank() else ValueError, match="cannot be cut into 4"):
        schedule.step(toy.tokens(0, 3, 2, device)[0], target=toy.tokens(0, 4, 2, device)[1])


@pytest.mark.ranks(2, fresh=True)
def test_ranks_with_different_schedules_are_named(device):
    with pytest.raises(hp.RankDivergenceError, match=r"and [45] micro-batches .* and [45] micro-batches"):
        hp.Schedule1F1B(toy.own_stages(toy.parts(2, device), device), 4 + hp.get_rank(), toy.mean_loss)


@pytest.mark.ranks(2, fresh=True)
def test_a_broken_promise_of_static_shapes_is_named(device):
    schedule = hp.ScheduleGPipe(toy.own_stages(toy.parts(2, device), device), 2, static_shapes=True)
    with pytest.raises(RuntimeError, match=r"Stage 0 .* micro-batch 1: .*static_shapes=True .*float32\[1, 6, 2\]"):
        schedule.eval(toy.tokens(0, 3, 2, device)[0])


@pytest.mark.ranks(2)
def test_a_schedule_that_does_not_fit_is_refused_before_it_runs(device):
    modules = toy.parts(2, device)
    stages = toy.own_stages(modules, device)
    with pytest.raises(ValueError, match="would deadlock"):
        hp.PipelineSchedule(stages, ["0F0 0B0 0F1 0B1", "1F0 1F1 1B0 1B1"], toy.mean_loss)
    with pytest.raises(ValueError, match=r"puts stages \[\d\] on the pipeline's rank \d, not \[\d\]"):
        hp.Schedule1F1B(toy.own_stages(modules, device, [1 - hp.get_rank()]), 2)
    with pytest.raises(ValueError, match="2 stages on 2 ranks, but the pipeline has 4 on 2"):
        hp.Schedule1F1B(hp.PipelineStage(modules[0], hp.get_rank(), 4), 2)
    with pytest.raises(TypeError, match="Expected a PipelineStage"):
        hp.Schedule1F1B(modules[0], 2)
    with pytest.raises(ValueError, match="stage_index must lie"):
        hp.PipelineStage(modules[0], 2, 2)
    with pytest.raises(ValueError, match="no parameter named 'embedding'"):
        hp.PipelineStage(modules[0], 0, 2, tied_weights={"words": "embedding"})
    with pytest.raises(ValueError, match=r"only stage . has the label"):
        hp.Schedule1F1B(toy.own_stages(modules, device, tied_weights={str(hp.get_rank()): "bias"}), 2)
    with pytest.raises(ValueError, match=r"copies of 'w' on stages \[0, 1\] differ"):
        hp.Schedule1F1B(toy.own_stages(modules, device, tied_weights={"w": ["bias", "head"][hp.get_rank()]}), 2)


@pytest.mark.ranks(1)
def test_bad_arguments_and_results_are_named(platform, device):
    x, same = toy.tensor(np.ones((4, 2)), device), toy.module(lambda self, x: x * self.w, device, w=(2,))

    def step(first=same, loss_fn=lambda y, _: platform.ops.sum(y), batch=x, **options):
        hp.ScheduleGPipe(toy.own_stages([first, same], device), 2, loss_fn).step(batch, **options)

    with pytest.raises(hp.PipelineError, match=r"Stage 0 .* tuple of tensors and Nones, not dict") as caught:
        step(first=toy.module(lambda self, x: {"x": x}))
    assert (caught.value.stage, caught.value.microbatch, type(caught.value.__cause__)) == (0, 0, TypeError)
    with pytest.raises(hp.PipelineError, match=r"loss_fn must return a scalar, not shape \(2, 2\)"):
        step(loss_fn=lambda y, _: y)
    with pytest.raises(ValueError, match="holds 3 micro-batches, but the schedule runs 2"):
        step(batch=hp.Microbatches([x] * 3))
    with pytest.raises(ValueError, match="2 finite numbers"):
        step(loss_weights=[1, float("nan")])
    was_recording = platform.autograd.is_recording()
    step()
    assert platform.autograd.is_recording() == was_recording
