"""Devices on MindSpore."""

from __future__ import annotations

import mindspore

from hyper_parallel.platform.mindspore import private


class MindSporeDevice:
    def available(self) -> list[str]:
        return ["npu", "cpu"] if mindspore.get_context("device_target") == "Ascend" else ["cpu"]

    def select(self, device_type: str, local_rank: int) -> None:
        if device_type not in self.available():
            raise RuntimeError(f"MindSpore finds no '{device_type}' device here. Use 'cpu'.")

    def synchronize(self, device_type: str) -> None:
        private.synchronize()
