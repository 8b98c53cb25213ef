"""A tensor-parallel training step, against torch's own `parallelize_module`."""

from collections.abc import Callable
from typing import Any

import hyper_parallel as hp
from benchmarks.harness import GLOO, Contender, Result, Table, compare, verdict
from benchmarks.shapes import SHAPES, Shape

TARGETS = {"shm": {"tiny": 5.0, "compute": 1.25}, "gloo": {"tiny": 2.5, "compute": 1.25}}
COLUMNS = ("attention.q_proj", "attention.k_proj", "attention.v_proj", "mlp.gate_proj", "mlp.up_proj")
ROWS = ("attention.o_proj", "mlp.down_proj")


def build(kind: str, shape: Shape) -> Callable[[], Any]:
    import torch
    from torch.distributed import get_world_size, init_device_mesh
    from torch.distributed.tensor import parallel

    from benchmarks.torch_llama import seeded_llama, training_step

    model = seeded_llama(shape)
    library, make_mesh = (hp, hp.init_device_mesh) if kind == "ours" else (parallel, init_device_mesh)
    plan = {f"blocks.*.{name}": library.ColwiseParallel() for name in COLUMNS}
    plan |= {f"blocks.*.{name}": library.RowwiseParallel() for name in ROWS}
    library.parallelize_module(model, make_mesh("cpu", (get_world_size(),)), plan)
    return training_step(model, torch.optim.AdamW(model.parameters(), lr=1e-3), shape, data_seed=0)


def measure(shape: Shape, seconds: float) -> dict[str, Result]:
    contenders = {
        "torch": Contender(build, ("torch", shape)),
        "shm": Contender(build, ("ours", shape)),
        "gloo": Contender(build, ("ours", shape), env=GLOO),
    }
    results = compare(contenders, seconds)
    for name in TARGETS:
        ours, theirs = results[name].loss, results["torch"].loss
        assert ours and theirs and abs(ours - theirs) < 1e-3 * theirs, f"{name}: the loss is {ours}, not {theirs}"
    return results


def run(seconds: float) -> list[Table]:
    results = {name: measure(SHAPES[name], seconds) for name in ("tiny", "compute")}
    rows: list[list[object]] = [["torch's step, ms", *(result["torch"].ms for result in results.values())]]
    for link, targets in TARGETS.items():
        ratios = [verdict(r[link].speed_over(r["torch"]), at_least=targets[name]) for name, r in results.items()]
        rows.append([f"Speed over torch: {link}", *ratios])
    caption = (
        "Forward, backward and `torch.optim.AdamW` on two ranks. Both libraries get the same plain torch Llama and the "
        "same plan: column-wise and row-wise layers in each attention and feed-forward block. The losses are equal."
    )
    return [Table("A tensor-parallel step on torch", ["", *results], rows, caption)]
