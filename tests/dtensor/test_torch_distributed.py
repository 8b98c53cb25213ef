"""torch.distributed takes our groups, and we take its meshes, groups, placements and styles."""

import copy
import os

import pytest

import hyper_parallel as hp
from hyper_parallel.dtensor.mesh import as_mesh
from hyper_parallel.dtensor.placements import as_placement
from tests import simulator

torch = pytest.importorskip("torch")
dist = torch.distributed


def same(tensor, expected):
    assert tensor.cpu().tolist() == expected


def check_collectives(group, device):
    ranks, index, size = list(group.ranks), group.index, group.size

    def of(*values):
        return torch.tensor(values).to(device)

    assert (dist.get_rank(group), dist.get_world_size(group), group.rank(), group.size) == (index, size) * 2
    assert dist.get_process_group_ranks(group) == ranks and dist.get_global_rank(group, 0) == ranks[0]
    terms, op = torch.arange(2.0, size + 2), dist.ReduceOp
    for name, expected in ("SUM", "sum"), ("AVG", "mean"), ("MAX", "max"), ("MIN", "min"), ("PRODUCT", "prod"):
        dist.all_reduce(x := of(index + 2.0)[0], getattr(op, name), group)
        assert float(x) == pytest.approx(float(getattr(terms, expected)()))
    grid = of([1.0, 5.0], [2.0, 6.0])
    dist.all_reduce(grid[:, 0], group=group, async_op=True).wait()  # strided
    same(grid, [[size, 5], [2 * size, 6]])
    dist.broadcast(x := of(index), ranks[-1], group)
    same(x, [size - 1])
    dist.reduce(x := of(1), ranks[-1], group=group)
    same(x, [size if index == size - 1 else 1])
    dist.all_gather(parts := [of(0) for _ in ranks], of(hp.get_rank()), group)
    same(torch.cat(parts), ranks)
    dist.all_gather(parts := [of(*[0] * (i + 1)) for i in range(size)], of(*[index] * (index + 1)), group)
    same(torch.cat(parts), [i for i in range(size) for _ in range(i + 1)])
    dist.all_gather_into_tensor(x := of(*[0] * size), of(hp.get_rank()), group)
    same(x, ranks)
    dist.reduce_scatter_tensor(x := of(0), of(*range(size)), group=group)
    same(x, [index * size])
    dist.reduce_scatter(x := of(0), [of(i) for i in range(size)], group=group)
    same(x, [index * size])
    dist.all_to_all_single(x := of(*[0] * size), of(*range(size)) + 10 * index, group=group)
    same(x, [10 * i + index for i in range(size)])
    dist.all_to_all(parts := [of(0) for _ in ranks], [of(10 * index + i) for i in range(size)], group)
    same(torch.cat(parts), [10 * i + index for i in range(size)])
    dist.barrier(group)

    dist.all_gather_object(objects := [None] * size, "a" * index, group)
    assert objects == ["a" * i for i in range(size)]
    dist.broadcast_object_list(sent := [{"from": index}], ranks[-1], group)
    assert sent == [{"from": size - 1}]
    dist.gather_object("a" * index, found := [None] * size if index == 0 else None, ranks[0], group)
    assert found == (None if index else objects)
    dist.scatter_object_list(own := [None], objects if index == 0 else None, ranks[0], group)
    assert own == ["a" * index]
    if size > 1:
        works = [
            dist.isend(of(index), ranks[index - 1], group),
            dist.irecv(x := of(-1), ranks[index + 1 - size], group),
        ]
        assert all(work.wait() for work in works)
        same(x, [(index + 1) % size])


@pytest.mark.ranks(1, 3, backends=("torch",), links=("default", "gloo", "simulated"))
@pytest.mark.filterwarnings("ignore")
def test_a_group_serves_torch_distributed(device):
    was_initialized = dist.is_initialized()
    group = hp.DeviceMesh(device, list(range(hp.get_world_size()))[::-1]).get_group()
    check_collectives(group, device)
    assert dist.is_initialized() == was_initialized and copy.deepcopy(group) is group
    x = torch.ones(2).to(device)
    with pytest.raises(ValueError, match=r"all_gather over .* needs"):
        dist.all_gather_into_tensor(torch.ones(7).to(device), x, group)
    with pytest.raises(TypeError, match="average of integers"):
        dist.all_reduce(x.long(), dist.ReduceOp.AVG, group)
    with pytest.raises(ValueError, match="not by tag=3"):
        dist.isend(x, 0, group, tag=3)
    if device != "cpu":
        report = simulator.measure(lambda: dist.all_reduce(x, group=group))
        assert not report.syncs and not report.faults, report


