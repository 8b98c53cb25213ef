"""Making, inspecting and writing tensors."""

import ctypes
import gc

import numpy as np
import pytest

from hyper_parallel.transport.arrays import DTYPES
from tests.native import native

from .support import assert_equal, blaming, covers, leaf, module_of, noise, on_one_rank, require, verifies

VALUES = noise(0, shape=(4, 6))


def views(platform, tensor):
    """Each with the same view of `VALUES`."""
    ops = platform.ops
    yield tensor, VALUES
    yield ops.transpose(tensor, 0, 1), VALUES.T
    yield ops.narrow(tensor, 0, 1, 2), VALUES[1:3]
    yield ops.narrow(tensor, 1, 2, 3), VALUES[:, 2:5]
    yield tensor.reshape((2, 12)), VALUES.reshape(2, 12)


def internal_ops(platform):
    """Each takes a tensor like `VALUES`, and gives one."""
    memory = platform.memory
    yield memory.alias
    yield lambda tensor: memory.alias(tensor, (2, 6))
    yield memory.copy
    yield memory.contiguous
    yield lambda tensor: memory.view_at(tensor, memory.locate(platform.ops.narrow(memory.alias(tensor), 0, 1, 2)))


@covers(
    "memory.is_tensor",
    "memory.dtype_name",
    "memory.device_of",
    "memory.shape_of",
    "memory.zeros",
    "memory.from_numpy",
    "memory.to_numpy",
)
@on_one_rank
def test_every_dtype_and_shape_makes_the_round_trip(platform, device):
    memory = platform.memory
    for name, dtype in DTYPES.items():
        for shape in [(), (0, 3), (2, 3)]:
            array = np.asarray(np.abs(noise(0, shape=shape)) * 9).astype(dtype)
            tensor = memory.from_numpy(array, device)
            assert memory.is_tensor(tensor) and not memory.is_tensor(array)
            assert memory.dtype_name(tensor) == memory.dtype_name(tensor.dtype) == memory.dtype_name(name) == name
            assert (memory.device_of(tensor), tuple(tensor.shape), tensor.ndim) == (device, shape, len(shape))
            assert memory.shape_of(tensor) == shape
            for made, expected in ((tensor, array), (memory.zeros(shape, name, device), np.zeros_like(array))):
                back = memory.to_numpy(made)
                assert (back.dtype, back.shape, back.tobytes()) == (dtype, shape, expected.tobytes())
    assert memory.device_of(memory.zeros((1 << 20, 1 << 20), "float32", "meta")) == "meta"
    with pytest.raises(TypeError, match="'float33' is not a supported dtype"):
        memory.dtype_name("float33")


@covers("memory.copy")
@verifies("layout.no-alias")
@on_one_rank
def test_copies_share_nothing(platform, device):
    memory, array = platform.memory, VALUES.copy()
    tensor = memory.from_numpy(array, device)
    array[:] = 0
    memory.to_numpy(tensor)[:] = 0
    for view, expected in views(platform, tensor):
        for copy in (memory.copy(view), memory.copy(view, device), memory.copy(view, "cpu")):
            assert_equal(platform, copy, expected, "layout.no-alias")
            require(memory.storage_key(copy) != memory.storage_key(tensor), "layout.no-alias", "a copy is a view")
            assert memory.is_contiguous(copy)
            memory.write(copy, memory.zeros(expected.shape, "float32", device))
    assert_equal(platform, tensor, VALUES, "layout.no-alias")


@covers("memory.contiguous", "memory.is_contiguous")
@verifies("layout.forward-contiguous")
@on_one_rank
def test_contiguous_copies_only_when_it_must(platform, device):
    memory, contract = platform.memory, "layout.forward-contiguous"
    tensor = memory.from_numpy(VALUES, device)
    for view, expected in views(platform, tensor):
        require(memory.is_contiguous(view) == expected.flags.c_contiguous, contract, "is_contiguous is wrong")
        made = memory.contiguous(view)
        assert_equal(platform, made, expected, contract)
        require(memory.is_contiguous(made), contract, "it is still strided")
        copied = memory.storage_key(made) != memory.storage_key(tensor)
        require(copied != expected.flags.c_contiguous, contract, "a contiguous tensor was copied")


