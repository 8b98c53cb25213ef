"""Every private name of torch that this backend uses."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from hyper_parallel.platform.common.backend import private_names

find = private_names(
    "torch", torch.__version__, "Use torch 2.9 or later; if this is a later one, update hyper_parallel."
)


current_graph_task_id = find("torch", "_C._current_graph_task_id")
queue_callback = find("torch", "autograd.Variable._execution_engine.queue_callback")
top_saved_tensors_hooks = find("torch", "_C._autograd._top_saved_tensors_default_hooks")
functorch_is_active = find("torch", "_C._are_functorch_transforms_active")
dispatch_mode_count = find("torch", "_C._len_torch_dispatch_stack")
is_tracing = find("torch", "_C._is_tracing")
has_storage = find("torch", "_C._has_storage")
disable_dispatch_modes = find("torch.utils._python_dispatch", "_disable_current_modes")
enable_subclasses = find("torch._C", "_EnableTorchFunction")
set_sequence_nr = find("torch._C", "_FunctionBase._set_sequence_nr")
compiler_callback = find("torch._C", "_dynamo.eval_frame.get_eval_frame_callback")
disable_subclasses = find("torch", "_C.DisableTorchFunctionSubclass")
swap_tensor_impl = find("torch", "_C._swap_tensor_impl")
foreach_norm = find("torch", "_foreach_norm")
foreach_copy_ = find("torch", "_foreach_copy_")
chunk_cat = find("torch", "_chunk_cat")
foreach_mul_ = find("torch", "_foreach_mul_")

PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
version = find("torch", "Tensor._version").__get__
GRADIENT_HOOKS = "_backward_hooks"
SAVE_STATE, LOAD_STATE, CONVERT = "_save_to_state_dict", "_load_from_state_dict", "_apply"
check_and_unscale_ = find("torch", "_amp_foreach_non_finite_check_and_unscale_")
foreach_types = find("torch.utils._foreach_utils", "_foreach_supported_types")
optimizer_foreach_types = find("torch.optim.optimizer", "_foreach_supported_types")
tree_map_only = find("torch.utils._pytree", "tree_map_only")
tree_leaves = find("torch.utils._pytree", "tree_leaves")
DispatchMode: Any = find("torch.utils._python_dispatch", "TorchDispatchMode")
TensorBase = find("torch", "_C.TensorBase")
to_copy = find("torch", "ops.aten._to_copy.default")
NormWithStatistics = find("torch.nn.modules.batchnorm", "_NormBase")
fused_adamw_ = find("torch", "_fused_adamw_")
# Unlike `torch.autograd.backward`, it sums a gradient over the dims that its edge was broadcast along.
run_engine = find("torch.autograd.graph", "_engine_run_backward")
has_op = find("torch", "_C._dispatch_has_kernel")
has_kernel = find("torch", "_C._dispatch_has_kernel_for_dispatch_key")
host_attention = find("torch", "ops.aten._scaled_dot_product_flash_attention_for_cpu")
host_attention_backward = find("torch", "ops.aten._scaled_dot_product_flash_attention_for_cpu_backward")
flash_attention = find("torch", "ops.aten._flash_attention_forward")
flash_attention_backward = find("torch", "ops.aten._flash_attention_backward")
efficient_attention = find("torch", "ops.aten._scaled_dot_product_efficient_attention")
efficient_attention_backward = find("torch", "ops.aten._scaled_dot_product_efficient_attention_backward")
STEP_HOOKS = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
_HOOKED = find("torch.optim", "Optimizer.profile_hook_step")(print).__code__
STATE_DICT_HOOKS = "_optimizer_state_dict_post_hooks"
C10D, STATE_DICT_TOOLS = "torch.distributed.distributed_c10d", "torch.distributed.checkpoint.state_dict"
INNER_SCHEDULERS, LAST_LR = "_schedulers", "_last_lr"


def group_registry(distributed: Any) -> Any:
    """Its `group_count` names the next process group."""
    return distributed.distributed_c10d._world


def wrap_steps(kind: type, wrapper: Callable[..., object]) -> None:
    """Put `wrapper(step, ...)` between the hooks of an optimizer class and its step, once. No hook sees an error."""
    for hooked in [vars(base).get("step") for base in kind.__mro__]:
        while hooked is not None and getattr(hooked, "__code__", None) is not _HOOKED:
            hooked = getattr(hooked, "__wrapped__", None)
        for name, cell in zip(_HOOKED.co_freevars, hooked.__closure__) if hooked else ():
            if name == "func" and not isinstance(cell.cell_contents, partial):
                cell.cell_contents = partial(wrapper, cell.cell_contents)


def is_in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def schema_of(op: Any) -> Any:
    return op._schema


def abort_hccl(group: Any, device: torch.device, reason: str) -> None:
    """As torch_npu's own `reinit_process_group` does it."""
    group._get_backend(device).abort_hccl_comm(reason)


def can_coalesce(group: Any, device: torch.device) -> bool:
    """Every group has the coalesced calls, but they fail unless its backend says this."""
    return hasattr(group, "_get_backend") and bool(getattr(group._get_backend(device), "supports_coalescing", False))


def collective_options(distributed: Any, name: str) -> Any:
    return getattr(distributed.distributed_c10d, f"{name}Options")()


GROUP_SIZE_QUERIES = ("_get_group_size", "_get_group_size_by_name")  # of distributed_c10d


def register_group(group: Any, native: Any, ranks: tuple[int, ...]) -> Callable[[], None]:
    """Tell torch.distributed a group's ranks, and let its name lead to `native`. The result undoes it.

    It stays out of the other tables, whose lengths go into the names of new groups and must agree among the ranks.
    """
    c10d: Any = torch.distributed.distributed_c10d
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    c10d._register_process_group(group.group_name, native)
    group.native = native  # the registry does not keep it alive

    def forget() -> None:
        c10d._world.pg_group_ranks.pop(group, None)
        c10d._unregister_process_group(group.group_name)

    return forget
