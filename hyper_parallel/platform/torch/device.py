"""Devices on torch."""

from __future__ import annotations

import importlib
import importlib.util
import os

import torch

_VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}
_NEEDS = {"cuda": "a CUDA build of torch and a GPU", "npu": "the `npu` extra, Ascend's CANN and an NPU"}


class TorchDevice:
    def available(self) -> list[str]:
        found = [kind for kind in _VISIBLE if hasattr(torch, kind) and getattr(torch, kind).is_available()]
        return [*found, "cpu"]

    def select(self, device_type: str, local_rank: int) -> None:
        if device_type == "cpu":
            return
        if device_type == "npu" and not hasattr(torch, "npu") and importlib.util.find_spec("torch_npu"):
            importlib.import_module("torch_npu")  # torch does so itself unless TORCH_DEVICE_BACKEND_AUTOLOAD=0
        if device_type not in self.available():
            needs = f": that needs {_NEEDS[device_type]}" if device_type in _NEEDS else ""
            raise RuntimeError(f"torch finds no '{device_type}' device here{needs}. Use 'cpu'.")
        devices = getattr(torch, device_type)
        if devices.is_initialized() and torch.distributed.is_initialized():
            return  # whoever started the process group has chosen, as torch's own DeviceMesh assumes
        count = devices.device_count()
        if count == 1 and os.environ.get(_VISIBLE[device_type]) and "SLURM_PROCID" in os.environ:
            local_rank = 0  # Slurm can show each task only its own
        if local_rank >= count:
            raise RuntimeError(
                f"Local rank {local_rank} has no '{device_type}' device: this host shows {count}. Start one rank per "
                f"device, or check {_VISIBLE[device_type]}."
            )
        devices.set_device(local_rank)

    def synchronize(self, device_type: str) -> None:
        getattr(torch, device_type).synchronize()
