"""Lets a transformers model attend within each packed document, by its own kernel and with no mask over the sample."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from hyper_parallel.models.huggingface.source import hf_library
from hyper_parallel.nn import AttentionMask
from hyper_parallel.nn.attention import by_documents
from hyper_parallel.platform import Tensor, memory

BY_DOCUMENTS, PLAIN = "hyper_parallel_documents", "sdpa"


@functools.cache
def register() -> None:
    transformers = hf_library("transformers", "model.name hf")
    attend, make_mask = transformers.AttentionInterface()[PLAIN], transformers.AttentionMaskInterface()[PLAIN]
    transformers.AttentionInterface.register(BY_DOCUMENTS, functools.partial(_attention, attend))
    transformers.AttentionMaskInterface.register(BY_DOCUMENTS, functools.partial(_Rules, make_mask))


def packed_keywords(model: Any, position_ids: Tensor, mask: AttentionMask) -> dict[str, object]:
    """Given positions alone, transformers finds the documents in them and makes a dense mask."""
    if model.config._attn_implementation != BY_DOCUMENTS:
        return {"position_ids": position_ids}
    everything = ~memory.zeros(position_ids.shape, "bool", memory.device_of(position_ids))
    return {"position_ids": position_ids, "attention_mask": everything, "packed_documents": mask}


class _Rules:
    """Stands for a mask, such as a sliding window, until the length that it is needed for is known."""

    def __init__(self, make: Callable[..., object], **arguments: object) -> None:
        self.whole = functools.partial(make, **arguments)

    def for_document(self, length: int) -> object:
        return self.whole(batch_size=1, q_length=length, kv_length=length, attention_mask=None)


def _attention(
    attend: Callable[..., tuple[Tensor, object]],
    module: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    packed_documents: AttentionMask | None = None,
    **options: object,
) -> tuple[Tensor, object]:
    rules = attention_mask if isinstance(attention_mask, _Rules) else None
    if packed_documents is None or rules is None:
        return attend(module, query, key, value, rules.whole() if rules else attention_mask, **options)

    def within(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attend(module, query, key, value, rules.for_document(query.shape[2]), **options)[0]

    return by_documents(within, query, key, value, packed_documents, dim=1), None
