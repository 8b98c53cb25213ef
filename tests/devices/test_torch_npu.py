"""Our calls into torch_npu fit the signatures in its wheel, as `npu_wheel.py` has recorded them."""

import contextlib
import inspect
import json
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from tests.devices.npu_wheel import RECORD
from tests.harness import stand_in

WHEEL = json.loads(RECORD.read_text())


def signature(parameters):
    kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    return inspect.Signature(
        [inspect.Parameter(p.rstrip("="), kind, default=None if "=" in p else empty) for p in parameters.split()]
    )


def strict_npu(torch, called):
    """A `torch.npu` that has only the recorded calls, and refuses arguments that theirs would."""

    def checked(name, result=None):
        def call(*args, **kwargs):
            signature(WHEEL["torch.npu"][name]).bind(*args, **kwargs)
            called.add(name)
            return object.__new__(args[0]) if name.endswith("__new__") else result

        return call

    def kind(name):
        paths = [path for path in WHEEL["torch.npu"] if path.startswith(f"{name}.")]
        return type(name, (), {path.partition(".")[2]: checked(path) for path in paths})

    results = {"is_available": True, "is_initialized": True, "device_count": 2, "current_device": 0}
    results.update(get_rng_state=torch.zeros(8, dtype=torch.uint8), stream=contextlib.nullcontext())
    results.update(get_device_properties=SimpleNamespace(total_memory=1 << 36))
    functions = {name: checked(name, results.get(name)) for name in WHEEL["torch.npu"] if "." not in name}
    return SimpleNamespace(Event=kind("Event"), Stream=kind("Stream"), **functions)


@pytest.mark.ranks(1, backends=("torch",), fresh=True)
def test_device_calls_fit(platform):
    import torch

    from hyper_parallel.platform.torch.comm import TorchDriver

    called = set()
    torch.utils.rename_privateuse1_backend("npu")
    torch.npu = npu = strict_npu(torch, called)
    platform.device.select("npu", 1)
    platform.device.synchronize("npu")
    assert platform.device.total_memory("npu") == 1 << 36
    platform.device.set_rng_state(platform.device.rng_state())

    side, event = platform.device.side_stream("npu", "tried"), npu.Event()
    side.device = torch.device("npu")
    platform.device.current_stream("npu")
    with platform.device.use_stream(side):
        side.record_event(), side.wait_event(event), event.query(), event.synchronize()

    get_backend, abort = WHEEL["abort"]
    driver, backend = TorchDriver(torch.distributed, "npu"), mock.Mock(spec=[abort])
    driver._communicators.append(SimpleNamespace(**{get_backend: lambda device: backend}))
    driver.drain()
    getattr(backend, abort).assert_called_once()
    assert called == set(WHEEL["torch.npu"])


@pytest.mark.ranks(1, backends=("torch",), fresh=True)
def test_kernel_calls_fit_and_mean_what_the_portable_code_does(platform):
    """torch's own dispatcher checks each call against the real schema. The bodies follow the kernels' manuals."""
    import torch

    from hyper_parallel.platform.torch import ops as torch_ops

    def rms_norm(x, gamma, epsilon=1e-6):
        rstd = (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
        return x * rstd * gamma, rstd

    def rotary_mul(x, r1, r2, rotary_mode="half", rotate=None):
        assert rotary_mode == "half"
        first, second = x.chunk(2, -1)
        return r1 * x + r2 * torch.cat((-second, first), -1)

    def swiglu(x, dim=-1):
        first, second = x.chunk(2, dim)
        return first * first.sigmoid() * second

    library, called = torch.library.Library("npu", "DEF"), []
    for schema, body in zip(WHEEL["kernels"], (rms_norm, rotary_mul, swiglu)):
        library.impl(library.define(schema), lambda *args, body=body: called.append(body) or body(*args), "CPU")

    ops, (x, y, z) = torch_ops.TorchOps(), torch.randn(3, 2, 3, 5, 4, generator=torch.Generator().manual_seed(0))

    def results():
        return [ops.rms_norm(x, y[0, 0, 0], 0.5), ops.rotary(x, y[:1, :1], z[:1, :1]), ops.swiglu(x, y)]

    portable = results()
    with mock.patch.object(torch_ops, "_on_npu", lambda tensor: True):
        np.testing.assert_allclose(torch.stack(results()), torch.stack(portable), 1e-5, 1e-6)
    assert called == [rms_norm, rotary_mul, swiglu]


def test_the_collectives_that_it_replaces_take_our_arguments():
    used = [name for name in WHEEL["torch.distributed"] if hasattr(stand_in.TorchStandIn, name)]
    assert used == ["batch_isend_irecv"]
    ours = list(inspect.signature(stand_in.TorchStandIn.batch_isend_irecv).parameters)[1:]
    assert ours == list(signature(WHEEL["torch.distributed"]["batch_isend_irecv"]).parameters)
