"""The arithmetic that puts a call's tensors into buffers."""

import random

from hyper_parallel.platform.common.device_bucket import Slot, plan_buckets
from hyper_parallel.transport.arrays import DTYPES


def test_every_byte_has_one_place_and_long_pieces_are_aligned():
    rng, large = random.Random(0), 4096
    for _ in range(2000):
        reduced, aligned = rng.random() < 0.5, rng.random() < 0.5
        dtypes = ["float32", "bfloat16", "int64"] if reduced else list(DTYPES)
        lengths = [rng.choice([0, rng.randrange(9), rng.randrange(3000), 2048]) for _ in range(rng.randrange(6))]
        slots = tuple(Slot(rng.choice(dtypes), length, (length,)) for length in lengths)
        buckets = plan_buckets(slots, large, reduced=reduced, aligned=aligned)
        assert sorted(p for bucket in buckets for p in bucket.positions) == [i for i, n in enumerate(lengths) if n]
        for bucket in buckets:
            own, itemsize = [slots[p] for p in bucket.positions], DTYPES[bucket.dtype].itemsize
            assert [width * itemsize for width in bucket.widths] == [slot.nbytes for slot in own]
            assert bucket.padding * itemsize < 16 and (aligned or not bucket.padding)
            assert not aligned or bucket.nbytes <= 1024 or bucket.nbytes % 16 == 0
            assert not reduced or {slot.dtype for slot in own} == {bucket.dtype}
            assert bucket.is_one_tensor or not any(slot.nbytes >= large and slot.nbytes % 16 == 0 for slot in own)
