"""Refuses a run that cannot fit into memory, before anything is allocated.

The plan's figure is an estimate, and a refusal must be certain. So a run is held to a floor: the weights and the
optimizer's moments, which are exact, and half of the gradients and activations. Buffers and the framework itself are
left out.
"""

from __future__ import annotations

import glob
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from pydantic import ByteSize

from hyper_parallel.core.objects import ObjectCollectives
from hyper_parallel.errors import UsageError
from hyper_parallel.models.huggingface.architecture import is_within, read_config, towers_of, without_memory
from hyper_parallel.models.llama_spec import LlamaSpec
from hyper_parallel.models.spec import ModelSpec, get_model_spec
from hyper_parallel.models.transformers_spec import TransformersSpec
from hyper_parallel.platform import get_platform
from hyper_parallel.runtime.host_memory import Limit, host_limits
from hyper_parallel.trainer.batch_shape import micro_batch_count, with_padding
from hyper_parallel.trainer.checks import checked
from hyper_parallel.trainer.config import Config
from hyper_parallel.trainer.memory.budget import share_of
from hyper_parallel.trainer.memory.estimate import memory_of
from hyper_parallel.transport.arrays import DTYPES

_DRIVERS = ("nvidia*", "davinci*", "kfd", "dxg")  # in /dev
_BEYOND_DEVICES = 2 << 40  # for one that does not tell its size
_MICRO_BATCH_BYTES = 800  # of the objects that make one up, at least


class Need(NamedTuple):
    """A rank's, in bytes."""

    planned: int  # the plan's peak, or 0 if that is not worked out
    floor: int  # with the batch
    batch: int  # a step's tokens and labels, which are all made before its first forward


