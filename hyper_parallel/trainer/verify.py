"""Trains a config, shrunk to fit CPU ranks, under its layout and on one process, and compares the two."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import tempfile
from pathlib import Path

from hyper_parallel.data.config import DataConfig
from hyper_parallel.data.corpus import training_sources
from hyper_parallel.data.documents import Piece
from hyper_parallel.data.loader import Batch
from hyper_parallel.data.sources import built_in_text
from hyper_parallel.errors import RankFailedError, UsageError
from hyper_parallel.models.config import LoraConfig, ModelConfig
from hyper_parallel.models.huggingface.architecture import read_config, without_memory
from hyper_parallel.models.huggingface.building import new_transformers_model
from hyper_parallel.models.llama_spec import LlamaSpec
from hyper_parallel.models.sizes import near
from hyper_parallel.models.spec import get_model_spec
from hyper_parallel.models.transformers_spec import TransformersSpec
from hyper_parallel.platform import NAMES, Tensor, get_platform, modules
from hyper_parallel.runtime import spawn
from hyper_parallel.trainer.batch_shape import micro_batch_count
from hyper_parallel.trainer.checks import (
    check_backend,
    checked,
    corpus_of,
    fit_to_ranks,
    with_backend,
    with_model_shape,
)
from hyper_parallel.trainer.config import AXES, SIZES, Config, RecomputeConfig
from hyper_parallel.trainer.idle_keys import idle_keys
from hyper_parallel.trainer.loop import Trainer
from hyper_parallel.trainer.parallelize import seed_generators
from hyper_parallel.transport.wire import Json
from hyper_parallel.verification.api import MOST_RANKS, device_notes, share_if_too_few
from hyper_parallel.verification.compare import CALM_EPS, compare
from hyper_parallel.verification.recording import Recorder, Recording
from hyper_parallel.verification.report import VerificationReport

MOST_PARAMETERS, MOST_LENGTH, MOST_TOKENS = 3_000_000, 256, 4096
_USUAL_RANKS, _MOST_WHEN_SHRUNK = 8, 40_000_000


class Verification:
    """The two runs. Making it checks the config, and starts nothing."""

    def __init__(
        self, config: Config, ranks: int | None, steps: int, across_backends: bool = False, fits: int = 1
    ) -> None:
        """A shrunk model also `fits` any axis of so many ranks."""
        self.notes: list[str] = []
        config, self.device = with_model_shape(with_backend(config)), config.train.device
        self._spec = get_model_spec(config.model.name)
        self.notes += idle_keys(config)
        if ranks is None:
            config, ranks = with_few_ranks(config, self.notes)
        if not 1 <= ranks <= MOST_RANKS:
            raise UsageError(f"verify runs on 1 to {MOST_RANKS} ranks, not {ranks}. Two on an axis show most faults.")
        self._folder = tempfile.TemporaryDirectory(prefix="verify")  # removed with this object
        config = shrunk(config, ranks, self.notes, self._folder.name, fits)
        # At the full learning rate from the start, so that the weights move.
        optimizer = {"lr_warmup_ratio": 0, "lr_decay_style": "constant", "on_non_finite": "stop", "eps": CALM_EPS}
        optimizer["ns_dtype"] = "float32"  # bfloat16's rounding would hide faults
        train = {"device": "cpu", "max_steps": steps, "epochs": None, "audit": False, "optimizer": optimizer}
        train |= {
            "logging": {"eval_steps": 0, "tensorboard": False, "wandb": False},
            "checkpoint": {"keep_best": False},
        }
        config = config.with_values({"train": train})
        backend = check_backend(config.train.backend)
        config = self._with_comparable_precision(config)
        self.ranks = ranks
        self.parallel = checked(config.with_values({"train.backend": backend}), ranks, uses_output_dir=False)
        other = next(name for name in NAMES if name != backend) if across_backends else backend
        alone = {
            "accelerator": dict.fromkeys(SIZES, 1),
            "gradient_checkpointing": RecomputeConfig().model_dump(),
            # transformers takes a router loss over a whole micro-batch.
            "micro_batch_size": self.parallel.train.micro_batch_size if self._spec._cuts_rows else None,
            "backend": other,
        }
        self.reference = checked(self.parallel.with_values({"train": alone}), 1, uses_output_dir=False)
        corpus_of(self.parallel)
        if self._spec._may_draw:
            self.notes.append("The framework's own dropout is off: it depends on the layout.")

    def run(self, tolerance: float | None = None) -> VerificationReport:
        try:
            (reference,) = spawn(record_on, (self.reference, True, self.device))
            if isinstance(reference, UsageError):
                raise reference
            ranks = spawn(record_on, (self.parallel, False, self.device), self.ranks)
        except RankFailedError as error:
            raise RunFailedError(str(error)) from None
        if refusal := next((each for each in ranks if isinstance(each, UsageError)), None):
            raise RunFailedError(f"One process runs this config, but its layout does not: {refusal}")
        return self.report(reference, [each for each in ranks if isinstance(each, Recording)], tolerance)

    def report(
        self, reference: Recording, ranks: list[Recording], tolerance: float | None = None
    ) -> VerificationReport:
        train = self.parallel.train
        other = self.reference.train.backend
        title = (
            f"{self.parallel.model.name} on {train.backend}: {train.accelerator} against one process"
            + f" on {other}" * (other != train.backend)
        )
        axes = {axis: getattr(train.accelerator, axis) for axis in AXES}
        if train.mixed_precision.enabled:
            reference.dtypes |= {train.mixed_precision.reduce_dtype} - {"float32"}
        notes = self.notes + device_notes(self.device, ranks)
        return VerificationReport(title, compare(reference, ranks, axes, tolerance), notes)

    def _with_comparable_precision(self, config: Config) -> Config:
        precision = config.train.mixed_precision
        if not precision.enabled:
            return config
        if self._spec._routes_tokens(config.model):
            self.notes.append("Mixed precision is off: its rounding sends tokens to other experts.")
            return config.with_values({"train.mixed_precision.enabled": False})
        changes: Json = {"initial_loss_scale": min(precision.initial_loss_scale, 1024)}  # so that no step is skipped
        if "bfloat16" in (precision.param_dtype, precision.reduce_dtype):
            self.notes.append("float16 stands in for bfloat16, whose rounding would hide faults.")
            changes |= {key: "float16" for key, value in precision.model_dump().items() if value == "bfloat16"}
        return config.with_values({"train.mixed_precision": changes})


class RunFailedError(RuntimeError):
    """One of the two runs did not finish."""


class _RecordedTrainer(Trainer):
    recorder: Recorder

    def _notes_on_settings(self, has_own_optimizer: bool) -> list[str]:
        return []  # the report has those on the user's config, which these runs have changed

    def gradients(self, batch: Batch, scale: float = 1.0) -> tuple[float, list[Tensor | None]]:
        with self.recorder.watching_outputs() if self.steps_done == 0 else contextlib.nullcontext():
            loss, grads = super().gradients(batch, scale)
        self.recorder.note_gradients(self.parameters, grads, scale)
        return loss, grads


def record(config: Config, is_reference: bool = False) -> Recording:
    """All ranks call it."""
    trainer = _RecordedTrainer(config, resume=False)
    meshes, steps = trainer.meshes, config.train.max_steps
    for part in trainer.parts:
        modules.set_training(part, False)
    sizes = config.train.accelerator
    has_last_stage = sizes.pp * sizes.stages_per_rank - 1 in sizes.stages_on(meshes.world.get_local_rank("pp"))
    trainer.recorder = Recorder(trainer.parts, None if is_reference else meshes.world, has_last_stage=has_last_stage)
    if (spec := get_model_spec(config.model.name))._cuts_rows and (meshes.axes.splits and not is_reference):
        # Inside its blocks such a model may hold any part of a value, and outside them a stage computes on nothing.
        trainer.recorder.watch_only([block for part in trainer.parts for block in spec.blocks(part)])
    trainer.recorder.note_weights()
    for step in range(1, steps + 1):
        row = trainer.step()
        trainer.recorder.recording.numbers.append({"loss": row["loss"], "gradient norm": row["grad_norm"]})
        if step in (1, steps):
            trainer.recorder.note_weights()
    trainer.recorder.recording.note_device(config.train.device)
    return trainer.recorder.recording


def record_on(rank: int, config: Config, is_reference: bool, device: str) -> Recording | UsageError:
    os.dup2(2, 1)  # libraries print as they connect, and the report may be JSON
    available = get_platform(config.train.backend).device.available()
    device = available[0] if device == "auto" else device if device in available else "cpu"
    share_if_too_few(device)
    try:
        return record(config.with_values({"train.device": device}), is_reference)
    except UsageError as error:  # all ranks raise these alike
        return error


def with_few_ranks(config: Config, notes: list[str]) -> tuple[Config, int]:
    """The config's own mesh if it is small, else the fewest ranks that keep each axis. Also how many that is."""
    sizes = config.train.accelerator
    values = {axis: getattr(sizes, axis) for axis in SIZES}
    if sizes.dp_shard == -1:
        values["dp_shard"] = max(sizes.ep, 2 if _ranks({**values, "dp_shard": 2}) <= _USUAL_RANKS else 1)
    if _ranks(values) > _USUAL_RANKS:
        values = {axis: _least_factor(size) for axis, size in values.items()}
        values["dp_shard"] = max(values["ep"], 1 if sizes.dp_shard == 1 else 2 * (values["ep"] == 1))
        notes.append(f"The mesh is shrunk to {sizes.model_copy(update=values)}.")
    return config.with_values({"train.accelerator": values}), _ranks(values)


