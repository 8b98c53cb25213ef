"""TRL replaces a model's forward by one that calls the backbone, and then multiplies by `lm_head.weight` itself.

That passes by all that we put around the forward. So the unit is entered again here, and under tp, where a rank has
only a part of the head, the scores come from the model's own logits.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from hyper_parallel.errors import UsageError
from hyper_parallel.fsdp.module import FSDPModule, state_of, units_in
from hyper_parallel.integrations import private
from hyper_parallel.integrations.sharded import DataRanks, axes_around, refuse_stages
from hyper_parallel.models.transformers.head import HEAD

_IGNORED = -100
_TOKENS_AT_ONCE = 512


def add_fused_lm_head(call: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(call).bind(*args, **kwargs)
    given.apply_defaults()
    refuse_stages(model := given.arguments["model"], "TRL")
    call(*args, **kwargs)
    axes = axes_around(model)
    if axes.tp if axes else DataRanks.of(model).twins > 1:
        _wrap(model, functools.partial(_from_logits, given.arguments["temperature"], given.arguments["outputs"]))
    elif all(unit.options.device == "cpu" for unit in units_in(model)):
        _wrap(model, _on_cpu)
    if HEAD in vars(model):
        _wrap(model, _not_in_parts)
    if isinstance(model, FSDPModule):  # PEFT calls `forward`, and not the module
        _wrap(model, state_of(model))


def _wrap(model: Any, wrapper: Callable[..., Any]) -> None:
    """It stays a method with its signature, which accelerate and `generate` look at."""
    inner = model.forward

    @functools.wraps(inner.__func__)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(self, inner, *args, **kwargs)

    model.forward = types.MethodType(forward, model)


def _on_cpu(model: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with private.replaced(private.require("trl.trainer.utils"), private.HEAD_ON_CPU):
        return call(*args, **kwargs)


def _not_in_parts(model: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Given labels, a split model prepares to take its loss from a rank's part of the logits."""
    if kwargs.get("fused_lm_head"):
        vars(model)[HEAD].in_parts = False
    return call(*args, **kwargs)


def _from_logits(
    temperature: float, wanted: Collection[str], model: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not kwargs.pop("fused_lm_head", False):
        return call(*args, **kwargs)
    for name in ("support_ids", "score_ids"):
        if kwargs.pop(name, None) is not None:
            raise UsageError(f"TRL's {name} cannot be used under tp. Leave that axis out of the mesh.")
    labels, targets, count, coefficient = (
        kwargs.pop(name, None) for name in ("labels", "shift_labels", "num_items_in_batch", "router_aux_loss_coef")
    )
    output = call(*args, **{**kwargs, "use_cache": False})
    logits, targets = (output.logits[:, :-1], labels[:, 1:]) if targets is None else (output.logits, targets)
    targets = targets.to(logits.device)
    mask, scores = targets != _IGNORED, _token_scores(logits, targets, temperature, {"log_probs", *wanted})
    loss = -scores["log_probs"].sum() / (mask.sum().clamp(min=1) if count is None else count)
    if (aux_loss := getattr(output, "aux_loss", None)) is not None:
        own = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0)
        loss = loss + (own if coefficient is None else coefficient) * aux_loss
    return private.require("trl.trainer.utils").FusedCausalLMOutput(
        loss=loss, label_mask=mask, aux_loss=aux_loss, **scores
    )


def _token_scores(logits: Any, targets: Any, temperature: float, wanted: set[str]) -> dict[str, Any]:
    """A few tokens at a time, and again in backward, so that nothing else of the logits' size is kept."""
    step = max(1, _TOKENS_AT_ONCE // len(targets))
    runs = [
        checkpoint(_scores, *run, temperature, wanted, use_reentrant=False, preserve_rng_state=False)
        for run in zip(logits.split(step, 1), targets.split(step, 1))
    ]
    return {name: torch.cat([run[name] for run in runs], 1).masked_fill(targets == _IGNORED, 0) for name in runs[0]}


def _scores(logits: Any, targets: Any, temperature: float, wanted: set[str]) -> dict[str, Any]:
    scaled = logits.float() / temperature
    log_probs = scaled.log_softmax(-1)
    ways: dict[str, Callable[[], Any]] = {
        "log_probs": lambda: log_probs.gather(-1, targets.clamp(min=0)[..., None])[..., 0],
        "entropy": lambda: -(log_probs.exp() * log_probs).sum(-1),
        "log_sum_sq_probs": lambda: (2 * log_probs.detach()).logsumexp(-1),
        "mean_logits": lambda: scaled.detach().mean(-1),
        "is_top1": lambda: scaled.argmax(-1) == targets,
    }
    return {name: way() for name, way in ways.items() if name in wanted}
