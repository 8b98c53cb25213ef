"""Deliberately broken platforms: at least one for each contract, each with a mistake that a real one could make."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from hyper_parallel.platform.common.device_driver import Driver
from hyper_parallel.platform.common.group import SoloGroup

from . import test_autograd, test_collectives, test_groups, test_isolation, test_memory, test_modules, test_sharding


class Breakage(NamedTuple):
    contract: str
    apply: Callable
    caught_by: Callable
    size: int
    link: str


BREAKAGES = {}


def breaks(contract, caught_by, size=1, link="default"):
    def register(apply):
        BREAKAGES[apply.__name__] = Breakage(contract, apply, caught_by, size, link)
        return apply

    return register


def wrap(owner, name):
    """Replace a method by a function that takes the real one first."""

    def install(replacement):
        real = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: replacement(real, *args, **kwargs))

    return install


def in_backward(platform):
    return platform.autograd.backward_id() is not None


@breaks("layout.backward-contiguous", test_collectives.test_a_strided_gradient_reaches_the_group_contiguous, 2)
def passes_gradients_on_as_they_come(platform):
    wrap(platform.memory, "contiguous")(lambda real, tensor: tensor if in_backward(platform) else real(tensor))


@breaks("layout.forward-contiguous", test_collectives.test_a_strided_input_reaches_the_group_contiguous, 2)
def passes_inputs_on_as_they_come(platform):
    wrap(platform.memory, "contiguous")(lambda real, tensor: real(tensor) if in_backward(platform) else tensor)


@breaks("layout.forward-contiguous", test_collectives.test_a_contiguous_input_is_not_copied)
def copies_every_input(platform):
    platform.memory.contiguous = platform.memory.copy


@breaks("layout.rank-order", test_groups.test_all_gather_joins_pieces_in_order_and_drops_the_excess, 3, "stand-in")
def keeps_ranks_sorted(platform):
    @wrap(platform.comm, "group")
    def group(real, *args):
        made = real(*args)
        made._from_sorted = sorted(made._from_sorted)
        return made


@breaks("layout.no-alias", test_collectives.test_a_result_is_never_the_callers_memory, 2, "stand-in")
def reduces_its_input_in_place(platform):
    packer = platform.comm.group(None, "cpu")._packer
    wrap(packer, "pack_reduced")(lambda real, *args, own: real(*args, own=False))


@breaks("layout.no-alias", test_memory.test_copies_share_nothing)
def copies_by_a_move_that_does_nothing(platform):
    platform.memory.copy = lambda tensor, device=None: platform.memory.contiguous(tensor)


@breaks("layout.write-through", test_memory.test_writes_reach_every_reader)
def writes_a_range_into_a_temporary(platform):
    memory = platform.memory
    wrap(memory, "write")(lambda real, to, source, start=0: real(memory.copy(to) if start else to, source, start))


@breaks("layout.stream-safe", test_groups.test_calls_in_flight_keep_their_buffers_and_end_in_any_order, 2, "stand-in")
def forgets_to_wait(platform):
    platform.comm.group(None, "cpu")
    Driver._waiter = lambda self, works, buffers: lambda: None


@breaks("layout.storage-views", test_memory.test_a_view_is_rebuilt_over_an_equal_storage)
def rebuilds_a_view_from_its_shape_alone(platform):
    platform.memory.locate = lambda view: tuple(view.shape)
    platform.memory.view_at = platform.memory.alias


def recorded_view(platform, tensor, shape):
    return platform.ops.narrow(tensor, 0, 0, shape[0])


@breaks("autograd.views-unrecorded", test_memory.test_no_gradient_flows_through_an_internal_op)
def records_a_view(platform):
    @wrap(platform.memory, "alias")
    def alias(real, tensor, shape=None):
        is_view = shape and tuple(tensor.shape[1:]) == tuple(shape[1:]) and not in_backward(platform)
        return recorded_view(platform, tensor, shape) if is_view else real(tensor, shape)


@breaks("autograd.keeps-requires-grad", test_memory.test_internal_ops_leave_requires_grad_alone)
def freezes_a_parameter_to_write_to_it(platform):
    @wrap(platform.memory, "write")
    def write(real, target, *args):
        platform.modules.set_requires_grad(target, False)
        real(target, *args)


@breaks("autograd.adjoint", test_collectives.test_backward_is_the_adjoint, 2)
def passes_the_gradient_of_a_sum_straight_through(platform):
    @wrap(platform, "differentiable_all_reduce")
    def all_reduce(real, data, *args):
        constant = platform.memory.alias(data)
        return data + (real(constant, *args) - constant)


@breaks("autograd.recompute-invisible", test_sharding.test_native_dropout_draws_the_same_mask_when_recomputed)
def draws_a_new_mask(platform):
    platform.device.set_rng_state = lambda state: None
    platform.device.repeatable_draws = contextlib.nullcontext


@breaks("autograd.recompute-invisible", test_autograd.test_a_native_recompute_counts_as_swapping)
def overlooks_native_recompute(platform):
    platform.autograd.is_swapping = lambda: False


@breaks("autograd.saved-checked", test_autograd.test_a_saved_tensor_that_was_changed_raises)
def keeps_saved_tensors_unchecked(platform):
    def unchecked(saved):
        alias = platform.memory.alias(saved)
        return lambda: alias

    wrap(platform.autograd, "swap_saved")(lambda real, swap: real(lambda saved: swap(saved) or unchecked(saved)))


@breaks("autograd.call-recorded", test_sharding.test_a_module_with_hooks_as_the_function_to_differentiate, 2)
def wraps_only_forward(platform):
    platform.modules.call_name = platform.modules.forward_name


@breaks("leaf.optimizable", test_modules.test_native_optimizers_move_our_parameters)
def makes_the_shard_a_view(platform):
    @wrap(platform.modules, "reshaped_parameter")
    def reshaped_parameter(real, parameter, data):
        return recorded_view(platform, real(parameter, data), data.shape)


@breaks("leaf.stable-identity", test_sharding.test_parameters_stay_the_same_objects_and_ties_stay_tied, 2)
def gives_each_name_a_parameter_of_its_own(platform):
    modules, memory, seen = platform.modules, platform.memory, []

    @wrap(modules, "parameter_table")
    def parameter_table(real, module, replacement=None):
        table = real(module, replacement)
        if not any(module is other for other in seen):
            seen.append(module)
            table.update({name: modules.new_parameter(memory.copy(p)) for name, p in table.items() if p is not None})
        return table


@breaks("leaf.materialized", test_modules.test_a_deferred_parameter_takes_memory_later)
def leaves_a_deferred_parameter_on_meta(platform):
    @wrap(platform.modules, "set_data")
    def set_data(real, parameter, data):
        if platform.memory.device_of(parameter) != "meta":
            real(parameter, data)


@breaks("leaf.size-one", test_sharding.test_a_group_of_one_takes_every_step)
def has_nothing_to_reduce_in_a_group_of_one(platform):
    @wrap(SoloGroup, "reduce_scatter")
    def reduce_scatter(real, *args, **kwargs):
        return [piece * 0 for piece in real(*args, **kwargs)()].copy


@breaks("isolation.imports", test_isolation.test_nothing_is_loaded_that_was_not_asked_for, 2)
def looks_for_an_optional_library(platform):
    test_isolation.SCRIPT = test_isolation.SCRIPT.replace("# the backend is made here", _NOSY_BACKEND)


_NOSY_BACKEND = """
backend = importlib.import_module("hyper_parallel.platform." + sys.argv[1])
def create(real=backend.create):
    try:
        import tokenizers
    except ImportError:
        pass
    return real()
backend.create = create
"""
