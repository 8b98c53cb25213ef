"""The head and the loss of a split model. Where it can, a rank computes only its own part of the logits."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.context_parallel.tokens import Arrangement
from hyper_parallel.core.wrap import Method, wrap_forward
from hyper_parallel.dtensor import DeviceMesh, DTensor, Replicate, Shard
from hyper_parallel.dtensor.layout import Layout, Split
from hyper_parallel.dtensor.redistribute import redistribute_along
from hyper_parallel.models.transformers.layers import inner_model
from hyper_parallel.models.transformers.sequence import SequenceCut, all_tokens, own_tokens
from hyper_parallel.models.transformers.shaping import SAMPLE, check_shaping_later
from hyper_parallel.models.transformers.twin import Twin, hooked, is_near
from hyper_parallel.platform import get_platform, modules
from hyper_parallel.tensor_parallel.edges import REPLICATE, Placed, whole_for_split_use
from hyper_parallel.tensor_parallel.fused_loss import HeadInputs, is_plain_linear
from hyper_parallel.tensor_parallel.head_terms import Shaping
from hyper_parallel.tensor_parallel.vocabulary import vocab_parallel_cross_entropy

HEAD = "_hyper_parallel_head"
IGNORED = -100
_REACH_LOGITS = ("logits", "items", "values", "to_tuple", "pop", "popitem", "copy", "__reduce__", "__reduce_ex__")


def takes_parts(twin: Twin) -> bool:
    """Whether all that follows the head works on each logit alone, and the loss is transformers' usual one."""
    model, head, seen = twin.model, twin.model.get_output_embeddings(), list[Tensor]()
    if head is None or getattr(model.loss_function, "__name__", "") != "ForCausalLMLoss":
        return False

    def loss(logits: Tensor, *args: object, **kwargs: object) -> Tensor:
        seen.append(logits)
        return logits.new_zeros(())

    with torch.no_grad(), loss_function(model, loss), contextlib.suppress(Exception):
        whole = twin.run(labels=twin.ids).output
        with hooked({head: lambda hidden: hidden[:, 3:8]}, {head: lambda logits: logits[..., 2:9].clone()}):
            part = twin.run(labels=twin.ids).output
        pairs = (part.logits, whole.logits[:, 3:8, 2:9]), (seen[1], part.logits), (part.loss, whole.loss)
        return all(is_near(*pair) for pair in pairs)
    return False


@contextlib.contextmanager
def loss_function(model: Any, function: Callable[..., Tensor]) -> Iterator[None]:
    before = model.loss_function
    model.loss_function = function
    try:
        yield
    finally:
        model.loss_function = before


@contextlib.contextmanager
def with_logits(root: nn.Module) -> Iterator[None]:
    """Inside, a call with labels is not fused."""
    with contextlib.ExitStack() as stack:
        for head in (vars(module)[HEAD] for module in root.modules() if HEAD in vars(module)):
            stack.callback(setattr, head, "may_fuse", head.may_fuse)
            head.may_fuse = False
        yield


