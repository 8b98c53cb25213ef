"""On a device, lengths and checks cost no wait on the host, and are still right when lengths change."""

import io

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import models
from hyper_parallel.nn import Layer
from hyper_parallel.platform.common.collectives import filled_ranges, ranges_of
from hyper_parallel.platform.common.lengths import RecordCuts, known_cuts, mark_cut, note_cut, ranges_in
from hyper_parallel.runtime.process_group import current_world
from tests import simulator

from .compare import assert_trains_alike

on_devices = pytest.mark.ranks(2, links=("simulated",))
CONFIG = models.LlamaConfig(
    vocab_size=37,
    hidden_size=16,
    intermediate_size=16,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
)
# Some give a rank the part that it had before, and 16 is also the count of features.
LENGTHS = (16, 16, 15, 7, 8, 16, 2)


def llamas(device):
    with hp.init_empty_weights():
        pair = models.Llama(CONFIG), models.Llama(CONFIG)
    return [hp.materialize(model, device=device) for model in pair], hp.init_device_mesh(device, (hp.get_world_size(),))


def ids_of(step, device):
    return hp.get_platform().memory.from_numpy(
        np.random.default_rng(step).integers(37, size=(2, LENGTHS[step])), device
    )


@pytest.mark.ranks(1, 2, links=("simulated",))
@pytest.mark.parametrize("recompute", [False, True])
def test_sequences_of_changing_lengths_train_as_in_one_process(platform, device, recompute):
    transport = current_world()._transport  # None, unless an earlier test has opened it
    (whole, model), mesh = llamas(device)
    hp.parallelize_module(model, mesh, models.tensor_parallel_plan(model))
    if recompute:
        hp.apply_activation_checkpointing(model)

    def loss(step):
        ids = ids_of(step, device)
        return hp.vocab_parallel_cross_entropy(model(ids), ids, mesh, reduction="sum") / ids.shape[1]

    def expected(step):
        ids = ids_of(step, device)
        return platform.ops.cross_entropy(whole(ids), ids) / ids.shape[1]

    assert_trains_alike(whole, model, expected, loss, steps=len(LENGTHS), rate=0.01)
    if platform.name == "torch":
        report = simulator.measure(lambda: loss(3).backward(), warm_ups=0)
        assert not report.syncs and not report.faults, report
    assert current_world()._transport is transport


@on_devices
def test_a_sequence_from_shard_sequence_needs_no_exchange(platform, device):
    (_, model), mesh = llamas(device)
    hp.parallelize_module(model, mesh, models.context_parallel_plan(model, balanced_inputs=True))
    sent, counts = current_world().bytes_sent, []
    for step in (3, 3, 3):
        before = sent.total()
        model(hp.shard_sequence(ids_of(step, device), mesh, balanced=True))
        counts.append(sent.total() - before)
    assert counts[0] > counts[1] == counts[2]
    if platform.name == "torch":
        import torch

        hp.fully_shard(model, mesh=mesh)
        for place in (device, "cpu"):
            ids = hp.shard_sequence(ids_of(3, place), mesh, balanced=True)
            assert not simulator.measure(lambda ids=ids: model(ids)).syncs
        torch.save(ids, file := io.BytesIO())
        assert torch.equal(torch.load(io.BytesIO(file.getvalue())), ids)


@pytest.mark.ranks(3, backends=("torch",), links=("simulated",))
@pytest.mark.parametrize("seed", range(4))
def test_lengths_are_right_whatever_is_equal_by_chance(platform, device, seed):
    """Cuts of the plan, of the caller, of the user's two inputs, and a constant, from so few lengths that they meet."""
    group, rng, around = platform.comm.group(None, device, "lengths"), np.random.default_rng(seed), RecordCuts()

    def forward(*_):
        for number, (cut, is_noted) in enumerate(places):
            if is_noted:
                note_cut(group, cut)
            assert ranges_in(group, (2, len(cut[group.index])), 1, f"place {number}") == cut

    exchanges = []
    for _ in range(40):
        given, planned = (filled_ranges(int(length), 3) for length in rng.choice([6, 7, 9], 2))
        first, second = (ranges_of(rng.choice([2, 3], 3, p=[0.8, 0.2]).tolist()) for _ in range(2))
        by_user = [(first, False), (second, False), (first, False)] if seed % 2 else []
        places = [
            *by_user,
            (given, False),
            (planned, True),
            (ranges_of([2] * 3), True),
            (given, False),
            (planned, False),
        ]
        inputs = [platform.memory.zeros((len(cut[group.index]),), "float32", device) for cut in (first, second)]
        before = current_world().bytes_sent["lengths"]
        if seed == 3:  # only one of the two is known
            mark_cut(inputs[0], group, first)
        with known_cuts([(group, given)]):
            around(Layer(), forward, *inputs)
        exchanges.append(current_world().bytes_sent["lengths"] - before)
    assert by_user or not any(exchanges[-3:])


@pytest.mark.ranks(2, backends=("torch",), links=("simulated",), fresh=True)
def test_a_length_that_only_some_ranks_see_change_is_named(platform, device):
    group, around, even = platform.comm.group(None, device), RecordCuts(), ranges_of([2, 2])

    def forward(length):
        note_cut(group, even)
        ranges_in(group, (length,), 0, "finding the sizes of the data")
        group.barrier("going on")

    around(Layer(), forward, 2)
    with pytest.raises(
        hp.RankDivergenceError, match=r"finding the sizes of the data \(they had matched another cut by chance"
    ):
        around(Layer(), forward, 2 + hp.get_rank())


@pytest.mark.ranks(2, links=("simulated",))
@pytest.mark.parametrize("fault", ["ids", "labels", "size", "copies", "shapes"])
def test_a_check_of_values_raises_by_the_next_barrier(platform, device, fault):
    (whole, model), mesh = llamas(device)
    hp.parallelize_module(model, mesh, models.tensor_parallel_plan(model))
    ids, memory = ids_of(3, device), platform.memory
    call, error = {
        "ids": (lambda: model(ids + 30), r"ids given to .* outside the vocabulary of 37"),
        "labels": (lambda: hp.vocab_parallel_cross_entropy(model(ids), ids + 30, mesh), "labels include"),
        "size": (lambda: hp.vocab_parallel_cross_entropy(model(ids), ids, mesh, vocab_size=40), r"hold \[19, 18\]"),
        "copies": (lambda: hp.vocab_parallel_cross_entropy(whole(ids), ids, mesh), "the same logits"),
        "shapes": (
            lambda: hp.DTensor.from_local(memory.zeros((1 + hp.get_rank(),), "float32", device), mesh),
            "one shape",
        ),
    }[fault]
    with pytest.raises((IndexError, ValueError), match=error):
        call()
        hp.barrier()
    hp.barrier()
