"""The stand-in has the real modules' signatures, and is as strict as it says."""

import importlib
import inspect

import numpy as np
import pytest

from tests.harness import stand_in
from tests.harness.stand_in import Refused

REAL = {"torch": "torch.distributed", "mindspore": "mindspore.mint.distributed"}
OWN = ("array", "gives_up")
over_it = pytest.mark.ranks(2, links=("stand-in",))


def names(function):
    return list(inspect.signature(function).parameters)


@over_it
def test_whatever_it_accepts_the_real_module_accepts(platform):
    """So the drivers' calls, which run over it, fit the real signatures too."""
    real, ours = importlib.import_module(REAL[platform.name]), stand_in.current
    calls = [name for name, _ in inspect.getmembers(ours, inspect.ismethod) if name[0] != "_" and name not in OWN]
    assert len(calls) >= 15
    for name in calls:
        theirs = getattr(real, name)
        if name == "TCPStore" and platform.name == "torch":  # a C++ class: its signature is in its docstring
            signature = theirs.__init__.__doc__
            places = [signature.index(f" {parameter}: ") for parameter in names(ours.TCPStore)]
            assert places == sorted(places)
            continue
        accepted, parameters = names(getattr(ours, name)), inspect.signature(theirs).parameters
        assert list(parameters)[: len(accepted)] == accepted, name
        assert all(
            parameters[rest].default is not inspect.Parameter.empty for rest in list(parameters)[len(accepted) :]
        )


@pytest.mark.ranks(1, backends=("torch",))
def test_torch_has_what_the_driver_reaches_for():
    import torch.distributed as dist

    assert isinstance(dist.distributed_c10d._world.group_count, int)
    assert dist.ProcessGroup.bound_device_id.fset and dist.ProcessGroup.abort and dist.ProcessGroup._get_backend


def setting(platform):
    group, dist = platform.comm.group(None, "cpu")._communicator, stand_in.current

    def tensor(*shape, dtype=np.float32):
        return platform.memory.from_numpy(np.ones(shape, dtype), "cpu")

    return tensor, lambda output, piece: dist.all_gather_into_tensor(output, piece, group=group, async_op=True)


@over_it
def test_it_refuses_bad_buffers(platform):
    tensor, gather = setting(platform)
    for output, piece, complaint in [
        (tensor(12), platform.ops.transpose(tensor(2, 3), 0, 1), "must be contiguous"),
        (tensor(5), tensor(2), "unequal buffers"),
        (tensor(4), tensor(2, dtype=np.float16), "unequal or unsupported dtypes"),
        (tensor(4, dtype=np.int16), tensor(2, dtype=np.int16), "unequal or unsupported dtypes"),
        (tensor(0), tensor(0), "empty"),
    ]:
        with pytest.raises(Refused, match=complaint):
            gather(output, piece)


@over_it
def test_it_watches_buffers_in_flight(platform):
    (tensor, gather), memory = setting(platform), platform.memory
    output, piece = tensor(4), tensor(2)
    work = gather(output, piece)
    assert np.isnan(memory.to_numpy(output)).all()
    work.wait()
    assert memory.to_numpy(output).tolist() == [1] * 4
    work = gather(output, piece)
    memory.write(piece, piece * 2)
    with pytest.raises(Refused, match="changed while in flight"):
        work.wait()
    with pytest.raises(Refused, match="freed while in flight"):
        gather(output, tensor(2)).wait()


@pytest.mark.ranks(2, backends=("mindspore",), links=("simulated",))
def test_mindspores_npu_is_apart_from_its_host(platform):
    import mindspore

    from tests.harness import stand_in_device
    from tests.harness.stand_in_device import on_device, syncs

    memory, ones = platform.memory, np.ones((2, 2), np.float32)
    host, there, fresh = memory.from_numpy(ones, "cpu"), memory.from_numpy(ones, "npu"), mindspore.Tensor(ones)
    tensors = host, memory.alias(host, (3,)), memory.pinned(host), fresh, there, host + 1
    assert list(map(on_device, tensors)) == [False] * 4 + [True] * 2
    assert list(map(memory.device_of, tensors)) == ["cpu"] * 3 + ["npu"] * 3
    memory.write(memory.alias(fresh), there * 2)  # which must not move the alias alone
    assert on_device(fresh) and fresh.asnumpy().sum() == 8

    syncs.clear()
    float(there.sum()), there.tolist(), there.copy_(host), there.copy_(host, non_blocking=True), host.asnumpy()
    assert syncs == ["item", "tolist", "a blocking copy"]
    communicator = mindspore.mint.distributed.new_group([0, 1])
    for refused, complaint in [
        (lambda: memory.host_array(there), "cannot reach"),
        (lambda: there.to(mindspore.float16).copy_(host), "one shape and dtype"),
        (lambda: mindspore.mint.distributed.all_reduce(host, group=communicator, async_op=True), "a host tensor"),
        (lambda: platform.comm.group(None, "npu").all_reduce([host], "summing"), "got a tensor on 'cpu'"),
    ]:
        with pytest.raises((Refused, ValueError), match=complaint):
            refused()

    for name, module in (("Stream", "stream"), ("StreamCtx", "stream"), ("Event", "event")):
        real = getattr(importlib.import_module(f"mindspore.runtime.{module}"), name)
        for method, ours in inspect.getmembers(getattr(stand_in_device, name), inspect.isfunction):
            assert names(ours) == names(getattr(real, method)), (name, method)
