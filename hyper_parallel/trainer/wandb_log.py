"""Sends the metrics to Weights & Biases. Only rank 0 does, while the others wait, so nothing here waits for long."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from hyper_parallel.errors import UsageError, as_usage_error
from hyper_parallel.models.huggingface.source import hf_library
from hyper_parallel.trainer.config import Config
from hyper_parallel.versions import blaming

_MOST_UPLOAD_SECONDS = 60  # at the end. What is left stays on the disk, for `wandb sync`


@contextlib.contextmanager
def log_to_wandb(config: Config, steps_done: int) -> Iterator[Callable[[int, dict[str, float]], None]]:
    """Yields the function that logs a step's numbers. A resumed run goes on in the W&B run that it began."""
    wandb, folder = hf_library("wandb", "train.logging.wandb", "wandb"), config.train.checkpoint.folder.absolute()
    id_file = folder / "wandb" / "run-id"
    with as_usage_error("train.logging.wandb: ", wandb.Error), blaming("wandb"):
        given = wandb.setup().settings
        needs_login = given.mode not in ("offline", "dryrun", "disabled") and wandb.run is None
        if needs_login and not wandb.login(prompt=False, verify=False):  # `init` would ask, and wait for an answer
            raise UsageError(
                "train.logging.wandb needs a login. Run `wandb login`, or set WANDB_API_KEY, or WANDB_MODE=offline."
            )
        earlier = id_file.read_text(encoding="utf-8").strip() if steps_done and id_file.exists() else None
        run = wandb.init(
            project=config.train.logging.wandb_project or given.project or "hyper_parallel",
            name=given.run_name or folder.name,
            id=earlier or None,
            resume="allow",
            reinit="create_new",
            dir=folder,
            config=config.model_dump(mode="json"),
            # Capturing the console would break the progress bar.
            settings=wandb.Settings(console="off", finish_timeout=given.finish_timeout or _MOST_UPLOAD_SECONDS),
        )
    status = 1
    try:
        if not (earlier or run.disabled):
            with as_usage_error("train.logging.wandb: "):
                id_file.write_text(run.id, encoding="utf-8")
        yield lambda step, numbers: run.log(numbers, step=step, commit=True)
        status = 0
    finally:
        run.finish(status)
