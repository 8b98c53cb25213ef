"""The trainer's settings. docs/config.md is generated from this file."""

from __future__ import annotations

import copy
import re
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, Field, field_validator, model_validator
from typing_extensions import Self

from hyper_parallel.data.config import DataConfig
from hyper_parallel.models.config import ModelConfig, Section
from hyper_parallel.paths import local_path
from hyper_parallel.pipeline.generators import stages_of, usual_stages_per_rank
from hyper_parallel.transport.wire import Json

_Beta = Annotated[float, Field(ge=0, lt=1)]
_SIZE = re.compile(r"(\d*\.?\d+(?:e\+?\d\d?)?) *(?:([kmgt])(i?))?b?")


MOST_STEPS = 99_999_999  # a checkpoint's name has eight digits
SIZES = ("dp_replicate", "dp_shard", "tp", "cp", "pp", "ep")

AXES = ("pp", "dp_replicate", "dp_shard", "cp", "tp")  # neighbouring ranks share the last, which talks most


def bytes_in(size: str) -> float:
    """0 if it is no size."""
    match = _SIZE.fullmatch(size.strip().lower())
    return float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ") if match else 0


class AcceleratorConfig(Section):
    dp_shard: int = Field(-1, description="Ranks that shard each weight; -1 takes those left over.")
    dp_replicate: int = Field(1, ge=1, description="Copies of the sharded model.")
    tp: int = Field(1, ge=1, description="Tensor-parallel ranks.")
    cp: int = Field(1, ge=1, description="Context-parallel ranks.")
    pp: int = Field(1, ge=1, description="Pipeline ranks.")
    ep: int = Field(1, ge=1, description="Expert-parallel ranks, borrowed from `dp_shard`.")
    ep_chunks: int | None = Field(
        None, ge=1, le=1024, description="Send tokens to experts in this many parts, and compute while they travel."
    )
    sequence_parallel: bool = Field(
        True, description="With `tp`, also cut the sequence between the blocks; not of an `hf` model."
    )
    cp_mode: Literal["ring", "ulysses", "gather"] = Field(
        "ring", description="With `cp`: pass keys round a ring, trade tokens for heads, or gather all keys."
    )
    pp_schedule: Literal[
        "gpipe", "1f1b", "interleaved", "zero_bubble", "looped_bfs", "interleaved_zero_bubble", "zbv_zero_bubble"
    ] = Field("1f1b", description="The order of a pipeline's work.")
    pp_stages_per_rank: int | None = Field(
        None, ge=1, description="Stages on each pipeline rank; by default 1 for gpipe, 1f1b and zero_bubble, else 2."
    )
    reshard_after_forward: bool = Field(True, description="Free a layer's whole weights until its backward.")
    reduce_every_micro_batch: bool = Field(
        True, description="If false, reduce once a step: less traffic, but each rank holds whole gradients."
    )

    @property
    def stages_per_rank(self) -> int:
        return 1 if self.pp == 1 else self.pp_stages_per_rank or usual_stages_per_rank(self.pp_schedule)

    def stages_on(self, pp_rank: int) -> list[int]:
        return stages_of(self.pp_schedule, pp_rank, self.pp, self.stages_per_rank)

    @field_validator("dp_shard")
    @classmethod
    def _check_dp_shard(cls, value: int) -> int:
        if value < 1 and value != -1:
            raise ValueError(f"{value} is not a number of ranks. Use 1 or more, or -1 for those left over.")
        return value

    def __str__(self) -> str:
        return ", ".join(f"{axis} {getattr(self, axis)}" for axis in SIZES if getattr(self, axis) > 1) or "one rank"