@covers("memory.write", "memory.scale", "memory.add", "memory.alias")
@verifies("layout.write-through")
@on_one_rank
def test_writes_reach_every_reader(platform, device):
    memory, contract = platform.memory, "layout.write-through"
    parameter, expected = leaf(platform, VALUES, device), VALUES.copy()
    alias, start = memory.alias(parameter), memory.alias(parameter, (2, 6))
    strided = platform.ops.transpose(memory.from_numpy(np.arange(6, dtype=np.float16).reshape(2, 3), "cpu"), 0, 1)
    memory.write(parameter, strided, 5)
    expected.ravel()[5:11] = [0, 3, 1, 4, 2, 5]
    memory.write(platform.ops.narrow(alias, 0, 2, 2), memory.zeros((3,), "int64", device), 1)
    expected[2, 1:4] = 0
    memory.scale([start], memory.from_numpy(np.array(0.5, np.float32), device))
    expected[:2] *= 0.5
    for dtype in np.float16, np.float32:
        term = np.arange(12, dtype=dtype).reshape(6, 2)
        memory.add([start], [platform.ops.transpose(memory.from_numpy(term, device), 0, 1)])
        expected[:2] += term.T
    for reader, values in ((parameter, expected), (alias, expected), (start, expected[:2]), (alias * 2, expected * 2)):
        assert_equal(platform, reader, values, contract)


@covers("memory.pinned", "memory.host_array", "memory.host_tensor")
@verifies("layout.write-through", "layout.stream-safe")
@on_one_rank
def test_host_arrays_and_tensors_share_memory(platform):
    memory = platform.memory
    assert_equal(platform, memory.pinned(memory.from_numpy(VALUES, "cpu")), VALUES, "layout.write-through")
    for dtype in ("float32", "bfloat16"):
        array = np.ones((300, 300), DTYPES[dtype])
        tensor = memory.host_tensor(array)
        array[0, 0] = 2
        memory.host_array(tensor)[1] = 3
        require(array[0, 1] == 3, "layout.write-through", "host_array gave a copy")
        del array
        gc.collect()
        require(memory.to_numpy(tensor)[0, :3].tolist() == [2, 3, 1], "layout.write-through", "host_tensor copied")
    if not ops_stay_on_host(memory):
        return
    ones = memory.from_numpy(np.ones((300, 300), np.float32), "cpu")
    product = ones @ ones @ ones
    require((memory.host_array(product) == 300**2).all(), "layout.stream-safe", "it was read before it was computed")


@covers("memory.host_addresses")
@verifies("layout.stream-safe")
@on_one_rank
def test_only_contiguous_host_tensors_have_addresses(platform, device):
    memory, contract = platform.memory, "layout.stream-safe"
    tensors = [memory.from_numpy(VALUES, "cpu"), memory.from_numpy(-VALUES, "cpu")]
    if ops_stay_on_host(memory):
        tensors += [tensors[0] * 2, platform.ops.narrow(tensors[0], 0, 1, 2)]
    for address, values in zip(memory.host_addresses(tensors) or [], (VALUES, -VALUES, VALUES * 2, VALUES[1:3])):
        require(ctypes.string_at(address, values.nbytes) == values.tobytes(), contract, "other values lie there")
    assert len(memory.host_addresses(tensors)) == len(tensors)
    elsewhere = memory.from_numpy(VALUES, device)
    assert memory.host_addresses([tensors[0], platform.ops.transpose(elsewhere, 0, 1)]) is None
    assert (memory.host_addresses([elsewhere]) is None) == (device != "cpu")


@covers("memory.storage_key", "memory.locate", "memory.view_at")
@verifies("layout.storage-views")
@on_one_rank
def test_a_view_is_rebuilt_over_an_equal_storage(platform, device):
    memory, contract = platform.memory, "layout.storage-views"
    first, second = memory.from_numpy(VALUES, device), memory.from_numpy(-VALUES, device)
    require(memory.storage_key(first) != memory.storage_key(second), contract, "two tensors have one key")
    for view, expected in views(platform, first):
        require(memory.storage_key(view) == memory.storage_key(first), contract, "a view has a key of its own")
        assert_equal(platform, memory.view_at(second, memory.locate(view)), -expected, contract)


@covers("memory.version", "memory.versions")
@on_one_rank
def test_the_version_counts_changes_in_place(platform, device):
    memory = platform.memory
    tensor = memory.from_numpy(VALUES, device) * 1.0
    before = memory.version(tensor)
    memory.copy(tensor * 2)
    assert memory.version(tensor) == before
    native(platform).change_in_place(tensor)
    assert memory.version(tensor) > before
    assert memory.versions([tensor, tensor]) == [memory.version(tensor)] * 2


@verifies("autograd.views-unrecorded")
@on_one_rank
def test_no_gradient_flows_through_an_internal_op(platform, device):
    # Counting saved tensors would not do: not every framework saves one for a view.
    ops, parameter = platform.ops, leaf(platform, VALUES, device)
    for op in internal_ops(platform):
        loss = lambda op=op: ops.sum(parameter * 2) + ops.sum(op(parameter) * 5)  # noqa: E731
        _, (grad,) = platform.autograd.value_and_grad(loss, [parameter])
        assert_equal(platform, grad, np.full_like(VALUES, 2), "autograd.views-unrecorded")


