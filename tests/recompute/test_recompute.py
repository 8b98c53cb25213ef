"""Recompute against the same model without it."""

import collections
import copy
import dataclasses
import gc
import inspect
import random
import types
import weakref

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.platform.common import replay
from tests.recompute import nets
from tests.recompute.nets import assert_same, framework, linear, module, on_torch, stack, tanh, tensor, train

MODES = pytest.mark.parametrize("mode", ["full", "selective"])


@pytest.mark.ranks(1)
@MODES
@pytest.mark.parametrize("swap", [False, True])
def test_same_gradients_and_each_block_runs_twice(mode, swap):
    (plain, _), (model, runs) = stack(), stack()
    assert hp.apply_activation_checkpointing(model, mode, swap_inputs=swap) is model
    assert list(nets.parameters(model)) == list(nets.parameters(plain))
    assert_same(train(model), train(plain))
    assert runs["block"] == 3 * 3 * 2


@pytest.mark.ranks(1)
def test_off_undoes_it_and_a_second_call_does_not_nest(platform):
    model, runs = stack(1)
    hp.apply_activation_checkpointing(hp.apply_activation_checkpointing(model, "selective"), "full")
    train(model, steps=1)
    assert runs.pop("block") == 2
    with platform.autograd.no_grad():
        model(tensor(0))
    assert runs.pop("block") == 1
    assert list(inspect.signature(getattr(model.layers[0], platform.modules.forward_name)).parameters) == ["x", "scale"]
    hp.apply_activation_checkpointing(model, "off")
    train(model, steps=1)
    assert runs.pop("block") == 1


@pytest.mark.ranks(1)
def test_a_deep_copy_recomputes_with_its_own_weights():
    model, runs = stack()
    twin = copy.deepcopy(hp.apply_activation_checkpointing(model, "selective"))
    assert_same(train(twin), train(model))
    assert runs["block"] == 2 * 3 * 3 * 2


@pytest.mark.ranks(1)
@pytest.mark.parametrize(("mode", "products"), [("off", 1), ("full", 2), ("selective", 1)])
def test_selective_does_not_repeat_the_products(platform, mode, products):
    calls = []

    def counted():
        def forward(self, x):
            calls.append(1)
            return x @ self.weight

        return module(forward, weight=platform.modules.new_parameter(tensor(0, (6, 6))))

    (plain, _), (model, _) = stack(2, counted), stack(2, counted)
    expected = train(plain)
    calls.clear()
    assert_same(train(hp.apply_activation_checkpointing(model, mode)), expected)
    assert len(calls) == 2 * 3 * products


@pytest.mark.ranks(1)
def test_selective_runs_a_layer_again_if_its_output_was_overwritten():
    def overwriting(runs, middle):
        def forward(self, x):
            hidden = self.up(x)
            hidden.copy_(hidden + 1)
            return tanh(hidden * x)

        return module(forward, up=linear())

    (plain, _), (model, _) = stack(make=overwriting), stack(make=overwriting)
    assert_same(train(hp.apply_activation_checkpointing(model, "selective")), train(plain))


def _random_layers():
    native = framework()
    if on_torch():
        return {
            "module": lambda: native.nn.Dropout(0.5),
            "function": lambda: module(lambda self, x: native.nn.functional.dropout(x, 0.5)),
            "channels": lambda: module(lambda self, x: native.nn.functional.dropout2d(x[..., None, None])[..., 0, 0]),
            "noise": lambda: module(lambda self, x: x * native.randn(x.shape)),
        }
    return {
        "module": lambda: native.nn.Dropout(p=0.5),
        "function": lambda: module(lambda self, x: native.ops.dropout(x, 0.5)),
        "channels": lambda: module(lambda self, x: native.ops.dropout2d(x.reshape(5, 6, 1, 1)).reshape(5, 6)),
        "noise": lambda: module(lambda self, x: x * native.ops.standard_normal(x.shape)),
    }


