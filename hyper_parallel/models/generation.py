"""Samples text from a model, to see what it has learned. It is for one process and one sequence."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hyper_parallel.models.llama import Llama
from hyper_parallel.nn import AttentionCore, AttentionMask
from hyper_parallel.platform import Tensor, autograd, memory, modules, ops
from hyper_parallel.platform.common.walk import named_modules, named_parameters
from hyper_parallel.transport.arrays import Array

_CACHE_NAMES = "cache", "past_key_values", "cache_params"  # by the version of transformers


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    seed: int = 0
    vocab_size: int | None = None  # a model may have more rows than its tokenizer has ids

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < math.inf and self.top_k >= 0 and 0 < self.top_p <= 1 and self.seed >= 0):
            raise ValueError("The temperature, top-k and seed must be 0 or more, and top-p over 0 and at most 1.")

    def choose(self, logits: Array, generator: np.random.Generator) -> int:
        logits = logits[: self.vocab_size].astype(np.float64)
        if not math.isfinite(logits.max()):
            raise ValueError("The model's logits are not finite: its training has diverged. Try an earlier checkpoint.")
        if not self.temperature:
            return int(logits.argmax())
        order = np.argsort(-logits, kind="stable")[: self.top_k or None]
        totals = np.cumsum(np.exp((logits[order] - logits.max()) / self.temperature))
        kept = totals[np.searchsorted(totals, self.top_p * totals[-1])]
        return int(order[np.searchsorted(totals, generator.random() * kept)])


def generate(model: object, prompt: Sequence[int], sampling: Sampling, context: int | None = None) -> Iterator[int]:
    """The tokens that follow a prompt, without end. On reaching `context` tokens, it forgets the older half."""
    if not prompt:
        raise ValueError("The prompt has no tokens. Give at least one.")
    generator, tokens = np.random.default_rng(sampling.seed), list(prompt)[-(context or 0) :]
    while True:
        with _remembering(model):
            reader = _Reader(model)
            while context is None or len(tokens) <= context:
                tokens.append(sampling.choose(reader.next_logits(tokens), generator))
                yield tokens[-1]
        tokens = tokens[-(context // 2 or 1) :]


class _Reader:
    """Gives a model only the tokens that it has not seen, if it can remember the others."""

    def __init__(self, model: Any) -> None:
        self._model, self._device = model, memory.device_of(next(named_parameters(modules, model))[1])
        self._seen, self._calls, self._remembers, self._cache = 0, 0, True, dict[str, object]()

    def next_logits(self, tokens: list[int]) -> Array:
        with autograd.no_grad():
            if isinstance(self._model, Llama):
                positions = memory.from_numpy(np.arange(self._seen, len(tokens)), self._device)
                logits = self._model(self._ids(tokens[self._seen :]), positions)
            else:
                logits = self._of_transformers(tokens)
        self._seen = len(tokens)
        return memory.to_numpy(logits[0, -1])

    def _of_transformers(self, tokens: list[int]) -> Any:
        if self._remembers:
            with contextlib.suppress(Exception):  # some families take their cache in a way of their own
                output = self._model(self._ids(tokens[self._seen :]), use_cache=True, **self._cache)
                self._cache = {key: value for key, value in output.items() if key in _CACHE_NAMES}
                if self._cache and self._agrees(output.logits, tokens):
                    return output.logits
        self._remembers = False
        return self._without_cache(tokens)

    def _agrees(self, logits: Any, tokens: list[int]) -> bool:
        """With what training computed, as far as the prompt and the first token show."""
        self._calls += 1
        if self._calls > 2:
            return True
        expected = self._without_cache(tokens)[0, -1]
        return bool((logits[0, -1] - expected).abs().max() <= 0.02 * expected.abs().max())

    def _without_cache(self, tokens: list[int]) -> Any:
        return self._model(self._ids(tokens), use_cache=False).logits

    def _ids(self, tokens: list[int]) -> Tensor:
        return memory.from_numpy(np.array([tokens], np.int64), self._device)


class _RememberingCore(AttentionCore):
    """Keeps keys and values, so that after the prompt each call needs only the newest token."""

    def __init__(self) -> None:
        super().__init__()
        self._past: dict[str, Tensor] = {}

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask | None = None) -> Tensor:
        if self._past:
            key, value = ops.cat([self._past["key"], key], 2), ops.cat([self._past["value"], value], 2)
            if mask and mask.window and key.shape[2] > mask.window:
                key, value = (ops.narrow(x, 2, x.shape[2] - mask.window, mask.window) for x in (key, value))
            mask = AttentionMask(causal=False)
        self._past.update(key=key, value=value)
        return super().forward(query, key, value, mask)


@contextlib.contextmanager
def _remembering(model: object) -> Iterator[None]:
    members: list[Any] = [module for _, module in named_modules(modules, model)]
    cores = [(module, module.core) for module in members if isinstance(getattr(module, "core", None), AttentionCore)]
    for attention, _ in cores:
        attention.core = _RememberingCore()
    try:
        yield
    finally:
        for attention, core in cores:
            attention.core = core
