"""Each way to batch the experts gives each row its own expert's result, however the rows are cut into chunks."""

import numpy as np
import pytest

from hyper_parallel.expert_parallel.batches import FREE_PADDING_BYTES, Work
from hyper_parallel.expert_parallel.dispatch import cut_into_chunks, plan_chunk
from hyper_parallel.expert_parallel.runs import by_column
from hyper_parallel.platform.common.collectives import even_ranges


@pytest.mark.ranks(1, backends=("torch",))
def test_every_choice_reaches_its_expert_once(platform):
    random, memory, work = np.random.default_rng(0), platform.memory, Work("cpu", 1, 1, 4, False)
    for _ in range(200):
        ranks, chunks = int(random.integers(1, 5)), int(random.integers(1, 7))
        experts = int(random.integers(ranks, 12))
        owned, odds = even_ranges(experts, ranks), random.dirichlet(np.full(experts, 0.3))
        counts = np.array([random.multinomial(random.integers(40), odds) for _ in range(ranks)])
        sizes = cut_into_chunks(counts, owned, chunks)
        plans = [[plan_chunk(part, owned, rank, work, True) for part in sizes] for rank in range(ranks)]
        sent = []  # by rank, chunk and receiver: the expert that each row asks for
        for rank, plan in enumerate(plans):
            rows = np.repeat(np.arange(experts), counts[rank])
            if by_chunk := by_column(sizes[:, rank].T, "cpu"):
                order, inverse = map(memory.to_numpy, by_chunk)
                assert order[inverse].tolist() == list(range(len(rows)))
                rows = rows[order]
            sent.append(np.split(rows, np.cumsum([size for chunk in plan for size in chunk.sent])[:-1]))
        for rank, plan in enumerate(plans):
            for number, chunk in enumerate(plan):
                arrived = [rows[number * ranks + rank] for rows in sent]
                assert list(map(len, arrived)) == chunk.received
                rows, entering = memory.from_numpy(np.concatenate(arrived), "cpu"), chunk.arrangement.entering
                asked = memory.to_numpy(entering.there(rows) if entering else rows) - owned[rank].start
                assert asked.tolist() == [b.experts.start for b in chunk.arrangement.batches for _ in range(b.rows)]


@pytest.mark.parametrize(
    ("hidden", "inner", "counts", "pays"),
    [
        (2048, 768, [60, 70] * 64, True),  # many small experts
        (2048, 768, [8000] + [1] * 127, False),  # the padding would be 127 times the rows
        (4096, 14336, [4000, 4100] * 4, False),  # launches hide behind such products
        (16, 16, [300] + [1] * 127, True),  # skewed, but the padding is small
        (16, 16, [5, 0, 0], False),
    ],
)
def test_padding_is_chosen_where_it_saves_time_and_its_memory_is_bounded(hidden, inner, counts, pays):
    assert Work("cuda", hidden, inner, 2, False).padding_pays(np.array(counts)) is pays
    assert not Work("cpu", hidden, inner, 2, False).padding_pays(np.array(counts))
    waste = len(counts) * max(counts) - sum(counts)
    assert not pays or waste <= sum(counts) or waste * 2 * (2 * hidden + 4 * inner) <= FREE_PADDING_BYTES