@pytest.mark.ranks(1)
@MODES
@pytest.mark.parametrize("kind", ["module", "function", "channels", "noise"])
def test_random_draws_repeat(platform, mode, kind):
    """The output is linear in the weight, so the gradient shows which draw backward used."""

    def forward(self, x):
        return self.noise(self.inner(x)) * self.weight

    weight = platform.modules.new_parameter(tensor(1))
    model = nets.set_training(module(forward, inner=linear(), noise=_random_layers()[kind](), weight=weight))
    hp.checkpoint_wrapper(model, selective=mode == "selective")
    draws = []
    for _ in range(3):
        outputs = []
        _, (grad,) = platform.autograd.value_and_grad(
            lambda outputs=outputs: outputs.append(model(tensor(0))) or outputs[0].sum(), [weight]
        )
        draws.append(platform.memory.to_numpy(grad))
        np.testing.assert_allclose(draws[-1] * platform.memory.to_numpy(weight), platform.memory.to_numpy(outputs[0]))
    assert not np.allclose(draws[0], draws[1])
    assert kind == "noise" or 0 < (draws[0] == 0).sum() < 30


@pytest.mark.ranks(1, backends=("torch",))
@MODES
def test_a_seeded_run_draws_what_it_would_without_recompute(mode):
    import torch

    def noisy():
        return module(lambda self, x: torch.dropout(x @ self.w, 0.3, True), w=torch.nn.Parameter(torch.eye(6)))

    results = []
    for setting in (mode, "off"):
        model, _ = stack(middle=lambda: torch.nn.Sequential(noisy(), torch.nn.Dropout(0.5)))
        torch.manual_seed(0)
        results.append(train(hp.apply_activation_checkpointing(model, setting)))
    assert_same(*results)


def _state(platform, model):
    walk = hp.platform.common.walk.named_modules(platform.modules, model)
    tables = [(name, table) for name, part in walk for table in platform.modules.state_tables(part)]
    return {f"{name}.{key}": platform.memory.to_numpy(t) for name, table in tables for key, t in table.items()}


@pytest.mark.ranks(1)
@MODES
def test_batch_norm_updates_once(platform, mode):
    (plain, _), (model, _) = (stack(middle=lambda: framework().nn.BatchNorm1d(6)) for _ in range(2))
    before = _state(platform, model)
    hp.apply_activation_checkpointing(nets.set_training(model), mode)
    assert_same(train(model), train(nets.set_training(plain)), 1e-4)
    after = _state(platform, model)
    assert_same([after], [_state(platform, plain)])
    assert all(not np.allclose(after[name], before[name]) for name in after if "mean" in name)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("length", [1, 70_000])
def test_a_replay_sees_the_buffer_that_the_first_forward_saw(platform, length):
    def counting():
        def forward(self, x):
            platform.memory.write(self.count, self.count + 1)
            return x * (self.count[:1] * self.table[:1])

        made = module(forward)
        made.register_buffer("count", platform.memory.zeros((length,), "float32", "cpu"))
        made.register_buffer("table", tensor(0, (length,)))
        return made

    def twice(model, x):
        return (model(x) * model(x)).mean()

    (plain, _), (model, _) = stack(1, counting), stack(1, counting)
    assert_same(train(hp.apply_activation_checkpointing(model), twice), train(plain, twice))
    assert float(model.layers[0].middle.count[0]) == 6


@pytest.mark.ranks(1)
def test_eval_between_forward_and_backward_changes_nothing():
    def loss(model, x):
        value = (nets.set_training(model)(x) ** 2).mean()
        nets.set_training(model, False)
        return value

    (plain, _), (model, _) = (stack(middle=lambda: framework().nn.BatchNorm1d(6)) for _ in range(2))
    assert_same(train(hp.apply_activation_checkpointing(model), loss), train(plain, loss), 1e-4)
    assert not model.layers[0].middle.training


