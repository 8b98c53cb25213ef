"""Work out a run's memory, traffic and pipeline bubble, without starting it.

  hyper-parallel plan demo --world-size 4
  hyper-parallel plan run.yaml --world-size 16384 --memory 80GiB

With --memory it also lists the fastest layouts that fit, and exits with status 1 if there is none. Any key of the
config can be overridden as --dotted.key=value.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import warnings
from typing import TYPE_CHECKING

from hyper_parallel.errors import UsageError
from hyper_parallel.transport.wire import Json

if TYPE_CHECKING:
    from hyper_parallel.planner.search import Cluster
    from hyper_parallel.trainer.config import Config

MOST_RANKS = 1 << 20
TRANSPORTS = ("shm", "gloo", "nccl", "hccl")
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,9})?) ?(?:([KMGT])(i?)B?|B)", re.IGNORECASE)
_DRIVERS = ("/dev/nvidiactl", "/dev/davinci_manager")
_ONE_HOST = 16  # more ranks than this are taken for a cluster


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, or `demo`")
    parser.add_argument("--world-size", type=int, required=True, metavar="N", help="the ranks of the whole run")
    parser.add_argument("--memory", "--memory-limit", metavar="SIZE", help="what each rank may use, such as 80GiB")
    parser.add_argument("--top", type=int, default=5, metavar="N", help="layouts to list (default: 5)")
    parser.add_argument("--transport", choices=TRANSPORTS, help="default: by train.device and the number of ranks")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    speeds = parser.add_argument_group("for ranking layouts")
    speeds.add_argument("--ranks-per-host", type=int, default=8, metavar="N", help="default: 8")
    speeds.add_argument("--tflops", type=float, default=400, metavar="X", help="that a rank reaches (default: 400)")
    speeds.add_argument("--host-bandwidth", type=float, default=300, metavar="GB/S", help="a rank's (default: 300)")
    speeds.add_argument("--network-bandwidth", type=float, default=40, metavar="GB/S", help="a rank's (default: 40)")


def run(args: argparse.Namespace, extra: list[str]) -> int:
    from hyper_parallel.models import LlamaSpec, get_model_spec
    from hyper_parallel.planner import text
    from hyper_parallel.planner.search import best_layouts, estimate
    from hyper_parallel.trainer import load_config
    from hyper_parallel.trainer.checks import fit_to_ranks, with_model_shape
    from hyper_parallel.trainer.idle_keys import idle_keys

    _check_numbers(args)
    limit, size = None if args.memory is None else parse_size(args.memory), args.world_size
    config = load_config(args.config, extra)
    if not isinstance(spec := get_model_spec(config.model.name), LlamaSpec):
        raise UsageError("plan knows the llama and moe models only. For a Llama, Mistral or Qwen, set name: llama.")
    for sentence in idle_keys(config):
        warnings.warn(sentence, stacklevel=1)
    if config.train.epochs:
        warnings.warn(f"plan reads no data, so its totals are for {config.train.max_steps} steps.", stacklevel=1)
    config = with_model_shape(config)
    cluster, count = _cluster(args, config), spec.parameter_count(config.model)
    result: Json = {"parameters": count, "world_size": size, "transport": cluster.transport}
    sections = [f"{config.model.name} with {count:,} parameters, on {size:,} x {cluster.transport}"]
    try:
        own = estimate(fit_to_ranks(config, size), cluster)
        result |= text.as_dict(own)
        sections.append(text.describe(own))
    except UsageError as error:
        if limit is None:
            raise
        sections.append(f"The config's own layout is not possible. {error}")
    if limit is not None:
        layouts, least = best_layouts(config, size, cluster, limit)
        if least is None:
            raise UsageError(f"No layout spreads this model and batch over {size:,} ranks. Change either number.")
        result |= {"memory_limit": limit, "best": list(map(text.as_dict, layouts[: args.top]))}
        if layouts:
            sections.append(f"The fastest layouts within {text.amount(limit)}\n{text.ranking(layouts[: args.top])}")
        else:
            sections.append(
                f"No layout fits {text.amount(limit)}: the smallest needs {text.amount(least)}. Use more ranks, mixed "
                "precision, or a smaller micro-batch."
            )
    print(json.dumps(result, indent=2) if args.json else "\n\n".join(sections))
    return int(result.get("best") == [])


def parse_size(text: str) -> int:
    if not (match := _SIZE.fullmatch(text.strip())) or not float(match[1]):
        raise UsageError(f"--memory takes a size with its unit, such as 80GiB, 64GB or 512MiB, not {text!r:.40}.")
    power = " KMGT".index((match[2] or " ").upper())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def _check_numbers(args: argparse.Namespace) -> None:
    for name in ("world_size", "top", "ranks_per_host"):
        if not 1 <= getattr(args, name) <= MOST_RANKS:
            raise UsageError(f"--{name.replace('_', '-')} must be from 1 to {MOST_RANKS:,}, not {getattr(args, name)}.")
    for name in ("tflops", "host_bandwidth", "network_bandwidth"):
        if not 1e-9 <= getattr(args, name) < 1e9:
            raise UsageError(f"--{name.replace('_', '-')} must be over 0 and under 1e9, not {getattr(args, name)}.")


def _cluster(args: argparse.Namespace, config: Config) -> Cluster:
    from hyper_parallel.planner.search import Cluster

    device, is_small = config.train.device, args.world_size <= _ONE_HOST
    if device == "auto":  # a small run is one that could start here
        device = "cpu" if is_small and not any(map(os.path.exists, _DRIVERS)) else "cuda"
    on_cpu = "shm" if is_small and os.environ.get("HYPER_PARALLEL_TRANSPORT") != "gloo" else "gloo"
    transport = args.transport or {"cuda": "nccl", "npu": "hccl"}.get(device, on_cpu)
    return Cluster(transport, args.ranks_per_host, args.tflops, args.host_bandwidth, args.network_bandwidth)
