"""What a job's size costs rank 0, with simulated ranks on real sockets."""

from functools import partial

from benchmarks.harness import Table, verdict
from tests.runtime import crowd

SIZES = 1024, 4096, 16_384
MOST_GROWTH = 1.5  # of the cost of a rank, from the smallest job to the largest. A square would make it 16


def run(seconds):
    figures = {}
    for size in SIZES:
        stages = {
            "a barrier": crowd.nothing,
            "making a mesh's groups": crowd.mesh_groups,
            "the first-step audit": partial(crowd.audit, shards=size // 2, layers=1),
        }
        figures[size] = crowd.run_crowd(size, stages)
        assert figures[size]["the first-step audit"][0] == ("", "", False)
    rows, ratio = [], SIZES[-1] / SIZES[0]
    for name in figures[SIZES[0]]:
        _, times, peaks = zip(*(figures[size][name] for size in SIZES))
        growths = [verdict(each[-1] / each[0] / ratio, at_most=MOST_GROWTH) for each in (times, peaks)]
        rows.append([name, *times, growths[0], *(f"{peak:.0f}" for peak in peaks), growths[1]])
    header = ["", *(f"{size:,} ranks, s" for size in SIZES), "a rank's cost grows by"]
    header += [*(f"{size:,} ranks, MiB" for size in SIZES), "a rank's cost grows by"]
    caption = (
        "Rank 0's processor time, and its peak memory above what it held before the ranks joined. The other ranks are "
        "threads that run the real protocol over loopback, with no framework. Each stage but the join ends in a "
        "barrier. The audit is that of a Llama-8B cut to one layer, with two copies of each shard and made-up "
        "sketches."
    )
    return [Table("Rank 0 in a large job", header, rows, caption)]
