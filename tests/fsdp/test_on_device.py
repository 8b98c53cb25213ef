"""What fully_shard does only on an accelerator, against one process. The simulated device also looks for races."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.platform.common import device_group
from hyper_parallel.runtime.process_group import current_world
from tests import simulator

from .twins import Twins, batch, block, close, energy, framework, gradients, is_torch, linear, net, squash, stack

on_devices = pytest.mark.ranks(1, 3, links=("simulated",))
on_torch = pytest.mark.ranks(2, backends=("torch",), links=("simulated-cuda",))
POLICIES = {
    "plain": {},
    "summed in 16 bits": {"mp_policy": hp.MixedPrecisionPolicy("float16"), "tolerance": 1e-2},
    "summed in 32 bits": {"mp_policy": hp.MixedPrecisionPolicy("float16", "float32"), "tolerance": 1e-2},
}


def deep():
    blocks = {name: block(hidden) for name, hidden in zip("abcd", (5, 7, 96, 11))}
    return net(
        lambda self, x: self.head(squash(self.d(squash(self.c(self.b(self.a(x))) * 0.2)))), **blocks, head=linear(4, 1)
    )


@on_devices
@pytest.mark.parametrize("policy", POLICIES)
@mock.patch.multiple(device_group, LARGE=200, LARGE_COALESCED=200)
def test_it_trains_as_one_process_with_large_weights_travelling_alone(policy):
    Twins(deep, "abcd", **POLICIES[policy]).train()


@pytest.mark.ranks(1, 2, links=("simulated",))
@pytest.mark.parametrize("pinned", [True, False])
def test_offloaded_shards_get_their_gradients_on_the_host(platform, pinned):
    twins = Twins(deep, "abcd", offload_policy=hp.CPUOffloadPolicy(pinned))

    def loss_of(model, rank):  # a unit that runs twice has two downloads to add
        return energy(model(batch(rank))) + energy(model(batch(rank, 1)))

    _, grads = gradients(twins.sharded, lambda model: loss_of(model, hp.get_rank()))
    twins.check(grads, twins.expected(loss_of))
    if is_torch():
        assert {platform.memory.device_of(t) for t in (*grads.values(), *twins.sharded.parameters())} == {"cpu"}
        twins.sharded.zero_grad()
        report = simulator.measure(lambda: energy(twins.sharded(batch(0))).backward())
        assert not report.faults and (report.syncs.total() <= 3 or not pinned), report


@dataclasses.dataclass
class Extras:
    shift: object
    name: str = "kept"


@on_devices
def test_inputs_on_the_host_are_moved_and_get_their_gradients(platform, device):
    def forward(self, x, *, more):
        assert more["extras"].name == "kept"
        return self.head(self.b(self.a(x + more["extras"].shift)))

    twins, memory = Twins(lambda: stack(forward)), platform.memory
    arrays = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)

    def run(model, place):
        x, shift = (memory.from_numpy(array, place) for array in arrays)
        if not is_torch():  # there, every op moves what it is given
            return [model(x, more={"extras": Extras(shift)})]
        loss = energy(model(x.requires_grad_(), more={"extras": Extras(shift)}))
        loss.backward()
        assert memory.device_of(x.grad) == place
        return loss, x.grad

    for found, expected in zip(run(twins.sharded, "cpu"), run(twins.plain, device)):
        close(found, expected)


@on_torch
def test_inputs_keep_their_layout_and_a_packed_sequence_its_sizes(device):
    torch = framework()

    def forward(self, image, packed):
        assert image.device.type == packed.data.device.type == device and packed.batch_sizes.is_cpu
        assert image.is_contiguous(memory_format=torch.channels_last)
        return self.head(packed.data)

    model = hp.fully_shard(net(forward, head=linear(4, 1)))
    image = torch.ones(1, 2, 3, 4).contiguous(memory_format=torch.channels_last)
    assert model(image, torch.nn.utils.rnn.pack_sequence([torch.ones(2, 4), torch.ones(1, 4)])).shape == (3, 1)


@on_torch
def test_what_lies_on_the_first_ranks_device_moves_to_this_ranks(device):
    torch, first = framework(), f"{device}:0"
    model = hp.fully_shard(torch.nn.Sequential(linear(), torch.nn.BatchNorm1d(4)).to(first))
    with torch.inference_mode():
        output = model.eval()(torch.ones(3, 4, device=first))
    assert {t.device.index for t in (output, *model.parameters(), *model.buffers())} == {hp.get_rank()}


@on_torch
def test_the_last_unit_is_not_gathered_again():
    twins, sent = Twins(), current_world().bytes_sent

    def bytes_of_a_step():
        before = sent.total()
        energy(twins.sharded(batch(0))).backward()
        return sent.total() - before

    usual = bytes_of_a_step()
    twins.sharded.b.set_reshard_after_forward(False)
    assert bytes_of_a_step() == usual
    twins.sharded.a.set_reshard_after_forward(False)
    assert usual - bytes_of_a_step() == sum(p.nbytes for p in twins.sharded.a.parameters())


@on_torch
def test_a_table_of_the_root_is_freed_with_the_forward(device):
    torch = framework()

    def forward(self, ids):
        return self.b(self.a(self.table(ids)))

    model = Twins(lambda: net(forward, table=torch.nn.Embedding(1 << 16, 4), a=block(), b=block())).sharded
    ids = torch.arange(6, device=device)
    simulator.report()
    before = simulator.report().peak
    loss = energy(model(ids))
    simulator.report()
    assert simulator.report().peak - before < 1 << 16
    loss.backward()


@on_torch
@pytest.mark.parametrize("how", ["checkpoint", "reentrant", "ours", "in a hook"])
@pytest.mark.parametrize("reshards_after_backward", [True, False])
def test_backward_may_look_up_the_roots_weights(how, reshards_after_backward):
    """Only one rank recomputes, so no gather may depend on that."""
    from torch.utils.checkpoint import checkpoint

    def forward(self, x):
        x = self.b(self.a(x))
        if how == "in a hook":
            x.register_hook(lambda grad: grad * self.head.weight.detach().sum())
        elif how == "reentrant" or (how == "checkpoint" and hp.get_rank() == 0):
            return checkpoint(self.head, x, use_reentrant=how == "reentrant")
        return self.head(x)

    def build():
        model = stack(forward)
        if how == "ours" and hp.get_rank() == 0:
            hp.checkpoint_wrapper(model.head)
        return model

    twins = Twins(build)
    twins.sharded.set_reshard_after_backward(reshards_after_backward)
    twins.train()


@on_torch
def test_forwards_may_pile_up_fail_or_never_have_a_backward():
    twins = Twins(deep, "abcd", **POLICIES["summed in 32 bits"])

    def loss_of(model, x, rank):
        model(x)
        with contextlib.suppress(RuntimeError):
            model(x[:, :3])
        first = energy(model(x))
        with framework().no_grad():
            model(x)
        return first + energy(model(x * 2))

    twins.train(loss_of)
    assert simulator.measure(lambda: loss_of(twins.sharded, batch(0), 0).backward()).syncs.total() <= 1


@on_torch
@pytest.mark.parametrize("coalescing", [True, False], ids=["coalesced", "one by one"])
def test_no_cast_or_packing_runs_on_the_compute_stream(coalescing):
    model = Twins(deep, "abcd", mp_policy=hp.MixedPrecisionPolicy("bfloat16", "float32")).sharded
    plain, x = deep().to(batch(0).device, framework().bfloat16), batch(0).bfloat16()

    def step(model):
        model(x).sum().backward()
        model.zero_grad()

    with (
        mock.patch.multiple(device_group, LARGE=200, LARGE_COALESCED=200),
        mock.patch.object(simulator.settings, "coalescing", coalescing),
    ):
        ours, alone = simulator.measure(lambda: step(model)), simulator.measure(lambda: step(plain))
    on_main = [{key: n for key, n in r.traffic.items() if key[1] == "main" and n > 16} for r in (ours, alone)]
    assert on_main[0] == on_main[1], on_main
    assert not (ours.syncs or ours.faults or ours.warnings), ours
    assert (ours.collectives.total() == 5 + 3 + 5) == coalescing
