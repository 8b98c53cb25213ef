"""Finds out whether a model keeps packed documents apart, by trying it.

It is tried in float32 and on random weights of a healthy size. Rounding would pass for a fault, and fresh weights hide
one: their layers may add next to nothing until they are trained.
"""

from __future__ import annotations

import contextlib
import math
import zlib
from collections.abc import Callable, Sequence

import numpy as np

from hyper_parallel.data.loader import Batches, MicroBatch
from hyper_parallel.dtensor.layout import Layout, layout_of
from hyper_parallel.errors import CommunicationError
from hyper_parallel.fsdp.param import fsdp_param_of
from hyper_parallel.fsdp.param_group import group_of
from hyper_parallel.models.llama_spec import LlamaSpec
from hyper_parallel.models.spec import ModelSpec
from hyper_parallel.platform import Module, Tensor, memory, modules
from hyper_parallel.platform.common.walk import named_parameters
from hyper_parallel.trainer.config import Config
from hyper_parallel.transport.arrays import FLOAT_DTYPES, Array

_LossOf = Callable[[list[MicroBatch]], float]
_MOST_DRAWS = 1_000_003  # a prime, so that no two rows of a larger weight repeat them alike
_LABELS = 4  # few, since a leak shows most at a document's start


def packing_fault(
    config: Config, spec: ModelSpec, parts: Sequence[Module], batches: Batches, loss_of: _LossOf
) -> str | None:
    """None once the model is set up to keep them apart. All ranks call it; `loss_of` gives the sum over all."""
    if isinstance(spec, LlamaSpec) and spec._is_built_in:
        return None
    with contextlib.ExitStack() as stack:
        weights = [pair for part in parts for pair in named_parameters(modules, part)]
        for unit in dict.fromkeys(group_of(held) for _, weight in weights if (held := fsdp_param_of(weight))):
            stack.enter_context(unit.params.uncast())
        for name, weight in weights:
            if memory.dtype_name(weight) in FLOAT_DTYPES and all(weight.shape):
                stack.callback(memory.write, weight, memory.copy(weight, "cpu"))
                memory.write(weight, memory.from_numpy(_random_like(name, weight), "cpu"))
        return _fault(config, spec, parts, batches, loss_of)


def _random_like(name: str, weight: Tensor) -> Array:
    """Ranks that hold the same part of a weight draw the same values."""
    layout = layout_of(weight) or Layout(tuple(weight.shape))
    draw = np.random.default_rng([zlib.crc32(name.encode()), *(run.start for run in layout.box)])
    size: int = math.prod(weight.shape)
    values = np.resize(draw.standard_normal(min(size, _MOST_DRAWS), np.float32), weight.shape)
    return np.asarray(values * layout.shape[-1] ** -0.5 if len(layout.shape) > 1 else 1 + values / 5, np.float32)


def _fault(config: Config, spec: ModelSpec, parts: Sequence[Module], batches: Batches, loss_of: _LossOf) -> str | None:
    length, is_piped = batches.samples.length, config.train.accelerator.pp > 1
    draw, own = np.random.default_rng(0), min(_LABELS, length // 2)
    # A short document at the very end, after each of two others that have no loss.
    document, *others = (draw.integers(config.model.vocab_size, size=size + 1) for size in (own, *[length - own] * 2))

    def loss(runs: list[Array], is_packed: bool) -> float:
        count, rows = batches.places.shape if is_piped else (1, 1)  # a pipeline's shapes are fixed
        return loss_of([batches.micro_batch([runs] * rows, is_packed)] * count)

    if not spec.keywords(parts[0], batches.micro_batch([[document]], True).extras):
        return "its forward takes neither `mask` nor `position_ids`"
    alone, fault = loss([document], False), "it carries a state from token to token, in a recurrent layer"
    for _ in zip(*map(spec.ways_to_pack, parts)):
        try:
            first, second = (loss([~other, document], True) for other in others)
        except CommunicationError:
            raise
        except Exception as error:
            if is_piped:  # the other stages know nothing of it
                raise
            fault = f"it fails on them with {type(error).__name__}: {str(error).rstrip('.')}"
            continue
        if not math.isclose(first, second, rel_tol=2e-5):
            fault = "a document's loss depends on the one before it"
        elif not math.isclose(first, alone, rel_tol=2e-5):
            fault = "a document's loss depends on its place in the sample"
        else:
            return None
    return fault
