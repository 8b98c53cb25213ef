"""Makes a pipeline stage of a transformers model: the model itself, without the weights of the other stages.

Every stage runs the model's own forward on the token ids, so it makes masks and positions as one process does. The
layers before its own hand over what the stage received, and those after them are passed over. A weight that it lacks
reads as NaN, so no use of one can go unseen.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from hyper_parallel.core.wrap import Method, wrap_forward, wrap_method
from hyper_parallel.errors import UsageError
from hyper_parallel.models.transformers.layers import base_of, brief, inner_model, refusal
from hyper_parallel.models.transformers.twin import Flow, Twin, first_of, hooked, is_near, running
from hyper_parallel.models.transformers.user_code import makes_own_loss, without_hooks
from hyper_parallel.platform import memory

IDS = "stage_ids"  # the keyword by which a schedule gives every stage the token ids
STAGE = "_hyper_parallel_stage"


@dataclass(frozen=True)
class StagePlan:
    body: str
    layers: list[str]  # all of the model's
    own: range
    weights: frozenset[str]  # those that it holds, by their first names
    length: int | None  # of the tuple that the layer before its own returns. None for a tensor
    slots: tuple[int, ...]  # the items of its last layer's result that the next stage needs
    received: tuple[int, ...]  # those that it gets


def stage_plans(twin: Twin, runs: Sequence[range], count: int) -> list[StagePlan]:
    """`runs` are the stages' layers, of `count` in all."""
    layers, body = twin.stack("pp"), twin.body()
    if getattr(twin.plain.output, "logits", None) is None:
        raise refusal(twin.model, "pp", f"a {type(twin.model).__name__} returns no logits")
    if len(layers) != count or not body:
        raise refusal(
            twin.model, "pp", f"its config counts {count} layers, and it calls {len(layers)} in {body or 'itself'}"
        )
    needs, slots = _needs(twin, layers)
    needs[-1] |= _needs_of_own_loss(twin, layers)
    inside = [{twin.weight_names[id(p)] for p in twin.model.get_submodule(name).parameters()} for name in layers]
    unused = set(twin.weight_names.values()) - {name for need in needs for kind, name in need if kind == "weight"}
    plans = []
    for run in runs:
        sources = set().union(*needs[run.start : run.stop + (run.stop == count)])
        weights = {name for kind, name in sources if kind == "weight"}.union(*inside[run.start : run.stop])
        others = set().union(*inside) - set().union(*inside[run.start : run.stop])
        early = [name for kind, name in sources if kind == "layer" and layers.index(name) < run.start - 1]
        if reached := sorted(weights & others) or early:
            cause = f"the layers from {run.start} on use more of earlier ones than their output, such as '{reached[0]}'"
            raise refusal(twin.model, "pp", cause)
        weights |= unused - set().union(*inside) if run.start == 0 else set()  # such as a tower for images
        before = twin.plain.calls[run.start - 1].output
        length = len(before) if isinstance(before, tuple | list) else None
        plans.append(StagePlan(body, layers, run, frozenset(weights), length, slots[run[-1]], slots[run.start - 1]))
        _check(twin, plans[-1])
    return plans


def _needs(twin: Twin, layers: list[str]) -> tuple[list[set[tuple[str, str]]], list[tuple[int, ...]]]:
    """What each layer's result, and last the logits, are made from. Also which items of each result go on."""
    flow, needs, results = Flow(twin), list[set[tuple[str, str]]](), list[Any]()
    given: list[object] = []

    def leave(name: str, output: object) -> object:
        needs.append(flow.sources(first_of(output)))
        results.append(flow.cut(output, "layer", name))
        return results[-1]

    after = {twin.model.get_submodule(name): partial(leave, name) for name in layers}
    with Flow.recording(), hooked({}, after), contextlib.ExitStack() as stack:
        for layer in after:
            stack.enter_context(layer.register_forward_pre_hook(lambda _, *call: given.append(call), with_kwargs=True))
        needs.append(flow.sources(twin.run().result))
    passed = set(map(id, tree_leaves(given)))
    items = [result if isinstance(result, tuple | list) else [result] for result in results]
    return needs, [
        tuple(i for i, t in enumerate(each) if not i or (isinstance(t, Tensor) and id(t) in passed)) for each in items
    ]


