"""Every private name of MindSpore that this backend uses."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import mindspore
import numpy

from hyper_parallel.platform.common.backend import private_names

if int(numpy.__version__.split(".")[0]) >= 2:
    raise ImportError(f"MindSpore needs numpy 1, but {numpy.__version__} is installed. Run: pip install 'numpy<2'")


find = private_names("MindSpore", mindspore.__version__, "Use MindSpore 2.10.")


Function = find("mindspore.common._grad_function", "_Function")
no_grad = find("mindspore", "_no_grad")
as_strided = find("mindspore.ops.auto_generate", "as_strided")
FlashAttentionScore = find("mindspore.ops.auto_generate", "FlashAttentionScore")
FlashAttentionScoreGrad = find("mindspore.ops.auto_generate", "FlashAttentionScoreGrad")
# `mindspore.runtime.synchronize` only logs an error on the CPU.
synchronize = find("mindspore.graph.api", "_pynative_executor.sync")
# What `get_current_device` reads, in a tenth of the time.
device_target = find("mindspore._c_expression", "DeviceManagerConf.get_instance")().get_device_target
# Ascend's kernels. The first has no public function, and that of the second is deprecated.
adamw = find("mindspore.ops.auto_generate", "adamw_op")
rotary = find("mindspore.ops.auto_generate", "rotary_position_embedding_op")
is_recording = find("mindspore.graph.api", "_pynative_executor.requires_grad")
backward_id = find("mindspore.graph.api", "_pynative_executor.get_current_autodiff_engine_id")
queue_callback = find("mindspore.graph.api", "_pynative_executor.queue_backward_final_callback")
saved_tensor_hook_is_active = find("mindspore.graph.api", "_pynative_executor.is_saved_tensor_hook_active")
version = find("mindspore._c_expression", "TensorPy._version").__get__
requires_grad = find("mindspore._c_expression", "TensorPy._requires_grad").__get__

PARAMETERS, BUFFERS, CHILDREN = "_params", "_buffers", "_cells"
SAVE_STATE, LOAD_STATE = "_save_to_state_dict", "_load_from_state_dict"
RUN_WITH_HOOKS = find("mindspore.nn", "Cell._run_construct").__name__
JIT_MARK, RECOMPUTER = "__wrapped_by_jit__", "_recompute_cell"
NORMS_WITH_STATISTICS = tuple(
    find("mindspore.nn.layer.normalization", name) for name in ("_BatchNorm", "_InstanceNorm")
)
stored_shape = find("mindspore._c_expression", "TensorPy._shape").__get__
ExperimentalOptimizer = find("mindspore.experimental.optim.optimizer", "Optimizer")
SERIALIZATION = "mindspore.train.serialization"
RuntimeConf = find("mindspore._c_expression", "RuntimeConf")
amp_strategy = find("mindspore._c_expression.amp", "get_curr_amp_strategy")
executor = find("mindspore.graph.api", "_pynative_executor")
new_empty_graph = find("mindspore.graph.api", "_pynative_executor.new_empty_graph")
end_empty_graph = find("mindspore.graph.api", "_pynative_executor.end_empty_graph")
AmpDecorator = find("mindspore.train.amp", "AmpDecorator")
trace_context = find("mindspore.graph.jit_context", "jit_context")  # None unless `jit` is tracing
AMP_REWRITE, REWRITTEN_FOLDER = ("mindspore.train.amp", "_auto_mixed_precision_rewrite"), "rewritten_network"
MixedPrecisionType = find("mindspore._c_expression", "MixedPrecisionType")
is_leaf = find("mindspore._c_expression", "TensorPy._is_leaf").__get__
set_requires_grad = find("mindspore._c_expression", "TensorPy._requires_grad").__set__
run_op = find("mindspore.ops.primitive", "_run_op")
OP_SEEDS = find("mindspore.common.seed", "_KERNEL_SEED")  # each call of an older random op moves its own on
run_backward = find("mindspore._c_expression", "run_backward")
GradientEdge = find("mindspore.graph.api", "_GradientEdge")
node_of = find("mindspore._c_expression", "TensorPy._grad_node").__get__
BUFFER_MARK = "_is_buffer"
INNER_SCHEDULERS = "_schedulers"
_GENERATED = ("mindspore.ops.auto_generate", "mindspore.ops.functional_overload")
# What the guards wrap: a module, and the path of a function in it.
GRADIENTS = "mindspore.ops.composite.base", "_pynative_func_grad_backward"
TOTAL_NORM = "mindspore.ops.function.clip_func", "_cal_total_norm"
CLIP_BY_GLOBAL_NORM = "mindspore.ops.function.clip_func", "_ClipByGlobalNorm.construct"
CLIP_BY_NORM = "mindspore.nn.layer.basic", "ClipByNorm.construct"
ALL_FINITE = "mindspore.amp", "_all_finite"
RECOMPUTE = "mindspore.common.recompute", "_RecomputeCell.construct"
SAVE_DICT = SERIALIZATION, "_convert_dict_to_param_dict"
APPEND_DICT, LOAD_PARAMETER = (SERIALIZATION, "_check_append_dict"), (SERIALIZATION, "_update_param")
SET_DATA = "mindspore.common.parameter", "Parameter.set_data"
OVERFLOW = "mindspore.nn.wrap.loss_scale", "TrainOneStepWithLossScaleCell.get_overflow_status"
SET_THREADS = "mindspore._c_expression", "RuntimeConf.set_op_threads_num"
STACK = "mindspore.ops.operations.array_ops", "Stack.__call__"
CROSS_ENTROPIES = [(f"mindspore.{space}", "cross_entropy") for space in ("ops", "mint.nn", "mint.nn.functional")]
CROSS_ENTROPY_LOSS = "mindspore.nn.loss.loss", "CrossEntropyLoss.construct"
TRACE_BEGIN, TRACE_END = (("mindspore.graph.jit_trace", f"_jit_trace_{end}") for end in ("begin", "end"))
BYTECODE_BEGIN, BYTECODE_END = (("mindspore.graph._utils.pijit_context", f) for f in ("PreJit", "jit_mode_pi_disable"))
COMPILE, CACHE_KEY = ("mindspore.graph.api", "_JitExecutor.compile"), "_cell_cache_key_extend"
compiled_phases = find("mindspore.graph.api", "ms_compile_cache")
_primitives = find("mindspore.ops", "primitive")


def set_op_runner(runner: Any) -> None:
    """Replace `run_op`, through which the older primitives run."""
    _primitives._run_op = runner


def wrap(place: tuple[str, str], wrapper: Callable[..., object]) -> None:
    """From now on, a call of that function is one of `wrapper(function, ...)`."""
    native, (*path, name) = find(*place), place[1].split(".")

    @functools.wraps(native)  # the compiler reads the source of the original
    def wrapped(*args: object, **kwargs: object) -> object:
        return wrapper(native, *args, **kwargs)

    setattr(functools.reduce(getattr, path, sys.modules[place[0]]), name, wrapped)


def runs_a_primitive(frame: FrameType) -> bool:
    module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
    return name == "run_op_async" or module.startswith(_GENERATED) or (name == "__call__" and ".ops." in module)


def node_id(node: Any) -> int:
    return int(node._unique_id())


def cut_edge(node: Any, slot: int) -> None:
    node._set_next_edge(slot, None)
