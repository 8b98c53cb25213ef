"""Clips, checks and unscales the gradients of a model that is split over ranks in any way."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TypeVar, cast

from hyper_parallel.core.grads import Gradients, Grads, Parameters
from hyper_parallel.core.shards.answers import is_probe, warn_of_stages
from hyper_parallel.core.shards.marks import stages_of
from hyper_parallel.core.shards.overflow import overflow_flag
from hyper_parallel.dtensor import DeviceMesh
from hyper_parallel.dtensor.mesh import as_mesh
from hyper_parallel.platform import Tensor, memory, ops

L = TypeVar("L", bound=Tensor)


def clip_grad_norm_(
    parameters: Parameters,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    grads: Grads = None,
    pp_mesh: DeviceMesh | None = None,
) -> Tensor:
    """Scale gradients in place so that their norm over all ranks is at most `max_norm`, and return it as it was.

    All ranks call it. Replicated values count once, and padding never. `grads` holds one gradient per parameter;
    MindSpore needs it. With `pp_mesh`, the norm is over all pipeline stages. `foreach` is ignored.
    """
    if not (float(max_norm) >= 0 and float(norm_type) > 0):
        raise ValueError(f"max_norm must not be negative and norm_type must be positive: {max_norm}, {norm_type}.")
    gradients = Gradients(parameters, grads, "clip_grad_norm_")
    if pp_mesh is None and max_norm != math.inf and stages_of([parameter for parameter, _ in gradients.pairs[:1]]):
        warn_of_stages("Without pp_mesh, clip_grad_norm_")
    norm = gradients.norm(float(norm_type), pp_mesh and as_mesh(pp_mesh))
    if any(is_probe(grad) for _, grad in gradients.pairs[:1] if grad is not None):  # an optimizer on trial has called
        norm = norm * 0 + 1
    if error_if_nonfinite and not math.isfinite(float(norm)):
        raise RuntimeError(f"The norm of the gradients is {float(norm)}, so they cannot be clipped.")
    if max_norm != math.inf:
        gradients.scale(ops.clamp_max((norm + 1e-6) ** -1.0 * float(max_norm), 1.0))
    return norm


def all_finite(parameters: Parameters, *, grads: Grads = None, pp_mesh: DeviceMesh | None = None) -> bool:
    """Whether no gradient on any rank holds an infinity or NaN. All ranks call it, and get the same answer."""
    return math.isfinite(float(_largest(Gradients(parameters, grads, "all_finite"), pp_mesh)))


def _largest(gradients: Gradients, pp_mesh: DeviceMesh | None) -> Tensor:
    """Over all stages of the pipeline that the parameters were last trained in, if no mesh is given."""
    largest = gradients.norm(math.inf, pp_mesh and as_mesh(pp_mesh))
    if pp_mesh is None and (stages := stages_of([parameter for parameter, _ in gradients.pairs])):
        flag = stages.any(overflow_flag(largest), {id(parameter) for parameter, _ in gradients.pairs})
        return ops.where(memory.copy(flag, memory.device_of(largest)) < 1, largest, math.inf)
    return largest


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
        return cast(L, ops.cast(loss, "float32") * self._scale)

    def unscale_(self, parameters: Parameters, *, grads: Grads = None, pp_mesh: DeviceMesh | None = None) -> bool:
        """Undo the scale in place, adapt it, and say whether all ranks' gradients are finite. Call it once a step."""
        gradients = Gradients(parameters, grads, "unscale_")
        largest = _largest(gradients, pp_mesh)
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
