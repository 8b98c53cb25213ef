"""Dynamic loss scaling, which keeps small float16 gradients from rounding to zero."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TypeVar, cast

from hyper_parallel.dtensor import DeviceMesh
from hyper_parallel.fsdp.gradients import Gradients, Grads, Parameters
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Tensor

L = TypeVar("L", bound=Tensor)


class LossScaler:
    """Differentiate `scale(loss)`, then step the optimizer only if `unscale_` returns True."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
    ) -> None:
        if not (0 < init_scale < math.inf and growth_factor >= 1 and 0 < backoff_factor <= 1 and growth_interval > 0):
            raise ValueError(
                "LossScaler needs init_scale > 0, growth_factor >= 1, 0 < backoff_factor <= 1, growth_interval > 0."
            )
        self._scale, self._good_steps = float(init_scale), 0
        self._growth, self._backoff, self._interval = growth_factor, backoff_factor, growth_interval

    def get_scale(self) -> float:
        return self._scale

    def scale(self, loss: L) -> L:
        return cast(L, get_platform().ops.cast(loss, "float32") * self._scale)

    def unscale_(self, parameters: Parameters, *, grads: Grads = None, pp_mesh: DeviceMesh | None = None) -> bool:
        """Undo the scale in place, adapt it, and say whether all ranks' gradients are finite. Call it once a step."""
        gradients = Gradients(parameters, grads, "unscale_")
        largest = gradients.norm(math.inf, pp_mesh)
        if not math.isfinite(float(largest)):
            self._scale, self._good_steps = self._scale * self._backoff, 0
            return False
        gradients.scale(largest * 0.0 + 1 / self._scale)
        self._good_steps += 1
        if self._good_steps >= self._interval and self._scale * self._growth < 2.0**127:
            self._scale, self._good_steps = self._scale * self._growth, 0
        return True

    def state_dict(self) -> dict[str, float]:
        return {"scale": self._scale, "good_steps": self._good_steps}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self._scale, self._good_steps = float(state["scale"]), int(state["good_steps"])
