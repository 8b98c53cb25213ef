# MindSpore ships no types. These cover what the backend calls, and `make check` compares them with the real package.
import builtins
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, Protocol, type_check_only

from mindspore import device_context as device_context
from mindspore import mint as mint
from mindspore import nn as nn
from mindspore import ops as ops
from mindspore import runtime as runtime
from mindspore.common.dtype import Type as Type
from mindspore.common.parameter import Parameter as Parameter
from mindspore.common.tensor import Tensor as Tensor
from numpy.typing import NDArray

__version__: str
bool: Type
bfloat16: Type
float16: Type
float32: Type
float64: Type
int32: Type
int64: Type

@type_check_only
class _Device(Protocol):
    device_target: str
    device_id: int

class DeviceCtx:
    def __init__(self, name: str, device_id: int | None = ...) -> None: ...
    def __enter__(self) -> object: ...
    def __exit__(self, kind: object, error: object, traceback: TracebackType | None, /) -> None: ...

class saved_tensors_hooks:
    def __init__(self, pack_hook: Callable[[Tensor], Any], unpack_hook: Callable[[Any], Tensor]) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *args: object) -> None: ...

def from_numpy(array: NDArray[Any]) -> Tensor: ...
def get_current_device() -> _Device: ...
def set_device(device_target: str, device_id: int | None = ...) -> None: ...
def get_rng_state() -> Tensor: ...
def set_rng_state(state: Tensor) -> None: ...
def value_and_grad(
    fn: Callable[..., Any],
    grad_position: int | tuple[int, ...] | None = ...,
    weights: Sequence[Tensor] | None = ...,
    has_aux: builtins.bool = ...,
    return_ids: builtins.bool = ...,
    sens_param: builtins.bool = ...,
) -> Callable[..., tuple[Any, Any]]: ...
def set_seed(seed: int) -> None: ...
def manual_seed(seed: int) -> Any: ...