@pytest.mark.ranks(1)
@MODES
@pytest.mark.parametrize("late", [False, True])
def test_automatic_mixed_precision_is_kept(mode, late):
    def run(setting):
        model, runs = stack()
        if on_torch():
            hp.apply_activation_checkpointing(model, setting)

            def loss(model, x):
                with framework().autocast("cpu"):
                    return (model(x).float() ** 2).mean()

            return train(model, loss), runs["block"]
        hp.apply_activation_checkpointing(model, setting)
        if late:
            model.to_float(framework().float16)
        else:
            __import__("mindspore.amp").amp.auto_mixed_precision(model, "auto")
        return train(model), runs["block"]

    (found, runs), (expected, _) = run(mode), run("off")
    assert_same(found, expected)
    assert runs == 18


@dataclasses.dataclass
class Pair:
    first: object
    rest: object


@pytest.mark.ranks(1)
@pytest.mark.parametrize("swap", [False, True])
def test_keywords_nested_values_and_a_loss_kept_on_the_module(swap):
    def build():
        def forward(self, pair, *, extras, log):
            assert pair.first is extras["same"][0]
            log.append(replay.is_replaying())
            hidden = tanh(self.inner(pair.first * extras["gain"]))
            self.aux = (hidden**2).mean()
            return {"out": [types.SimpleNamespace(value=tanh(hidden))], "through": pair.first, "none": None}

        return nets.seeded(module(None, first=linear(), block=module(forward, inner=linear())))

    def loss(model, x):
        x, log = model.first(x), []
        logs.append(log)
        result = model.block(Pair(x, "text"), extras={"same": (x,), "gain": 2.0}, log=log)
        kept[:] = [model.block.aux]
        return (result["out"][0].value * result["through"]).mean() + model.block.aux

    model, logs, kept = build(), [], []
    hp.checkpoint_wrapper(model.block, swap_inputs=swap)
    found = train(model, loss)
    assert model.block.aux is kept[0]
    assert logs == [[False]] * 3
    assert_same(found, train(build(), loss))


@pytest.mark.ranks(1)
@MODES
def test_nested_blocks_and_remembered_values(mode):
    def build():
        source = random.Random(0)

        def jitter():
            def forward(self, x):
                flags.append(replay.is_replaying())
                return tanh(x * replay.remembered(source.random))

            return module(forward)

        return stack(2, jitter)

    flags = []
    model, runs = build()
    hp.checkpoint_wrapper(hp.apply_activation_checkpointing(model, mode), selective=mode == "selective")
    found = train(model)
    assert collections.Counter(flags) == {False: 6, True: 12}
    assert runs["block"] == 18
    assert_same(found, train(build()[0]))


@pytest.mark.ranks(1)
def test_frozen_blocks_and_inputs_without_gradients(platform):
    def build():
        model, _ = stack()
        for name, parameter in nets.parameters(model).items():
            platform.modules.set_requires_grad(parameter, name.startswith("layers.1.up"))
        return model

    for mode in ("full", "selective"):
        assert_same(train(hp.apply_activation_checkpointing(build(), mode, swap_inputs=True)), train(build()))