def check_fits_here(config: Config, ranks: int) -> None:
    """Before so many ranks start on this host. It asks no framework for devices, and leaves those to the ranks."""
    spec, train = get_model_spec(config.model.name), config.train
    is_on_host = train.device == "cpu" or (
        train.device == "auto" and not any(glob.glob(f"/dev/{name}") for name in _DRIVERS)
    )
    if train.check_memory and is_on_host:
        limits, stages = host_limits(), train.accelerator.pp
        needs = [need_of(config, spec, stage, "cpu") for stage in range(stages)]
        check_needs((need, limits) for need in needs for _ in range(ranks // stages))


def check_mesh_fits_here(config: Config, ranks: int) -> None:
    """If the mesh needs more ranks than these, advice to start them is of no use on a host too small for them."""
    sizes = config.train.accelerator
    needed = max(1, sizes.dp_shard) * sizes.dp_replicate * sizes.tp * sizes.cp * sizes.pp
    if needed <= ranks:
        return
    try:
        config = checked(config, needed, uses_output_dir=False)
    except UsageError:  # the check with the real ranks names the first fault
        return
    try:
        check_fits_here(config, needed)
    except UsageError as error:
        raise UsageError(f"The mesh needs {needed} ranks, but the run has {ranks}. {error}") from None


def check_fits(config: Config, spec: ModelSpec, *, trains: bool, has_moments: bool) -> None:
    """All ranks call it, and all raise if any host, cgroup or device is too small for the ranks that share it."""
    train = config.train
    if not train.check_memory:
        return
    everyone = ObjectCollectives("checking that the run fits into memory")

    def report() -> tuple[Need, list[Limit]]:
        limits = host_limits() if train.device == "cpu" else [_limit_of(train.device)]
        stage = everyone.rank * train.accelerator.pp // everyone.size
        return need_of(config, spec, stage, train.device, trains=trains, has_moments=has_moments), limits

    def decide(reports: list[Any]) -> list[None]:
        check_needs((Need(*need), [Limit(*each) for each in limits]) for need, limits in reports)
        return [None] * len(reports)

    try:
        everyone.consult(report, decide)
    except ValueError as error:
        raise UsageError(str(error)) from None


def need_of(
    config: Config, spec: ModelSpec, pp_rank: int, device: str, *, trains: bool = True, has_moments: bool = True
) -> Need:
    """`config` is one that `fit_to_ranks` has returned. Unless it `trains`, only the weights are certain."""
    train, sizes = config.train, config.train.accelerator
    count = micro_batch_count(train, sizes.dp_shard * sizes.dp_replicate)
    tokens = (train.micro_batch_size or 1) * (config.data.max_seq_len // sizes.cp)
    batch = count * (16 * tokens + _MICRO_BATCH_BYTES * (device == "cpu")) * trains
    if type(spec) is TransformersSpec:
        peak, (weights, moments, rest) = 0, _of_transformers(config, tokens)
    elif isinstance(spec, LlamaSpec) and spec._is_built_in:
        plan = memory_of(share_of(with_padding(config), "gloo" if device == "cpu" else "nccl", pp_rank, None))
        peak, weights, moments = plan.peak, plan.weights, plan.optimizer
        rest = peak - plan.buffers - weights - moments
    else:
        return Need(0, batch, batch)
    moments *= has_moments
    # The moments are made at the end of the first step.
    held = moments + rest // 2 if train.max_steps > 1 else max(moments, rest // 2)
    return Need(peak, weights + held * trains + batch, batch)


def check_needs(ranks: Iterable[tuple[Need, Sequence[Limit]]]) -> None:
    sharers: defaultdict[tuple[Limit, int], list[Need]] = defaultdict(list)
    for rank, (need, limits) in enumerate(ranks):
        for limit in limits:
            sharers[limit, -1 if limit.key else rank].append(need)
    for (limit, _), needs in sharers.items():
        total = Need(*map(sum, zip(*needs)))
        if total.floor > limit.size:
            raise UsageError(_refusal(total, len(needs), limit))


def _limit_of(device: str) -> Limit:
    size = get_platform().device.total_memory(device)
    return Limit("", f"its {device} device", size) if size else Limit("", f"no known {device} device", _BEYOND_DEVICES)


def _refusal(need: Need, ranks: int, limit: Limit) -> str:
    who = "a rank needs" if ranks == 1 else f"{ranks} ranks together need"
    if 2 * need.batch > need.floor:
        figure = f"{who} {_size(need.batch)} for a step's tokens alone"
        fix = "Lower train.global_batch_size or data.max_seq_len."
    else:
        figure = f"by the plan, {who} {_size(need.planned)}" if need.planned else f"{who} over {_size(need.floor)}"
        fix = (
            "Use a smaller model, micro_batch_size or max_seq_len, or more devices: `hyper-parallel plan CONFIG "
            "--world-size N --memory SIZE` lists layouts that fit."
        )
    return (
        f"This run cannot fit: {figure}, and {limit.name} has {_size(limit.size)}. {fix} To try all the same, set "
        "train.check_memory to false."
    )


def _of_transformers(config: Config, tokens: int) -> tuple[int, int, int]:
    """A rank's weights and moments, and the least of its gradients or activations.

    The plan would first try how the model splits, which takes minutes for a large one. So all is taken to split evenly.
    """
    sizes, recompute = config.train.accelerator, config.train.gradient_checkpointing
    model = without_memory(read_config(str(config.model.weights_path)))
    counts, towers = {name: weight.numel() for name, weight in model.named_parameters()}, towers_of(model)
    trained = 0 if config.model.lora.r else sum(n for name, n in counts.items() if not is_within(name, towers))
    stages = 1 if sizes.pp == 1 else 2 * sizes.pp  # a stage may have less than its share
    ranks = sizes.dp_shard * sizes.cp * sizes.tp * stages
    layers = 1 if recompute.swap_inputs else config.model.num_hidden_layers // stages
    saved = 2 * tokens * getattr(model.config.get_text_config(), "hidden_size", 1) * layers  # their inputs, in 16 bits
    weights = DTYPES[config.model.lora.base_dtype].itemsize * sum(counts.values())
    moments = (4 if config.train.optimizer.name == "muon" else 8) * trained
    return weights // ranks, moments // ranks, max(4 * trained // ranks, saved)


def _size(count: int) -> str:
    return ByteSize(count).human_readable(separator=" ")
