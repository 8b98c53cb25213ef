from typing import Any

from mindspore.experimental.optim import lr_scheduler as lr_scheduler
from mindspore.nn import Cell

class Optimizer(Cell):
    param_groups: list[dict[str, Any]]
    def __init__(self, params: Any, defaults: dict[str, Any]) -> None: ...
