from typing import Any

from mindspore.nn import Cell

class Dropout(Cell):
    def __init__(self, p: Any = ..., inplace: Any = ...) -> None: ...

class Embedding(Cell):
    def __init__(
        self,
        num_embeddings: Any,
        embedding_dim: Any,
        padding_idx: Any = ...,
        max_norm: Any = ...,
        norm_type: Any = ...,
        scale_grad_by_freq: Any = ...,
        sparse: Any = ...,
        _weight: Any = ...,
        _freeze: Any = ...,
        dtype: Any = ...,
    ) -> None: ...

class Linear(Cell):
    def __init__(
        self,
        in_features: Any,
        out_features: Any,
        bias: Any = ...,
        weight_init: Any = ...,
        bias_init: Any = ...,
        dtype: Any = ...,
    ) -> None: ...
