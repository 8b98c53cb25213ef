"""Context parallelism for a transformers model: its layers get a rank's tokens, and all else gets whole rows.

So embeddings, positions, rotary tables and masks are those of one process, however the model makes them. Each move has
its adjoint for a backward, and `fully_shard` then takes the mean over the ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import keystr, tree_map_with_path

from hyper_parallel.context_parallel.tokens import Arrangement
from hyper_parallel.core.wrap import Method, wrap_forward
from hyper_parallel.dtensor import DeviceMesh
from hyper_parallel.dtensor.redistribute import gather_from_sequence_parallel_region
from hyper_parallel.errors import UsageError
from hyper_parallel.models.transformers import attention
from hyper_parallel.models.transformers.cut_attention import CutAttention
from hyper_parallel.models.transformers.no_cache import CACHES, NoCache, refuse_missing_cache
from hyper_parallel.models.transformers.twin import first_of

_NO_CACHE = NoCache(
    "The call that would have made this cache cut the sequence, so it made none. Under context parallelism, pass "
    "use_cache=True within torch.no_grad() to get one."
)


@dataclass(frozen=True)
class SequencePlan:
    body: str
    layers: list[str]
    dims: Mapping[str, int]  # for the path of each argument of a layer that has tokens, their dim
    attention: Mapping[str, bool]  # for each module that attends, whether that is plain attention
    numbering: Mapping[str, frozenset[int]]  # for some of them, which of their calls of arange number the tokens


def own_tokens(whole: Tensor, dim: int, runs: tuple[range, ...]) -> Tensor:
    return torch.cat([whole.narrow(dim, run.start, len(run)) for run in runs], dim)


def all_tokens(part: Any, held: Arrangement, mesh: DeviceMesh) -> Any:
    gather = gather_from_sequence_parallel_region(mesh.get_group(), 1, held.slots, "gathering the sequence")
    return held.in_position_order(gather(part), 1)


def cut_arguments(arguments: Any, dims: Mapping[str, int], length: int, cut: Callable[[Tensor, int], Tensor]) -> Any:
    def one(path: Any, value: object) -> object:
        dim = dims.get(keystr(path)) if isinstance(value, Tensor) else None
        if dim is None or not isinstance(value, Tensor) or value.ndim <= dim or value.shape[dim] != length:
            return value
        return cut(value, dim)

    return tree_map_with_path(one, arguments)


class Numbering(TorchFunctionMode):
    """Gives the calls of arange at these `places` the positions of a rank's tokens."""

    def __init__(self, places: frozenset[int], runs: tuple[range, ...]) -> None:
        super().__init__()
        self._places, self._runs = places, runs
        self.lengths: list[int] = []  # of all their results

    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.arange:
            return func(*args, **kwargs or {})
        with torch._C.DisableTorchFunction():  # no outer one counts it again
            result: Any = func(*args, **kwargs or {})
        if len(self.lengths) in self._places:
            parts = result.split([len(run) for run in self._runs])
            result = torch.cat([part - part[0] + result[0] + run.start for part, run in zip(parts, self._runs)])
        self.lengths.append(len(result))
        return result


def _renumbered(
    mesh: DeviceMesh, places: frozenset[int], module: Any, call: Method, /, *args: Any, **kwargs: Any
) -> Any:
    given = (*args, *kwargs.values())
    length = next((each.length for each in given if isinstance(each, attention.Rules)), given[0].shape[1])
    if length == given[0].shape[1]:
        return call(*args, **kwargs)
    with Numbering(places, Arrangement.of(length, mesh.size(), True).runs[mesh.get_local_rank()]):
        return call(*args, **kwargs)


class SequenceCut:
    """Its hooks lie outside any recompute, so a replay needs nothing from it."""

    def __init__(self, model: Any, plan: SequencePlan, mesh: DeviceMesh, mode: str) -> None:
        self.mesh, self._dims, self._count = mesh, plan.dims, len(plan.layers)
        self.held: Arrangement | None = None  # in the last forward. None if all ranks computed all tokens
        self._may_cut, self._calls, self._rows = False, 0, 0
        self._cut: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        attention.switch(model, True)
        for name, is_plain in plan.attention.items():
            vars(model.get_submodule(name))[attention.ACROSS_RANKS] = CutAttention(mesh, mode, is_plain)
        for name, places in plan.numbering.items():
            wrap_forward(model.get_submodule(name), partial(_renumbered, mesh, places))
        for layer in map(model.get_submodule, plan.layers):
            layer.register_forward_pre_hook(self._enter, with_kwargs=True)
        layer.register_forward_hook(self._leave, prepend=True)
        wrap_forward(model.get_submodule(plan.body), self._around)

    def _around(self, body: Any, call: Method, /, *args: object, **kwargs: Any) -> object:
        if not attention.is_switched(body):
            raise UsageError(
                "Context parallelism needs its own attention. Choose attn_implementation before parallelize."
            )
        refuse_missing_cache(kwargs)
        # A cache has to hold all tokens, so generation runs whole on each rank.
        wants_whole = (kwargs.get("use_cache") and not torch.is_grad_enabled()) or any(
            kwargs.get(name) is not None for name in CACHES
        )
        self._may_cut = not (wants_whole or kwargs.get("output_attentions"))
        self.held, self._calls = None, 0
        try:
            output = call(*args, **kwargs)
        finally:
            self._may_cut, self._cut = False, {}
        if self.held is None:
            return output
        if self._calls != self._count:
            raise UsageError(
                f"The model called {self._calls} of its {self._count} layers, and context parallelism needs all. Turn "
                "layerdrop off."
            )
        return self._whole(output)

    def _enter(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._calls += 1
        if self._calls == 1 and self._may_cut:
            self._rows, length = (*args, *kwargs.values())[0].shape[:2]
            self.held = Arrangement.of(length, self.mesh.size(), True) if length >= self.mesh.size() else None
        if not (self._may_cut and self.held):
            return None
        return cut_arguments((args, kwargs), self._dims, self.held.length, partial(self._own, self.held))

    def _own(self, held: Arrangement, whole: Tensor, dim: int) -> Tensor:
        """All layers get the same tables, so each is cut once."""
        if (key := (id(whole), dim)) not in self._cut:
            self._cut[key] = whole, own_tokens(whole, dim, held.runs[self.mesh.get_local_rank()])
        return self._cut[key][1]

    def _leave(self, layer: nn.Module, args: object, output: Any) -> object:
        if not (self._may_cut and self.held) or (hidden := first_of(output)).shape[1] == self.held.length:
            return None
        whole = all_tokens(hidden, self.held, self.mesh)
        return type(output)([whole, *output[1:]]) if isinstance(output, tuple | list) else whole

    def _whole(self, output: Any) -> Any:
        """What the body collected from its layers, such as the routers' logits, for all tokens."""
        held = self.held
        assert held
        own = len(held.slots[self.mesh.get_local_rank()])

        def joined(part: Any) -> object:
            if isinstance(part, Tensor) and part.ndim > 2 and part.shape[:2] == (self._rows, own):
                return all_tokens(part, held, self.mesh)
            if isinstance(part, Tensor) and part.ndim == 2 and len(part) == self._rows * own:
                return all_tokens(part.reshape(self._rows, own, -1), held, self.mesh).flatten(0, 1)
            return part

        if not isinstance(output, Mapping):
            return tuple(tuple(map(joined, item)) if type(item) is tuple else item for item in output)
        kept = {key: _NO_CACHE if key in CACHES else item for key, item in output.items()}
        return type(output)(**{key: tuple(map(joined, v)) if type(v) is tuple else v for key, v in kept.items()})
