"""The arithmetic that a step needs, and the most that the devices can do."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hyper_parallel.expert_parallel.layer import Experts
from hyper_parallel.models.config import ModelConfig
from hyper_parallel.models.llama_spec import LlamaSpec
from hyper_parallel.models.spec import ModelSpec
from hyper_parallel.optim.weight_kinds import matrices_of, whole_shape
from hyper_parallel.platform import Group, Module, autograd, get_platform, memory, modules
from hyper_parallel.platform.api.device import SHARING
from hyper_parallel.trainer.config import Config, TrainConfig

# Dense TFLOP/s in 16 bits, and in float32 without TF32. A name must match whole: a MIG slice's is longer.
_PEAKS = {
    r"A[18]00([- ](SXM4|PCIE|\d+GB))*": (312, 19.5),
    r"H100 PCIe": (756, 51),
    r"H[12]00 NVL": (835, 60),
    r"H100 80GB HBM3|H200": (989, 67),
    r"B200": (2250, 75),
    r"L40S": (362, 91.6),
}


@dataclass(frozen=True)
class StepCost:
    """Of forward and backward in the whole model. Recomputation, padding and elementwise work do not count."""

    per_token: int
    attention: Sequence[tuple[int, int | None]]  # for each layer: the cost of a pair, and its window
    peak: float | None  # FLOP/s of all ranks together, if known

    @staticmethod
    def of(config: Config, spec: ModelSpec, parts: Sequence[Module], everyone: Group) -> StepCost:
        """Every rank must call it, while its parts are sharded."""
        train = config.train
        own = sum(_per_token(part, config.model.vocab_size, train.accelerator.pp == 1) for part in parts)
        report = memory.from_numpy(np.array([[own, round(1e12 * _own_peak(train))]], np.int64), everyone.device_type)
        reports = memory.to_numpy(everyone.all_gather([report], [(everyone.size, 2)], "counting operations")()[0])
        counts, peaks = reports.T.tolist()
        return StepCost(
            sum(counts) * train.accelerator.pp // everyone.size,  # all ranks of a stage count the same
            _attention(config.model, spec, parts[0]),
            float(sum(peaks)) if all(peaks) else None,
        )

    def flops(self, fed: int, pairs: int) -> int:
        """For `fed` tokens, among which are `pairs` causal pairs of a query and a key."""
        return self.per_token * fed + sum(cost * _within(window, fed, pairs) for cost, window in self.attention)


def peak_tflops(device_name: str, dtype: str) -> float | None:
    name = device_name.removeprefix("NVIDIA ")
    return next((peaks[dtype == "float32"] for key, peaks in _PEAKS.items() if re.fullmatch(key, name, re.I)), None)


def _own_peak(train: TrainConfig) -> float:
    if train.logging.peak_tflops or os.environ.get(SHARING) == "1":  # a rank then has an unknown share of a device
        return train.logging.peak_tflops or 0
    dtype = train.mixed_precision.param_dtype if train.mixed_precision.enabled else "float32"
    return peak_tflops(get_platform().device.name(train.device), dtype) or 0


def _within(window: int | None, fed: int, pairs: int) -> int:
    """The pairs that a sliding window leaves. It is exact for documents of one length."""
    length = 2 * pairs / max(1, fed) - 1
    if window is None or length <= window:
        return pairs
    return round(fed * window * (1 - (window - 1) / (2 * length)))


def _per_token(part: Module, vocab_size: int, is_whole: bool) -> int:
    """An element of a matrix takes 2 operations in forward, 2 for its input's gradient, and 2 for its own."""
    products, tables = list[tuple[float, bool]](), list[tuple[float, bool]]()  # a cost, and whether it is by token id
    for module, share in _visits(part, None):
        is_table = hasattr(module, "num_embeddings") or hasattr(module, "embedding_table")
        for matrix in matrices_of(module):
            shape = whole_shape(matrix)
            cost = (6 if autograd.requires_grad(matrix) else 4) * math.prod(shape) * share
            (tables if is_table else products).append((cost, vocab_size in shape))
    if is_whole and not any(is_head for _, is_head in products):  # then the forward multiplies by the table itself
        products += [table for table in tables if table[1]][:1]
    return round(sum(cost for cost, _ in products))


def _visits(module: Module, top_k: int | None, share: float = 1.0) -> Iterator[tuple[Module, float]]:
    """Each module, and the share of its weights that a token meets."""
    children = [child for _, child in modules.children(module)]
    top_k = next(filter(None, map(_top_k, (module, *children))), top_k)
    own = [whole_shape(matrix) for matrix in matrices_of(module)]
    experts = module.num_experts if isinstance(module, Experts) else next((s[0] for s in own if len(s) == 3), 0)
    yield module, share * min(1, top_k / experts) if top_k and experts else share
    for child in children:
        # Experts may also be a list of modules, beside their router.
        count = len(list(modules.children(child))) if hasattr(child, "append") else 0
        is_list = top_k and count and any(getattr(each, "num_experts", None) == count for each in (module, *children))
        yield from _visits(child, top_k, share * top_k / count if top_k and is_list and _top_k(module) else share)


def _top_k(module: Module) -> int | None:
    found = getattr(getattr(module, "options", module), "top_k", None) or getattr(module, "num_experts_per_tok", None)
    return found if isinstance(found, int) else None


def _attention(settings: ModelConfig, spec: ModelSpec, part: Module) -> list[tuple[int, int | None]]:
    """Scores and mixing each take 2 operations for an element of a head, and backward takes twice as many."""
    if text_config := getattr(getattr(part, "config", None), "get_text_config", None):
        return _attention_of_transformers(text_config())
    if isinstance(spec, LlamaSpec):
        sizes = spec.attention_sizes(spec.shape(settings), 1)
        cost = 6 * sizes.heads * (sizes.key_size + sizes.value_size)
    elif "num_attention_heads" in settings.model_fields_set:
        cost = 12 * settings.num_attention_heads * settings.head_size
    else:
        return []
    return [(cost, settings.sliding_window)] * settings.num_hidden_layers


def _attention_of_transformers(config: object) -> list[tuple[int, int | None]]:
    def size(*names: str) -> int:
        return next((value for name in names if isinstance(value := getattr(config, name, None), int) and value), 0)

    if not (heads := size("num_attention_heads")):
        return []
    keys = size("qk_head_dim", "head_dim") or size("hidden_size") // heads
    cost, window = 6 * heads * (keys + (size("v_head_dim") or keys)), size("sliding_window") or None
    windows = {"full_attention": None, "attention": None, "sliding_attention": window}
    windows["chunked_attention"] = size("attention_chunk_size") // 2 or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * size("num_hidden_layers")
    return [(cost, windows[kind]) for kind in kinds if kind in windows]
