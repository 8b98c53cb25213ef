"""Finds out, on the twin, whether a model's layers can each run on some of the tokens."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map_only

from hyper_parallel.context_parallel.tokens import Arrangement
from hyper_parallel.models.transformers import attention
from hyper_parallel.models.transformers.cut_attention import as_ours, is_band, on_own_queries
from hyper_parallel.models.transformers.layers import brief, kind_of, recurrent_layer, refusal
from hyper_parallel.models.transformers.sequence import Numbering, SequencePlan, cut_arguments, own_tokens
from hyper_parallel.models.transformers.twin import LENGTH, ROWS, Call, Run, Twin, first_of, is_near, running
from hyper_parallel.nn import AttentionCore

_RUNS = Arrangement.of(LENGTH, 2, balanced=True).runs[1]  # none of these tokens is at its own place
_OWN_LENGTH = sum(map(len, _RUNS))
_BEYOND_PLAIN = ("softcap", "s_aux", "position_bias")  # on a few small numbers, these may barely show


def sequence_plan(original: Twin) -> SequencePlan:
    if layer := recurrent_layer(original.model):  # first, since even the twin of a large recurrence is slow
        cause = f"{layer} is a recurrent layer. It carries a state from token to token, so the sequence cannot be cut"
        raise refusal(original.model, "cp", cause)
    layers, twin = original.stack("cp"), original.fresh()
    attention.switch(model := twin.model, True)
    try:
        with torch.no_grad():
            runs = [twin.run(), twin.run(attention_mask=None, position_ids=torch.arange(LENGTH).expand(ROWS, -1))]
    except Exception as error:
        cause = "it works on its attention mask itself, outside transformers' AttentionInterface"
        raise refusal(model, "cp", cause) from error
    if not is_near(runs[0].result, original.plain.result):
        raise refusal(model, "cp", "it computes something else through transformers' AttentionInterface")
    trial = _Trial(twin, _token_dims(runs))
    for call in runs[0].calls:
        if fault := trial.fault(call):
            raise refusal(model, "cp", fault)
    _check_between(twin, runs[0], trial.dims)
    return SequencePlan(twin.body(), layers, trial.dims, trial.plain, trial.numbering)


def takes_our_attention(original: Twin) -> bool:
    attention.switch((twin := original.fresh()).model, True)
    with torch.no_grad(), contextlib.suppress(Exception):
        return is_near(twin.run().result, original.plain.result)
    return False


def _token_dims(runs: list[Run]) -> dict[str, int]:
    """A mask has the tokens twice, and stays whole."""
    dims = {}
    for call in (call for run in runs for call in run.calls):
        for path, value in tree_flatten_with_path((call.args, call.kwargs))[0]:
            if (
                isinstance(value, Tensor)
                and list(value.shape).count(LENGTH) == 1
                and value.shape != (ROWS, 1, 1, LENGTH)
            ):
                dims[keystr(path)] = value.shape.index(LENGTH)
    return dims


def _cut(whole: Tensor, dim: int) -> Tensor:
    return own_tokens(whole, dim, _RUNS)


class _Trial:
    """Runs a layer on all tokens, and then on some, with the keys and values of the first run."""

    def __init__(self, twin: Twin, dims: dict[str, int]) -> None:
        self._twin, self.dims, self.plain = twin, dims, dict[str, bool]()
        self.numbering: dict[str, frozenset[int]] = {}
        self._tried: dict[object, str] = {}  # the first layer of each kind
        self._seen: list[tuple[Tensor, Tensor]] = []
        # By id: a layer's arguments, and the tensors over tokens that it made itself and gave its attention.
        self._given, self._made = set[int](), set[int]()

    def fault(self, call: Call) -> str | None:
        layer, given = self._twin.model.get_submodule(call.name), tree_flatten_with_path((call.args, call.kwargs))[0]
        masks = [value.arguments["mask_function"] for _, value in given if isinstance(value, attention.Rules)]
        kind = kind_of(layer, call.name), *masks, *((keystr(path), type(value)) for path, value in given)
        if (first := self._tried.setdefault(kind, call.name)) == call.name:
            return self._fault(layer, call)
        findings: tuple[dict[str, Any], ...] = self.plain, self.numbering
        for found in findings:
            found |= {call.name + n.removeprefix(first): v for n, v in found.items() if n.startswith(f"{first}.")}
        return None

    def _fault(self, layer: nn.Module, call: Call) -> str | None:
        label, arguments = f"'{call.name}' ({type(layer).__name__})", (call.args, call.kwargs)
        cut = cut_arguments(arguments, self.dims, LENGTH, _cut)
        self._made = set()
        self._run(layer, arguments, self._note)  # finds the modules that attend
        # Neither of these two need show on a few tokens.
        if self._made:
            return f"{label} chooses itself which keys a query sees, as sparse attention does"
        if any(re.search("dynamic|longrope", str(getattr(module, "rope_type", ""))) for module in layer.modules()):
            return f"{label} scales its rotation by the last position that it sees"
        self._seen = []
        whole, counted = self._run(layer, arguments, self._note)
        seen = list(self._seen)
        try:
            part, recounted = self._run(layer, cut, self._attend)
            # A layer may number the tokens itself, to an effect that shows only in long sequences.
            for (name, ends), own in zip(counted.items(), recounted.values()):
                if found := frozenset(i for i, pair in enumerate(zip(ends, own)) if pair == (LENGTH, _OWN_LENGTH)):
                    self.numbering[name] = found
            if self.numbering.keys() & counted.keys():
                self._seen = seen
                part, _ = self._run(layer, cut, self._attend)
        except Exception:
            part = None
        self._seen = []
        if not is_near(part, _cut(whole, 1)):
            return (
                f"{label} passes values from token to token outside transformers' AttentionInterface, as a recurrent "
                "layer or an attention of the model's own does"
            )
        if self.numbering.keys() - self.plain.keys():
            return f"{label} numbers the tokens itself, and does not take their positions from the model"
        return None

    def _run(self, layer: nn.Module, arguments: Any, attend: Callable[..., Any]) -> tuple[Any, dict[str, list[int]]]:
        """The layer's output, and the lengths of the ranges that it and each of its attention modules made."""
        args, kwargs = tree_map_only(Tensor, Tensor.clone, arguments)
        self._given = set(map(id, tree_leaves((args, kwargs))))
        modes: dict[str, Numbering] = {}
        inside: list[Any] = []

        def enter(module: nn.Module, given: object) -> None:
            name = self._twin.names[id(module)]
            places = self.numbering.get(name, frozenset()) if attend == self._attend else frozenset()
            inside.append(modes.setdefault(name, Numbering(places, _RUNS)))
            inside[-1].__enter__()

        def leave(module: nn.Module, given: object, output: object) -> None:
            inside.pop().__exit__(None, None, None)

        with contextlib.ExitStack() as stack, torch.no_grad(), running():
            for module in layer.modules():
                vars(module)[attention.ON_TRIAL] = lambda *given, **options: (
                    _unnumbered(attend, *given, **options),
                    None,
                )
                stack.callback(vars(module).pop, attention.ON_TRIAL)
                if module is layer or self._twin.names[id(module)] in self.plain:
                    stack.enter_context(module.register_forward_pre_hook(enter))
                    stack.enter_context(module.register_forward_hook(leave, always_call=True))
            return first_of(layer(*args, **kwargs)), {name: mode.lengths for name, mode in modes.items()}

    def _note(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
        self._seen.append((key, value))
        extras = (each for each in tree_leaves((mask, options)) if isinstance(each, Tensor) and LENGTH in each.shape)
        self._made |= set(map(id, extras)) - self._given
        output, name = (
            attention.on_one_rank(module, query, key, value, mask, **options)[0],
            self._twin.names[id(module)],
        )
        is_plain = attention.own_choice(module) != "eager" and all(options.get(key) is None for key in _BEYOND_PLAIN)
        if is_plain := is_plain and is_band(mask) and _is_a_window(mask):
            scale = (options.get("scaling") or query.shape[3] ** -0.5) * query.shape[3] ** 0.5
            is_plain = is_near(AttentionCore()(query * scale, key, value, as_ours(mask)).transpose(1, 2), output)
        self.plain[name] = self.plain.get(name, True) and is_plain
        return output

    def _attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
        keys, values = self._seen.pop(0)
        if mask is None or not (is_near(key, _cut(keys, 2)) and is_near(value, _cut(values, 2))):
            raise ValueError("its attention gets no mask" if mask is None else "its keys depend on other tokens")
        return on_own_queries(module, query, keys, values, mask, _RUNS, None, options)


def _unnumbered(attend: Callable[..., Any], *args: object, **options: object) -> Any:
    with torch._C.DisableTorchFunction():
        return attend(*args, **options)


def _is_a_window(rules: attention.Rules) -> bool:
    """Causal, and without the borders of chunks."""
    size, zero = rules.arguments.get("local_size") or LENGTH, torch.zeros(1, dtype=torch.long)
    query, key = torch.tensor([size, 0, size]), torch.tensor([size - 1, 1, 1])
    return bool(rules.arguments["mask_function"](zero, zero, query, key).tolist() == [True, False, True])


def _check_between(twin: Twin, whole: Run, dims: dict[str, int]) -> None:
    """The model's loop must hand a rank's tokens from layer to layer, and gets all back from the last."""
    layers = [twin.model.get_submodule(call.name) for call in whole.calls]

    def check(call: Call, layer: nn.Module, args: Any, kwargs: Any) -> None:
        given, wanted = (cut_arguments(each, dims, LENGTH, _cut) for each in ((args, kwargs), (call.args, call.kwargs)))
        for (_, value), (_, right) in zip(tree_flatten_with_path(given)[0], tree_flatten_with_path(wanted)[0]):
            if isinstance(right, Tensor) and right.isfinite().all() and not is_near(value, right):
                raise ValueError(f"'{call.name}' gets other values")

    def result(call: Call, *args: object, **kwargs: object) -> Any:
        output = tree_map_only(Tensor, Tensor.clone, call.output)
        is_cut = call is not whole.calls[-1]
        return tree_map_only(Tensor, lambda t: _cut(t, 1) if is_cut and t.shape[:2] == (ROWS, LENGTH) else t, output)

    with contextlib.ExitStack() as stack:
        for layer, call in zip(layers, whole.calls):
            stack.enter_context(layer.register_forward_pre_hook(partial(check, call), with_kwargs=True))
            vars(layer)["forward"] = partial(result, call)
        try:
            with torch.no_grad():
                is_right, detail = is_near(twin.run().result, whole.result), ""
        except Exception as error:
            is_right, detail = False, f" ({brief(error)})"
    if not is_right:
        raise refusal(twin.model, "cp", f"between its layers, it works on the sequence as a whole{detail}")
