from collections.abc import Sequence
from typing import Any

from mindspore import Tensor, Type

class Initializer:
    def __init__(self, **kwargs: Any) -> None: ...

def initializer(
    init: Initializer | Tensor | str | float, shape: Sequence[int] | None = ..., dtype: Type = ...
) -> Tensor: ...