def shrunk(config: Config, world_size: int, notes: list[str], folder: str, fits: int = 1) -> Config:
    """`config` has its model's shape filled in. Each change adds a note. A transformers model is remade in `folder`."""
    config = fit_to_ranks(config, world_size)
    model, sizes, train = config.model, config.train.accelerator, config.train
    changes: Json = {}
    if isinstance(spec := get_model_spec(model.name), TransformersSpec):
        if _remake_transformers_model(config, notes, folder, fits):
            unset = {key: ModelConfig.model_fields[key].default for key in ("vocab_size", "num_hidden_layers")}
            changes["model"] = {"weights_path": folder, "tokenizer_path": None, **unset}
    elif isinstance(spec, LlamaSpec) and (count := spec.parameter_count(model)) > MOST_PARAMETERS:
        shape = spec.smaller(whole := spec.shape(model), sizes.tp, sizes.ep, sizes.pp * sizes.stages_per_rank)
        changes["model"] = {**shape, "weights_path": None, "tokenizer_path": None}
        shown = ", ".join(f"{key} {value}" for key, value in shape.items() if value != getattr(whole, key))
        notes.append(f"The model is shrunk from {count:,} parameters, with new weights: {shown}.")
    if changes and model.lora.adapter_path:
        changes["model.lora.adapter_path"] = None
        notes.append("New adapters on all linear layers stand in for the one to start from.")
    length = config.data.max_seq_len
    if length > MOST_LENGTH or (changes and length > 64):
        changes["data.max_seq_len"] = length = near(length, 64, 2 * sizes.cp * sizes.tp)
        notes.append(f"The sequence is shortened from {config.data.max_seq_len:,} to {length} tokens.")
        if model.sliding_window and model.sliding_window < config.data.max_seq_len:
            changes["model.sliding_window"] = min(model.sliding_window, length // 3)
    if changes and config.data.train_path is not None:  # its samples may not fit the new vocabulary or length
        changes["data"] = {"train_path": None, "eval_path": None, "chat_template_path": None}
        if _is_packed(config.data):
            changes["data"] = _short_documents(folder, length).model_dump()
        notes.append("The built-in text stands in for the data.")
    data_ranks, rows = sizes.dp_shard * sizes.dp_replicate, train.micro_batch_size or 1
    microbatches, most = micro_batch_count(train, data_ranks), 2 * sizes.pp
    if train.global_batch_size * length > MOST_TOKENS or microbatches > 2 * most:
        batch = data_ranks * min(rows, 2) * min(microbatches, most)
        is_uneven = train.global_batch_size % (data_ranks * rows) > 0  # then so is the smaller one
        batch = min(train.global_batch_size, max(1, batch - is_uneven))
        changes |= {"train.micro_batch_size": min(rows, 2), "train.global_batch_size": batch}
        if batch < train.global_batch_size:
            notes.append(f"The batch is cut from {train.global_batch_size:,} to {batch} samples.")
    return config.with_values(changes)


def _is_packed(data: DataConfig) -> bool:
    """Under `auto`, by each source's first document."""
    with contextlib.suppress(UsageError):
        firsts = (next(itertools.chain(*source.documents()), None) for source in training_sources(data))
        return data.packing == "whole" or (data.packing == "auto" and not all(isinstance(d, Piece) for d in firsts))
    return False


def _short_documents(folder: str, length: int) -> DataConfig:
    """Pieces of the built-in text, of all sizes up to most of a sample."""
    text, path = built_in_text(), Path(folder, "documents.jsonl")
    rows = ({"text": text[start : start + 1 + start % (2 * length // 3 or 1)]} for start in range(0, 50_000, 101))
    path.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    return DataConfig(train_path=str(path), packing="whole", max_seq_len=length)


def _remake_transformers_model(config: Config, notes: list[str], folder: str, fits: int) -> bool:
    from hyper_parallel.models.transformers.shrinking import changes, smaller

    get_platform(config.train.backend)
    settings, sizes = config.model.model_copy(update={"lora": LoraConfig()}), config.train.accelerator
    whole = read_config(name := str(settings.weights_path))
    if (before := without_memory(whole).num_parameters()) <= MOST_PARAMETERS:
        return False
    content = json.loads(whole.to_json_string(use_diff=False))
    tp, ep, stages = (max(fits, count) for count in (sizes.tp, sizes.ep, sizes.pp * sizes.stages_per_rank))
    if (small := smaller(name, content, tp, ep, stages, _MOST_WHEN_SHRUNK)) is None:
        raise UsageError(
            f"'{name}' has {before:,} parameters, too many to verify, and its config.json does not use the usual keys "
            "for its sizes. Point model.weights_path at a small model of its kind."
        )
    seed_generators(TransformersSpec(), config.train.seed)
    new_transformers_model(settings, small).save_pretrained(folder)
    notes.append(
        f"The model is shrunk from {before:,} parameters, with new weights: {', '.join(changes(content, small))}."
    )
    return True


def _ranks(sizes: dict[str, int]) -> int:
    return math.prod(size for axis, size in sizes.items() if axis != "ep")


def _least_factor(size: int) -> int:
    """It divides the heads and the experts wherever `size` does."""
    return next((factor for factor in range(2, min(size, 1024)) if size % factor == 0), size)
