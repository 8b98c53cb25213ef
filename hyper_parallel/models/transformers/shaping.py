"""Finds what a model does to its logits after the head, so that a fused loss can do the same."""

from __future__ import annotations

import contextlib
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hyper_parallel.errors import UsageError
from hyper_parallel.models.transformers.twin import LENGTH, ROWS, Flow, Twin, hooked
from hyper_parallel.platform.common.transfers import check_later
from hyper_parallel.tensor_parallel.head_terms import Shaping
from hyper_parallel.transport.arrays import Array

SAMPLE = 4.0  # the one logit a token that the model gets back from a fused head
_SMALL, _LARGE = 2.0**-14, 2.0**30


def shaping_of(twin: Twin) -> Shaping | None:
    """None unless it is a scale and a soft cap, neither of them learned."""
    head, flow, calls = twin.model.get_output_embeddings(), Flow(twin), list[Tensor]()
    ramp = torch.tensor([_SMALL, _LARGE, *torch.linspace(-7, 7, ROWS * LENGTH - 2).sinh()]).view(ROWS, LENGTH, 1)

    def replaced(logits: Tensor) -> object:
        calls.append(logits)
        return flow.cut(ramp, "head", "")

    with contextlib.suppress(Exception), flow.recording(), hooked({}, {head: replaced}):
        logits = twin.run().output.logits
        if len(calls) == 1 and logits.shape == ramp.shape and flow.sources(logits) == {("head", "")}:
            small, large = logits.flatten()[:2].tolist()
            scale = small / _SMALL
            found = Shaping(scale) if np.isclose(large / _LARGE, scale) else Shaping(scale, abs(large))
            found = found._replace(scale=1.0) if np.isclose(scale, 1, 3e-7, 0) else found
            return found if torch.allclose(logits, found(ramp), 1e-5, 1e-9) else None  # type: ignore[arg-type]
    return None


def check_shaping_later(logits: Tensor, shaping: Shaping) -> None:
    """The twin cannot know a scale that is loaded, or set later."""
    if logits.numel():
        check_later(partial(_check, shaping), [logits.detach().flatten()[:1].float()])


def _check(shaping: Shaping, found: Array) -> None:
    scale, cap = shaping
    expected = SAMPLE * scale if cap is None else cap * np.tanh(SAMPLE * scale / cap)
    if not np.allclose(found, expected, 2e-2, 0):
        raise UsageError(
            f"The model now turns a logit of {SAMPLE:g} into {found[0]:.4g}, and not into {expected:.4g} as when it "
            "was split, so the fused loss would be wrong. Set its scale and soft cap first, or turn fused_loss off."
        )
