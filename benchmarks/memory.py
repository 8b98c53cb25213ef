"""Peak memory per rank: by world size, with recompute, and over a long run."""

from benchmarks.custom_ops import PORTABLE, kernels
from benchmarks.harness import GLOO, Table, grown_mib, ranks, status_mib, verdict
from benchmarks.own_llama import build
from benchmarks.shapes import Shape

BACKENDS = ("torch", "mindspore")
MOSTLY_WEIGHTS, MOSTLY_ACTIVATIONS, SMALL = Shape(384, 12, 1, 16), Shape(128, 12, 8, 128), Shape(64, 2, 2, 32)
STEPS, WARM_UP = 500, 50


def peak_mib(shape: Shape, recompute: str) -> float:
    step = build(shape, recompute=recompute)
    for _ in range(3):
        step()
    return grown_mib()


def drift_mib(recompute: str) -> float:
    step, before = build(SMALL, recompute=recompute), 0.0
    for number in range(WARM_UP + STEPS):
        before = status_mib("VmRSS") if number == WARM_UP else before
        step()
    return status_mib("VmRSS") - before


def largest(backend: str, world: int, env: dict[str, str], *call: object) -> float:
    with ranks(backend, world, {**kernels(), **env}) as job:
        return max(job.run(*call))


def growth(backend: str, env: dict[str, str]) -> list[float]:
    return [largest(backend, 2, env, drift_mib, mode) for mode in ("off", "full")]


def run(seconds: float) -> list[Table]:
    by_world, by_mode, drifts = [], [], []
    for backend in BACKENDS:
        alone = largest(backend, 1, {}, peak_mib, MOSTLY_WEIGHTS, "off")
        for link, env in (("shm", {}), ("gloo", GLOO)):
            peaks = [largest(backend, world, env, peak_mib, MOSTLY_WEIGHTS, "off") for world in (2, 4)]
            by_world.append([backend, link, *map(round, (alone, *peaks))])
            drifts.append([backend, "C kernels", link, *(verdict(mib, at_most=2) for mib in growth(backend, env))])
        peaks = [largest(backend, 2, {}, peak_mib, MOSTLY_ACTIVATIONS, mode) for mode in ("off", "selective", "full")]
        by_mode.append([backend, *map(round, peaks)])
    drifts.append(["mindspore", "portable", "shm", *growth("mindspore", PORTABLE)])
    return [
        Table(
            "Memory by world size",
            ["Backend", "Transport", "1 rank, MiB", "2 ranks", "4 ranks"],
            by_world,
            "The peak resident size of the largest rank over three AdamW steps, above that before the model was "
            "built: width 384, 12 layers, 16 tokens a rank. Over shm, ranks read one shared copy of the weights, and "
            "each rank's figure counts all of it.",
        ),
        Table(
            "Memory with recompute",
            ["Backend", "Off, MiB", "Selective", "Full"],
            by_mode,
            "The same on two ranks, with width 128, 12 layers and 8 sequences of 128 tokens a rank.",
        ),
        Table(
            "Memory over a long run",
            ["Backend", "Ops", "Transport", "Growth, MiB", "With full recompute"],
            drifts,
            f"The change in resident size over {STEPS} steps on two ranks, after {WARM_UP}: width 64, 2 layers.",
        ),
    ]
