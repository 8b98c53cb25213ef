"""What sharding costs on MindSpore, which has no sharding of its own on the CPU to compare with."""

from benchmarks.harness import GLOO, Contender, Table, compare, verdict
from benchmarks.own_llama import build
from benchmarks.shapes import SHAPES

TARGETS = {"tiny": 1.6, "compute": 1.25}


def run(seconds: float) -> list[Table]:
    rows = []
    for name, shape in SHAPES.items():
        contenders = {
            "alone": Contender(build, (shape, False), "mindspore", world=1),
            "shm": Contender(build, (shape,), "mindspore"),
            "gloo": Contender(build, (shape,), "mindspore", env=GLOO),
        }
        results = compare(contenders, seconds)
        alone = results.pop("alone")
        shm, gloo = (alone.speed_over(result) for result in results.values())
        rows.append([name, alone.ms, verdict(shm, at_most=TARGETS[name]) if name in TARGETS else shm, gloo])
    caption = (
        "This package's Llama and AdamW, without custom ops. The time of a step on two sharded ranks, over that of "
        "one unsharded process with one rank's batch."
    )
    return [Table("A sharded step on MindSpore", ["Shape", "Unsharded, ms", "shm", "gloo"], rows, caption)]
