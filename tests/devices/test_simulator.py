"""The simulated device finds what it says it finds, counts exactly, and refuses what hardware refuses."""

import contextlib

import pytest

from tests import simulator
from tests.harness.pool import RankFailure
from tests.harness.rank import simulate
from tests.simulator import timeline

torch = pytest.importorskip("torch")
dist = torch.distributed

FLAVOURS = ("simulated", "simulated-cuda")
on_one_device = pytest.mark.ranks(1, backends=("torch",), links=FLAVOURS)
on_two_devices = pytest.mark.ranks(2, backends=("torch",), links=FLAVOURS)


@on_one_device
def test_it_computes_as_the_cpu_does_and_refuses_host_tensors(device):
    on_host = torch.randn(4, 4, requires_grad=True)
    x = on_host.detach().to(device).requires_grad_()
    for each in (x, on_host):
        (each @ each).tanh().sum().backward()
    assert x.grad.device.type == device and torch.equal(x.grad.cpu(), on_host.grad)
    assert torch.empty(3, device=device).isnan().all()
    with pytest.raises(RuntimeError, match="same device"):
        x + on_host
    whole = torch.ones(8, device=device)
    whole.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage was freed"):
        whole.sum()


@on_one_device
def test_counts_and_the_modelled_time(device):
    x = torch.ones(1024, 1024, device=device)
    before = simulator.report().peak
    report = simulator.measure(lambda: (x @ x).bfloat16())
    assert report.kernels == {"mm": 1, "copy": 1} and not report.syncs
    assert report.copied == x.nbytes * 1.5 and report.peak - before == x.nbytes * 1.5
    assert report.time == pytest.approx(timeline.LAUNCH + 2 * 1024**3 / 50e12 + report.copied / 2.6e12, rel=1e-5)


@on_one_device
def test_each_sync_is_counted_with_its_place(device):
    x = torch.ones(4, device=device)
    for why, step in {
        "item": lambda: x[0].item(),
        "d2h": lambda: x.cpu(),
        "h2d": lambda: torch.ones(4).to(device),
        "nonzero": lambda: x.nonzero(),
        "index": lambda: x[x > 0],
        "device": lambda: torch.accelerator.synchronize(),
    }.items():
        assert simulator.measure(step).syncs == {
            f"{why} {__file__.rpartition('hyper_parallel/')[2]}:{step.__code__.co_firstlineno}": 1
        }
    assert not simulator.measure(lambda: torch.ones(4).pin_memory().to(device, non_blocking=True)).syncs


@on_one_device
def test_races_and_early_frees_are_faults(device):
    api = getattr(torch, device)
    side, main = api.Stream(), api.current_stream()

    def faults(waits, lends):
        x = torch.ones(4, device=device)
        if waits:
            side.wait_stream(main)
        with api.stream(side):
            x.sum()
        if lends:
            x.record_stream(side)
        del x
        return simulator.report().faults

    assert not faults(waits=True, lends=True)
    assert faults(waits=False, lends=True) == {"sum races with fill_": 1}
    assert faults(waits=True, lends=False) == {"freed while sum may still run": 1}


@on_one_device
def test_nothing_has_finished_until_the_host_has_waited(device):
    api, pinned = getattr(torch, device), torch.zeros(4, pin_memory=True)

    def copied_back(value):
        pinned.copy_(torch.full((4,), value, device=device), non_blocking=True)
        return api.current_stream().record_event()

    done = copied_back(1.0)
    assert not done.query() and pinned.isnan().all()
    done.synchronize()
    assert done.query() and (pinned == 1).all()
    done = copied_back(2.0)
    assert [done.query() for _ in range(4)] == [False, False, False, True] and (pinned == 2).all()

    copied_back(3.0)
    assert (pinned.to(device, non_blocking=True) == 3).all()  # the stream orders the two copies
    assert not simulator.report().faults
    pinned.to(device, non_blocking=True)
    pinned += 1
    api.synchronize()
    assert simulator.report().faults == {"page-locked memory changed while h2d may still read it": 1}


