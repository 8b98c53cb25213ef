"""The blocks that attention is cut into, against the rules applied to each pair of tokens."""

import itertools
from unittest import mock

import numpy as np
import pytest

from hyper_parallel.context_parallel.tokens import Arrangement
from hyper_parallel.nn import AttentionMask, attention_plan
from hyper_parallel.nn.attention_plan import Plan
from hyper_parallel.platform.common.attention import Kernel
from tests.contract.test_attention import inside


@pytest.mark.parametrize("kind", ["banded", "causal", "composed"])
def test_blocks_hold_each_visible_pair_once_and_suit_their_kernel(kind):
    random, kernel = np.random.default_rng(0), type("Some", (Kernel,), {"kind": kind})()
    for _ in range(400):
        size = int(random.integers(1, 5))
        length, window = int(random.integers(size, 40)), int(random.integers(1, 60))
        mask = AttentionMask(causal=bool(random.integers(2)), window=window)
        cuts = [0, *sorted(random.choice(range(1, length), size - 1, replace=False).tolist()), length]
        uneven = Arrangement(tuple((range(*pair),) for pair in itertools.pairwise(cuts)))
        held = Arrangement.of(length, size, True) if random.integers(2) else uneven
        own = int(random.integers(size))
        with mock.patch.object(attention_plan, "TILE", 6):
            plan = Plan(mask, length, held.runs[own], kind, "cpu")
        for keys in [*held.runs, [range(length)]]:
            asking, asked = held.positions(own), np.concatenate(keys)
            distance = asked - asking[:, None]
            counts = np.zeros(distance.shape, int)
            for (queries,), (theirs,), rows, columns, band, _ in plan.meetings(keys):
                assert list(asking[rows]) == list(queries) and list(asked[columns]) == list(theirs)
                seen = inside(band, len(rows), len(columns))
                counts[np.ix_(rows, columns)] += seen
                assert seen.any(), "a hidden block is computed"
                is_tiled = kind == "composed" or (kind == "causal" and window < length)
                assert max(seen.shape) <= 6 if is_tiled else kernel.takes(band, *seen.shape)
            np.testing.assert_array_equal(counts, (abs(distance) < window) & ((distance <= 0) | (not mask.causal)))
