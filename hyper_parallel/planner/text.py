"""Estimates as text and as JSON."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from hyper_parallel.planner.search import Estimate
from hyper_parallel.trainer.config import SIZES, Config
from hyper_parallel.transport.wire import Json

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


def amount(nbytes: int) -> str:
    power = min(max(0, nbytes.bit_length() - 1) // 10, len(_UNITS) - 1)
    return f"{nbytes / 1024**power:.1f} {_UNITS[power]}" if power else f"{nbytes} B"


def overrides(config: Config) -> Json:
    """The keys that give this layout."""
    train = config.train
    keys = (*SIZES, *(("pp_schedule", "pp_stages_per_rank") if train.accelerator.pp > 1 else ()))
    values = {key: getattr(train.accelerator, key.replace("pp_stages", "stages")) for key in keys}
    recompute = train.gradient_checkpointing
    return {
        **{f"train.accelerator.{key}": value for key, value in values.items()},
        "train.micro_batch_size": train.micro_batch_size,
        "train.gradient_checkpointing.activation_checkpoint": recompute.activation_checkpoint,
        "train.gradient_checkpointing.swap_inputs": recompute.swap_inputs,
    }


def as_dict(found: Estimate) -> Json:
    steps = found.config.train.max_steps
    return {
        "overrides": overrides(found.config),
        "memory": found.memory._asdict(),
        "bytes_sent_per_step": found.bytes_sent,
        "bytes_sent": {axis: count * steps for axis, count in found.bytes_sent.items()},
        "microbatches": found.microbatches,
        "recomputed_layers": found.recomputed,
        "bubble": found.bubble,
        "seconds_per_step": found.seconds,
    }


def describe(found: Estimate, modelled: Collection[str] = ()) -> str:
    train = found.config.train
    recompute = train.gradient_checkpointing
    some = "" if recompute.layers is None and recompute.memory_budget is None else f", in {found.recomputed} layers"
    lines = [
        f"Layout: {train.accelerator}. Recompute: {recompute.mode}{some}. "
        f"Micro-batches a step: {found.microbatches}, of size {train.micro_batch_size}.",
        "",
        "Memory of the rank that needs most",
        *(
            f"  {name:<14}{amount(count):>11}{'  modelled' * (name in modelled)}"
            for name, count in found.memory._asdict().items()
        ),
        "",
        "Sent by rank 0 in a step" + ", modelled" * ("bytes_sent" in modelled),
    ]
    lines += [
        f"  {axis:<14}{amount(count):>11}{count:>22,}{'  if all experts are equally busy' * (axis == 'ep')}"
        for axis, count in found.bytes_sent.items()
        if count
    ] or ["  nothing"]
    return "\n".join([*lines, "", f"Pipeline bubble (idle / busy): {found.bubble:.3f}"])


def ranking(layouts: Sequence[Estimate]) -> str:
    rows = [[*SIZES, "schedule", "recompute", "peak", "bubble", "time"]]
    for found in layouts:
        sizes = found.config.train.accelerator
        rows.append(
            [
                *(str(getattr(sizes, axis)) for axis in SIZES),
                sizes.pp_schedule if sizes.pp > 1 else "-",
                found.config.train.gradient_checkpointing.activation_checkpoint,
                amount(found.memory.peak),
                f"{found.bubble:.3f}",
                f"{found.seconds / layouts[0].seconds:.2f}",
            ]
        )
    widths = [max(map(len, column)) + 2 for column in zip(*rows)]
    flags = " ".join(f"--{key}={str(value).lower()}" for key, value in overrides(layouts[0].config).items())
    table = ["".join(map(str.rjust, row, widths)) for row in rows]
    return "\n".join([*table, "", "Time is a rough estimate, relative to the first. To use that one:", f"  {flags}"])
