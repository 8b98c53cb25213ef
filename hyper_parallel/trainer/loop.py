"""The training loop."""

from __future__ import annotations

import contextlib
import math
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from hyper_parallel import custom_ops
from hyper_parallel.checkpoint import Checkpoint, latest_checkpoint, load_checkpoint
from hyper_parallel.core.optimizer import optimizer_access, step_optimizer
from hyper_parallel.data.loader import Batch, Batches, MicroBatch
from hyper_parallel.data.samples import Samples
from hyper_parallel.data.summary import concerns, summary
from hyper_parallel.errors import UsageError, as_usage_error
from hyper_parallel.fsdp import LossScaler, clip_grad_norm_
from hyper_parallel.models.lora.settings import settings_of
from hyper_parallel.models.spec import ModelSpec, check_spec, get_model_spec
from hyper_parallel.paths import is_taken_literally
from hyper_parallel.platform import Tensor, autograd, modules
from hyper_parallel.platform.common.lengths import known_cuts
from hyper_parallel.platform.common.walk import named_parameters
from hyper_parallel.runtime import barrier, get_rank, get_world_size
from hyper_parallel.runtime.heap import keep_freed_pages
from hyper_parallel.runtime.output import lossy_output
from hyper_parallel.runtime.termination import Termination
from hyper_parallel.trainer.capacity import check_fits
from hyper_parallel.trainer.checkpointer import (
    PATTERN,
    CheckpointManager,
    Progress,
    changed_settings,
    check_same_model,
    fingerprint_of,
)
from hyper_parallel.trainer.checks import checked, corpus_of, fetch_inputs, with_backend
from hyper_parallel.trainer.compiling import compile_layers
from hyper_parallel.trainer.config import Config
from hyper_parallel.trainer.epochs import length_of
from hyper_parallel.trainer.flops import StepCost
from hyper_parallel.trainer.forward_backward import ForwardBackward, PipelinedForwardBackward
from hyper_parallel.trainer.idle_keys import idle_keys
from hyper_parallel.trainer.isolation import packing_fault
from hyper_parallel.trainer.lora import leaves_base_out
from hyper_parallel.trainer.lr_scheduler import learning_rate
from hyper_parallel.trainer.metrics import MetricsProcessor, count_parameters, headline, say
from hyper_parallel.trainer.objective import Loss, Objective
from hyper_parallel.trainer.optimizer import new_optimizer
from hyper_parallel.trainer.origins import Origins
from hyper_parallel.trainer.parallel_dims import ParallelDims, balance_of, batches_of, choose_hardware
from hyper_parallel.trainer.parallelize import fill_weights, seed_generators
from hyper_parallel.trainer.patience import patiently
from hyper_parallel.trainer.run import Run
from hyper_parallel.trainer.run_files import Row
from hyper_parallel.verification import FirstStepAudit


