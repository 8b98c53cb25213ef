"""What happens between the steps of a run: logging, evaluating, saving and stopping."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from hyper_parallel.runtime import get_rank
from hyper_parallel.runtime.termination import SAVING_SIGNALS, Termination
from hyper_parallel.trainer.batch_shape import padding_warning
from hyper_parallel.trainer.checkpointer import BEST, CheckpointManager, Progress
from hyper_parallel.trainer.metrics import MetricsProcessor, say
from hyper_parallel.trainer.run_files import EVAL_PENDING, Row

if TYPE_CHECKING:
    from hyper_parallel.trainer.loop import Trainer


class Run:
    """One call of `Trainer.run`. All ranks decide alike, since they agree on whatever only some of them can know.

    `evaluate` is None if nothing is held out. It gives up, and returns nothing, once its argument returns True.
    """

    def __init__(
        self,
        trainer: Trainer,
        record: MetricsProcessor,
        checkpointer: CheckpointManager,
        termination: Termination,
        progress: Callable[[], Progress],
        evaluate: Callable[[Callable[[], bool]], Row] | None,
    ) -> None:
        self._trainer, self._record, self._checkpointer, self._termination = trainer, record, checkpointer, termination
        self._progress, self._evaluate, self._train = progress, evaluate, trainer.config.train
        self._signal: signal.Signals | None = None
        self._owes_evaluation = False
        self.stopped_by: signal.Signals | None = None  # if a signal has left work undone
        termination.notice = f"Rank {get_rank()} got {{}}, and will save if all ranks finish this step."

    def until(self, last: int) -> None:
        trainer = self._trainer
        if trainer.steps_done < last and (warning := padding_warning(self._train)):
            say(warning)
        if (row := self._record.unevaluated) and self._evaluate:
            row = self._evaluated(row)
            if not self._owes_evaluation:
                self._keep_if_best(row)
                self._checkpointer.settle()
                self._record.amend(row)
        while trainer.steps_done < last and not self._signal:
            self._advance(last)
        self.stopped_by = self._signal if trainer.steps_done < last or self._owes_evaluation else None

    def say_how_it_ended(self) -> None:
        train, step, folder = self._train, self._trainer.steps_done, self._train.checkpoint.folder
        if self._record.has_logged or self.stopped_by:
            again = " Run it again to go on." if step < train.max_steps or self.stopped_by else ""
            cause = f"Stopped by {self.stopped_by.name}. " if self.stopped_by else ""
            say(f"{cause}Saved step {step}, metrics.jsonl and run.json in {folder}.{again}")
            if (lost := self._record.lost).interruptions:
                say(f"In all, {lost.interruptions:,} interruption{'s' * (lost.interruptions > 1)} cost {lost}.")
        else:
            length = "train.epochs" if self._trainer.batches.limit else "train.max_steps"
            say(
                f"Nothing to do: the run is already at step {step}. Raise "
                f"{length if step >= train.max_steps else '--stop-after'} to go on, or choose another "
                "train.checkpoint.output_dir to start anew."
            )
        if best := self._checkpointer.best:
            say(f"The best is step {best.step}, with eval_loss {best.eval_loss:.4f}: {folder / BEST}")

    def _advance(self, last: int) -> None:
        """One step, and all that falls due after it."""
        train, record, checkpointer = self._train, self._record, self._checkpointer
        started = time.perf_counter()
        row = self._trainer.step()
        record.count(row, started)
        step = self._trainer.steps_done
        is_writing, is_late = self._agree(checkpointer.is_writing, checkpointer.is_late)
        is_eval_step = step == train.max_steps or step % (train.logging.eval_steps or train.max_steps) == 0
        if evaluates := bool(self._evaluate and is_eval_step):
            row = self._evaluated(row)
        ends = bool(self._signal) or step == last
        # A save by the clock waits for the one before it, or a slow disk would leave no time to train.
        saves = ends or checkpointer.is_due(step) or (is_late and not is_writing)
        if ends or evaluates or row.get("skipped") or step % train.logging.log_steps == 0:
            record.log(row, durably=saves)
        is_best = self._keep_if_best(row)
        if saves:
            record.note_save(step)
            checkpointer.save(self._progress(), wait=ends)
        elif not (is_writing or is_best):
            checkpointer.settle()
        if checkpointer.has_saved:
            record.note_finished_save()

    def _evaluated(self, row: Row) -> Row:
        """After a signal, time is short: the row is marked, and the run that resumes does the evaluation."""
        assert self._evaluate
        found = {} if self._signal else self._evaluate(self._is_signalled)
        self._owes_evaluation = not found
        return {key: value for key, value in row.items() if key != EVAL_PENDING} | (found or {EVAL_PENDING: True})

    def _keep_if_best(self, row: Row) -> bool:
        is_judged = self._train.checkpoint.keep_best and "eval_loss" in row
        if (
            is_best := is_judged
            and self._trainer.meshes.on_any_rank(row["eval_loss"] < self._checkpointer.best_loss)[0]
        ):
            verdict = {"eval_loss": row["eval_loss"], "eval_fingerprint": self._checkpointer.eval_fingerprint}
            self._checkpointer.save_best(self._progress().model_copy(update=verdict))
        return is_best

    def _is_signalled(self) -> bool:
        self._agree()
        return bool(self._signal)

    def _agree(self, *flags: bool) -> list[bool]:
        """Whether each flag is set on any rank. The same collective tells all of a signal."""
        received = self._termination.received
        found = self._trainer.meshes.on_any_rank(*flags, *(received == number for number in SAVING_SIGNALS))
        signals = (number for number, is_set in zip(SAVING_SIGNALS, found[len(flags) :]) if is_set)
        self._signal = self._signal or next(signals, None)
        return found[: len(flags)]
