"""Whether a model and its batch fit the ranks. It needs no ranks or framework."""

from __future__ import annotations

from hyper_parallel.errors import UsageError
from hyper_parallel.trainer.config import AcceleratorConfig, Config, ModelConfig, TrainConfig

SIZES = ("dp_replicate", "dp_shard", "tp", "cp", "pp", "ep")


def layout_text(sizes: AcceleratorConfig) -> str:
    return ", ".join(f"{axis} {getattr(sizes, axis)}" for axis in SIZES if getattr(sizes, axis) > 1) or "one rank"


def fit_to_ranks(config: Config, world_size: int) -> Config:
    """The config with `dp_shard` and `micro_batch_size` as numbers, after checking that the layout is possible."""
    model, sizes = config.model, config.train.accelerator
    dp_shard = _dp_shard(sizes, world_size)
    _check_architecture(model, sizes)
    _check_experts(model, sizes.ep, dp_shard)
    _check_stages(model, sizes)
    _check_widths(model, sizes)
    _check_sequence(config.data.max_seq_len, sizes)
    micro = _micro_batch_size(config.train, dp_shard * sizes.dp_replicate)
    return config.with_values({"train.accelerator.dp_shard": dp_shard, "train.micro_batch_size": micro})


def _dp_shard(sizes: AcceleratorConfig, world_size: int) -> int:
    others = sizes.dp_replicate * sizes.tp * sizes.cp * sizes.pp
    dp_shard = max(1, world_size // others) if sizes.dp_shard == -1 else sizes.dp_shard
    if dp_shard * others != world_size:
        named = " x ".join(f"{name} {getattr(sizes, name)}" for name in ("dp_shard", "dp_replicate", "tp", "cp", "pp"))
        needed = f"a multiple of {others}" if sizes.dp_shard == -1 else dp_shard * others
        raise UsageError(
            f"The mesh ({named}) needs {needed} ranks, but the run has {world_size}. Change train.accelerator, or "
            f"use --nproc {dp_shard * others}."
        )
    return dp_shard


def _check_architecture(model: ModelConfig, sizes: AcceleratorConfig) -> None:
    for axis in ("tp", "cp", "pp", "ep") if model.name == "hf" else ():
        if getattr(sizes, axis) > 1:
            raise UsageError(
                f"A transformers model is split by dp_shard and dp_replicate only, not by {axis}. For a Llama, Mistral "
                "or Qwen, model.name: llama reads the same weights_path and takes any layout."
            )


def _check_experts(model: ModelConfig, ep: int, dp_shard: int) -> None:
    if ep > 1 and model.name != "moe":
        raise UsageError(f"ep {ep} spreads experts, and a {model.name} model has none. Set ep to 1, or name: moe.")
    if dp_shard % ep:
        raise UsageError(f"ep {ep} borrows its ranks from dp_shard {dp_shard}, so it must divide that.")
    if model.num_experts % ep:
        raise UsageError(
            f"model.num_experts {model.num_experts} does not divide among ep {ep}. Use an ep of "
            f"{_divisors(model.num_experts)}."
        )


def _check_stages(model: ModelConfig, sizes: AcceleratorConfig) -> None:
    each = sizes.stages_per_rank
    if each > 1 and sizes.pp_schedule == "1f1b":
        raise UsageError(f"pp_schedule 1f1b runs one stage a rank, not pp_stages_per_rank {each}. Use interleaved.")
    if model.num_hidden_layers < sizes.pp * each:
        how = f" with {each} stages a rank ({sizes.pp_schedule})" if each > 1 else ""
        raise UsageError(
            f"pp {sizes.pp}{how} makes {sizes.pp * each} stages, but model.num_hidden_layers is "
            f"{model.num_hidden_layers}. Every stage needs a layer: use fewer stages."
        )


def _check_widths(model: ModelConfig, sizes: AcceleratorConfig) -> None:
    heads, tp = model.num_attention_heads, sizes.tp
    if heads % tp:
        raise UsageError(
            f"model.num_attention_heads {heads} does not divide among tp {tp}. Use a tp of {_divisors(heads)}."
        )
    for key in ("vocab_size", "intermediate_size"):
        if getattr(model, key) < tp:
            raise UsageError(f"model.{key} {getattr(model, key)} is too small to split among tp {tp}. Lower tp.")
    if sizes.cp_mode == "ulysses" and heads // tp % sizes.cp:
        raise UsageError(
            f"cp_mode ulysses splits heads too, and model.num_attention_heads {heads} does not divide among tp {tp} x "
            f"cp {sizes.cp}. Use cp_mode ring or gather, which take any number."
        )


def _check_sequence(length: int, sizes: AcceleratorConfig) -> None:
    by_tp = sizes.tp if sizes.sequence_parallel else 1
    if length < sizes.cp * by_tp:
        among = f"cp {sizes.cp}" + (f" x tp {by_tp} (sequence_parallel)" if by_tp > 1 else "")
        raise UsageError(
            f"data.max_seq_len {length} is too short to cut among {among}. Use {sizes.cp * by_tp} or more."
        )


def _micro_batch_size(train: TrainConfig, data_ranks: int) -> int:
    micro, pp = train.micro_batch_size, train.accelerator.pp
    if train.global_batch_size % (unit := data_ranks * (micro or 1)):
        raise UsageError(
            f"train.global_batch_size {train.global_batch_size} does not divide among {data_ranks} data-parallel "
            f"ranks{f' with micro_batch_size {micro}' if micro else ''}. Use a multiple of {unit}, such as "
            f"{-(-train.global_batch_size // unit) * unit}."
        )
    share = train.global_batch_size // data_ranks
    most = share if pp == 1 else max(1, share // (2 * pp))  # a pipeline's stages overlap only across micro-batches
    return micro or next(size for size in range(most, 0, -1) if share % size == 0)


def _divisors(number: int) -> str:
    *others, last = (str(n) for n in range(1, min(number, 1024) + 1) if number % n == 0)
    return f"{', '.join(others)} or {last}" if others else last
