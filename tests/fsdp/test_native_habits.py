"""What users' own modules do with their parameters, beyond reading `self.weight` in forward."""

import copy
import types

import numpy as np
import pytest

import hyper_parallel as hp
from tests.fsdp.twins import *


@pytest.mark.ranks(1, 3, links=LINKS)
@pytest.mark.parametrize(("kind", "units"), [("LSTM", ["rnn"]), ("GRU", [])])
def test_recurrent_layers(kind, units):
    def build():
        rnn = getattr(framework().nn, kind)(4, 5)
        return net(lambda self, x: self.rnn(x.reshape(3, 1, 4))[0], rnn=rnn)

    Twins(build, units).train()


@pytest.mark.ranks(1, 2, backends=("mindspore",), links=LINKS)
@pytest.mark.parametrize("recomputed", [False, True])
def test_parameters_kept_in_containers(recomputed):
    def forward(self, x):
        (first,), (_, second) = self.scales[:1], self.scales
        return squash(x * first + second) @ self.kept["weights"][0] + next(iter(self.biases.values()))

    def build():
        scales, up = [framework().Parameter(tensor(np.ones(4)), name=name) for name in "ab"], linear()
        inner = net(forward, scales=framework().ParameterTuple(scales), up=up)
        vars(inner).update(kept={"weights": [up.weight]}, biases={"up": up.bias})
        return net(lambda self, x: self.inner(x), inner=hp.checkpoint_wrapper(inner) if recomputed else inner)

    twins = Twins(build, ["inner.up"]).train()
    assert twins.sharded.inner.kept["weights"][0] is twins.sharded.inner.up.weight


@pytest.mark.ranks(1, 2)
def test_a_part_of_a_unit_cannot_be_called_alone():
    twins = Twins()
    with no_grad(), pytest.raises(RuntimeError, match=r"called outside every sharded forward, where 'head\.\w+'"):
        twins.sharded.head(batch(0))
    with no_grad(), hp.gathered(twins.sharded):
        close(twins.sharded.head(batch(0)), twins.plain.head(batch(0)))
    twins.train()


@pytest.mark.ranks(2)
def test_a_slice_of_a_sharded_sequence():
    def build():
        return getattr(framework().nn, "Sequential" if is_torch() else "SequentialCell")(linear(), linear(), linear())

    twins = Twins(build, ["0", "1", "2"])
    twins.train(lambda model, x, rank: energy(model[:2](x)))


@pytest.mark.ranks(2)
def test_a_forward_set_on_the_object(platform):
    def build():
        layer, name = linear(), platform.modules.forward_name
        inner = getattr(type(layer), name)
        setattr(layer, name, types.MethodType(lambda self, x: inner(self, x) * 2, layer))
        return layer

    twins = Twins(build, ()).train()
    twins.train(lambda model, x, rank: energy(getattr(model, platform.modules.forward_name)(x)))


@pytest.mark.ranks(1, links=LINKS)
def test_running_state_in_a_frozen_parameter_is_refused():
    def forward(self, x):
        self.seen.data.add_(1) if is_torch() else framework().ops.assign_add(self.seen, tensor(np.ones(4)))
        return self.up(x)

    def build():
        model = net(forward, up=linear(), seen=parameter(4))
        hp.get_platform().modules.set_requires_grad(model.seen, False)
        return model

    with pytest.raises(RuntimeError, match=r"'seen' .* was changed in place"):
        hp.fully_shard(build())(batch(0))
    model = build()
    hp.fully_shard(model, ignored_params=[model.seen])(batch(0))
    close(model.seen, np.full(4, 2.0))


@pytest.mark.ranks(2, fresh=True)
def test_shapes_that_differ_between_ranks_are_named():
    with pytest.raises(hp.RankDivergenceError, match=r"of shape \(6, 4\)"):
        hp.fully_shard(linear(*((4, 6) if hp.get_rank() else (6, 4)), bias=False))
        hp.barrier()


@pytest.mark.ranks(1, backends=("torch",))
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_is_refused():
    with pytest.raises(ValueError, match="'a' is compiled by jit"):
        hp.fully_shard(net(lambda self, x: self.a(x), a=framework().jit.script(linear())))


@pytest.mark.ranks(3, backends=("torch",))
def test_a_gradient_that_was_put_back_is_clipped_as_a_whole():
    twins, norms = Twins(), []
    twins.expected(lambda model, rank: energy(model(batch(rank))))
    gradients(twins.sharded, lambda model: energy(model(batch(hp.get_rank()))))
    for model in (twins.sharded, twins.plain):
        for p in model.parameters():
            p.grad = framework().nan_to_num(3 * p.grad / 2).clamp(-1, 1)
        norms.append(framework().nn.utils.clip_grad_norm_(model.parameters(), 0.01))
    close(*norms)


@pytest.mark.ranks(2, backends=("torch",))
def test_another_ranks_optimizer_state_is_refused():
    model = Twins().sharded
    optimizer = framework().optim.AdamW(model.parameters())
    gradients(model, lambda model: energy(model(batch(0))))
    optimizer.step()
    state = copy.deepcopy(optimizer.state_dict())
    optimizer.load_state_dict(state)
    optimizer.step()
    own = framework().tensor([int(state["param_groups"][0]["hyper_parallel_parts"], 16)])
    (total,) = hp.init_device_mesh("cpu", (2,)).get_group().all_reduce([own.clone()], "trading marks")()
    state["param_groups"][0]["hyper_parallel_parts"] = f"{int(total - own):08x}"
    optimizer.load_state_dict(state)
    with pytest.raises(RuntimeError, match="state of another rank's shards"):
        optimizer.step()
