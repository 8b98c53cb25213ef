"""Makes a run small enough to verify on CPU ranks, keeping what its layout has to cope with."""

from __future__ import annotations

import math
from typing import Any

from hyper_parallel.errors import UsageError
from hyper_parallel.fsdp import init_empty_weights
from hyper_parallel.models.huggingface.source import Source
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.common.walk import named_parameters
from hyper_parallel.trainer.config import AcceleratorConfig, Config, LoraConfig, ModelConfig
from hyper_parallel.trainer.layouts import SIZES, fit_to_ranks, layout_text
from hyper_parallel.trainer.planning.share import count_parameters
from hyper_parallel.trainer.transformers_model import new_transformers_model, seed_transformers

MOST_PARAMETERS, MOST_LENGTH, MOST_TOKENS = 3_000_000, 256, 4096
_USUAL_RANKS = 8


def with_few_ranks(config: Config, notes: list[str]) -> tuple[Config, int]:
    """The config's own mesh if it is small, else the fewest ranks that keep each axis. Also how many that is."""
    sizes = config.train.accelerator
    values = {axis: getattr(sizes, axis) for axis in SIZES}
    if sizes.dp_shard == -1:
        values["dp_shard"] = max(sizes.ep, 2 if _ranks({**values, "dp_shard": 2}) <= _USUAL_RANKS else 1)
    if _ranks(values) > _USUAL_RANKS:
        values = {axis: _least_factor(size) for axis, size in values.items()}
        values["dp_shard"] = max(values["ep"], 1 if sizes.dp_shard == 1 else 2 * (values["ep"] == 1))
        notes.append(f"The mesh is shrunk to {layout_text(sizes.model_copy(update=values))}.")
    return config.with_values({"train.accelerator": values}), _ranks(values)


def shrunk(config: Config, world_size: int, notes: list[str], folder: str) -> Config:
    """`config` has its model's shape filled in. Each change adds a note. A transformers model is remade in `folder`."""
    config = fit_to_ranks(config, world_size)
    model, sizes, train = config.model, config.train.accelerator, config.train
    changes: dict[str, Any] = {}
    if model.name == "hf":
        if _remake_transformers_model(config, notes, folder):
            changes["model"] = {"weights_path": folder, "tokenizer_path": None, "vocab_size": 256}
    elif (count := count_parameters(model)) > MOST_PARAMETERS:
        shape = _smaller(model, sizes)
        changes["model"] = {**shape, "weights_path": None, "tokenizer_path": None}
        shown = ", ".join(f"{key} {value}" for key, value in shape.items() if value != getattr(model, key))
        notes.append(f"The model is shrunk from {count:,} parameters, with new weights: {shown}.")
    length = config.data.max_seq_len
    if length > MOST_LENGTH or (changes and length > 64):
        changes["data.max_seq_len"] = length = _near(length, 64, 2 * sizes.cp * sizes.tp)
        notes.append(f"The sequence is shortened from {config.data.max_seq_len:,} to {length} tokens.")
        if model.sliding_window and model.sliding_window < config.data.max_seq_len:
            changes["model.sliding_window"] = min(model.sliding_window, length // 3)
    if changes and config.data.train_path is not None:  # its samples may not fit the new vocabulary or length
        changes["data"] = {"train_path": None, "eval_path": None, "chat_template_path": None}
        notes.append("The built-in text stands in for the data.")
    data_ranks, rows = sizes.dp_shard * sizes.dp_replicate, train.micro_batch_size or 1
    microbatches, most = train.global_batch_size // (data_ranks * rows), 2 * sizes.pp
    if train.global_batch_size * length > MOST_TOKENS or microbatches > 2 * most:
        batch = data_ranks * min(rows, 2) * min(microbatches, most)
        changes |= {"train.micro_batch_size": min(rows, 2), "train.global_batch_size": batch}
        if batch < train.global_batch_size:
            notes.append(f"The batch is cut from {train.global_batch_size:,} to {batch} samples.")
    return config.with_values(changes)


def _smaller(model: ModelConfig, sizes: AcceleratorConfig) -> dict[str, Any]:
    """The heads stay, and so does whatever does not divide evenly."""
    stages = sizes.pp * sizes.stages_per_rank
    shape: dict[str, Any] = {
        "num_hidden_layers": _near(model.num_hidden_layers, 2, stages),
        "hidden_size": min(model.hidden_size, 48),
        "head_dim": min(model.head_size, 8 if model.num_attention_heads <= 32 else 4),
        "intermediate_size": _near(model.intermediate_size, 64, sizes.tp),
        "vocab_size": max(256, _near(model.vocab_size, 256, sizes.tp)),  # tokens become bytes
    }
    if any(isinstance(value, list) for value in (model.rope_scaling or {}).values()):
        del shape["head_dim"]  # the scaling has a factor for each frequency
    if model.name == "moe":
        shape["num_experts"] = _near(model.num_experts, 8, sizes.ep)
        shape["num_experts_per_tok"] = min(model.num_experts_per_tok, max(1, shape["num_experts"] // 2))
        shape["shared_expert_intermediate_size"] = _near(model.shared_expert_intermediate_size, 64, sizes.tp)
    return shape


def _remake_transformers_model(config: Config, notes: list[str], folder: str) -> bool:
    modules = get_platform(config.train.backend).modules
    settings = config.model.model_copy(update={"lora": LoraConfig()})

    def count(content: dict[str, Any]) -> int:
        with init_empty_weights():
            return sum(
                math.prod(p.shape) for _, p in named_parameters(modules, new_transformers_model(settings, content))
            )

    content = Source(str(settings.weights_path)).config()
    if (before := count(content)) <= MOST_PARAMETERS:
        return False
    layers = content.get("num_hidden_layers") or content.get("n_layer") or 0
    width = 8 * (content.get("num_attention_heads") or content.get("n_head") or 8)
    sizes = {"num_hidden_layers": 2, "n_layer": 2, "hidden_size": width, "n_embd": width, "head_dim": 8}
    sizes |= dict.fromkeys(("intermediate_size", "moe_intermediate_size", "n_inner", "ffn_dim"), 64)
    shape = {key: min(size, content[key]) for key, size in sizes.items() if content.get(key)} | {"vocab_size": 256}
    by_layer = {key: value[:2] for key, value in content.items() if isinstance(value, list) and len(value) == layers}
    content = {**content, **by_layer, **shape, **{key: 0 for key in content if key.endswith("_token_id")}}
    if count(content) > 3 * MOST_PARAMETERS:
        raise UsageError(
            f"'{settings.weights_path}' has {before:,} parameters, too many to verify, and its config.json does not "
            "use the usual keys for its sizes. Point model.weights_path at a small model of its kind."
        )
    seed_transformers(config.train.seed)
    new_transformers_model(settings, content).save_pretrained(folder)
    shown = ", ".join(f"{key} {value}" for key, value in shape.items())
    notes.append(f"The model is shrunk from {before:,} parameters, with new weights: {shown}.")
    return True


def _near(size: int, wanted: int, divisor: int) -> int:
    """A size of about `wanted` that leaves the same remainder, unless `size` is smaller."""
    return min(size, -(-wanted // divisor) * divisor + size % divisor)


def _ranks(sizes: dict[str, int]) -> int:
    return math.prod(size for axis, size in sizes.items() if axis != "ep")


def _least_factor(size: int) -> int:
    """It divides the heads, the experts and the batch wherever `size` does."""
    return next((factor for factor in range(2, min(size, 1024)) if size % factor == 0), size)
