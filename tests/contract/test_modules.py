"""Modules, parameters and devices."""

import importlib

import numpy as np
import pytest

from hyper_parallel.nn import Layer
from hyper_parallel.platform.api import DEVICE_TYPES
from hyper_parallel.transport.world import World
from tests.native import native

from .support import assert_equal, leaf, noise, on_one_rank, require, verifies

VALUES = noise(0, shape=(3, 4))


class Pair(Layer):
    def __init__(self, platform, device):
        super().__init__()
        self.second, self.first = native(platform).linear(4, 3), native(platform).norm(3)
        self.scale = leaf(platform, VALUES, device)
        self.register_buffer("count", platform.memory.zeros((1,), "float32", device))


@on_one_rank
def test_the_tables_are_the_modules_own(platform, device):
    modules, model = platform.modules, Pair(platform, device)
    assert isinstance(model, modules.base) and callable(getattr(model.first, modules.forward_name))
    assert callable(getattr(modules.base, modules.call_name))
    assert list(modules.children(model)) == [("second", model.second), ("first", model.first)]
    assert list(modules.parameter_table(model)) == ["scale"] and list(modules.buffer_table(model)) == ["count"]
    modules.buffer_table(model)["count"] = count = platform.memory.zeros((2,), "float32", device)
    assert model.count is count
    replacement = {"scale": leaf(platform, VALUES + 1, device)}
    assert modules.parameter_table(model, replacement) is replacement is modules.parameter_table(model)
    assert model.scale is replacement["scale"]


@on_one_rank
def test_statistics_and_transient_buffers_are_named(platform, device):
    modules, model, norm = platform.modules, Pair(platform, device), native(platform).batch_norm(3)
    model.register_buffer("cache", platform.memory.zeros((1,), "float32", device), persistent=False)
    assert list(modules.transient_buffers(model)) == ["cache"]
    assert sum("mean" in name or "var" in name for name in modules.statistics(norm)) == 2
    assert not modules.statistics(model.first) and not modules.statistics(model)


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
            alias, step = memory.alias(parameter), native(platform).trainer([parameter], optimizer)
            _, (grad,) = step(lambda parameter=parameter: platform.ops.sum(parameter * 3))
            assert_equal(platform, grad, np.full_like(VALUES, 3), contract)
            require((memory.to_numpy(parameter) < VALUES - 0.01).all(), contract, "a step did not move it")
            assert_equal(platform, alias, memory.to_numpy(parameter), "layout.write-through")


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


@on_one_rank
def test_gradients_are_stored_only_where_the_framework_does(platform, device):
    modules, parameter = platform.modules, leaf(platform, VALUES, device)
    grad = platform.memory.from_numpy(VALUES, device)
    modules.set_grad(parameter, grad)
    assert modules.grad(parameter) is (grad if modules.stores_gradients else None)
    modules.set_grad(parameter, None)
    assert modules.grad(parameter) is None


@verifies("leaf.materialized")
@on_one_rank
def test_a_deferred_parameter_takes_memory_later(platform, device):
    memory, modules = platform.memory, platform.modules
    with modules.deferred_parameters():
        model = Pair(platform, device)
    weight = model.second.weight
    assert (memory.device_of(weight), memory.device_of(model.count)) == ("meta", device)
    initial = modules.initial_value(weight)
    assert hasattr(model.second, "reset_parameters") if initial is None else memory.to_numpy(initial).shape == (3, 4)
    modules.set_data(weight, memory.from_numpy(VALUES, device))
    require(memory.device_of(model.second.weight) == device, "leaf.materialized", "it is still on meta")
    assert_equal(platform, weight * 1, VALUES, "leaf.materialized")
    assert memory.device_of(native(platform).linear(2, 2).weight) != "meta"


@on_one_rank
def test_devices_are_listed_and_a_missing_one_is_named(platform, device):
    available = platform.device.available()
    assert available[-1] == "cpu" and device in available and set(available) < set(DEVICE_TYPES)
    platform.device.select(device, 0)
    platform.device.synchronize(device)
    for missing in set(DEVICE_TYPES) - set(available):
        with pytest.raises(RuntimeError, match=f"no '{missing}' device"):
            platform.comm.attach(missing)
    with pytest.raises(ValueError, match="Unknown device type 'gpu'"):
        platform.comm.attach("gpu")


@on_one_rank
def test_a_comm_starts_its_world_once_and_only_when_needed(platform):
    comm, started = importlib.import_module(f"hyper_parallel.platform.{platform.name}").create().comm, []
    comm.open(lambda: started.append(World(0, 1, 0, None, None)) or started[0])
    assert not started
    assert comm.group(None, "cpu") is comm.group([0], "cpu")
    assert len(started) == 1
