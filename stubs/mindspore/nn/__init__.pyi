from collections.abc import Iterable
from typing import Any

from mindspore import Parameter
from typing_extensions import Self

class Cell:
    def __new__(class_, *args: Any, **kwargs: Any) -> Self: ...
    def __init__(self, auto_prefix: bool = ..., flags: Any = ...) -> None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __getattr__(self, name: str) -> Any: ...
    def cells(self) -> Iterable[Cell]: ...

class Dense(Cell):
    def __init__(
        self,
        in_channels: Any,
        out_channels: Any,
        weight_init: Any = ...,
        bias_init: Any = ...,
        has_bias: Any = ...,
        activation: Any = ...,
        dtype: Any = ...,
    ) -> None: ...

class Dropout(Cell):
    def __init__(self, keep_prob: Any = ..., p: Any = ..., dtype: Any = ...) -> None: ...

class Embedding(Cell):
    def __init__(
        self,
        vocab_size: Any,
        embedding_size: Any,
        use_one_hot: Any = ...,
        embedding_table: Any = ...,
        dtype: Any = ...,
        padding_idx: Any = ...,
    ) -> None: ...

class Optimizer(Cell):
    parameters: tuple[Parameter, ...]
    def __init__(self, learning_rate: Any, parameters: Any, weight_decay: Any = ..., loss_scale: Any = ...) -> None: ...
