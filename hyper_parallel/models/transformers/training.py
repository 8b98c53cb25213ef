"""How the trainer calls a transformers model: packed documents, a rank's logits, and the router loss."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core.wrap import Method, wrap_forward
from hyper_parallel.models.transformers import attention
from hyper_parallel.models.transformers.head import HEAD, Head, loss_function
from hyper_parallel.models.transformers.layers import inner_model, recurrent_layer
from hyper_parallel.models.transformers.stages import IDS, STAGE
from hyper_parallel.tensor_parallel.fused_loss import is_fusing
from hyper_parallel.versions import SPLITTING

_BY_DOCUMENTS, _EXTRA = "_hyper_parallel_by_documents", "_hyper_parallel_extra_loss"


def prepare(root: Any) -> None:
    """Once the model is split."""
    if HEAD in vars(model := inner_model(root)) or has_router_loss(model):
        wrap_forward(model, _in_trainer)


def keywords(root: Any, extras: Mapping[str, Any]) -> dict[str, object]:
    model, found = inner_model(root), dict[str, object](use_cache=False)
    if is_packed := "mask" in extras and extras["mask"].document_lengths is not None:
        found["position_ids"] = extras["position_ids"]
    if is_packed and vars(model).get(_BY_DOCUMENTS):
        # Given no attention_mask, transformers would look for the documents itself, and make a dense mask.
        found |= {"packed_documents": extras["mask"], "attention_mask": extras["attention_mask"]}
    elif not is_packed and has_router_loss(model):
        found["attention_mask"] = extras["attention_mask"]
    return found | ({IDS: extras["input_ids"]} if STAGE in vars(model) else {})


def ways_to_pack(root: Any) -> Iterator[None]:
    model = inner_model(root)
    if recurrent_layer(model):
        return
    was_switched, stage = attention.is_switched(model), vars(model).get(STAGE)
    may_switch = stage.takes_our_attention if stage else getattr(model, "_supports_attention_backend", False)
    may_switch = may_switch and not SPLITTING.shortfall()  # our attention takes the masks of later versions
    if was_switched or (may_switch and attention.own_choice(model) in (attention.SDPA, "eager")):
        attention.switch(model, True)
        vars(model)[_BY_DOCUMENTS] = True
        yield
        attention.switch(model, was_switched)
        del vars(model)[_BY_DOCUMENTS]
    yield


def extra_loss(root: Any) -> Any:
    """What the model's last forward would add to its cross-entropy."""
    return vars(inner_model(root)).pop(_EXTRA, None)


def has_router_loss(model: Any) -> bool:
    return bool(getattr(model.config.get_text_config(), "output_router_logits", False))


def _in_trainer(model: Any, call: Method, /, *args: Tensor, **kwargs: Any) -> object:
    if kwargs.get("labels") is not None:  # the trainer passes none, so this caller wants the model's own loss
        return call(*args, **kwargs)
    head: Head | None = vars(model).get(HEAD)
    if adds := has_router_loss(model) and torch.is_grad_enabled():  # with no cross-entropy, its loss is what it adds
        kwargs["labels"] = kwargs[IDS] if IDS in kwargs else args[0] if args else kwargs["input_ids"]
    with (
        head.parted(model, is_fusing(model)) if head else contextlib.nullcontext(),
        loss_function(model, _nothing) if adds else contextlib.nullcontext(),
    ):
        output = call(*args, **kwargs)
        if isinstance(output, tuple):  # a stage without the head
            return output
        inputs = head.take_inputs(output.logits) if head else None
    vars(model)[_EXTRA] = output.loss if adds else None
    if head and not head.may_part:
        output["logits"] = head.own_tokens(output.logits)
    return inputs or output


def _nothing(logits: Tensor, *args: object, **kwargs: object) -> Tensor:
    return logits.new_zeros(()).float()
