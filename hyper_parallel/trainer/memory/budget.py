"""Chooses how many layers to recompute."""

from __future__ import annotations

from pydantic import ByteSize

from hyper_parallel.errors import UsageError
from hyper_parallel.models.huggingface.outline import Outline
from hyper_parallel.models.llama_spec import LlamaSpec
from hyper_parallel.models.spec import ModelSpec
from hyper_parallel.models.transformers_spec import TransformersSpec
from hyper_parallel.trainer.config import Config
from hyper_parallel.trainer.memory.estimate import memory_of
from hyper_parallel.trainer.memory.share import Share
from hyper_parallel.trainer.memory.transformers_share import TransformersShare

USABLE = 0.8  # of a budget. The estimate has been up to a fifth too low


def recomputed_layers(config: Config, spec: ModelSpec, transport: str, pp_rank: int) -> int | None:
    """Of each of this rank's stages. None leaves it to `activation_checkpoint`. If any rank cannot fit, all raise."""
    settings = config.train.gradient_checkpointing
    if settings.memory_budget is None:
        return settings.layers
    if not isinstance(spec, LlamaSpec | TransformersSpec):
        raise UsageError(
            f"memory_budget can size our models and hf ones only, and not {spec.name}. Set "
            "train.gradient_checkpointing.layers in its place."
        )
    outline = Outline(config.model) if isinstance(spec, TransformersSpec) else None
    shares = [share_of(config, transport, rank, outline) for rank in range(config.train.accelerator.pp)]
    if (least := max(memory_of(share).peak for share in shares) / USABLE) > settings.memory_budget:
        more = "activation_checkpoint: full, " if settings.mode == "selective" else ""
        raise UsageError(
            f"train.gradient_checkpointing.memory_budget is {_size(settings.memory_budget)}, but however many layers "
            f"are recomputed a rank needs {_size(least)}. Use {more}more ranks, a smaller micro_batch_size or a "
            "shorter max_seq_len. `hyper-parallel plan --memory` lists layouts that fit."
        )
    return shares[pp_rank].recomputed


def share_of(config: Config, transport: str, pp_rank: int, outline: Outline | None) -> Share:
    """Under a budget, with the fewest recomputed layers that fit, or else with the number that comes nearest."""
    share = TransformersShare(config, transport, pp_rank, outline) if outline else Share(config, transport, pp_rank)
    if (budget := config.train.gradient_checkpointing.memory_budget) is not None:
        peaks = []
        for count in range(max(stage.layers for stage in share.stages) + 1):
            share.recomputed = count
            peaks.append(max(memory_of(share).peak, USABLE * budget))
        share.recomputed = peaks.index(min(peaks))
    return share


def _size(count: float) -> str:
    return ByteSize(count).human_readable(separator=" ")