@on_one_device
def test_a_python_function_becomes_one_kernel(device):
    from tests.simulator.kernels import kernel

    @kernel("example::cube(Tensor x, Tensor(a!) total) -> Tensor", flops=lambda x, total: 650e12)
    def cube(x, total):
        total += x.sum()
        return x * x * x

    x, total = torch.full((8,), 2, dtype=torch.bfloat16, device=device), torch.zeros(1, device=device)
    report = simulator.measure(lambda: torch.ops.example.cube(x, total))
    assert report.kernels == {"cube": 1} and report.busy == 1 and report.traffic == {("cube", "main"): 40}
    assert total.item() == 32 and torch.ops.example.cube(x, total).tolist() == [8] * 8
    with pytest.raises(RuntimeError, match="same device"):
        torch.ops.example.cube(x, total.cpu())


@on_two_devices
def test_a_collective_races_until_it_is_waited_for(device):
    x = torch.ones(1024, device=device)
    work = dist.all_reduce(x, async_op=True)
    x.sum()
    work.wait()
    report = simulator.report()
    assert report.faults == {"sum races with all_reduce:float32": 1} and report.wire == {"all_reduce:float32": 4096}
    assert (x == 2).all()


@on_two_devices
def test_coalesced_collectives_are_one_call_of_one_dtype(device):
    rank, coalesced = dist.get_rank(), dist.distributed_c10d._coalescing_manager
    pieces = [torch.full((count,), rank + 1.0, device=device) for count in (1, 3)]
    wholes = [torch.empty(count, device=device) for count in (2, 6)]

    def step():
        for call, outputs, inputs in (
            (dist.all_gather_single, wholes, pieces),
            (dist.reduce_scatter_single, pieces, wholes),
        ):
            with coalesced():
                for output, input in zip(outputs, inputs):
                    call(output, input)
        with coalesced():
            for piece in pieces:
                dist.all_reduce(piece)

    report = simulator.measure(step, warm_ups=0)
    assert [whole.tolist() for whole in wholes] == [[1, 2], [1, 1, 1, 2, 2, 2]]
    assert [piece.tolist() for piece in pieces] == [[6], [6, 6, 6]]
    assert report.wire == {f"{call}:float32": 16 for call in ("all_gather", "reduce_scatter", "all_reduce")}
    assert report.collectives.total() == 3

    options = dist.AllreduceCoalescedOptions()
    with pytest.raises(TypeError, match="identical type"):
        dist.group.WORLD.allreduce_coalesced([pieces[0], pieces[1].half()], options)
    simulator.settings.coalescing = False
    with pytest.raises(RuntimeError, match="does not support"):
        dist.group.WORLD.allreduce_coalesced(pieces, options)
    simulator.settings.coalescing = True


@pytest.mark.ranks(1, backends=("torch",), links=("hollow", "hollow-cuda"))
def test_a_hollow_device_has_room_for_anything(device):
    x = torch.empty(2**20, 2**20, dtype=torch.bfloat16, device=device)
    assert simulator.measure(lambda: x @ x).busy == pytest.approx(2 * 2**60 / 650e12, rel=1e-5)


def reduce_on_device_zero(store):
    import hyper_parallel as hp

    assert torch.npu.device_count() == 1
    dist.init_process_group("hccl", f"file://{store}", rank=hp.get_rank(), world_size=2)
    dist.all_reduce(torch.ones(1, device="npu"))


def test_the_library_refuses_two_ranks_on_one_device(pool, tmp_path):
    with contextlib.closing(pool.fresh("torch", 2)) as ranks:
        ranks.run(simulate, "simulated", devices=1)
        with pytest.raises(RankFailure, match="Duplicate GPU"):
            ranks.run(reduce_on_device_zero, tmp_path / "store")
