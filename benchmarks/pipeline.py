"""Two pipeline stages against torch.distributed.pipelining, and zero bubble against 1F1B."""

from collections.abc import Callable
from typing import Any

import hyper_parallel as hp
from benchmarks.harness import GLOO, Contender, Result, Table, compare, verdict
from benchmarks.shapes import Shape

# `batch` is that of a micro-batch.
SHAPES = {"overhead": Shape(64, 4, 1, 32, vocabulary=256), "compute": Shape(256, 4, 2, 256, vocabulary=256)}
MICROBATCHES = {"overhead": 8, "compute": 4}
TARGETS = {"overhead": 1.2, "compute": 1.0}
CLASSES = {  # ours, torch's, and the stages on a rank
    "GPipe": ("ScheduleGPipe", "ScheduleGPipe", 1),
    "1F1B": ("Schedule1F1B", "Schedule1F1B", 1),
    "Interleaved": ("ScheduleInterleaved1F1B", "ScheduleInterleaved1F1B", 2),
    "Zero bubble": ("ScheduleZeroBubble", "ScheduleInterleavedZeroBubble", 1),
}


def build(is_ours: bool, name: str, shape: Shape, microbatches: int) -> Callable[[], Any]:
    import torch
    from torch import nn
    from torch.distributed import get_rank, get_world_size, pipelining

    from benchmarks.torch_llama import seeded_llama

    ours, theirs, chunks = CLASSES[name]
    library, kind = (hp, getattr(hp, ours)) if is_ours else (pipelining, getattr(pipelining, theirs))
    model, count = seeded_llama(shape), chunks * get_world_size()
    each = shape.layers // count
    parts = [list(model.blocks[i * each : (i + 1) * each]) for i in range(count)]
    parts[0].insert(0, model.embedding)
    parts[-1] += [model.norm, model.head]
    # Backwards, so that rank 0, whose loss the harness reads, has the last stage.
    group = torch.distributed.new_group([1, 0], sort_ranks=False)
    stages = [
        library.PipelineStage(nn.Sequential(*parts[i]), i, count, torch.device("cpu"), group=group)
        for i in range(1 - get_rank(), count, 2)
    ]

    def loss_fn(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    schedule = kind(stages if "Interleaved" in theirs else stages[0], microbatches, loss_fn)
    optimizer = torch.optim.AdamW([p for stage in stages for p in stage.submod.parameters()], lr=1e-3)
    data = torch.Generator().manual_seed(0)

    def step() -> Any:
        tokens = torch.randint(shape.vocabulary, (microbatches * shape.batch, shape.length + 1), generator=data)
        losses: list[torch.Tensor] = []
        if stages[0].is_first:
            schedule.step(tokens[:, :-1].contiguous(), return_outputs=False)
        else:
            schedule.step(target=tokens[:, 1:].contiguous(), losses=losses, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).detach().mean() if losses else None

    return step


def measure(key: str, seconds: float) -> dict[str, Result]:
    kinds = {"torch": (False, {}), "shm": (True, {}), "gloo": (True, GLOO)}
    contenders = {
        f"{name} {kind}": Contender(build, (is_ours, name, SHAPES[key], MICROBATCHES[key]), env=env)
        for name in CLASSES
        for kind, (is_ours, env) in kinds.items()
    }
    results = compare(contenders, seconds, steps=3 if key == "overhead" else 1)
    expected = results["1F1B torch"].loss
    for name, result in results.items():
        assert expected and result.loss and abs(result.loss - expected) < 1e-3 * expected, f"{name}: {result.loss}"
    return results


def run(seconds: float) -> list[Table]:
    results = {key: measure(key, seconds * share) for key, share in zip(SHAPES, (1, 2.5))}
    speeds = [
        [
            f"{name}, {key}",
            found[f"{name} torch"].ms,
            *(
                verdict(found[f"{name} {link}"].speed_over(found[f"{name} torch"]), at_least=TARGETS[key])
                for link in ("shm", "gloo")
            ),
        ]
        for key, found in results.items()
        for name in CLASSES
    ]
    gains = [
        [
            key,
            *(found[f"Zero bubble {kind}"].speed_over(found[f"1F1B {kind}"]) for kind in ("torch", "shm", "gloo")),
            _makespan("1f1b", key) / _makespan("zero_bubble", key),
        ]
        for key, found in results.items()
    ]
    caption = (
        "A step with `torch.optim.AdamW` of a four-layer Llama on two ranks. `overhead` is 8 micro-batches of 32 "
        "tokens at width 64, and `compute` is 4 of 512 tokens at width 256. The losses equal torch's. Its zero bubble "
        "is `ScheduleInterleavedZeroBubble` with one stage a rank."
    )
    header = ["Schedule and shape", "torch's step, ms", "Speed over it: shm", "gloo"]
    ideal = "The ideal is the simulator's, with three passes of equal cost and free messages."
    return [
        Table("A pipeline against torch.distributed.pipelining", header, speeds, caption),
        Table("Zero bubble's speed over 1F1B", ["Shape", "torch's own", "shm", "gloo", "Ideal"], gains, ideal),
    ]


def _makespan(name: str, key: str) -> float:
    return hp.PipelinePlan.named(name, 2, MICROBATCHES[key]).simulate().makespan