class OptimizerConfig(Section):
    MUON_KEYS: ClassVar[tuple[str, ...]] = ("momentum", "nesterov", "ns_steps", "ns_dtype", "adjust_lr_fn", "adamw_lr")

    name: Literal["adamw", "muon"] = Field(
        "adamw", description="`muon` trains the layers' matrices with Muon, and the other weights with AdamW."
    )
    lr: float = Field(1e-3, ge=0, description="The peak learning rate.")
    betas: tuple[_Beta, _Beta] = Field((0.9, 0.999), description="Decay of AdamW's two moments.")
    eps: float = Field(1e-8, gt=0, description="Added to the root of AdamW's second moment.")
    momentum: _Beta = Field(0.95, description="Decay of Muon's momentum.")
    nesterov: bool = Field(True, description="Muon looks a step ahead along its momentum.")
    ns_steps: int = Field(5, ge=1, le=99, description="Muon's Newton-Schulz iterations.")
    ns_dtype: Literal["bfloat16", "float32"] | None = Field(
        None, description="Their precision. By default float32 on CPUs, and bfloat16 on accelerators."
    )
    adjust_lr_fn: Literal["match_rms_adamw", "original"] = Field(
        "match_rms_adamw", description="Scales Muon's rate by a matrix's shape. The default suits AdamW's usual `lr`."
    )
    adamw_lr: float | None = Field(
        None, ge=0, description="With `muon`, the peak rate of the weights that go to AdamW. By default `lr`."
    )
    weight_decay: float = Field(0.01, ge=0, description="Decoupled decay of the weights.")
    decay_norms_and_biases: bool = Field(True, description="If false, only matrices and embeddings decay.")
    max_grad_norm: float | None = Field(1.0, ge=0, description="Clip the global norm to this; 0 or null never clips.")
    lr_warmup_ratio: float = Field(0.1, ge=0, le=1, description="The share of steps over which the rate rises.")
    lr_decay_style: Literal["cosine", "linear", "constant", "wsd"] = Field(
        "cosine", description="How it then falls. `wsd` holds the peak, and falls linearly over the last steps."
    )
    lr_decay_ratio: float | None = Field(
        None,
        gt=0,
        le=1,
        description="The share of steps, at the end, over which it falls: by default 0.2 for `wsd`, else all that "
        "follow the warm-up.",
    )
    min_lr_ratio: float = Field(0.0, ge=0, le=1, description="The share of `lr` that it falls towards.")
    on_non_finite: Literal["stop", "skip"] = Field(
        "stop", description="What a NaN or infinite loss or gradient does: stop the run, or skip the step."
    )
    max_skipped_steps: int = Field(10, ge=1, description="`skip` stops the run too, after this many in a row.")

    @model_validator(mode="after")
    def _check_phases(self) -> Self:
        if self.lr_warmup_ratio + (self.lr_decay_ratio or 0) > 1 + 1e-9:
            raise ValueError(
                f"lr_warmup_ratio {self.lr_warmup_ratio} and lr_decay_ratio {self.lr_decay_ratio} add up to more than "
                "the whole run. Lower one."
            )
        return self


class MixedPrecisionConfig(Section):
    enabled: bool = Field(False, description="Compute in `param_dtype`. Stored weights and moments stay float32.")
    param_dtype: Literal["bfloat16", "float16", "float32"] = Field(
        "bfloat16", description="float16 turns on dynamic loss scaling."
    )
    reduce_dtype: Literal["float32", "bfloat16", "float16"] = Field("float32", description="Gradients travel in this.")
    initial_loss_scale: float = Field(
        65536.0, ge=1, description="float16 only. An overflow halves it and skips the step."
    )

    @property
    def scales_loss(self) -> bool:
        return self.enabled and "float16" in (self.param_dtype, self.reduce_dtype)


class RecomputeConfig(Section):
    activation_checkpoint: Literal["off", "full", "selective"] = Field(
        "off", description="Run each layer again in backward, to save memory."
    )
    swap_inputs: bool = Field(False, description="Keep those layers' inputs in host memory.")
    layers: int | None = Field(None, ge=0, description="Recompute only so many layers of each stage, the first.")
    memory_budget: int | None = Field(
        None,
        description="Or the fewest with which a rank fits into this: bytes, or a size such as `60GiB`. `off` then "
        "means `full`.",
    )

    @property
    def mode(self) -> str:
        is_partial = self.layers is not None or self.memory_budget is not None
        return "full" if is_partial and self.activation_checkpoint == "off" else self.activation_checkpoint

    @field_validator("activation_checkpoint", mode="before")
    @classmethod
    def _false_is_off(cls, value: object) -> object:
        return "off" if value is False else value  # what a YAML 1.1 tool makes of an unquoted off

    @field_validator("memory_budget", mode="before")
    @classmethod
    def _in_bytes(cls, value: object) -> int | None:
        if value is None:
            return None
        count = bytes_in(str(value))
        if not 1000 <= count < 1e30:  # less is a number of gigabytes, or a share of the device
            raise ValueError(f"{value!r:.40} is not a size with its unit, such as 60GiB, 64GB or 512MiB.")
        return int(count)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.layers is not None and self.memory_budget is not None:
            raise ValueError("memory_budget chooses the layers. Leave one of the two out.")
        if self.swap_inputs and self.mode == "off":
            raise ValueError("swap_inputs needs activation_checkpoint to be full or selective.")
        return self


