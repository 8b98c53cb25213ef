"""Loads the framework and finds the device."""

from __future__ import annotations

from hyper_parallel.errors import UsageError
from hyper_parallel.platform import get_platform
from hyper_parallel.runtime.process_group import current_world
from hyper_parallel.trainer.config import Config


def choose_hardware(config: Config) -> Config:
    """The config with `backend` and `device` by name, after checking that they can run it."""
    train = config.train
    automatic = "torch" if config.model.name == "hf" else None
    platform = get_platform(automatic if train.backend == "auto" else train.backend)
    if platform is not get_platform():
        raise UsageError(f"This process already uses {get_platform().name}. Train on {platform.name} in another one.")
    available = platform.device.available()
    device = available[0] if train.device == "auto" else train.device
    if device not in available:
        raise UsageError(
            f"{platform.name} finds no {device} device here. Set train.device to {' or '.join(available)}."
        )
    platform.device.select(device, current_world().local_rank)
    if train.mixed_precision.enabled:
        _check_dtype(train.mixed_precision.param_dtype, device)
    return config.with_values({"train.backend": platform.name, "train.device": device})


def _check_dtype(dtype: str, device: str) -> None:
    platform = get_platform()
    square = platform.memory.zeros((2, 2), dtype, device)
    try:
        platform.memory.to_numpy(platform.ops.linear(square, square))
    except (RuntimeError, TypeError):
        raise UsageError(
            f"{platform.name} cannot compute in {dtype} on {device}. Choose another train.mixed_precision.param_dtype, "
            "such as float16."
        ) from None
