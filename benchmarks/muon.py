"""Counts for one step of Muon on eight simulated ranks. Nothing here is a measurement."""

import contextlib
from typing import NamedTuple

import hyper_parallel as hp
from benchmarks.harness import Table
from benchmarks.modelled import LLAMA
from hyper_parallel import models
from hyper_parallel.platform import memory
from tests import simulator
from tests.harness.pool import Pool

LAYOUTS = [
    {"dp_shard": 8},
    {"dp_replicate": 2, "dp_shard": 2, "tp": 2},
    {"dp_replicate": 8, "dp_shard": 1},
    {"dp_replicate": 2, "ep": 4},
]
EXPERTS = 8


class Step(NamedTuple):
    report: simulator.Report
    share: float  # of the products that one process needs
    extra: int  # bytes beside the weights, their gradients and the state


def one_step(layout: dict[str, int], sizes: dict[str, int], layers: int) -> Step:
    """The second step's counts, with the first one's syncs. A layout with `ep` gets a mixture of experts."""
    device, settings = simulator.settings.device_type, {**sizes, "num_hidden_layers": layers}
    config = models.MoEConfig(**settings, num_experts=EXPERTS) if "ep" in layout else models.LlamaConfig(**settings)
    with hp.init_empty_weights():
        model = models.MoE(config) if isinstance(config, models.MoEConfig) else models.Llama(config)
    mesh = hp.init_device_mesh(device, tuple(layout.values()), mesh_dim_names=tuple(layout))
    optimizer = hp.Muon(hp.materialize(hp.parallelize(model, mesh), device=device, init=False))
    grads = [memory.zeros(memory.shape_of(p), "float32", device) for p in optimizer.parameters]
    first = simulator.measure(lambda: optimizer.step(grads), warm_ups=0)
    held = simulator.report().peak
    report = simulator.measure(lambda: optimizer.step(grads), warm_ups=0)
    report.syncs += first.syncs
    report.faults += first.faults

    width, inner = config.hidden_size, [config.intermediate_size] * 3
    others = [width, config.kv_heads * config.head_size] * 2 + (
        [*inner * EXPERTS, EXPERTS] if "ep" in layout else inner
    )
    whole = sum(2 * short**2 * long + short**3 for short, long in (sorted((width, other)) for other in others))
    return Step(report, report.flops / (layers * 5 * 2 * whole), report.peak - held)


def main() -> None:
    rows = []
    with contextlib.closing(Pool()) as pool:
        for layout in LAYOUTS:
            layers = 4 if "ep" in layout else 8
            steps = pool.shared("torch", 8, "hollow-cuda").run(one_step, layout, LLAMA, layers)
            axes = ", ".join(f"`{axis}` {size}" for axis, size in layout.items() if size > 1)
            rows.append(
                [
                    f"{layers} layers{f' of {EXPERTS} experts' * ('ep' in layout)}, {axes}",
                    f"{max(step.share for step in steps):.4f}",
                    str(max(step.report.collectives.total() for step in steps)),
                    str(max(step.report.syncs.total() for step in steps)),
                    f"{max(step.extra for step in steps) / 1e9:.1f} GB",
                    f"{max(step.report.time for step in steps) * 1e3:.0f} ms",
                    f"{max(1 - step.report.busy / step.report.time for step in steps):.1%}",
                ]
            )
    names = ["Layout", "Share of the products", "Collectives", "Host syncs", "Extra memory", "Modelled time", "Idle"]
    print(Table("One step of Muon", names, rows, "Each figure is the worst rank's.").markdown())


if __name__ == "__main__":
    from benchmarks import muon  # the ranks find a function by its module's name

    muon.main()