def _needs_of_own_loss(twin: Twin, layers: list[str]) -> set[tuple[str, str]]:
    """A subclass may have weights that only its loss reads, such as a value head."""
    if not makes_own_loss(twin.model):
        return set()
    flow, trial = Flow(twin := twin.fresh()), twin.model.train()
    after = {trial.get_submodule(name): partial(flow.cut, kind="layer", name=name) for name in layers}
    with Flow.recording(), hooked({}, after), contextlib.suppress(Exception):
        return flow.sources(twin.run(labels=twin.ids).output.loss)
    return set()


def _check(original: Twin, plan: StagePlan) -> None:
    calls, twin = original.plain.calls, original.fresh()
    Stage(twin.model, plan)
    before = calls[plan.own.start - 1].output
    given = (
        [(before if plan.length else [before])[slot].clone() for slot in plan.received]
        if plan.own.start
        else [twin.ids]
    )
    is_last = plan.own.stop == len(calls)
    try:
        with torch.no_grad(), running():
            output = twin.model(*given, attention_mask=twin.mask, use_cache=False, **{IDS: twin.ids})
        wanted = original.plain.output.logits if is_last else first_of(calls[plan.own[-1]].output)
        is_right, detail = is_near(output.logits if is_last else output[0], wanted), ""
    except Exception as error:
        is_right, detail = False, f" ({brief(error)})"
    if not is_right:
        cause = f"layers {plan.own.start} to {plan.own[-1]} need more from the other layers than hidden states{detail}"
        raise refusal(original.model, "pp", cause)


def compute_in(root: nn.Module, dtype: Any) -> None:
    if stage := vars(inner_model(root)).get(STAGE):
        stage.dtype = getattr(torch, memory.dtype_name(dtype))


def _left_to_the_schedule(*args: object, **kwargs: object) -> None:
    """A stage lacks one end of a tie, on which transformers would fail. The schedule keeps the ends equal."""


class _Done(BaseException):
    """Ends the forward of a stage that has no head. No `except Exception` in a model may catch it."""


