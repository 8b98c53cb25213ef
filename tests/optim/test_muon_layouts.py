"""Muon on shards: its updates, its guards, and how its work and its traffic are divided."""

import numpy as np
import pytest

import hyper_parallel as hp
from benchmarks.modelled import LLAMA
from benchmarks.muon import LAYOUTS, one_step
from hyper_parallel import nn
from hyper_parallel.core.params import STACK, shard_parameter
from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.dtensor.parts import padded_part
from hyper_parallel.errors import CheckpointMismatchError
from hyper_parallel.models import MoE, MoEConfig
from hyper_parallel.optim import muon, owners
from hyper_parallel.platform.common.collectives import chunk_ranges, even_ranges
from hyper_parallel.runtime.process_group import current_world
from hyper_parallel.transport.arrays import DTYPES
from tests.contract.support import leaf, module_of, noise
from tests.optim.muon_reference import SETTINGS, assert_near, change
from tests.simulator.timeline import LINK


def drawn_cuts(draw, mesh, ndim):
    """Any of the axes in any order: each replicates, or cuts any dim evenly, into chunks, or for pairs of ranks."""
    names = draw.permutation(mesh.mesh_dim_names)[: draw.integers(1, mesh.ndim + 1)].tolist()
    ways = [(mesh[name], draw.integers(5), int(draw.integers(ndim) * draw.integers(2))) for name in names]

    def cut(layout):
        for axis, way, dim in ways:
            length, size = layout.local_shape[dim], axis.size()
            pairs = even_ranges(length, (size + 1) // 2)
            runs = [chunk_ranges(length, size), even_ranges(length, size), [pairs[i // 2] for i in range(size)]]
            layout = layout.split(axis, dim, runs[way % 3]) if way < 4 else layout.replicated(axis)
        return layout

    return cut


def check_drawn_layouts(platform, device, shape, count):
    memory, draw, members, cases = platform.memory, np.random.default_rng(shape), {}, []
    mesh = hp.init_device_mesh(device, shape, mesh_dim_names=tuple("abc"[: len(shape)]))
    for index in range(count):
        number, rows, columns = int(draw.choice([1, 1, 2, 3, 4, 6])), *draw.choice([2, 3, 6], 2).tolist()
        start = noise(index, shape=(number, rows, columns) if number > 1 and index % 2 else (number * rows, columns))
        weight = shard_parameter(leaf(platform, start, device), drawn_cuts(draw, mesh, start.ndim), "", source=None)
        members[f"m{index}"] = layer = module_of(platform, lambda self: None, weight=weight)
        vars(layer)[STACK] = {"weight": (number, False)}
        grads = [None if draw.random() < 0.1 else noise(index, step, 1, shape=start.shape) for step in range(3)]
        cases.append((weight, start, grads, (number, rows, columns)))
    model, group = module_of(platform, lambda self: None, **members), {"params": [case[0] for case in cases]}
    optimizer = hp.Muon([{**group, "use_muon": True}], **SETTINGS, model=model, ns_dtype="float32")
    for step in range(3):
        optimizer.step(
            [
                None if grads[step] is None else padded_part(memory.from_numpy(grads[step], device), layout_of(w), w)
                for w, _, grads, _ in cases
            ]
        )
    for weight, start, grads, matrices in cases:
        box = layout_of(weight).box
        expected = (start + change(start, grads, matrices))[box]
        np.testing.assert_allclose(memory.to_numpy(weight), expected, 0, 2e-5, err_msg=str(layout_of(weight)))


@pytest.mark.ranks(4)
def test_any_cuts_give_the_updates_of_one_process(platform, device):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owners, "ROUND_ELEMENTS", 40)  # so that many rounds are under way
        for shape in (4,), (2, 1, 2):
            check_drawn_layouts(platform, device, shape, 40 if platform.name == "torch" else 12)


@pytest.mark.ranks(1, 3, links=("default", "simulated"))
def test_fully_shard_with_padding_other_dims_and_offload(platform, device, size):
    memory, mesh = platform.memory, hp.init_device_mesh(device, (size,))
    for shape, options in (
        ((7, 4), {}),
        ((2, 5), {}),
        ((5, 6), {"shard_placement_fn": lambda _: hp.Shard(1)}),
        ((4, 5), {"offload_policy": hp.CPUOffloadPolicy()}),
    ):
        start, grads = noise(0, shape=shape), [noise(step, 1, shape=shape) for step in range(3)]
        model = module_of(
            platform, lambda self, x: platform.ops.sum(self.weight * x), weight=leaf(platform, start, device)
        )
        optimizer = hp.Muon(hp.fully_shard(model, mesh=mesh, **options), **SETTINGS, ns_dtype="float32")
        scaler = hp.LossScaler(init_scale=1024)
        for grad in grads:

            def loss(model=model, grad=grad, scaler=scaler):
                return scaler.scale(model(memory.from_numpy(grad, device)))

            _, found = platform.autograd.value_and_grad(loss, optimizer.parameters)
            assert scaler.unscale_(optimizer.parameters, grads=found)
            optimizer.step(found)
            optimizer.zero_grad()
        assert_near(memory.to_numpy(hp.full_tensor(model.weight)) - start, change(start, grads))
    model.set_requires_gradient_sync(False)
    _, found = platform.autograd.value_and_grad(loss, optimizer.parameters)
    with pytest.raises(RuntimeError, match="still holds gradients back"):
        optimizer.step(found)


@pytest.mark.ranks(2)
def test_small_steps_add_up_in_16_bits_and_survive_both_kinds_of_saving(platform, device, tmp_path):
    def started(**choices):
        weight = platform.modules.new_parameter(platform.ops.cast(platform.memory.from_numpy(ones, device), "bfloat16"))
        model = hp.fully_shard(module_of(platform, lambda self: None, weight=weight))
        return model, hp.Muon(model, lr=5e-4, weight_decay=0, momentum=0.5, ns_dtype="float32", **choices)

    def stepped(model, optimizer):
        grad = padded_part(platform.memory.from_numpy(-ones, device), layout_of(model.weight), model.weight)
        for _ in range(8):
            optimizer.step([grad])
        return platform.memory.to_numpy(hp.full_tensor(model.weight))

    ones = np.ones((3, 2), np.float32)
    first, others = started(), {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}
    assert (stepped(*first) == 1).all()
    hp.save_checkpoint(tmp_path / "step", *first)
    hp.load_checkpoint(tmp_path / "step", *(loaded := started(**others)))
    model, optimizer = started(**others)
    assert set(hp.get_optimizer_state_dict(model, optimizer)["state"]["weight"]) == {"step", "momentum_buffer"}
    hp.set_optimizer_state_dict(model, optimizer, hp.get_optimizer_state_dict(*first))
    for resumed in loaded, (model, optimizer):
        assert [resumed[1].param_groups[0][key] for key in others] == [True, None]
        stepped(*resumed)
        np.testing.assert_array_equal(stepped(*resumed), (ones + 2**-7).astype(DTYPES["bfloat16"]))
    with pytest.raises(CheckpointMismatchError, match="optimizer is muon in the checkpoint but adam here"):
        hp.load_checkpoint(tmp_path / "step", model, hp.AdamW([model.weight]))


@pytest.mark.ranks(2)
def test_a_stage_that_is_not_the_last_has_no_head(platform):
    def part():
        return module_of(platform, lambda self, x: x, head=nn.Linear(3, 5), hidden=nn.Linear(2, 3))

    early, late, rank = hp.Muon(module := part()), part(), hp.get_rank()
    for each in module, late:
        hp.PipelineStage(each, rank, 2)
    assert [len(group["params"]) for group in hp.Muon(late).param_groups] == ([2], [1, 1])[rank]
    assert hp.Muon(late).param_groups[-1]["params"][0] is late.head.weight
    if rank == 0:
        with pytest.raises(RuntimeError, match="Make the PipelineStage before the optimizer"):
            early.step([None, None])


@pytest.mark.ranks(2, backends=("torch",))
def test_torchs_own_loop_with_a_weight_that_one_rank_or_none_uses(platform, device):
    import torch

    def forward(self, x):
        return (self.always * x).sum() + ((self.sometimes * x).sum() if hp.get_rank() else 0)

    start, grad = noise(0, shape=(4, 3)), noise(1, shape=(4, 3))
    weights = {name: leaf(platform, start, device) for name in ("always", "sometimes", "never")}
    model = hp.fully_shard(module_of(platform, forward, **weights))
    optimizer = hp.Muon(model, **SETTINGS, ns_dtype="float32")
    model(platform.memory.from_numpy(grad, device)).backward()
    with pytest.raises(TypeError, match=r"hyper_parallel\.Muon"):
        torch.optim.Muon(model.parameters()).step()
    grads = [None if (whole := hp.full_grad(p)) is None else whole.cpu().numpy() for p in model.parameters()]
    optimizer.step()
    for weight, whole in zip(model.parameters(), grads):
        assert_near(hp.full_tensor(weight).cpu().numpy() - start, change(start, [whole]))


@pytest.mark.ranks(2, backends=("torch",), fresh=True)
def test_ranks_with_gradients_for_different_weights_are_told(platform):
    model = hp.fully_shard(module_of(platform, lambda self: None, a=nn.Linear(4, 4), b=nn.Linear(4, 4)))
    grads = [platform.memory.zeros((2, 4), "float32", "cpu"), None]
    with pytest.raises(hp.RankDivergenceError, match="weights that have gradients"):
        hp.Muon([model.a.weight, model.b.weight]).step(grads[::-1] if hp.get_rank() else grads)


@pytest.mark.ranks(8, backends=("torch",), links=("simulated-cuda",))
def test_eight_ranks_do_an_eighth_each_and_never_wait():
    sizes = {"hidden_size": 32, "intermediate_size": 112, "num_attention_heads": 8, "num_key_value_heads": 2}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owners, "ROUND_ELEMENTS", 2048)  # in proportion to the matrices
        for layout, most_collectives in zip(LAYOUTS, (10, 30, 7, 18), strict=True):
            report, share, _ = one_step(layout, sizes, 4 if "ep" in layout else 8)
            assert share == pytest.approx(1 / 8, rel=0.01), layout
            assert not report.syncs and not report.faults, report
            assert report.collectives.total() <= most_collectives, report
            assert set(report.wire) <= {"all_to_all:bfloat16"}, report.wire


@pytest.mark.ranks(2, backends=("torch",), links=("hollow-cuda",))
def test_collectives_run_beside_the_products_and_memory_does_not_grow_with_the_layers():
    few, more = (one_step({"dp_shard": 2}, LLAMA, layers) for layers in (2, 4))
    assert more.extra < 1.2 * few.extra < 40 * LLAMA["hidden_size"] * LLAMA["intermediate_size"]
    assert more.report.time - more.report.busy < 0.1 * more.report.wire.total() / LINK  # as modelled


@pytest.mark.ranks(2)
def test_experts_that_a_rank_holds_whole_stay_there_and_are_batched(platform, device):
    config = MoEConfig(hidden_size=8, intermediate_size=6, num_hidden_layers=2, num_attention_heads=2, num_experts=4)
    for axis in "ep", "dp_shard":
        model = hp.parallelize(MoE(config), hp.init_device_mesh(device, (2,), mesh_dim_names=(axis,)))
        experts = [
            getattr(layer.mlp.experts, name) for layer in model.model.layers for name in ("up_proj", "down_proj")
        ]
        optimizer, batches, real = hp.Muon(experts, ns_dtype="float32"), [], muon.orthogonalised
        grads = [platform.memory.zeros((16, 6), "float32", device) for _ in experts]
        before = current_world().bytes_sent.total()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                muon, "orthogonalised", lambda x, *rest, log=batches, f=real: log.append(x.shape) or f(x, *rest)
            )
            optimizer.step(grads)
        assert current_world().bytes_sent.total() == before and batches == [(8, 8, 6)]