@pytest.mark.ranks(2, backends=("torch",))
def test_the_functional_collectives_take_it_too(device):
    from torch.distributed import _functional_collectives as functional
    from torch.distributed.nn import functional as differentiable

    group, rank = hp.init_device_mesh(device, (2,)).get_group(), hp.get_rank()
    x = torch.tensor([1.0, 2.0], device=device) + rank
    same(functional.all_reduce(x, "avg", group) + 0, [1.5, 2.5])
    same(functional.all_gather_tensor(x, 0, group) + 0, [1, 2, 2, 3])
    same(functional.reduce_scatter_tensor(x, "sum", 0, group) + 0, [3 + 2 * rank])
    same(functional.all_to_all_single(x, None, None, group) + 0, [1 + rank, 2 + rank])
    same(functional.broadcast(x, 1, group) + 0, [2, 3])
    sum(differentiable.all_gather(leaf := x.clone().requires_grad_(), group)).sum().backward()
    same(leaf.grad, [2, 2])
    ops = [dist.P2POp(dist.isend, x, 1 - rank, group), dist.P2POp(dist.irecv, y := x * 0, 1 - rank, group)]
    assert all(work.wait() for work in dist.batch_isend_irecv(ops))
    same(y, [2 - rank, 3 - rank])


@pytest.mark.ranks(2, backends=("torch",))
def test_compiled_code_reads_a_group_and_reduces_over_it(device):
    group = hp.init_device_mesh(device, (2,)).get_group()

    def mean(x):
        dist.all_reduce(x := x + group.index, group=group)
        return x / group.size if group.size > 1 else x

    same(torch.compile(mean, backend="eager")(torch.ones(1, device=device)), [1.5])


@pytest.mark.ranks(4, backends=("torch",), joined=False)
def test_a_job_of_torch_brings_its_own_objects(tmp_path):
    from torch.distributed import tensor as theirs
    from torch.distributed.tensor import parallel

    from hyper_parallel import symmetric_memory

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=rank, world_size=4)
    mesh = theirs.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    ours, tp = as_mesh(mesh), mesh["tp"]
    assert as_mesh(tp) is as_mesh(mesh["tp"]) == ours["tp"]
    assert hp.DeviceMesh.from_group(mesh.get_all_groups(), "cpu", mesh.mesh, mesh_dim_names=("dp", "tp")) == ours
    check_collectives(hp.DeviceMesh.from_group(tp.get_group(), "cpu").get_group(), "cpu")
    dist.barrier(dist.new_group([0, 1, 2, 3], use_local_synchronization=True))
    assert dist.get_world_size() == 4 and dist.get_world_size(group=tp.get_group()) == 2
    for adopter, value in (as_mesh, [0, 1]), (as_placement, theirs.placement_types._StridedShard(0, split_factor=2)):
        with pytest.raises(TypeError, match=r"or (from )?torch"):
            adopter(value)

    whole = torch.arange(20.0).reshape(5, 4)
    x = hp.distribute_tensor(whole, mesh, [theirs.Shard(0), theirs.Shard(-1)])
    assert x.placements == (hp.Shard(0), hp.Shard(1))
    sums = hp.local_map(lambda part: part.sum(1), [theirs.Shard(0), theirs.Partial()], device_mesh=mesh)(x)
    assert torch.equal(sums.redistribute(mesh, [theirs.Replicate()] * 2).to_local(), whole.sum(1))
    assert hp.DTensor.from_local(whole, tp, [theirs.Shard(0)]).shape == (10, 4)
    assert torch.equal(hp.gather_sequence(hp.shard_sequence(whole, tp), tp), whole)
    assert hp.PipelineStage(torch.nn.Linear(1, 1), 0, 2, group=mesh["dp"]).group is ours.get_group("dp")
    assert symmetric_memory.zeros(2, mesh=tp).shape == (2,)

    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.Linear(4, 7), torch.nn.Linear(7, 5))
    model, sequence, x = copy.deepcopy(plain), theirs.Shard(1), torch.randn(2, 3, 4)
    plan = {
        "": parallel.PrepareModuleInputOutput(
            input_layouts=theirs.Replicate(),
            desired_input_layouts=sequence,
            output_layouts=sequence,
            desired_output_layouts=theirs.Replicate(),
        ),
        "0": parallel.SequenceParallel(),
        "1": parallel.ColwiseParallel(input_layouts=sequence),
        "2": parallel.RowwiseParallel(output_layouts=sequence),
    }
    with tp:
        hp.parallelize_module(model, parallelize_plan=plan)
    for each in plain, model:
        each(x).square().sum().backward()
    for expected, parameter in zip(plain.parameters(), model.parameters()):
        torch.testing.assert_close(hp.full_grad(parameter), expected.grad)