class Stage:
    """A stage takes the ids or what the last one returned, and returns its hidden states and the routers' logits."""

    def __init__(self, root: nn.Module, plan: StagePlan) -> None:
        model = inner_model(root)
        self._plan, self._is_last = plan, plan.own.stop == len(plan.layers)
        self._absent: list[tuple[nn.Module, str, Tensor]] = []
        self.dtype: torch.dtype | None = None  # that of computing, if it is not that of the weights
        self.takes_our_attention = False
        self._state: dict[str, Any] | None = None
        self._shown: object = None
        self._remove(model)
        for number, layer in enumerate(map(model.get_submodule, plan.layers)):
            if number not in plan.own:
                vars(layer)["forward"] = partial(self._pass_over, number)  # outside any recompute
        model.get_submodule(plan.layers[0]).register_forward_pre_hook(self._note_whole, with_kwargs=True, prepend=True)
        self._last = model.get_submodule(plan.layers[plan.own[-1]])
        self._noting = self._last.register_forward_hook(self._note_result).id
        model.get_submodule(plan.body).register_forward_hook(self._leave_body)
        wrap_forward(root, self._around)
        wrap_method(model, "tie_weights", _left_to_the_schedule)
        vars(model)[STAGE] = self

    @contextlib.contextmanager
    def own_hooks_only(self, root: nn.Module) -> Iterator[None]:
        """The user's hooks run on the stage that has their module's real result, and not on the others too."""
        model, plan = inner_model(root), self._plan
        layers = [model.get_submodule(name) for number, name in enumerate(plan.layers) if number not in plan.own]
        with (
            without_hooks(layers, "_forward_pre_hooks"),
            without_hooks([*layers, *[root] * (not self._is_last)], "_forward_hooks"),
        ):
            yield

    def _remove(self, model: nn.Module) -> None:
        firsts = {id(weight): name for name, weight in model.named_parameters()}
        others = tuple(f"{name}." for number, name in enumerate(self._plan.layers) if number not in self._plan.own)
        for path, module in model.named_modules():
            absent = [
                key
                for key, p in module._parameters.items()
                if p is not None and firsts[id(p)] not in self._plan.weights
            ]
            stored = (
                module._buffers.keys() - module._non_persistent_buffers_set if f"{path}.".startswith(others) else ()
            )
            for table, keys in (module._parameters, absent), (module._buffers, sorted(stored)):
                for key in keys:
                    if (tensor := table.pop(key)) is not None:
                        self._absent.append((module, key, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")))
                    vars(module)[key] = None
        self._show(torch.device("cpu"))

    def drop_foreign_adapters(self, model: Any) -> None:
        """Those that PEFT has put on the layers of other stages."""
        absent = {id(module) for module, _, _ in self._absent}
        # A tied weight is on both the first stage and the last, but each of its two layers counts on only one.
        ends = (model.get_input_embeddings(), not self._plan.own.start), (model.get_output_embeddings(), self._is_last)
        absent |= {id(base_of(layer)) for layer, is_own in ends if layer is not None and not is_own}
        for wrapper in model.modules():
            if id(inner := base_of(wrapper)) in absent and inner is not wrapper:
                for module in (module for module in wrapper.modules() if module is not inner):
                    for key in [key for key, weight in module._parameters.items() if weight is not None]:
                        self._absent.append((module, key, torch.empty_like(module._parameters.pop(key), device="meta")))
        self._shown = None
        self._show(torch.device("cpu"))

    def _show(self, device: torch.device) -> None:
        if self._shown != (device, self.dtype):
            self._shown = device, self.dtype
            for module, key, like in self._absent:
                dtype = (self.dtype or like.dtype) if like.is_floating_point() else like.dtype
                one = torch.full((), torch.nan if like.is_floating_point() else 0, dtype=dtype, device=device)
                vars(module)[key] = one.expand(like.shape)

    def _around(self, root: nn.Module, call: Method, /, *given: Tensor, **kwargs: Any) -> object:
        if IDS not in kwargs:
            raise UsageError("This is one stage of a pipeline. Call the model that parallelize returned, on all ranks.")
        ids, own = kwargs.pop(IDS), len(self._plan.received) * bool(self._plan.own.start)
        self._show(ids.device)
        self._last._forward_hooks.move_to_end(self._noting)  # after the user's
        self._state = state = {"received": given[:own], "routers": given[own:] if own else ()}
        try:
            output = call(input_ids=ids, **kwargs)
        except _Done:
            result = state["result"] if isinstance(state["result"], tuple | list) else [state["result"]]
            output = *(result[slot] for slot in self._plan.slots), *state["routers"]
        finally:
            self._state = None
        return output

    def _current(self) -> dict[str, Any]:
        if self._state is None:
            raise UsageError("In a pipeline, a rank has only some layers. Call the whole model, and not a part of it.")
        return self._state

    def _note_whole(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._current()["whole"] = (*args, *kwargs.values())[0].detach()

    def _note_result(self, layer: nn.Module, args: object, output: object) -> None:
        self._current()["result"] = output

    def _pass_over(self, number: int, /, *args: object, **kwargs: object) -> object:
        state, plan = self._current(), self._plan
        if number < plan.own.start:
            items, state["delivered"] = dict(zip(plan.received, state["received"])), number + 1
            if number < plan.own.start - 1:  # the model may write to them
                items = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), items)
            return items[0] if plan.length is None else tuple(map(items.get, range(plan.length)))
        self._check_ends_ran()
        result = state["result"]
        # The code after the layers expects all tokens.
        hidden = state["whole"] if number == len(plan.layers) - 1 else first_of(result).detach()
        return (hidden, *result[1:]) if isinstance(result, tuple | list) else hidden

    def _check_ends_ran(self) -> None:
        """The layers through which this stage takes its inputs and gives its outputs."""
        state, start = self._current(), self._plan.own.start
        if state.get("delivered", 0) != start or not ("result" in state and (self._is_last or "whole" in state)):
            raise UsageError("The model passed over one of its layers, and a pipeline needs all. Turn layerdrop off.")

    def _leave_body(self, body: nn.Module, args: object, output: Any) -> None:
        """A router loss is no sum over the layers, so the last stage gets the logits of all routers."""
        self._check_ends_ran()
        state = self._current()
        if isinstance(output, Mapping) and output.get("router_logits") is not None:
            state["routers"] = output["router_logits"] = (*state["routers"], *output["router_logits"])  # type: ignore[index]
        if not self._is_last:
            raise _Done