@pytest.mark.ranks(1, backends=("torch",))
def test_a_retained_graph_and_second_derivatives():
    import torch

    def loss(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return (slope**2).mean()

    assert_same(train(hp.apply_activation_checkpointing(stack()[0]), loss), train(stack()[0], loss), 1e-4)


def _tracked(platform, alive, seed):
    """A tensor whose memory can be seen to go."""
    array = np.random.default_rng(seed).normal(size=(5, 6)).astype("f")
    alive.append(weakref.ref(array))
    return platform.memory.host_tensor(array)


class _Fresh:
    """Copies its input to tracked memory."""

    def __init__(self, platform, alive):
        self.platform, self.alive = platform, alive

    def forward(self, x):
        output = _tracked(self.platform, self.alive, 0)
        self.platform.memory.write(output, x)
        return (output,)

    def backward(self, grad):
        return (grad,)


@pytest.mark.ranks(1)
@MODES
@pytest.mark.parametrize("swap", [False, True])
def test_memory_is_freed_without_the_collector(platform, mode, swap):
    inner, edges, held = [], [], []

    def tracking(runs, middle):
        def forward(self, x, table):
            (hidden,) = platform.autograd.apply(_Fresh(platform, inner), [self.up(x * table)])
            return platform.autograd.apply(_Fresh(platform, edges), [hidden * hidden * 0.1])[0]

        return module(forward, up=linear())

    def count(references):
        platform.device.synchronize("cpu")
        return sum(reference() is not None for reference in references)

    def loss(model, x):
        held.append((model(x, table=table) * 2).mean())  # a graph that outlives its backward
        assert count(inner) == 0
        assert count(edges) == (0 if swap else 3)
        return held[-1]

    table = tensor(9)
    model = hp.apply_activation_checkpointing(stack(4, make=tracking)[0], mode, swap_inputs=swap)
    gc.disable()
    try:
        train(model, loss, steps=20)
        assert count(inner) == count(edges) == 0
    finally:
        gc.enable()
    np.testing.assert_array_equal(platform.memory.to_numpy(table), platform.memory.to_numpy(tensor(9)))


@pytest.mark.ranks(1)
def test_swapped_inputs_are_prefetched_one_block_ahead_and_shared_ones_copied_once(platform):
    events, offload = [], platform.device.offload

    def watch(value):
        offloaded, number = offload(value), sum(kind == "offload" for kind, _ in events)
        events.append(("offload", number))
        return types.SimpleNamespace(
            prefetch=lambda: events.append(("prefetch", number)) or offloaded.prefetch(),
            reload=lambda: events.append(("reload", number)) or offloaded.reload(),
        )

    def tables(model, x):
        return model(x, scale=tensor(7)).mean()

    def shared(model, x):
        return model(x, scale=tanh(model.first(x))).mean()

    platform.device.offload = watch
    try:
        train(hp.apply_activation_checkpointing(stack()[0], swap_inputs=True), tables, steps=1)
        assert events[3:] == [("reload", 2), ("prefetch", 1), ("reload", 1), ("prefetch", 0), ("reload", 0)]
        events.clear()
        found = train(hp.apply_activation_checkpointing(stack()[0], swap_inputs=True), shared, steps=1)
        assert sum(kind == "offload" for kind, _ in events) == 4
    finally:
        del platform.device.offload
    assert_same(found, train(stack()[0], shared, steps=1))


@pytest.mark.ranks(1)
@pytest.mark.parametrize("fault", ["input", "activation", "weight", "ops"])
def test_what_cannot_be_replayed_is_refused_and_the_next_step_works(platform, fault):
    def faulty(runs, middle):
        def forward(self, x):
            hidden = self.up(x)
            output = hidden * hidden
            if active == "activation":
                hidden.copy_(hidden + 1)
            return tanh(output) if active == "ops" and replay.is_replaying() else output

        return module(forward, up=linear())

    def loss(model, x):
        x = model.first(x)
        output = model.layers[0](x)
        with platform.autograd.no_grad():
            if active in ("input", "weight"):
                target = x if active == "input" else model.layers[0].up.weight
                target.copy_(target * 1)
        return output.mean()

    model, active = hp.apply_activation_checkpointing(stack(1, make=faulty)[0]), fault
    with pytest.raises(RuntimeError, match="must run the same ops" if fault == "ops" else "an inplace operation"):
        train(model, loss)
    active = None
    assert not replay.is_replaying()
    assert_same(train(model, loss), train(stack(1, make=faulty)[0], loss))


@pytest.mark.ranks(1)
def test_bad_arguments():
    model, _ = stack()
    with pytest.raises(ValueError, match="'full', 'selective' or 'off'"):
        hp.apply_activation_checkpointing(model, "ful")
    with pytest.raises(ValueError, match="needs 'full' or 'selective'"):
        hp.apply_activation_checkpointing(model, "off", swap_inputs=True)
    with pytest.raises(TypeError, match="True or False"):
        hp.checkpoint_wrapper(model, swap_inputs="no")
    with pytest.raises(TypeError, match="never called"):
        hp.checkpoint_wrapper(model.layers)
    with pytest.raises(TypeError, match="not function"):
        hp.checkpoint_wrapper(tanh)
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="contain themselves"):
        train(hp.checkpoint_wrapper(model), lambda model, x: model(x, scale=loop))
