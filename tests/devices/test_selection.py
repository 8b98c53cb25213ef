"""Each rank takes its own device. The frameworks' device modules are faked: there is no accelerator here."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest


@pytest.mark.ranks(1, backends=("torch",))
@pytest.mark.parametrize("kind", ["cuda", "npu"])
def test_torch_takes_the_device_of_the_local_rank(platform, kind):
    import torch

    devices = mock.Mock(**{"device_count.return_value": 2, "is_initialized.return_value": False})
    with mock.patch.object(torch, kind, devices, create=True):
        assert kind in platform.device.available()
        platform.device.select(kind, 1)
        devices.set_device.assert_called_once_with(1)
        with pytest.raises(RuntimeError, match=f"Local rank 2 has no '{kind}' device: this host shows 2"):
            platform.device.select(kind, 2)
        devices.device_count.return_value = 1
        with mock.patch.dict(os.environ, SLURM_PROCID="3", CUDA_VISIBLE_DEVICES="3", ASCEND_RT_VISIBLE_DEVICES="3"):
            platform.device.select(kind, 3)
        devices.set_device.assert_called_with(0)


@pytest.mark.ranks(1, backends=("mindspore",))
def test_mindspore_takes_the_device_of_the_local_rank(platform):
    import mindspore

    with (
        mock.patch("mindspore.get_current_device", lambda: SimpleNamespace(device_target="Ascend", device_id=0)),
        mock.patch.object(mindspore.device_context.ascend, "device_count", lambda: 2),
        mock.patch("mindspore.set_device", autospec=True) as set_device,
    ):
        platform.device.select("npu", 1)
        set_device.assert_called_once_with("Ascend", 1)
        with pytest.raises(RuntimeError, match="Local rank 2 has no 'npu' device"):
            platform.device.select("npu", 2)
        set_device.side_effect = RuntimeError("The runtime has been initialized")
        platform.device.select("npu", 0)
        with pytest.raises(RuntimeError, match="before making any tensor"):
            platform.device.select("npu", 1)