class CheckpointConfig(Section):
    output_dir: str = Field("runs/default", min_length=1, description="Where the run's files go.")
    save_steps: int = Field(500, ge=0, description="Steps between checkpoints. With 0, only the last step is saved.")
    save_minutes: float = Field(
        0, ge=0, description="Also save once so many minutes have passed since the last save. 0 never does."
    )
    keep_last: int = Field(3, ge=0, description="Checkpoints to keep; 0 keeps all.")
    keep_best: bool = Field(False, description="Also keep the weights with the lowest held-out loss, in `best`.")
    background: bool = Field(True, description="Go on training while a copy in host memory is written.")

    @property
    def folder(self) -> Path:
        return local_path(self.output_dir, "train.checkpoint.output_dir")


class LoggingConfig(Section):
    log_steps: int = Field(1, ge=1, description="Steps between lines of metrics. The last step always gets one.")
    eval_steps: int = Field(0, ge=0, description="Steps between evaluations on held-out data. 0: only at `max_steps`.")
    tensorboard: bool = Field(False, description="Also write the metrics to `tensorboard` in `output_dir`.")
    wandb: bool = Field(False, description="Also send them to Weights & Biases.")
    wandb_project: str | None = Field(None, description="By default `WANDB_PROJECT`, else `hyper_parallel`.")
    peak_tflops: float | None = Field(
        None, ge=1e-6, le=1e6, description="One rank's peak TFLOP/s, for `mfu`. By default, that of a known GPU."
    )


class TrainConfig(Section):
    backend: Literal["auto", "torch", "mindspore"] = Field(
        "auto", description="`auto` is `HYPER_PARALLEL_PLATFORM`, else the one installed, torch first."
    )
    device: Literal["auto", "cpu", "cuda", "npu"] = Field("auto", description="`auto` prefers an accelerator.")
    max_steps: int = Field(100, ge=1, le=MOST_STEPS, description="Optimizer steps.")
    epochs: float | None = Field(
        None,
        gt=0,
        le=1e6,
        description="Or passes over the data. If `max_steps` is given too, the run ends at the first.",
    )
    global_batch_size: int = Field(8, ge=1, le=1 << 24, description="Samples in a step, over all ranks.")
    micro_batch_size: int | None = Field(
        1,
        ge=1,
        description="Most samples in a forward. null is a rank's share, or with `pp` a size that fills the pipeline.",
    )
    seed: int = Field(42, ge=0, description="Decides the initial weights, the sample order and dropout.")
    audit: bool = Field(True, description="Check that the first step trains all weights, and all replicas alike.")
    check_memory: bool = Field(True, description="Refuse a run that cannot fit into its hosts' or devices' memory.")
    fused_loss: bool = Field(
        True, description="Compute head and loss together, on labelled tokens and without whole logits, where possible."
    )
    compile: bool = Field(False, description="Run the layers under `torch.compile`. On CPUs it needs a C++ compiler.")
    compile_backend: str = Field("inductor", description="The `backend` for that.")
    accelerator: AcceleratorConfig = AcceleratorConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    mixed_precision: MixedPrecisionConfig = MixedPrecisionConfig()
    gradient_checkpointing: RecomputeConfig = RecomputeConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    logging: LoggingConfig = LoggingConfig()


class Config(Section):
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()

    def with_values(self, values: Json) -> Config:
        """A checked copy with some dotted keys changed. Keys that were left at their defaults stay unset."""
        tree = self.model_dump(exclude_unset=True)
        for key, value in values.items():
            set_dotted(tree, key, value)
        return Config.model_validate(tree)


def set_dotted(tree: Json, key: str, value: object) -> None:
    """A mapping is merged into the one that it meets."""
    *sections, last = key.split(".")
    for name in sections:
        if not isinstance(tree.get(name), dict):
            tree[name] = {}
        tree = tree[name]
    if isinstance(value, dict) and isinstance(tree.get(last), dict):
        for name, inner in value.items():
            set_dotted(tree[last], name, inner)
    else:
        tree[last] = copy.deepcopy(value)  # or the next key would be merged into the mapping of the caller


def dotted_fields(section: type[BaseModel] = Config, prefix: str = "") -> Json:
    """Every key's pydantic field, sections too, by dotted name."""
    fields = {}
    for name, field in section.model_fields.items():
        fields[prefix + name] = field
        if isinstance(field.default, BaseModel):
            fields.update(dotted_fields(type(field.default), f"{prefix}{name}."))
    return fields
