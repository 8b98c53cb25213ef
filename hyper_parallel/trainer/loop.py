"""The training loop."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.errors import UsageError
from hyper_parallel.fsdp import LossScaler, clip_grad_norm_
from hyper_parallel.optim import AdamW
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Tensor
from hyper_parallel.platform.common.walk import named_parameters
from hyper_parallel.runtime import get_rank, get_world_size
from hyper_parallel.runtime.process_group import current_world
from hyper_parallel.trainer.accumulation import Accumulation, summed_cross_entropy
from hyper_parallel.trainer.config import Config
from hyper_parallel.trainer.corpus import load_samples
from hyper_parallel.trainer.data import Batch, Batches
from hyper_parallel.trainer.hardware import choose_hardware
from hyper_parallel.trainer.meshes import AXES, Meshes
from hyper_parallel.trainer.metrics import RunFiles
from hyper_parallel.trainer.parallelize import build_part
from hyper_parallel.trainer.preflight import check_runnable, fit_to_ranks
from hyper_parallel.trainer.progress import show_progress
from hyper_parallel.trainer.schedule import learning_rate


class Trainer:
    """One rank's share of a run. Every rank makes one, and calls the same methods."""

    def __init__(self, config: Config) -> None:
        check_runnable(config)
        samples = load_samples(config)
        self.config = config = fit_to_ranks(choose_hardware(config), get_world_size())
        self._sent_before = current_world().bytes_sent.copy()
        train, settings = config.train, config.train.optimizer
        self.meshes = Meshes(train)
        self.batches = Batches(samples, config, self.meshes.data_rank, self.meshes.data_ranks)
        self.parts = [build_part(config, self.meshes)]
        self.forward_backward = Accumulation(
            self.parts[0], summed_cross_entropy, train.accelerator.reduce_every_micro_batch
        )
        platform = get_platform()
        self.named_parameters = [pair for part in self.parts for pair in named_parameters(platform.modules, part)]
        self.parameters = [p for _, p in self.named_parameters if platform.autograd.requires_grad(p)]
        self.optimizer = AdamW(self.parameters, settings.lr, settings.betas, settings.eps, settings.weight_decay)
        precision = train.mixed_precision
        scaled = precision.enabled and "float16" in (precision.param_dtype, precision.reduce_dtype)
        self.scaler = LossScaler(precision.initial_loss_scale) if scaled else None
        self.steps_done = 0

    def run(self, stop_after: int | None = None) -> list[dict[str, Any]]:
        """Train to `max_steps`, or until step `stop_after` of the same schedule. Returns the logged rows."""
        train, counts = self.config.train, self._count_parameters()
        rows = self._logged_steps(train.max_steps if stop_after is None else min(stop_after, train.max_steps))
        if get_rank():
            return list(rows)
        folder = Path(train.checkpoint.output_dir).expanduser()
        files, logged = RunFiles(folder, self.steps_done), []
        print(
            f"Training {self.config.model.name} ({counts['parameters']:,} parameters) on "
            f"{self.config.data.train_path or 'the Python documentation'}: {train.backend}, "
            f"{get_world_size()} x {train.device}",
            flush=True,
        )
        with show_progress(self.steps_done, train.max_steps) as show:
            for row in rows:
                files.log(row)
                show(row)
                logged.append(row)
        sent = current_world().bytes_sent - self._sent_before
        traffic = {axis: sent[axis] for axis in (*AXES, "ep")}
        config = self.config.model_dump(mode="json")
        files.finish({"config": config, "steps": self.steps_done, **counts, "bytes_sent": traffic})
        print(f"Wrote metrics.jsonl and run.json to {folder}", flush=True)
        return logged

    def step(self) -> dict[str, Any]:
        """Take the next optimizer step. The loss is the mean over the labelled tokens of all ranks."""
        train, step = self.config.train, self.steps_done + 1
        batch = self.batches.at(step)
        scale = self.scaler.get_scale() if self.scaler else 1.0
        loss, grads = self.gradients(batch, scale)
        usable = self.scaler is None or self.scaler.unscale_(self.parameters, grads=grads)
        limit = train.optimizer.max_grad_norm or math.inf
        norm = float(clip_grad_norm_(self.parameters, limit, grads=grads)) if usable else math.inf
        lr = learning_rate(train.optimizer, step, train.max_steps)
        if not math.isfinite(loss) or (usable and not math.isfinite(norm)):
            raise UsageError(
                f"Training diverged at step {step}: the loss is {loss:.4g} and the gradient norm {norm:.4g}. "
                "Lower train.optimizer.lr, or warm up for longer."
            )
        if usable:
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self.optimizer.step(grads)
        self.steps_done = step
        scaling = {"loss_scale": scale, "skipped": not usable} if self.scaler else {}
        return {"step": step, "loss": loss, "grad_norm": norm, "lr": lr, "tokens": batch.tokens, **scaling}

    def gradients(self, batch: Batch, scale: float = 1.0) -> tuple[float, list[Tensor | None]]:
        """The loss of a whole batch, and this rank's shards of its gradients times `scale`."""
        loss, grads = self.forward_backward(batch.micro_batches, self.parameters, scale / max(1, batch.tokens))
        (total,) = self.meshes.loss_group.all_reduce([get_platform().memory.contiguous(loss)], "summing the loss")()
        return float(total) / scale, grads

    def _logged_steps(self, last: int) -> Iterator[dict[str, Any]]:
        tokens, since = 0, time.perf_counter()
        while self.steps_done < last:
            row = self.step()
            tokens += row["tokens"]
            if self.steps_done % self.config.train.logging.log_steps == 0 or self.steps_done == last:
                now = time.perf_counter()
                yield {**row, "tokens_per_s": tokens / (now - since)}
                tokens, since = 0, now

    def _count_parameters(self) -> dict[str, Any]:
        """Padding never counts, and a replicated element counts once in the total."""
        held = counted = 0
        for _, parameter in self.named_parameters:
            layout = layout_of(parameter)
            assert layout is not None
            held += layout.local_count
            counted += layout.local_count * layout.is_first_replica
        memory, everyone = get_platform().memory, self.meshes.everyone
        own = memory.from_numpy(np.array([[held, counted]], np.int64), everyone.device_type)
        counts = memory.to_numpy(everyone.all_gather([own], [(everyone.size, 2)], "counting parameters")()[0])
        return {"parameters": int(counts[:, 1].sum()), "local_parameters": counts[:, 0].tolist()}
