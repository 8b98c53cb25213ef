from typing import Any

from mindspore.common.tensor import Tensor

# Its instances get a class made at run time, which derives from both.
class Parameter(Tensor):
    name: str
    requires_grad: bool
    init_mode: Any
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
