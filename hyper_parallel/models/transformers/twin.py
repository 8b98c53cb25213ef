"""A copy of a model that runs on a few tokens without its weights, so that it can be asked what it does.

Its linear layers and experts are cheap maps of each token. All other code is the model's own, on real numbers. So it
shows what flows where, and whether a way to split it changes the result, at any size and before any weight is loaded.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import math
import types
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from hyper_parallel.errors import UsageError
from hyper_parallel.models.transformers.layers import (
    brief,
    expert_count,
    outer_lists,
    output_dim,
    refusal,
    takes_choices,
)
from hyper_parallel.recompute.hugging_face import is_model

ROWS, LENGTH = 2, 11  # no width of a model is likely to be 11
_MOST_ELEMENTS, _MOST_TOKENS = 1 << 18, 1 << 24
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


class Call(NamedTuple):
    """Of a layer."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


@dataclass
class Run:
    calls: list[Call]  # of the entries of the model's outermost lists, in order
    output: Any

    @property
    def result(self) -> Any:
        """The logits. Of a model without them, such as one with no head, all its values in a row."""
        if (logits := getattr(self.output, "logits", None)) is not None:
            return logits
        return torch.cat([value.flatten() for value in tree_leaves(self.output) if isinstance(value, Tensor)])


class Twin:
    def __init__(self, model: Any) -> None:
        if not (vocabulary := getattr(model.config.get_text_config(), "vocab_size", None)):
            raise UsageError(
                f"To be split, a model is first tried on a few token ids, and a {model.config.model_type} model has "
                "no vocabulary. Use data-parallel axes only."
            )
        if vocabulary > _MOST_TOKENS:
            raise UsageError(
                f"A vocabulary of {vocabulary:,} is beyond the {_MOST_TOKENS:,} that can be split or planned."
            )
        self.model = _copied(model)
        self.names = {id(module): name for name, module in self.model.named_modules()}
        self._first_modules = set(self.model.modules())
        self.weight_names = {id(weight): name for name, weight in self.model.named_parameters()}
        held = [id(weight) for _, weight in self.model.named_parameters(remove_duplicate=False)]
        self.tied = {self.weight_names[key] for key, count in Counter(held).items() if count > 1}
        self.ids = torch.arange(ROWS * LENGTH, device="cpu").view(ROWS, LENGTH) * 7 % min(59, vocabulary - 3) + 3
        self.mask = torch.ones_like(self.ids)
        self.mask[1, -2:] = 0
        self._inputs = {"input_ids": self.ids, "use_cache": False}
        if model.config.is_encoder_decoder and "decoder_input_ids" in inspect.signature(model.forward).parameters:
            self._inputs["decoder_input_ids"] = self.ids

    def fresh(self) -> Twin:
        """Another with the same values, for changes that cannot be undone."""
        return Twin(self.model)

    def run(self, **keywords: object) -> Run:
        calls, given = list[Call](), list[Any]()

        def note(layer: nn.Module, _: object, output: object) -> None:
            args, kwargs = given.pop()
            calls.append(Call(self.names[id(layer)], args, dict(kwargs), tree_map_only(Tensor, Tensor.clone, output)))

        def keep_arguments(layer: nn.Module, args: Any, kwargs: Any) -> None:
            given.append(tree_map_only(Tensor, Tensor.clone, (args, kwargs)))

        with contextlib.ExitStack() as stack, running():
            for layer in (layer for _, layers in outer_lists(self.model) for layer in layers):
                stack.enter_context(layer.register_forward_pre_hook(keep_arguments, with_kwargs=True))
                stack.enter_context(layer.register_forward_hook(note))
            output = self.model(**self._inputs | {"attention_mask": self.mask} | keywords)
        return Run(calls, output)

    @cached_property
    def plain(self) -> Run:
        try:
            with torch.no_grad():
                return self.run()
        except Exception as error:
            raise UsageError(
                f"To be split, a {self.model.config.model_type} model is first tried on a few token ids, and that "
                f"failed with {brief(error)}. It must take input_ids alone. Otherwise use data-parallel axes only."
            ) from error

    @cached_property
    def draws(self) -> bool:
        """Whether it draws random numbers in training."""
        with torch.no_grad(), running():
            before = torch.get_rng_state()
            try:
                self.model.train()(**self._inputs)
            finally:
                self.model.eval()
            return not torch.equal(before, torch.get_rng_state())

    def is_rebuilt(self, name: str) -> bool:
        """Whether a run has replaced this module or one around it. The new one would know nothing of a split."""
        path = name.split(".")
        around = (self.model.get_submodule(".".join(path[: depth + 1])) for depth in range(len(path)))
        return any(module not in self._first_modules for module in around)

    def stack(self, axis: str) -> list[str]:
        """The decoder layers, where the model calls those of one list, each once and in order."""
        names = [call.name for call in self.plain.calls]
        lists = {name.rpartition(".")[0] for name in names}
        if len(lists) != 1 or names != [f"{min(lists)}.{number}" for number in range(len(names))]:
            raise refusal(self.model, axis, "it does not call one list of layers, each once and in order")
        if not all(
            isinstance(first_of(call.output), Tensor) and hidden_of(call) is not None for call in self.plain.calls
        ):
            raise refusal(self.model, axis, "its layers do not map hidden states of [batch, tokens, ...] to others")
        return names

    def body(self) -> str:
        """The innermost transformers model that is called around the layers. It collects their side outputs."""
        path = self.plain.calls[0].name.split(".") if self.plain.calls else []
        above = [".".join(path[:depth]) for depth in range(len(path), -1, -1)]
        return next(name for name in above if is_model(self.model.get_submodule(name)))


