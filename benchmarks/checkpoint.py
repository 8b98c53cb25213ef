"""Saving and loading against torch.distributed.checkpoint (DCP), on the same tensors and the same ranks."""

import math
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import hyper_parallel as hp
from benchmarks.harness import Table, ranks, verdict

WIDTH, INNER, VOCABULARY, LAYERS = 1024, 2816, 8000, 2
_LAYER = [(WIDTH, WIDTH)] * 4 + [(INNER, WIDTH)] * 2 + [(WIDTH, INNER)] + [(WIDTH,)] * 2
SHAPES = [(VOCABULARY, WIDTH), *_LAYER * LAYERS]
MOMENTS = ("exp_avg", "exp_avg_sq")


def build(dim):
    """A model and its optimizer cut along `dim`, and DCP's view of the same memory."""
    import torch
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    from hyper_parallel.dtensor.layout import Layout, set_layout

    ours, theirs = (make("cpu", (hp.get_world_size(),)) for make in (hp.init_device_mesh, init_device_mesh))
    layouts = [Layout(shape).split(ours, min(dim, len(shape) - 1)) for shape in SHAPES]
    model = torch.nn.ParameterList(torch.rand(layout.local_shape) for layout in layouts)
    optimizer, state = torch.optim.AdamW(model.parameters()), {}
    for index, (parameter, layout) in enumerate(zip(model, layouts)):
        set_layout(parameter, layout)
        moments = {key: torch.rand(layout.local_shape) for key in MOMENTS}
        optimizer.state[parameter] = {"step": torch.tensor(1.0), **moments}
        whole = {"shape": torch.Size(layout.shape), "stride": torch.empty(layout.shape, device="meta").stride()}
        for key, tensor in {"weight": parameter.detach(), **moments}.items():
            state[f"{index}.{key}"] = DTensor.from_local(tensor, theirs, [Shard(layout.splits[0].dim)], **whole)
    return model, optimizer, state


def take_turns(ours, theirs, seconds, between=lambda: None):
    """The median time of each, and of their ratio. A time is the slowest rank's."""
    import torch
    import torch.distributed as dist

    times = {ours: [], theirs: []}
    while (turn := len(times[ours])) < 4 or sum(map(sum, times.values())) < seconds:
        between()
        for work in (ours, theirs)[:: -1 if turn % 2 else 1]:
            dist.barrier()
            start = time.perf_counter()
            work()
            dist.all_reduce(taken := torch.tensor(time.perf_counter() - start), dist.ReduceOp.MAX)
            times[work].append(taken.item())
    first, second = (found[1:] for found in times.values())  # the first turn warms up
    return [statistics.median(found) for found in (first, second, [b / a for a, b in zip(first, second)])]


def time_saves(folder, seconds):
    import torch.distributed.checkpoint as dcp

    def clear():
        for name in ("ours", "dcp") if hp.get_rank() == 0 else ():
            shutil.rmtree(folder / name, ignore_errors=True)

    model, optimizer, state = build(0)
    ours = partial(hp.save_checkpoint, folder / "ours", model, optimizer)
    return take_turns(ours, partial(dcp.save, state, checkpoint_id=folder / "dcp"), seconds, clear)


def time_loads(folder, seconds, dim):
    import torch
    import torch.distributed.checkpoint as dcp

    model, optimizer, state = build(dim)
    ours = partial(hp.load_checkpoint, folder / "ours", model, optimizer)
    theirs = partial(dcp.load, state, checkpoint_id=folder / "dcp")
    figures = take_turns(ours, theirs, seconds)
    theirs()
    expected = {key: value.to_local().clone() for key, value in state.items()}
    for value in state.values():
        value.to_local().zero_()
    ours()
    assert all(torch.equal(value.to_local(), expected[key]) for key, value in state.items())
    return figures


def run(seconds):
    found, each = {}, seconds / 4
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with ranks(world=2) as job:
            found["save on 2 ranks, by rows"] = job.run(time_saves, folder, each)[0]
            found["load in the same layout"] = job.run(time_loads, folder, each, 0)[0]
            found["load on 2 ranks, by columns"] = job.run(time_loads, folder, each, 1)[0]
        for size, title in (1, "load on 1 rank"), (3, "load on 3 ranks"):
            with ranks(world=size) as job:
                found[title] = job.run(time_loads, folder, each, 0)[0]
    rows = [[title, 1e3 * a, 1e3 * b, verdict(ratio, at_least=1)] for title, (a, b, ratio) in found.items()]
    caption = (
        f"The weights and AdamW state of a Llama of width {WIDTH}: {sum(map(math.prod, SHAPES)) * 12 / 1e6:.0f} MB, in "
        "the temporary folder. Both sync their files to the disk, and both load from the page cache. DCP is handed a "
        "ready dict of DTensors; our times include finding the tensors, and all checksums."
    )
    return [Table("Checkpoints", ["", "ours, ms", "DCP, ms", "speed over DCP"], rows, caption)]
