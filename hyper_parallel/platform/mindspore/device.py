"""Devices on MindSpore."""

from __future__ import annotations

import mindspore
from mindspore import mint

from hyper_parallel.platform.mindspore import private


class MindSporeDevice:
    def available(self) -> list[str]:
        # Ascend is the default target wherever it works, and a process has one target for good.
        return ["npu", "cpu"] if mindspore.get_current_device().device_target == "Ascend" else ["cpu"]

    def select(self, device_type: str, local_rank: int) -> None:
        if device_type == "cuda":
            raise RuntimeError("The MindSpore backend has no 'cuda' device. Use 'npu' or 'cpu', or the torch backend.")
        if device_type not in self.available():
            raise RuntimeError(
                f"MindSpore finds no '{device_type}' device here: 'npu' needs Ascend's CANN and an NPU. Use 'cpu'."
            )
        if device_type == "cpu" or mint.distributed.is_initialized():
            return  # whoever started HCCL has chosen
        count = mindspore.device_context.ascend.device_count()
        if local_rank >= count:
            raise RuntimeError(
                f"Local rank {local_rank} has no 'npu' device: this host shows {count}. Start one rank per device, "
                "or check ASCEND_RT_VISIBLE_DEVICES."
            )
        try:
            mindspore.set_device("Ascend", local_rank)
        except RuntimeError as error:
            if mindspore.get_current_device().device_id != local_rank:
                raise RuntimeError(
                    f"MindSpore has already started on another NPU than this rank's ({local_rank}). Call "
                    "hyper_parallel.init_process_group('hccl') before making any tensor or Cell."
                ) from error

    def synchronize(self, device_type: str) -> None:
        private.synchronize()
