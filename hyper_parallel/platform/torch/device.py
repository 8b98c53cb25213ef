"""Devices on torch."""

from __future__ import annotations

import torch


class TorchDevice:
    def available(self) -> list[str]:
        found = [kind for kind in ("cuda", "npu") if hasattr(torch, kind) and getattr(torch, kind).is_available()]
        return [*found, "cpu"]

    def select(self, device_type: str, local_rank: int) -> None:
        if device_type == "cpu":
            return
        if device_type not in self.available():
            raise RuntimeError(f"torch finds no '{device_type}' device here. Use 'cpu'.")
        getattr(torch, device_type).set_device(local_rank)

    def synchronize(self, device_type: str) -> None:
        getattr(torch, device_type).synchronize()
