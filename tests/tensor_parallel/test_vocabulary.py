import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import ColwiseParallel, Replicate, RowwiseParallel, Shard
from hyper_parallel.runtime.process_group import current_world
from tests.tensor_parallel import native
from tests.tensor_parallel.compare import assert_near, assert_trains_alike, parameters, randomize, to_numpy
from tests.tensor_parallel.test_styles import draw, line


def language_model(device, vocabulary, tied):
    embed, head = native.nn().Embedding(vocabulary, 6, padding_idx=2), native.linear(6, vocabulary, bias=not tied)
    if tied:
        head.weight = next(iter(parameters(embed).values()))
    model = native.module(lambda self, ids: self.head(self.embed(ids)), embed=embed, head=head)
    return native.placed(randomize(model), device)


def batch(device, step, vocabulary):
    ids, labels = np.random.default_rng(step).integers(vocabulary, size=(2, 3, 5))
    labels[0, :3] = -7
    return [hp.get_platform().memory.from_numpy(array, device) for array in (ids, labels)]


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize(("vocabulary", "tied"), [(11, True), (4, False)])
def test_embedding_and_loss_train_as_one_process_does(platform, device, vocabulary, tied):
    mesh = line(device)
    plan = {"embed": RowwiseParallel() if tied else ColwiseParallel(output_layouts=Replicate())}
    plan["head"] = ColwiseParallel(use_local_output=tied)
    reference, model = (language_model(device, vocabulary, tied) for _ in range(2))
    hp.parallelize_module(model, mesh, plan)

    def reference_loss(step):
        ids, labels = batch(device, step, vocabulary)
        return platform.ops.cross_entropy(reference(ids), labels, -7) / 12

    def loss(step):
        ids, labels = batch(device, step, vocabulary)
        value = hp.vocab_parallel_cross_entropy(model(ids), labels, mesh if tied else None, ignore_index=-7)
        np.testing.assert_array_equal(to_numpy(labels), to_numpy(batch(device, step, vocabulary)[1]))
        return value

    assert_trains_alike(reference, model, reference_loss, loss)


@pytest.mark.ranks(2)
def test_the_loss_never_gathers_the_logits_and_survives_large_ones(platform, device):
    mesh, logits = line(device, "loss"), draw(device, 0, 4, 1001) * 300
    labels = platform.memory.from_numpy(np.array([0, 1000, -100, 501]), device)
    parts = hp.distribute_tensor(logits, mesh, [Shard(1)], src_data_rank=None)
    before = current_world().bytes_sent["loss"]
    each = hp.vocab_parallel_cross_entropy(parts, labels, reduction="none")
    assert current_world().bytes_sent["loss"] - before == 4 * 2 * 4
    total = hp.vocab_parallel_cross_entropy(parts, labels, reduction="sum")
    assert to_numpy(each)[2] == 0
    assert_near([to_numpy(each).sum(), float(total)], [float(platform.ops.cross_entropy(logits, labels))] * 2, "loss")


@pytest.mark.ranks(2)
def test_ids_outside_the_vocabulary_and_broken_ties_are_refused(platform, device):
    mesh, model = line(device), language_model(device, 11, tied=True)
    for plan in ({"head": ColwiseParallel()}, {"head": ColwiseParallel(), "embed": ColwiseParallel()}):
        with pytest.raises(ValueError, match=r"'head.weight' is tied to 'embed\."):
            hp.parallelize_module(model, mesh, plan)
    hp.parallelize_module(model.embed, mesh, RowwiseParallel())
    hp.parallelize_module(model.head, mesh, ColwiseParallel())
    assert len(parameters(model)) == 1
    ids, labels = batch(device, 0, 11)
    with pytest.raises(IndexError, match="include 11, which is outside the vocabulary of 11"):
        model(ids * 0 + 11)
    with pytest.raises(IndexError, match="labels include -7"):
        hp.vocab_parallel_cross_entropy(model(ids), labels, mesh)
    with pytest.raises(ValueError, match="need labels of shape"):
        hp.vocab_parallel_cross_entropy(model(ids), ids[0], mesh)
    with pytest.raises(ValueError, match="not the parts of a vocabulary of 11"):
        hp.vocab_parallel_cross_entropy(draw(device, 0, 3, 5, 11), ids, mesh, vocab_size=11)
    with pytest.raises(ValueError, match="the same logits"):
        hp.vocab_parallel_cross_entropy(draw(device, 0, 3, 5, 11), ids, mesh)
    assert_near(float(hp.vocab_parallel_cross_entropy(draw(device, 0, 3, 5, 6) * 0, ids, mesh)), np.log(12), "loss")
