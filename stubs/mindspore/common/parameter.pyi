from collections.abc import Callable
from typing import Any

from mindspore.common.tensor import Tensor, _Handle
from typing_extensions import Self

# Its instances get a class made at run time, which derives from both.
class Parameter(Tensor):
    name: str
    requires_grad: bool
    init_mode: Any
    def __new__(cls, default_input: Tensor, *args: Any, **kwargs: Any) -> Self: ...
    def __init__(
        self,
        default_input: Tensor,
        name: str | None = ...,
        requires_grad: bool = ...,
        layerwise_parallel: bool = ...,
        parallel_optimizer: bool = ...,
        storage_format: str = ...,
        device: str | None = ...,
    ) -> None: ...
    def set_data(self, data: Tensor, slice_shape: bool = ...) -> Parameter: ...
    def init_data(self, layout: Any = ..., set_sliced: bool = ...) -> Parameter: ...  # type: ignore[override]
    def register_hook(self, hook_fn: Callable[[Tensor], Tensor | None]) -> _Handle: ...
