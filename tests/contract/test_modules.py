"""Modules and parameters."""

import numpy as np

from hyper_parallel.nn import Layer
from tests.native import native

from .support import assert_equal, covers, leaf, module_of, noise, on_one_rank, require, verifies

VALUES = noise(0, shape=(3, 4))


class Pair(Layer):
    def __init__(self, platform, device):
        super().__init__()
        self.second, self.first = native(platform).linear(4, 3), native(platform).norm(3)
        self.scale = leaf(platform, VALUES, device)
        self.register_buffer("count", platform.memory.zeros((1,), "float32", device))


@covers("modules.base", "modules.forward_name", "modules.children", "modules.parameter_table", "modules.buffer_table")
@on_one_rank
def test_the_tables_are_the_modules_own(platform, device):
    modules, model = platform.modules, Pair(platform, device)
    assert isinstance(model, modules.base) and callable(getattr(model.first, modules.forward_name))
    assert callable(getattr(modules.base, modules.call_name)) and not isinstance(model.scale, modules.base)
    assert list(modules.children(model)) == [("second", model.second), ("first", model.first)]
    assert list(modules.parameter_table(model)) == ["scale"] and list(modules.buffer_table(model)) == ["count"]
    modules.buffer_table(model)["count"] = count = platform.memory.zeros((2,), "float32", device)
    assert model.count is count
    replacement = {"scale": leaf(platform, VALUES + 1, device)}
    assert modules.parameter_table(model, replacement) is replacement is modules.parameter_table(model)
    assert model.scale is replacement["scale"]


@covers("modules.statistics", "modules.transient_buffers")
@on_one_rank
def test_statistics_and_transient_buffers_are_named(platform, device):
    modules, model, norm = platform.modules, Pair(platform, device), native(platform).batch_norm(3)
    model.register_buffer("cache", platform.memory.zeros((1,), "float32", device), persistent=False)
    assert list(modules.transient_buffers(model)) == ["cache"]
    names = [modules.portable_key(norm, name) for name in modules.statistics(norm) if hasattr(norm, name)]
    assert names == ["running_mean", "running_var"]
    assert not modules.statistics(model.first) and not modules.statistics(model)


@covers("modules.new_parameter", "modules.reshaped_parameter", "modules.set_data")
@verifies("leaf.optimizable")
@on_one_rank
def test_native_optimizers_move_our_parameters(platform, device):
    memory, modules, contract = platform.memory, platform.modules, "leaf.optimizable"

    def pointed_elsewhere():
        parameter = leaf(platform, -VALUES, device)
        modules.set_data(parameter, memory.from_numpy(VALUES, device))
        return parameter

    makers = [
        lambda: leaf(platform, VALUES, device),
        lambda: modules.reshaped_parameter(leaf(platform, np.ones(7, "f"), device), memory.from_numpy(VALUES, device)),
        pointed_elsewhere,
    ]
    for make in makers:
        for optimizer in native(platform).optimizers():
            parameter = make()
            require(native(platform).is_leaf_parameter(parameter), contract, f"it is a {type(parameter)}, or a view")
            assert_equal(platform, parameter, VALUES, contract)
            alias, step = memory.alias(parameter), native(platform).trainer([parameter], optimizer)
            _, (grad,) = step(lambda parameter=parameter: platform.ops.sum(parameter * 3))
            assert_equal(platform, grad, np.full_like(VALUES, 3), contract)
            require((memory.to_numpy(parameter) < VALUES - 0.01).all(), contract, "a step did not move it")
            assert_equal(platform, alias, memory.to_numpy(parameter), "layout.write-through")


@covers("modules.set_requires_grad")
@verifies("autograd.keeps-requires-grad")
@on_one_rank
def test_a_frozen_parameter_stays_frozen_until_it_is_thawed(platform, device):
    modules, requires_grad = platform.modules, platform.autograd.requires_grad
    shard = modules.reshaped_parameter(
        leaf(platform, VALUES, device, False), platform.memory.zeros((2,), "float32", device)
    )
    require(not requires_grad(shard), "autograd.keeps-requires-grad", "reshaping thawed it")
    modules.set_requires_grad(shard, True)
    _, (grad,) = platform.autograd.value_and_grad(lambda: platform.ops.sum(shard * 3), [shard])
    assert requires_grad(shard) and platform.memory.to_numpy(grad).tolist() == [3, 3]


@covers("modules.stores_gradients", "modules.grad", "modules.set_grad")
@on_one_rank
def test_gradients_are_stored_only_where_the_framework_does(platform, device):
    modules, parameter = platform.modules, leaf(platform, VALUES, device)
    grad = platform.memory.from_numpy(VALUES, device)
    native(platform).trainer([parameter], native(platform).optimizers()[1])(lambda: platform.ops.sum(parameter * 3))
    assert modules.stores_gradients == (native(platform).stored_gradient(parameter) is not None)
    assert modules.grad(parameter) is native(platform).stored_gradient(parameter)
    modules.set_grad(parameter, grad)
    assert modules.grad(parameter) is (grad if modules.stores_gradients else None)
    modules.set_grad(parameter, None)
    assert modules.grad(parameter) is None


