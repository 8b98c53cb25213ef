"""Work out a run's memory, traffic and pipeline bubble, without starting it.

  hyper-parallel plan demo --world-size 4
  hyper-parallel plan Qwen/Qwen3-30B-A3B --world-size 8 --train.accelerator.ep=8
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
from typing import TYPE_CHECKING, cast

from hyper_parallel.errors import UsageError, as_usage_error
from hyper_parallel.transport.wire import Json

if TYPE_CHECKING:
    from hyper_parallel.models.huggingface.outline import Outline
    from hyper_parallel.planner.search import Cluster
    from hyper_parallel.trainer.config import Config

MOST_RANKS = 1 << 20
TRANSPORTS = ("shm", "gloo", "nccl", "hccl")
_DRIVERS = ("/dev/nvidiactl", "/dev/davinci_manager")
_MODELLED = ("activations", "peak", "bytes_sent")  # of a transformers model
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_ONE_HOST = 16  # more ranks than this are taken for a cluster


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, `demo`, or a Hugging Face folder or hub name")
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
    from hyper_parallel.models.spec import get_model_spec
    from hyper_parallel.planner import text
    from hyper_parallel.planner.search import best_layouts, estimate, fitted
    from hyper_parallel.trainer.batch_shape import with_padding
    from hyper_parallel.trainer.idle_keys import idle_keys
    from hyper_parallel.trainer.memory.budget import recomputed_layers

    _check_numbers(args)
    limit, size = None if args.memory is None else parse_size(args.memory), args.world_size
    given = config = _config(args.config, extra)
    for sentence in idle_keys(config):
        warnings.warn(sentence, stacklevel=1)
    if config.train.epochs:
        warnings.warn(f"plan reads no data, so its totals are for {config.train.max_steps} steps.", stacklevel=1)
    config, outline, count = _model(config)
    cluster, name = _cluster(args, config), f"hf ({outline.family})" if outline else config.model.name
    result: Json = {"parameters": count, "world_size": size, "transport": cluster.transport}
    result |= {"modelled": _MODELLED} if outline else {}
    sections = [f"{name} with {count:,} parameters, on {size:,} x {cluster.transport}"]
    if outline and "name" not in given.model.model_fields_set:
        sections[0] += ". To train it, set model.name to hf."
    try:
        own = estimate(fitted(config, size, outline), cluster, outline)
        spec = get_model_spec(config.model.name)
        recomputed_layers(with_padding(own.config), spec, cluster.transport, 0)  # it may refuse
        result |= text.as_dict(own)
        sections.append(text.describe(own, result.get("modelled", ())))
    except UsageError as error:
        if limit is None:
            raise
        sections.append(f"The config's own layout is not possible. {error}")
    if limit is not None:
        layouts, least = best_layouts(config, size, cluster, limit, outline)
        if least is None:
            raise UsageError(f"No layout spreads this model over {size:,} ranks. Change either number.")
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


def _config(source: str, overrides: list[str]) -> Config:
    from hyper_parallel.trainer import load_config
    from hyper_parallel.trainer.config_file import with_overrides

    is_on_hub = _HUB_NAME.fullmatch(source) and not (os.path.lexists(source) or source.endswith((".yaml", ".yml")))
    if is_on_hub or os.path.isfile(os.path.join(source, "config.json")):
        return with_overrides({"model": {"weights_path": source}}, overrides)
    return load_config(source, overrides)


def _model(config: Config) -> tuple[Config, Outline | None, int]:
    """The config with the model's shape, the outline of a transformers model, and the number of parameters."""
    from hyper_parallel.models import LlamaSpec, get_model_spec
    from hyper_parallel.models.huggingface.config import QUANTIZATION, is_ours
    from hyper_parallel.models.huggingface.outline import Outline
    from hyper_parallel.models.huggingface.source import Source
    from hyper_parallel.models.transformers_spec import TransformersSpec
    from hyper_parallel.trainer.checks import with_model_shape
    from hyper_parallel.trainer.lora import with_starting_adapter

    config = with_starting_adapter(config)
    with as_usage_error("model.weights_path: "):
        stored = dict(Source(path).config()) if (path := config.model.weights_path) else {}
    is_quantized = stored.pop(QUANTIZATION, None) is not None
    if path and "name" not in config.model.model_fields_set and not is_ours(stored):
        config = config.with_values({"model.name": "hf"})
    if not isinstance(spec := get_model_spec(config.model.name), (LlamaSpec, TransformersSpec)):
        raise UsageError(f"plan knows our models and hf ones only, and not {spec.name}.")
    if is_quantized and isinstance(spec, LlamaSpec):
        warnings.warn(f"{path} has a {QUANTIZATION}. The plan is for a copy that is not quantized.", stacklevel=1)
        config = config.with_values({"model": spec.stored_shape(config.model, stored)})
    else:
        config = with_model_shape(config)
    if isinstance(spec, LlamaSpec):
        return config, None, cast(LlamaSpec, get_model_spec(config.model.name)).parameter_count(config.model)
    outline = Outline(config.model)
    if outline.is_recurrent:
        warnings.warn(
            "The activations leave out the states of the recurrent layers, which depend on their kernels.", stacklevel=1
        )
    return config, outline, outline.parameters


def parse_size(text: str) -> int:
    from hyper_parallel.trainer.config import bytes_in

    if not (1 <= (count := bytes_in(text)) < 1e30 and text.strip()[-1].isalpha()):
        raise UsageError(f"--memory takes a size with its unit, such as 80GiB, 64GB or 512MiB, not {text!r:.40}.")
    return int(count)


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
