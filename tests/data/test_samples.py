"""The arithmetic of shuffling, packing and mixing."""

import hashlib
import json

import numpy as np
import pytest

from hyper_parallel.data.packing import pack
from hyper_parallel.data.samples import Concatenated, Mixed
from hyper_parallel.data.shuffle import sample_at, shuffled


def test_each_epoch_is_another_shuffle():
    for count in (*range(1, 40), 257, 1000):
        first, second = shuffled(np.arange(2 * count), count, 1).reshape(2, count).tolist()
        assert sorted(first) == sorted(second) == list(range(count))
        assert count < 8 or second != first != shuffled(np.arange(count), count, 2).tolist()
    assert abs(np.corrcoef(first, range(1000))[0, 1]) < 0.1 and abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.1


def test_the_shuffle_is_the_one_that_stored_runs_count_on():
    places = [(0, 9, 42), (11, 9, 42), (123_456, 1000, 7), (5, 10**12, 0)]
    assert [sample_at(*place) for place in places] == [1, 2, 112, 895553616374]


def test_a_packing_has_each_document_once_and_overfills_no_sample():
    draw = np.random.default_rng(0)
    for _ in range(300):
        capacity = int(draw.integers(1, 60))
        sizes = draw.integers(1, draw.integers(1, capacity + 1) + 1, draw.integers(1, 50))
        samples = pack(sizes.tolist(), capacity)
        assert sorted(index for sample in samples for index in sample) == list(range(len(sizes)))
        assert all(0 < sizes[sample].sum() <= capacity for sample in samples)


@pytest.mark.parametrize(
    ("kind", "arguments", "capacity"),
    [
        ("lognormal", (5.7, 0.8), 1024),
        ("lognormal", (6.5, 0.6), 2048),
        ("lognormal", (5, 0.4), 8192),
        ("normal", (1200, 450), 4096),
        ("uniform", (200, 500), 1024),
        ("uniform", (74, 98), 512),
    ],
)
def test_typical_lengths_leave_under_3_percent_of_padding(kind, arguments, capacity):
    sizes = np.clip(getattr(np.random.default_rng(0), kind)(*arguments, 3000), 5, capacity).astype(int)
    assert sizes.sum() / capacity / len(pack(sizes.tolist(), capacity)) > 0.97


def test_the_packing_is_the_one_that_stored_runs_count_on():
    samples = pack([1 + number * number % 251 for number in range(2000)], 400)
    assert hashlib.sha256(json.dumps(samples).encode()).hexdigest()[:16] == "261a0d4d9ffea195"


def test_a_mix_keeps_its_weights_and_goes_through_each_source_evenly():
    draw = np.random.default_rng(0)
    for _ in range(100):
        counts = draw.integers(1, 30, draw.integers(2, 5))
        weights = draw.uniform(0.01, 1, len(counts)) ** 2
        mix = Mixed([Concatenated(np.zeros(count + 1, np.int16), 1, None) for count in counts], weights.tolist())
        assert mix.quotas.sum() == len(mix) and mix.quotas.min() >= 1
        assert np.abs(mix.quotas - len(mix) * weights / weights.sum()).max() < len(counts)
        chosen = mix.chosen(np.arange(3 * len(mix)), 5)
        assert mix.chosen(np.arange(4, 7), 5).tolist()[:2] == chosen[4:6].tolist()
        for visits, quota in zip(np.split(np.bincount(chosen, minlength=len(mix)), counts.cumsum()[:-1]), mix.quotas):
            assert visits.sum() == 3 * quota and np.ptp(visits) <= 1
