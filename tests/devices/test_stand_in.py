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