class Head:
    def __init__(
        self,
        model: Any,
        tp: DeviceMesh | None,
        runs: tuple[range, ...],
        cut: SequenceCut | None,
        may_part: bool,
        shaping: Shaping | None = None,
    ) -> None:
        """With a `shaping`, it can be fused with the loss."""
        self._tp, self._runs, self._cut, self.may_part = tp if runs else None, runs, cut, may_part
        self.in_parts = False  # whether the head now gives a rank's part
        self._shaping, self._is_fused, self.may_fuse = shaping, False, True
        self._inputs: HeadInputs | None = None
        self._own_loss, self._layer = model.loss_function, model.get_output_embeddings()
        vars(model)[HEAD] = self
        if self._layer is not None and next(self._layer.parameters(), None) is not None:
            wrap_forward(self._layer, self._project)

    @contextlib.contextmanager
    def parted(self, model: Any, fuses: bool = True) -> Iterator[None]:
        """Inside, the model's logits are a rank's part, if they may be, or a mere sample if it `fuses`."""
        self.in_parts = self.may_part and model.loss_function is self._own_loss
        fuses = fuses and self.may_fuse and self._shaping is not None
        if self.in_parts and fuses and model.get_output_embeddings() is self._layer:
            self._is_fused = is_plain_linear(self._layer) and not modules.has_hooks(model)
        try:
            with loss_function(model, self._loss if self.in_parts else model.loss_function):
                yield
        finally:
            self.in_parts, self._is_fused, self._inputs = False, False, None

    def take_inputs(self, logits: Tensor) -> HeadInputs | None:
        """What the head got, if it was fused. `logits` is what the model has made of its sample."""
        inputs, self._inputs = self._inputs, None
        if inputs is not None:
            check_shaping_later(logits, inputs.shaping)
        return inputs

    def _project(self, layer: Any, call: Method, hidden: Any, /) -> Any:
        if not (self._is_fused and self._shaping):
            return call(self.own_tokens(hidden)) if self.in_parts else self._all_logits(call(hidden))
        own: Any = self.own_tokens(hidden)
        if self._tp:
            own = whole_for_split_use(Placed(own, REPLICATE), self._tp.get_group(), "the input of the head")
        self._inputs = HeadInputs(own, layer.weight, layer.bias, self._tp, self._runs, None, self._shaping)
        return own.new_full((*own.shape[:-1], 1), SAMPLE)

    @property
    def _held(self) -> Arrangement | None:
        return self._cut.held if self._cut else None

    def own_tokens(self, whole: Tensor) -> Tensor:
        return (
            own_tokens(whole, 1, self._held.runs[self._cut.mesh.get_local_rank()])
            if self._cut and self._held
            else whole
        )

    def _all_logits(self, part: Any) -> Any:
        if self._tp is None:
            return part
        gather = redistribute_along(
            self._tp.get_group(), Shard(part.ndim - 1), Replicate(), self._runs, (), "gathering the logits"
        )
        return gather(part)

    def placed(self, part: Any) -> Any:
        """The logits of a forward in parts, as `vocab_parallel_cross_entropy` takes them."""
        if self._tp is None:
            return part
        layout = Layout((*part.shape[:-1], self._runs[-1].stop), (Split(self._tp, part.ndim - 1, self._runs),))
        return DTensor(part, layout, (Shard(part.ndim - 1),), self._tp)

    def _loss(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int | None = None,
        num_items_in_batch: Any = None,
        ignore_index: int = IGNORED,
        shift_labels: Tensor | None = None,
        **unused: object,
    ) -> Any:
        if shift_labels is None:
            shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
        whole = shift_labels.to(logits.device).reshape(len(logits), -1)
        own = self.own_tokens(whole)
        if inputs := self.take_inputs(logits):
            total: Any = inputs.loss(own, ignore_index)
        elif self._tp:
            total = vocab_parallel_cross_entropy(self.placed(logits), own, ignore_index=ignore_index, reduction="sum")
        else:
            total = nn.functional.cross_entropy(
                logits.flatten(0, 1).float(), own.flatten(), ignore_index=ignore_index, reduction="sum"
            )
        if self._cut and self._held:
            total = (
                get_platform().differentiable_all_reduce(total.reshape(1), group=self._cut.mesh.get_group()).reshape(())
            )
        count = (whole != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
        return total / (count.to(total.device) if isinstance(count, Tensor) else count)

    def around(self, root: Any, call: Method, /, *args: object, **kwargs: Any) -> Any:
        """Goes around the whole call."""
        model = inner_model(root)
        keeps_all = isinstance(kept := kwargs.get("logits_to_keep", 0), int) and not kept
        if kwargs.get("labels") is None or not keeps_all or not kwargs.get("return_dict", model.config.return_dict):
            return call(*args, **kwargs)
        with self.parted(model):
            output = call(*args, **kwargs)
            if self._is_fused:
                return type(output)(**{key: value for key, value in output.items() if key != "logits"})
            return self._with_whole_logits(output) if self.in_parts else output

    def _with_whole_logits(self, output: Any) -> Any:
        """They are gathered when they are first read, which most training loops never do."""
        part, held, cut = output.logits, self._held, self._cut

        def gather() -> Any:
            with torch.set_grad_enabled(part.requires_grad):
                logits = self._all_logits(part)
                return all_tokens(logits, held, cut.mesh) if cut and held else logits

        if self._tp or held:
            output["logits"] = part.new_empty(0)
            vars(output)["_gather"] = gather
            output.__class__ = _lazy(output.__class__)
        return output


@functools.cache
def _lazy(kind: Any) -> type:

    def settle(output: Any) -> None:
        object.__setattr__(output, "__class__", kind)
        output["logits"] = vars(output).pop("_gather")()

    def attribute(output: Any, name: str) -> object:
        if name in _REACH_LOGITS:
            settle(output)
        return functools.partial(get, output) if name == "get" else kind.__getattribute__(output, name)

    def item(output: Any, key: object) -> object:
        name = "loss" if key == 0 else key
        if isinstance(name, str) and name != "logits":
            return dict.__getitem__(output, name)
        settle(output)
        return output[key]

    def get(output: Any, key: str, default: object = None) -> object:
        return output[key] if dict.__contains__(output, key) else default

    def written(output: Any, key: str, value: object) -> None:
        gather = vars(output).pop("_gather")
        object.__setattr__(output, "__class__", kind)
        setattr(output, key, value) if key in output else kind.__setitem__(output, key, value)
        if key != "logits":
            vars(output)["_gather"] = gather
            output.__class__ = _lazy(kind)

    def shown(output: Any) -> str:
        return f"{kind.__name__}({', '.join(output.keys())})"  # one rank may print it

    members = {
        "__getattribute__": attribute,
        "__getitem__": item,
        "__setitem__": written,
        "__setattr__": written,
        "__repr__": shown,
    }
    return type(kind.__name__, (kind,), members | {"__module__": kind.__module__})