class Trainer:
    """One rank's share of a run. Every rank makes one, and calls the same methods.

    With `resume`, it starts from the newest whole checkpoint in `output_dir`. Only `run` writes there.

    Args:
        model_spec: Your own model, in place of the one that `model.name` chooses.
        loss: Takes a micro-batch's float32 logits [batch, seq, vocab] and its labels, of which those that are -100 do
            not count. It returns the sum over the tokens, which the trainer divides by the labels of all ranks.
        optimizer: Takes this rank's trainable shards, and returns an elementwise optimizer of the framework's, or
            `hyper_parallel.AdamW` or `Muon`. Each group's learning rate is the peak of the config's schedule.
    """

    def __init__(
        self,
        config: Config,
        *,
        resume: bool = True,
        model_spec: ModelSpec | None = None,
        loss: Loss | None = None,
        optimizer: Callable[[list[Any]], object] | None = None,
    ) -> None:
        config = config if model_spec is None else _named_after(config, model_spec)
        if optimizer is not None and (
            not callable(optimizer) or isinstance(getattr(optimizer, "parameters", None), (tuple, list))
        ):
            raise TypeError(
                "optimizer must be a function that makes one, since the parameters exist only after sharding. Pass "
                "`lambda parameters: SGD(parameters, ...)`."
            )
        config = choose_hardware(with_backend(config, model_spec))
        self.config = config = checked(config, get_world_size(), model_spec, uses_output_dir=resume)
        spec = model_spec or get_model_spec(config.model.name)
        check_fits(config, spec, trains=resume, has_moments=optimizer is None)
        custom_ops.enable_if_available()
        train = config.train
        checkpoint = latest_checkpoint(train.checkpoint.folder, PATTERN) if resume else None
        progress = Progress.of(checkpoint) if checkpoint else None
        self._corpus = patiently(partial(fetch_inputs, config, progress))
        self.meshes = meshes = ParallelDims(train)
        self._cuts = meshes.sequence_cuts(config.data.max_seq_len)
        self._objective = Objective(config, spec, meshes, loss)
        passes = PipelinedForwardBackward if meshes.stages else ForwardBackward
        self.forward_backward = passes(config, spec, meshes, self._objective)
        self.parts = self.forward_backward.parts
        seed_generators(spec, train.seed + meshes.world.get_local_rank("pp"))
        fill_weights(self.parts, config, blank=checkpoint is not None and not checkpoint.manifest.base)
        # For the draws that no micro-batch seeds, such as Python's and numpy's.
        seed_generators(spec, train.seed + 1 + get_rank() // train.accelerator.tp)
        self._origins = Origins.of(config.model) if leaves_base_out(config, spec, checkpoint) else None
        self.named_parameters = [pair for part in self.parts for pair in named_parameters(modules, part)]
        self.parameters = [p for _, p in self.named_parameters if autograd.requires_grad(p)]
        if not (self.parameters or meshes.stages):
            raise UsageError(f"Every weight of the {spec.name} model is frozen, so there is nothing to train.")
        self.optimizer: Any = new_optimizer(config, self.parts, optimizer, checkpoint)
        self._access = optimizer_access(self.optimizer)
        self._peak_rates = (
            {i: info.options["lr"] for i, (_, info) in enumerate(self._access.groups()) if "lr" in info.options}
            if self.parameters or not optimizer
            else {}
        )
        precision = train.mixed_precision
        self.scaler = LossScaler(precision.initial_loss_scale) if precision.scales_loss else None
        self.steps_done = self._samples_done = self._skips_in_a_row = 0
        self._foreign_configs = spec.export_configs(self.parts[0])
        if adapters := settings_of(self.parts[0]):
            self._foreign_configs["peft_config"] = adapters
        self._cost = StepCost.of(config, spec, self.parts, meshes.everyone)
        self._knows_output_dir = resume  # whether what is there counts as this run's
        self.terminated = False  # whether a signal ended the last `run` early
        self.stopped_by: signal.Signals | None = None  # and which
        if checkpoint:
            self._restore(checkpoint)
        notes = self._prepare_batches(spec, progress) + self._changes_since(progress, spec)
        for sentence in notes + self._notes_on_settings(optimizer is not None) if get_rank() == 0 else ():
            warnings.warn(sentence, stacklevel=2)
        meshes.forget_traffic()  # that of building differs between the frameworks
        if train.compile:
            compile_layers(self.parts, train, spec)
        else:
            for part in self.parts:
                spec._use_our_ops(part)
        if train.device == "cpu":
            keep_freed_pages()
        self._audit = FirstStepAudit(self.parts, self.optimizer, pp_mesh=meshes.stages) if train.audit else None

    def run(self, stop_after: int | None = None, *, return_rows: bool = True) -> list[Row]:
        """Train to `max_steps`, step `stop_after` or a signal, and save. Returns the rows that it logged.

        They wait in a temporary file until then. Without `return_rows`, they are only in metrics.jsonl.
        """
        train = self.config.train
        last = train.max_steps if stop_after is None else min(stop_after, train.max_steps)
        counts = count_parameters((p for _, p in self.named_parameters), self.meshes.everyone)
        checkpointer = CheckpointManager(
            train.checkpoint, self.parts, self.optimizer, self._eval_fingerprint, self._origins is not None
        )
        if train.checkpoint.keep_best and self._knows_output_dir:
            checkpointer.find_best()
        self._knows_output_dir, self.stopped_by = True, None
        say(headline(self.config, counts["parameters"]))
        say("\n".join(summary(self._corpus)))
        if train.gradient_checkpointing.memory_budget:
            stage = " of the first stage" if self.meshes.stages else ""
            say(f"Layers{stage} that are recomputed to fit the memory budget: {self.forward_backward.recomputed}.")
        with lossy_output(), Termination() as termination:
            has_steps, evaluate = self.steps_done < last, self._evaluate if self._held_out else None
            with MetricsProcessor(self.config, self.steps_done, has_steps, self._cost.peak, return_rows) as record:
                record.callback(checkpointer.finish_pruning)
                (run := Run(self, record, checkpointer, termination, self._progress, evaluate)).until(last)
                outcome = {"steps": self.steps_done, **counts, "bytes_sent": self.meshes.bytes_sent()}
                if best := checkpointer.best:
                    outcome["best"] = {"step": best.step, "eval_loss": best.eval_loss}
                record.finish(outcome)
                rows = record.rows()
            self.stopped_by, self.terminated = run.stopped_by, run.stopped_by is not None
            run.say_how_it_ended()
            barrier()  # a launcher may end all ranks once one has left
        return rows

    def step(self) -> Row:
        """Take the next optimizer step. The loss is the mean over the labelled tokens of all ranks."""
        train, step, stages = self.config.train, self.steps_done + 1, self.meshes.stages
        if self._samples_done >= (last_sample := self.batches.limit or sys.maxsize):
            raise UsageError(f"The run has been through its train.epochs {train.epochs:g}. Raise that to go on.")
        batch = self.batches.at(step, self._samples_done)
        scale = self.scaler.get_scale() if self.scaler else 1.0
        loss, grads = self.gradients(batch, scale)
        overflows = self.scaler is not None and not self.scaler.unscale_(self.parameters, grads=grads, pp_mesh=stages)
        limit = train.optimizer.max_grad_norm or math.inf
        norm = math.inf if overflows else float(clip_grad_norm_(self.parameters, limit, grads=grads, pp_mesh=stages))
        # All ranks have the same two numbers, so all decide alike.
        diverges = not (math.isfinite(loss) and (overflows or math.isfinite(norm)))
        self._skips_in_a_row = self._skips_in_a_row + 1 if diverges else 0
        if diverges:
            self._check_may_skip(step, loss, norm)
        lr = self._set_rates(step)
        if not (skipped := overflows or diverges):
            step_optimizer(self.optimizer, self.parameters, grads)
            if self._audit and norm:  # without any gradient, nothing has to move
                self._audit.check()
        self.steps_done, self._samples_done = step, min(self._samples_done + train.global_batch_size, last_sample)
        row = {"step": step, "loss": loss, "grad_norm": norm, "lr": lr, "tokens": batch.tokens}
        row["flops"] = self._cost.flops(batch.fed, batch.pairs)
        if train.epochs:
            row["epoch"] = self._samples_done / len(self.batches.samples)
        if self.scaler:
            row["loss_scale"] = scale
        if self.scaler or skipped:
            row["skipped"] = skipped
        return {**row, **self._objective.end_step(self.parts, skipped=skipped)}

    def gradients(self, batch: Batch, scale: float = 1.0) -> tuple[float, list[Tensor | None]]:
        """The loss of a whole batch, and this rank's shards of its gradients times `scale`."""
        self._objective.begin_step(self.parts, batch)
        with known_cuts(self._cuts):
            loss, grads = self.forward_backward(batch.micro_batches, self.parameters, scale / max(1, batch.tokens))
        return self.meshes.total(loss) / scale, grads

    def evaluate(self) -> Row:
        """The mean loss over the held-out tokens, each counted once."""
        return self._evaluate(lambda: False)

    def _evaluate(self, must_stop: Callable[[], bool]) -> Row:
        """Empty if `must_stop` has cut it short."""
        if self._held_out is None:
            raise UsageError("Nothing is held out. Set data.eval_path or data.eval_ratio.")
        loss, tokens = 0.0, 0
        with self._evaluating():
            for number, batch in enumerate(self._held_out.once()):
                if number and must_stop():
                    return {}
                loss, tokens = loss + self._summed_loss(batch.micro_batches), tokens + batch.tokens
        return {"eval_loss": loss / tokens, "eval_tokens": tokens}

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack, known_cuts(self._cuts):
            for part in self.parts:
                modules.set_training(part, False)
                stack.callback(modules.set_training, part, True)
            yield

    def _summed_loss(self, micro_batches: list[MicroBatch]) -> float:
        return self.meshes.total(self.forward_backward.evaluate(micro_batches))

    def _prepare_batches(self, spec: ModelSpec, progress: Progress | None) -> list[str]:
        """It tries the model, and fixes `max_steps`. Returns what to warn of."""
        config, meshes, notes = self.config, self.meshes, []
        place = meshes.data_rank, meshes.data_ranks, meshes.world.get_local_rank("cp")
        balance = balance_of(config, partial(spec._mixes_rows, self.parts[0], config.model), meshes.data_ranks)

        def batches(samples: Samples) -> Batches:
            plain = batches_of(
                samples, config, *place, has_experts=self._objective.has_experts, whole_rows=spec._cuts_rows
            )
            return replace(plain, balance=balance)

        if any(samples and samples.is_packed for samples in (self._corpus.training, self._corpus.held_out)):
            with self._evaluating():
                fault = packing_fault(config, spec, self.parts, batches(self._corpus.training), self._summed_loss)
            if fault:
                notes.append(f"The {spec.name} model cannot keep packed documents apart: {fault}.")
                if config.data.packing == "whole":
                    raise UsageError(f"{notes[0]} Set data.packing to none.")
                notes[0] += " Each gets a sample of its own, as with data.packing: none."
                self._corpus = patiently(partial(corpus_of, config, progress, may_pack=False))
        corpus = self._corpus
        length = length_of(config.train, len(corpus.training), self.steps_done, self._samples_done)
        self.config = config.with_values({"train.max_steps": length.steps}) if config.train.epochs else config
        self.batches = replace(batches(corpus.training), limit=length.samples)
        self._held_out = batches(corpus.held_out) if corpus.held_out else None
        keeps_best = config.train.checkpoint.keep_best
        self._eval_fingerprint = fingerprint_of(corpus.held_out) if keeps_best and corpus.held_out else None
        if config.model.weights_path and not corpus.tokenizer.origin and config.model.vocab_size != 256:
            notes.append("The weights have no tokenizer, so tokens are bytes. Set model.tokenizer_path.")
        return [*notes, *filter(None, [length.note]), *concerns(corpus)]

    def _notes_on_settings(self, has_own_optimizer: bool) -> list[str]:
        sentences, given = idle_keys(self.config, has_own_optimizer=has_own_optimizer), self.config.train.checkpoint
        if is_taken_literally(given.output_dir):
            sentences.append(
                f"train.checkpoint.output_dir '{given.output_dir}' is the local folder '{given.folder}', because one "
                "of that very name exists. If you meant another place, move it away."
            )
        return sentences

    def _set_rates(self, step: int) -> float:
        """Returns that of the first group, or NaN if the optimizer has a schedule of its own."""
        train = self.config.train
        rates = {i: learning_rate(train.optimizer, step, train.max_steps, peak) for i, peak in self._peak_rates.items()}
        for group, rate in rates.items():
            self._access.set_options(group, {"lr": rate})
        return rates.get(0, math.nan)

    def _check_may_skip(self, step: int, loss: float, norm: float) -> None:
        settings = self.config.train.optimizer
        if settings.on_non_finite == "skip" and self._skips_in_a_row <= settings.max_skipped_steps:
            return
        skipped = f", after {self._skips_in_a_row - 1} skipped steps" if self._skips_in_a_row > 1 else ""
        way_on = ", or set train.optimizer.on_non_finite to skip" if settings.on_non_finite == "stop" else ""
        raise UsageError(
            f"Training diverged at step {step}{skipped}: the loss is {loss:.4g} and the gradient norm {norm:.4g}. "
            f"Lower train.optimizer.lr or warm up for longer{way_on}."
        )

    def _progress(self) -> Progress:
        return Progress(
            data_fingerprint=self._corpus.fingerprint,
            data_version=self._corpus.version,
            turn_ends=self._corpus.turn_ends,
            tokenizer=self._corpus.tokenizer.origin,
            chat_template=self._corpus.chat_template,
            **self._foreign_configs,
            origins=self._origins,
            step=self.steps_done,
            samples=self._samples_done,
            config=self.config,
            loss_scaler=self.scaler.state_dict() if self.scaler else None,
        )

    def _restore(self, checkpoint: Checkpoint) -> None:
        progress = Progress.of(checkpoint)
        check_same_model(progress, self.config)
        with as_usage_error("") if self._origins else contextlib.nullcontext():
            load_checkpoint(checkpoint.path, self.parts, self.optimizer, hyperparameters=False)
        self.steps_done, self._samples_done = progress.step, progress.samples
        if self.scaler and progress.loss_scaler:
            self.scaler.load_state_dict(progress.loss_scaler)
        say(f"Resuming after step {progress.step}, from {checkpoint.path}")

    def _changes_since(self, progress: Progress | None, spec: ModelSpec) -> list[str]:
        if progress is None:
            return []
        changes = changed_settings(progress.config, self.config, goes_by_micro_batch=spec._may_draw)
        if progress.data_fingerprint != self._corpus.fingerprint:
            changes.append("the training data")
        return [f"This run has changed since its checkpoint: {'; '.join(changes)}."] if changes else []


def _named_after(config: Config, spec: ModelSpec) -> Config:
    """A checkpoint knows its model by the name in its config."""
    check_spec(spec)
    if "name" in config.model.model_fields_set and config.model.name != spec.name.lower():
        raise UsageError(f"model.name is {config.model.name}, but model_spec is {spec.name}. Leave the name out.")
    return config.with_values({"model.name": spec.name})