@verifies("autograd.views-unrecorded")
@on_one_rank
def test_a_view_made_on_the_first_pass_only_does_not_upset_recompute(platform, device):
    memory, ops, contract = platform.memory, platform.ops, "autograd.views-unrecorded"
    parameter, x, refreshed = leaf(platform, VALUES, device), memory.from_numpy(VALUES + 1, device), []

    def forward(self, x):
        if not refreshed:
            refreshed.append(memory.alias(parameter, (2, 6)))
        return ops.exp(x * parameter)

    recomputed = native(platform).recomputed(module_of(platform, forward))
    with blaming(contract, native(platform).recompute_mismatch):
        _, (grad,) = platform.autograd.value_and_grad(lambda: ops.sum(recomputed(x)), [parameter])
    assert_equal(platform, grad, (VALUES + 1) * np.exp((VALUES + 1) * VALUES), contract, 1e-4)


@verifies("autograd.keeps-requires-grad")
@on_one_rank
def test_internal_ops_leave_requires_grad_alone(platform, device):
    memory, other = platform.memory, platform.memory.from_numpy(VALUES, device)
    writers = [
        lambda tensor: memory.write(tensor, other),
        lambda tensor: memory.write(other, tensor),
        lambda tensor: memory.scale([tensor], memory.from_numpy(np.array(2, np.float32), device)),
        lambda tensor: platform.modules.set_data(tensor, memory.copy(other)),
    ]
    for op in [*internal_ops(platform), *writers, memory.to_numpy]:
        for wanted in (True, False):
            parameter = leaf(platform, VALUES, device, wanted)
            op(parameter)
            kept = platform.autograd.requires_grad(parameter) == wanted and not platform.autograd.requires_grad(other)
            require(kept, "autograd.keeps-requires-grad", f"{op} changed it from {wanted}")


@covers("memory.address", "memory.strides")
@on_one_rank
def test_an_address_and_strides_lead_to_every_element(platform):
    memory = platform.memory
    if not ops_stay_on_host(memory):
        return
    for view, expected in views(platform, memory.from_numpy(VALUES / 2, "cpu") * 2):
        assert [4 * stride for stride in memory.strides(view)] == list(expected.strides)
        assert memory.address(view) == memory.storage_key(view) + expected.ctypes.data - VALUES.ctypes.data
        first = np.frombuffer((ctypes.c_float * 1).from_address(memory.address(view)), np.float32)
        np.testing.assert_array_equal(np.lib.stride_tricks.as_strided(first, view.shape, expected.strides), expected)


@covers("memory.is_plain")
@on_one_rank
def test_only_ordinary_tensors_are_plain(platform):
    memory, x, answers = platform.memory, platform.memory.from_numpy(VALUES, "cpu"), []
    assert memory.is_plain([x, leaf(platform, VALUES, "cpu")], "float32")
    for kind in (((2,), "float16", "cpu"), ((0, 2), "float32", "cpu"), ((2,), "float32", "meta")):
        assert not memory.is_plain([x, memory.zeros(*kind)], "float32")
    asking = module_of(platform, lambda self, x: answers.append(memory.is_plain([x], "float32")) or x)
    native(platform).in_mixed_precision(asking, "cpu")(x)
    assert answers == [False]


@covers("memory.mark_changed")
@on_one_rank
def test_a_raw_write_is_marked_as_the_frameworks_own_optimizers_mark_theirs(platform, device):
    memory, stepped = platform.memory, leaf(platform, VALUES, device)
    first, second, untouched = (leaf(platform, VALUES, device) for _ in range(3))
    before = memory.versions([stepped, first, second, untouched])
    native(platform).trainer([stepped], native(platform).optimizers()[1])(lambda: platform.ops.sum(stepped * 3))
    memory.mark_changed([first, second])
    is_counted, *changed = np.greater(memory.versions([stepped, first, second, untouched]), before)
    assert changed == [is_counted, is_counted, False]


@covers("memory.arange")
@on_one_rank
def test_a_range_is_made_on_the_device(platform, device):
    memory = platform.memory
    for start, stop in ((0, 5), (-2, 1), (3, 3)):
        made = memory.arange(start, stop, device)
        assert (memory.dtype_name(made), memory.device_of(made)) == ("int64", device)
        assert memory.to_numpy(made).tolist() == list(range(start, stop))


def ops_stay_on_host(memory):
    """A framework may run every op on its accelerator."""
    return memory.device_of(memory.zeros((1,), "float32", "cpu") + 1) == "cpu"