class Flow:
    """What values depend on, by the graph of a run that is cut where the caller says."""

    def __init__(self, twin: Twin) -> None:
        self._labels: dict[int, tuple[str, str]] = {key: ("weight", name) for key, name in twin.weight_names.items()}
        self._kept: list[Tensor] = []

    def cut(self, value: Any, kind: str, name: str) -> Any:
        def source(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor
            self._kept.append(leaf := tensor.new_zeros((), requires_grad=True))
            self._labels[id(leaf)] = kind, name
            return tensor.detach() + leaf

        return tree_map_only(Tensor, source, value)

    def sources(self, value: object) -> set[tuple[str, str]]:
        stack = [tensor.unsqueeze(0).grad_fn for tensor in tree_leaves(value) if isinstance(tensor, Tensor)]
        seen, found = set[Any](), set[tuple[str, str]]()
        while stack:
            if (node := stack.pop()) is not None and node not in seen:
                seen.add(node)
                found.update(
                    [self._labels[key]] if (key := id(getattr(node, "variable", None))) in self._labels else []
                )
                stack += [earlier for earlier, _ in node.next_functions]
        return found

    @staticmethod
    @contextlib.contextmanager
    def recording() -> Iterator[None]:
        """No backward follows, so nothing is saved."""
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):
            yield


@contextlib.contextmanager
def running() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)
        yield


@contextlib.contextmanager
def hooked(
    before: Mapping[nn.Module, Callable[..., Any]], after: Mapping[nn.Module, Callable[..., Any]]
) -> Iterator[None]:
    """Each of `before` maps a module's first argument, and each of `after` its result. None leaves it."""

    def on_first(function: Callable[..., Any], _: object, args: tuple[Any, ...]) -> object:
        return None if not args or (first := function(args[0])) is None else (first, *args[1:])

    with contextlib.ExitStack() as stack:
        for module, function in before.items():
            stack.enter_context(module.register_forward_pre_hook(types.MethodType(on_first, function)))
        for module, function in after.items():
            stack.enter_context(module.register_forward_hook(lambda *call, f=function: f(call[-1])))
        yield


def first_of(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output


def hidden_of(call: Call) -> Tensor | None:
    """A layer's first argument, if that is what its name says."""
    hidden = call.args[0] if call.args else next(iter(call.kwargs.values()), None)
    return hidden if isinstance(hidden, Tensor) and hidden.ndim > 2 and hidden.shape[:2] == (ROWS, LENGTH) else None


def is_near(first: object, second: object) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor) and first.shape == second.shape):
        return False
    first, second = (each.detach().to(torch.promote_types(each.dtype, torch.float64)) for each in (first, second))
    return bool((first - second).norm() <= 1e-4 * second.norm())