@covers("modules.deferred_parameters", "modules.initial_value")
@verifies("leaf.materialized")
@on_one_rank
def test_a_deferred_parameter_takes_memory_later(platform, device):
    memory, modules = platform.memory, platform.modules
    with modules.deferred_parameters():
        model = Pair(platform, device)
    weight = model.second.weight
    assert (memory.device_of(weight), memory.device_of(model.count)) == ("meta", device)
    gain = next(iter(modules.parameter_table(model.first).values()))
    assert_equal(platform, modules.initial_value(gain), np.ones(3), "leaf.materialized")
    modules.set_data(weight, memory.from_numpy(VALUES, device))
    require(memory.device_of(model.second.weight) == device, "leaf.materialized", "it is still on meta")
    assert_equal(platform, weight * 1, VALUES, "leaf.materialized")
    assert memory.device_of(native(platform).linear(2, 2).weight) != "meta"


@covers("modules.lazy_parameter")
@on_one_rank
def test_a_lazy_parameter_draws_its_values_or_says_that_it_has_not(platform):
    memory, modules, draws = platform.memory, platform.modules, []

    def build():
        parameter, is_drawn = modules.lazy_parameter((3, 4), "float16", lambda: draws.append(None) or VALUES)
        return module_of(platform, None, weight=parameter).weight, is_drawn

    with modules.deferred_parameters():
        assert memory.device_of(build()[0]) == "meta" and not draws
    weight, is_drawn = build()
    assert native(platform).is_leaf_parameter(weight) and (memory.dtype_name(weight), weight.shape) == (
        "float16",
        (3, 4),
    )
    if is_drawn:
        np.testing.assert_array_equal(memory.to_numpy(weight * 1), VALUES.astype(np.float16))
    assert len(draws) == is_drawn


@covers("modules.saveable")
@on_one_rank
def test_the_framework_saves_and_loads_a_saveable_state(platform, tmp_path):
    source, target = (native(platform).linear(4, 3) for _ in range(2))
    originals = {"weight": source.weight, "bias": source.bias}
    state = platform.modules.saveable({key: platform.memory.copy(p) for key, p in originals.items()}, originals)
    native(platform).through_file(state, str(tmp_path / "state.ckpt"), target)
    np.testing.assert_array_equal(*(platform.memory.to_numpy(layer.weight) for layer in (source, target)))


@covers("modules.facts")
@on_one_rank
def test_facts_describe_the_frameworks_layers(platform):
    facts, make = platform.modules.facts, native(platform)
    for layer, kind, shape in ((make.linear(4, 3), "linear", (3, 4)), (make.embedding(5, 2), "embedding", (5, 2))):
        assert facts(layer).kind == kind and type(layer) is facts(layer).origin
        assert tuple(platform.modules.parameter_table(layer)[facts(layer).weight].shape) == shape
    assert (facts(make.dropout(0.25)).kind, facts(make.dropout(0.25)).rate) == ("dropout", 0.25)
    assert facts(make.norm(3)) is None


@covers("modules.has_hooks")
@on_one_rank
def test_hooks_are_seen_until_they_are_removed(platform):
    module = native(platform).dropout(0.5)
    for register in (module.register_forward_hook, module.register_forward_pre_hook, module.register_backward_hook):
        assert not platform.modules.has_hooks(module)
        handle = register(lambda *arguments: None)
        assert platform.modules.has_hooks(module)
        handle.remove()


@covers("modules.set_training")
@on_one_rank
def test_training_mode_reaches_the_dropout_below(platform, device):
    model = module_of(platform, lambda self, x: self.dropout(x), dropout=native(platform).dropout(0.5))
    ones = platform.memory.from_numpy(np.ones((8, 32), np.float32), device)
    for is_training, values in ((False, {1}), (True, {0, 2}), (False, {1})):
        platform.modules.set_training(model, is_training)
        assert set(platform.memory.to_numpy(model(ones)).ravel()) == values


@covers("modules.state_tables", "modules.portable_key")
@on_one_rank
def test_running_statistics_lie_in_live_tables_under_portable_keys(platform):
    modules, memory, norm = platform.modules, platform.memory, native(platform).batch_norm(4)
    modules.set_training(norm, True)
    norm(memory.from_numpy(VALUES, "cpu"))
    places = {modules.portable_key(norm, key): (table, key) for table in modules.state_tables(norm) for key in table}
    table, key = places["running_mean"]
    np.testing.assert_allclose(memory.to_numpy(table[key]), 0.1 * VALUES.mean(0), 1e-4)
    table[key] = replacement = leaf(platform, VALUES[0], "cpu", False)
    assert getattr(norm, key) is replacement
    layer_norm = native(platform).norm(3)
    assert [modules.portable_key(layer_norm, key) for key in modules.parameter_table(layer_norm)] == ["weight", "bias"]
    assert modules.portable_key(module_of(platform, None), "gamma") == "gamma"


@covers("modules.child_table")
@on_one_rank
def test_the_table_of_children_is_live(platform):
    first, second = native(platform).linear(2, 2), native(platform).linear(2, 2)
    parent = module_of(platform, None, first=first)
    table = platform.modules.child_table(parent)
    parent.second = second
    assert table == {"first": first, "second": second}
