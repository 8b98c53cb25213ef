"""A training step under fully_shard, against torch's own sharding and against no communication at all."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import hyper_parallel as hp
from benchmarks.harness import GLOO, KEEP_HEAP, Contender, Result, Table, compare, verdict
from benchmarks.shapes import SHAPES, Shape

TARGETS = {"shm": (3.0, 2.2, 1.15), "gloo": (2.3, 1.7, 1.10), "one rank": (0.9, 0.95, 0.95)}


def build(kind: str, shape: Shape, fused: bool = False) -> Callable[[], Any]:
    import torch
    from torch.distributed import fsdp, get_rank, get_world_size, init_device_mesh

    from benchmarks.torch_llama import Block, seeded_llama, training_step

    model = seeded_llama(shape)
    if kind == "fsdp1":
        policy = fsdp.wrap.ModuleWrapPolicy({Block})
        model = fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))
    elif kind in ("ours", "fsdp2"):
        library, make_mesh = (hp, hp.init_device_mesh) if kind == "ours" else (fsdp, init_device_mesh)
        mesh = make_mesh("cpu", (get_world_size(),))
        for module in [*model.blocks, model]:
            library.fully_shard(module, mesh=mesh)
    if kind == "floor":
        optimizer: Any = OwnRowsAdamW(list(model.parameters()), get_world_size())
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=fused or None)
    return training_step(model, optimizer, shape, get_rank())


class OwnRowsAdamW:
    """Updates as many rows as a rank of a sharded model would, and talks to nobody."""

    def __init__(self, parameters: list[Any], world: int) -> None:
        import torch

        self.pairs = [(whole, whole.detach()[: len(whole) // world]) for whole in parameters]
        self.inner = torch.optim.AdamW([rows for _, rows in self.pairs], lr=1e-3)
        self.zero_grad = self.inner.zero_grad

    def step(self) -> None:
        for whole, rows in self.pairs:
            rows.grad, whole.grad = whole.grad[: rows.shape[0]], None
        self.inner.step()


def measure(shape: Shape, seconds: float) -> dict[str, Result]:
    contenders = {
        "fsdp2": Contender(build, ("fsdp2", shape)),
        "shm": Contender(build, ("ours", shape)),
        "gloo": Contender(build, ("ours", shape), env=GLOO),
        "floor": Contender(build, ("floor", shape)),
        "fsdp1": Contender(build, ("fsdp1", shape)),
        "tuned fsdp2": Contender(build, ("fsdp2", shape, True), env=KEEP_HEAP),
        "tuned shm": Contender(build, ("ours", shape, True), env=KEEP_HEAP),
    }
    results = compare(contenders, 1.5 * seconds)
    for name in ("shm", "gloo"):
        ours, theirs = results[name].loss, results["fsdp2"].loss
        assert ours and theirs and abs(ours - theirs) < 1e-3 * theirs, f"{name}: the loss is {ours}, not {theirs}"
    alone = {kind: Contender(build, (kind, shape), world=1) for kind in ("ours", "plain")}
    return results | compare(alone, seconds / 2)


def run(seconds: float) -> list[Table]:
    results = [measure(shape, seconds) for shape in SHAPES.values()]

    def speeds(name: str, other: str, targets: tuple[float, ...] | None = None) -> list[object]:
        ratios = [result[name].speed_over(result[other]) for result in results]
        return [verdict(ratio, at_least=target) for ratio, target in zip(ratios, targets)] if targets else [*ratios]

    def growth(name: str) -> list[object]:
        ratios = {key: r[name].grown_mib / r["fsdp2"].grown_mib for key, r in zip(SHAPES, results)}
        return [verdict(ratio, at_most=0.7) if key == "comm" else ratio for key, ratio in ratios.items()]

    ahead = (1, 1, 1)
    rows = [
        ["FSDP2's step, ms", *(result["fsdp2"].ms for result in results)],
        ["Speed over FSDP2: shm", *speeds("shm", "fsdp2", TARGETS["shm"])],
        ["Speed over FSDP2: gloo", *speeds("gloo", "fsdp2", TARGETS["gloo"])],
        ["Speed over FSDP2: no communication", *speeds("floor", "fsdp2")],
        ["Speed over FSDP1: shm", *speeds("shm", "fsdp1", ahead)],
        ["Speed over FSDP1: gloo", *speeds("gloo", "fsdp1", ahead)],
        ["Speed over tuned FSDP2: shm", *speeds("shm", "tuned fsdp2", ahead)],
        ["Speed over tuned FSDP2: shm, tuned alike", *speeds("tuned shm", "tuned fsdp2", ahead)],
        ["One rank, over the unwrapped model", *speeds("ours", "plain", TARGETS["one rank"])],
        ["Memory growth against FSDP2's: shm", *growth("shm")],
        ["Memory growth against FSDP2's: gloo", *growth("gloo")],
    ]
    caption = (
        "Forward, backward and `torch.optim.AdamW` on two ranks, each block and the root sharded, with every check "
        'on. The losses equal FSDP2\'s. "Tuned" is fused AdamW with a malloc that never returns memory. "No '
        'communication" is the floor: whole weights, and half of each updated. Memory growth is the peak resident '
        "size above that before the model was built."
    )
    return [Table("A sharded step on torch", ["", *SHAPES], rows, caption), by_depth(seconds / 2)]


def by_depth(seconds: float) -> Table:
    links = {"shm": {}, "gloo": GLOO}
    contenders = {
        f"{link} {layers}": Contender(build, ("ours", SHAPES["tiny"]._replace(layers=layers)), env=env)
        for link, env in links.items()
        for layers in (16, 160)
    }
    results = compare(contenders, seconds)
    pairs = {link: (results[f"{link} 16"], results[f"{link} 160"]) for link in links}
    rows = [[link, low.ms, deep.ms, low.speed_over(deep)] for link, (low, deep) in pairs.items()]
    caption = "The same step on `tiny`. Linear growth is a ratio of 10."
    return Table("Depth", ["Transport", "16 layers, ms", "160 layers, ms", "Ratio"], rows, caption)


def draw(tables: list[Table], folder: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed"})
    rows = [row for row in tables[0].rows if str(row[0]).startswith("Speed over FSDP2")]
    series = {"FSDP2": [1.0] * len(SHAPES)}
    for label, *cells in (rows[1], rows[0], rows[2]):
        name = str(label).split(": ")[1]
        series[name if " " in name else f"HyperParallel, {name}"] = [float(str(c).strip("*").split()[0]) for c in cells]
    figure, axes = pyplot.subplots(figsize=(7, 3.2), layout="constrained")
    for number, ((name, ratios), colour) in enumerate(zip(series.items(), ("#777", "#8fb8de", "#1f5fa8", "#ddd"))):
        places = [shape + 0.2 * (number - 1.5) for shape in range(len(SHAPES))]
        axes.bar_label(axes.bar(places, ratios, 0.19, label=name, color=colour), fmt="%.1f")
    axes.set_xticks(range(len(SHAPES)), list(SHAPES))
    axes.set(ylabel="speed over FSDP2", title="A Llama training step on two CPU ranks")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(y=0.1)
    axes.legend(frameon=False)
    figure.savefig(folder / "speed.svg", metadata={"Date": None})