def _copied(model: nn.Module) -> Any:
    generator = torch.Generator().manual_seed(0)
    replaced = [module for module in model.modules() if output_dim(module) is not None or expert_count(module)]
    unread = {id(weight) for module in replaced for weight in module.parameters(recurse=False)}
    memo: dict[int, Any] = {id(p): _stand_in(p, id(p) in unread, generator) for p in model.parameters()}
    kept = [value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor)]
    for buffer in (tensor for tensor in (*model.buffers(), *kept) if id(tensor) not in memo):
        dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
        made = torch.full(buffer.shape, float(dtype in (torch.float32, torch.bool)), dtype=dtype, device="cpu")
        memo[id(buffer)] = made if buffer.is_meta else buffer.detach().to("cpu", dtype, copy=True)
    for module in model.modules():
        for hooks in map(vars(module).__getitem__, _HOOKS):  # the user's own must not see these runs
            memo[id(hooks)] = type(hooks)(_of_transformers(hooks.items()))
    twin: Any = copy.deepcopy(model, memo).eval()
    for module in replaced:
        own = memo[id(module)]
        own.forward = types.MethodType(_linear if output_dim(module) is not None else _experts, own)
    for module in twin.modules():  # a recurrence pads its few tokens to a whole chunk
        if type(vars(module).get("chunk_size")) is int and any(isinstance(c, nn.Conv1d) for c in module.children()):
            module.chunk_size = min(module.chunk_size, 16)
    if (
        twin.get_output_embeddings() is None
        and getattr(text := twin.config.get_text_config(), "pad_token_id", 0) is None
    ):
        text.pad_token_id = 0  # a classifier takes several rows only with one, which users often set later
    for config in (module.config for module in twin.modules() if is_model(module)):
        config.return_dict = True
        for key in [
            key for key, value in vars(config).items() if key.lstrip("_").startswith("output_") and value is True
        ]:
            setattr(config, key, False)
        if config._attn_implementation not in (None, "sdpa", "eager"):
            config._attn_implementation = "eager"  # the others need an accelerator
    return twin


def _of_transformers(hooks: Iterable[tuple[int, object]]) -> list[tuple[int, object]]:
    return [(key, hook) for key, hook in hooks if getattr(hook, "__module__", "").startswith("transformers.")]


def _stand_in(weight: Tensor, is_unread: bool, generator: torch.Generator) -> nn.Parameter:
    shape = tuple(weight.shape)
    if not weight.is_floating_point():
        return nn.Parameter(torch.zeros(shape, dtype=weight.dtype, device="cpu"), requires_grad=False)
    is_small = math.prod(shape) <= _MOST_ELEMENTS and not is_unread
    values = torch.randn(
        shape if is_small else (sum(shape) + 1,), generator=generator, dtype=torch.float32, device="cpu"
    )
    values = values * shape[-1] ** -0.5 if len(shape) > 1 and not is_unread else 1 + values / 3
    return nn.Parameter(values if is_small else values.as_strided(shape, [1] * len(shape)))  # each row shifts the last


def _linear(layer: Any, value: Tensor) -> Any:
    gains = layer.weight[0] if output_dim(layer) else layer.weight[:, 0]
    spread = torch.cat([value] * -(-len(gains) // value.shape[-1]), -1)[..., : len(gains)]
    output = torch.addcmul(value.mean(-1, keepdim=True), spread, gains).sub_(spread.roll(1, -1), alpha=0.5).mul_(0.7)
    return output if layer.bias is None else output + layer.bias / 10


def _experts(experts: nn.Module, tokens: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
    gain = next(weight for weight in experts.parameters() if weight.ndim == 3)[:, 0, 0]
    if not takes_choices(experts):
        return tokens.tanh() * gain.repeat_interleave(len(tokens) // len(gain)).unsqueeze(-1)
    choices, weights = *args, *kwargs.values()
    return tokens.tanh() * (gain[choices.clamp(max=len(gain) - 1)] * weights).sum(-1, keepdim=True)
