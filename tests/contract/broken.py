"""Deliberately broken platforms: at least one for each contract, each with a mistake that a real one could make."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from hyper_parallel.platform import SavingNode
from hyper_parallel.platform.api.training_state import ParameterState
from hyper_parallel.platform.common import collectives
from hyper_parallel.platform.common.device_driver import Driver
from hyper_parallel.platform.common.graph_split import Fork
from hyper_parallel.platform.common.group import SoloGroup

from . import (
    test_autograd,
    test_collectives,
    test_devices,
    test_feature_paths,
    test_groups,
    test_guards,
    test_isolation,
    test_memory,
    test_modules,
    test_ops,
    test_sharding,
    test_tape,
    test_training_state,
)


class Breakage(NamedTuple):
    contract: str
    apply: Callable
    caught_by: Callable
    size: int
    link: str
    where: Callable  # whether it is a mistake on a platform: one that needs no such step may leave it out
    arguments: dict  # of a parametrized test


BREAKAGES = {}


def breaks(contract, caught_by, size=1, link="default", where=lambda platform: True, **arguments):
    def register(apply):
        BREAKAGES[apply.__name__] = Breakage(contract, apply, caught_by, size, link, where, arguments)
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


@breaks("layout.backward-contiguous", test_feature_paths.test_a_replicated_value_that_each_rank_uses_differently, 2)
def reduces_a_dtensors_gradient_as_it_comes(platform):
    collectives.all_reduce = lambda tensor, group, *args, **kwargs: group.all_reduce([tensor], *args, **kwargs)()[0]


@breaks(
    "layout.backward-contiguous",
    test_feature_paths.test_the_gradient_of_a_weight_is_reduced_over_the_ranks,
    2,
    feature="sequence parallel",
)
def sums_a_replicated_weights_gradient_as_it_comes(platform):
    collectives._SumGradients.backward = lambda self, *grads: self._group.all_reduce(grads, self._doing)()


@breaks("layout.forward-contiguous", test_memory.test_contiguous_copies_only_when_it_must)
def never_copies_a_view(platform):
    platform.memory.contiguous = platform.memory.alias


@breaks("layout.forward-contiguous", test_memory.test_contiguous_copies_only_when_it_must)
def calls_every_tensor_contiguous(platform):
    platform.memory.is_contiguous = lambda tensor: True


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
    wrap(packer, "pack")(lambda real, *args, own, room: real(*args, own=False, room=room))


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


@breaks("autograd.keeps-requires-grad", test_modules.test_a_frozen_parameter_stays_frozen_until_it_is_thawed)
def thaws_a_frozen_shard(platform):
    @wrap(platform.modules, "reshaped_parameter")
    def reshaped_parameter(real, parameter, data):
        platform.modules.set_requires_grad(shard := real(parameter, data), True)
        return shard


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


@breaks("autograd.complete", test_autograd.test_a_saving_node_gets_back_what_it_saved_and_is_told_what_is_needed)
def does_not_record_a_kernel(platform):
    @wrap(platform.autograd, "apply")
    def apply(real, node, inputs):
        if not isinstance(node, SavingNode):
            return real(node, inputs)
        outputs, node.saved = node.forward(*map(platform.memory.alias, inputs)), ()
        return outputs


@breaks("autograd.complete", test_tape.test_each_half_runs_its_own_nodes_once)
def drops_the_weight_side_of_a_split_backward(platform):
    @wrap(Fork, "observe")
    def observe(real, fork, *args):
        real(fork, *args)
        fork.incoming = ()


@breaks(
    "autograd.complete", test_tape.test_live_graphs_run_backward_in_any_order_from_the_gradients_given, in_halves=False
)
def starts_backward_from_ones(platform):
    wrap(platform.autograd, "backward")(lambda real, ys, grads, *args: real(ys, [g * 0 + 1 for g in grads], *args))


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


def replaces_parameters(platform):
    parameter = platform.modules.new_parameter(platform.memory.zeros((2,), "float32", "cpu"))
    return (
        platform.modules.reshaped_parameter(parameter, platform.memory.zeros((1,), "float32", "cpu")) is not parameter
    )


@breaks(
    "leaf.guarded", test_guards.test_a_recompute_chosen_before_sharding_trains_the_shards, 2, where=replaces_parameters
)
def leaves_a_list_of_parameters_stale(platform):
    platform.guards.refresh = lambda module: None


@breaks("leaf.guarded", test_guards.test_a_parameter_from_before_sharding_is_the_shard_or_cannot_be_trained)
def lets_a_replaced_parameter_be_trained(platform):
    @wrap(platform.modules, "reshaped_parameter")
    def reshaped_parameter(real, parameter, data):
        return real(platform.modules.new_parameter(platform.memory.copy(parameter)), data)


@breaks("leaf.guarded", test_guards.test_a_shard_that_is_used_as_the_whole_raises, 2)
def watches_no_gradient(platform):
    platform.guards.watch_gradient = lambda parameter, hook: None


@breaks(
    "leaf.guarded",
    test_guards.test_the_norm_of_the_gradients_covers_all_ranks,
    2,
    where=lambda platform: platform.modules.stores_gradients,
)
def leaves_stored_gradients_unmarked(platform):
    platform.guards.mark_gradients = lambda parameters: None


@breaks("leaf.guarded", test_guards.test_an_operation_on_a_shard_is_one_on_the_whole, 2)
def intercepts_no_operation(platform):
    platform.guards.intercept = lambda tensor, is_on: None


@breaks("ops.as-defined", test_ops.test_op_matches_numpy, name="split")
def misreads_the_strided_gradients_of_a_split(platform):
    memory = platform.memory

    def misread(grad):
        return (
            grad if memory.is_contiguous(grad) else memory.copy(platform.ops.transpose(grad, 0, 1)).reshape(grad.shape)
        )

    wrap(platform.ops, "split")(lambda real, *args: list(map(collectives.LinearMap(memory.copy, misread), real(*args))))


@breaks("ops.as-defined", test_ops.test_op_matches_numpy, name="attention")
def lets_a_causal_query_see_later_keys(platform):
    wrap(platform.ops, "attention")(
        lambda real, q, k, v, mask=None, causal=False, scale=None: real(q, k, v, mask, False, scale)
    )


@breaks("ops.as-defined", test_ops.test_adamw_follows_its_formula_in_place)
def takes_no_adamw_step(platform):
    platform.ops.adamw = lambda *args: None


@breaks("state.round-trip", test_training_state.test_a_restored_optimizer_takes_the_same_next_step)
def zeroes_the_second_moment(platform):
    def without_it(state):
        return ParameterState(
            {key: t * 0 if key == "exp_avg_sq" else t for key, t in state.tensors.items()}, state.scalars
        )

    @wrap(platform.training_state, "optimizer")
    def optimizer(real, native):
        wrap(access := real(native), "restore")(lambda real, states: real([(p, without_it(s)) for p, s in states]))
        return access


@breaks("state.round-trip", test_devices.test_a_generator_goes_back_to_a_saved_state)
def does_not_restore_its_generator(platform):
    platform.device.set_rng_state = lambda state: None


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
