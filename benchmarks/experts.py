"""An expert-parallel training step, against a plain torch expert loop under FSDP2."""

from collections.abc import Callable
from typing import Any

import hyper_parallel as hp
from benchmarks.harness import GLOO, Contender, Result, Table, compare, verdict
from benchmarks.shapes import Shape
from hyper_parallel.nn import Init

SHAPES = {"tiny": Shape(64, 8, 1, 32), "comm": Shape(512, 2, 1, 32), "compute": Shape(256, 2, 4, 256)}
EXPERTS, CHUNKS, TARGET = 8, 4, 1.3
LINKS = {"shm": {}, "gloo": GLOO}


def build(kind: str, shape: Shape, chunks: int | None = None) -> Callable[[], Any]:
    import torch
    from torch.distributed import fsdp, get_rank, get_world_size, init_device_mesh

    from benchmarks.torch_experts import PlainMixture
    from benchmarks.torch_llama import seeded_llama, training_step

    model = seeded_llama(shape)
    library, make_mesh = (hp, hp.init_device_mesh) if kind == "ours" else (fsdp, init_device_mesh)
    mesh = make_mesh("cpu", (1, get_world_size()), mesh_dim_names=("copies", "ep"))
    for number, block in enumerate(model.blocks):
        count = EXPERTS // get_world_size() if kind == "floor" else EXPERTS
        block.mlp = hp.MixtureOfExperts(shape.width, shape.inner_width // 2, count, init=Init(number))
        if kind == "ours":
            hp.parallelize_module(block.mlp, mesh["ep"], hp.ExpertParallel(chunks=chunks))
        elif kind == "torch":
            block.mlp = PlainMixture(block.mlp)
    experts = {parameter for block in model.blocks for parameter in block.mlp.experts.parameters()}
    for module in [] if kind == "floor" else [*model.blocks, model]:
        library.fully_shard(module, mesh=mesh["ep"], ignored_params=experts)

    def loss(tokens: Any) -> Any:
        return model(tokens) + (sum(b.mlp.loss for b in model.blocks) if kind == "torch" else hp.router_loss(model))

    return training_step(loss, torch.optim.AdamW(model.parameters(), lr=1e-4), shape, get_rank())


def measure(shape: Shape, seconds: float) -> dict[str, Result]:
    contenders = {"torch": Contender(build, ("torch", shape))}
    for link, env in LINKS.items():
        contenders |= {f"{link} {n}": Contender(build, ("ours", shape, n), env=env) for n in (None, 1, CHUNKS)}
    results = compare({**contenders, "floor": Contender(build, ("floor", shape))}, seconds)
    for name in contenders:
        ours, theirs = results[name].loss, results["torch"].loss
        assert ours and theirs and abs(ours - theirs) < 1e-3 * theirs, f"{name}: the loss is {ours}, not {theirs}"
    return results


def run(seconds: float) -> list[Table]:
    results = [measure(shape, seconds) for shape in SHAPES.values()]

    def speeds(name: str, other: str) -> list[float]:
        return [result[name].speed_over(result[other]) for result in results]

    rows: list[list[object]] = [["torch's step, ms", *(result["torch"].ms for result in results)]]
    for link in LINKS:
        plain = [verdict(ratio, at_least=TARGET) for ratio in speeds(f"{link} None", "torch")]
        rows.append([f"Speed over torch: {link}", *plain])
        rows.append([f"Speed over torch: {link}, fused in {CHUNKS} chunks", *speeds(f"{link} {CHUNKS}", "torch")])
        rows.append([f"Overlap alone: {link}, {CHUNKS} chunks over 1", *speeds(f"{link} {CHUNKS}", f"{link} 1")])
    rows.append(["Speed over torch: no communication", *speeds("floor", "torch")])
    caption = (
        f"Forward, backward and `torch.optim.AdamW` on two ranks, for a torch Llama with {EXPERTS} experts a layer, "
        "two a token, and the load-balance loss. Each rank holds half of the experts, and the rest is sharded. "
        "torch's side loops over its experts between two autograd all-to-alls, under FSDP2. The losses are equal. "
        '"No communication" is the floor: each rank routes its tokens among its own experts, and nothing is sharded.'
    )
    return [Table("An expert-parallel step on torch", ["", *SHAPES], rows, caption)]
