"""Our attention function in transformers' registries: for packed documents, and for a sequence that ranks have cut.

It comes with a mask function, since transformers gives no mask at all to a name that has none.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from hyper_parallel.models.huggingface.source import hf_library
from hyper_parallel.nn.attention import by_documents
from hyper_parallel.platform import autograd
from hyper_parallel.recompute.hugging_face import is_model

transformers = hf_library("transformers", "A transformers model")
OURS, SDPA = "hyper_parallel", "sdpa"
ACROSS_RANKS = "_hyper_parallel_across_ranks"  # on an attention module: what attends for it under context parallelism
ON_TRIAL = "_hyper_parallel_on_trial"  # on one of the twin: what attends for it in any case
_OWN = "_hyper_parallel_attention"  # on a module with a config: the attention that the model had chosen


class AcrossRanks(Protocol):
    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Tensor: ...


class Rules:
    """Stands for a mask, such as a sliding window, until it is known which of its rows are needed."""

    def __init__(self, **arguments: Any) -> None:
        self.arguments, self.length = arguments, arguments["q_length"]
        self.made: dict[object, Any] = {}  # all layers need the same

    def dense(self, is_sdpa: bool, **changes: object) -> Any:
        return transformers.AttentionMaskInterface()[SDPA if is_sdpa else "eager"](**self.arguments | changes)

    def whole(self, is_sdpa: bool) -> Any:
        if is_sdpa not in self.made:
            self.made[is_sdpa] = self.dense(is_sdpa)
        return self.made[is_sdpa]

    def rows(self, is_sdpa: bool, runs: tuple[range, ...]) -> Tensor:
        if (is_sdpa, runs) not in self.made:
            always = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
            parts = [self.dense(is_sdpa, q_length=len(run), q_offset=run.start, **always) for run in runs]
            self.made[is_sdpa, runs] = torch.cat(parts, -2)
        return self.made[is_sdpa, runs]  # type: ignore[no-any-return]


def switch(model: Any, on: bool) -> None:
    """Make the model attend through `attend`, or as it did before."""
    _register()
    holders = [module for module in model.modules() if hasattr(vars(module).get("config"), "_attn_implementation")]
    for module in holders:
        vars(module).setdefault(_OWN, module.config._attn_implementation)
    text = model.config.get_text_config()
    for module in holders:
        if is_model(module) and module.config is text:  # a tower for images keeps its own
            text._attn_implementation = OURS if on else vars(module)[_OWN]


def is_switched(model: Any) -> bool:
    return bool(model.config.get_text_config()._attn_implementation == OURS)


def own_choice(module: Any) -> str:
    """The name of the attention that the model came with."""
    return str(vars(module).get(_OWN) or module.config._attn_implementation)


def own_attention(module: Any) -> tuple[Callable[..., Any], bool]:
    """A function of the model's that takes a dense mask, and whether that is sdpa's kind."""
    if own_choice(module) == SDPA:
        return transformers.AttentionInterface()[SDPA], True
    return _eager_attention(module.__class__), False


@functools.cache
def _eager_attention(kind: type[Any]) -> Callable[..., Any]:
    """A module hands it to the registry only as the default, so it is looked up where the module's code lies."""
    scopes = (inspect.unwrap(vars(base)["forward"]).__globals__ for base in kind.__mro__ if "forward" in vars(base))
    found: Callable[..., Any] = next(filter(None, (scope.get("eager_attention_forward") for scope in scopes)))
    return found


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Any, object]:
    if trial := vars(module).get(ON_TRIAL):
        return trial(module, query, key, value, attention_mask, **options)  # type: ignore[no-any-return]
    across: AcrossRanks | None = vars(module).get(ACROSS_RANKS)
    if across and length_of(attention_mask) not in (None, query.shape[2]):
        return across(module, query, key, value, attention_mask, **options), None
    return on_one_rank(module, query, key, value, attention_mask, **options)


def on_one_rank(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Any, object]:
    (own, is_sdpa), documents = own_attention(module), options.pop("packed_documents", None)
    rules = attention_mask if isinstance(attention_mask, Rules) else None
    if documents is None or rules is None:
        return own(module, query, key, value, rules.whole(is_sdpa) if rules else attention_mask, **options)  # type: ignore[no-any-return]

    def within(query: Any, key: Any, value: Any) -> Any:
        mask = rules.dense(is_sdpa, batch_size=1, q_length=query.shape[2], kv_length=key.shape[2], attention_mask=None)
        return own(module, query, key, value, mask, **options)[0]

    return by_documents(within, query, key, value, documents, dim=1), None


def length_of(mask: object) -> int | None:
    """How many queries it was made for."""
    if isinstance(mask, Tensor):
        return mask.shape[-2] if mask.shape[-2] > 1 else mask.shape[-1]
    return int(mask.length) if isinstance(mask, Rules) else None


@functools.cache
def _register() -> None:
    transformers.AttentionInterface.register(OURS, autograd.uncompilable(attend))
    transformers.AttentionMaskInterface.register(OURS, Rules)
