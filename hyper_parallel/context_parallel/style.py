"""The style that cuts the sequence among ranks around an attention core."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hyper_parallel.context_parallel import probe
from hyper_parallel.context_parallel.collective import Attend, check_heads, gathered_attention, ulysses_attention
from hyper_parallel.context_parallel.masks import whole_mask
from hyper_parallel.context_parallel.ring import ring_attention
from hyper_parallel.context_parallel.tokens import Arrangement
from hyper_parallel.core.style import Change, ParallelStyle, Site
from hyper_parallel.core.wrap import Kwargs, Method, computes_as, forward_name
from hyper_parallel.nn import AttentionCore, AttentionMask
from hyper_parallel.platform import Module, Tensor, autograd, memory, modules, ops
from hyper_parallel.platform.common.tree import tree_leaves
from hyper_parallel.platform.common.walk import named_parameters

MODES = ("ulysses", "gather", "ring")
_PLANNED = "_hyper_parallel_context"


class ContextParallel(ParallelStyle):
    """For a module that maps queries, keys and values to their attention, when each rank holds some of the tokens.

    They are [batch, heads, seq, head_dim], or [batch, seq, heads, head_dim] with `sequence_dim=1`. Ranks hold
    consecutive runs of the sequence, or with `balanced_inputs` what `shard_sequence(..., balanced=True)` gives.

    Mode "ulysses" runs the module on the whole sequence. "gather" and "ring" compute attention themselves: for a module
    of your own they find out whether it is causal, take its `window` and `scale` from here, and check the result.
    `heads`, the query heads that reach the module, lets a count that does not fit be refused at planning time.
    """

    replicates_parameters = False  # the ranks hold different tokens, so fully_shard sums over them

    def __init__(
        self,
        mode: str = "ulysses",
        *,
        balanced_inputs: bool = False,
        sequence_dim: int = 2,
        window: int | None = None,
        scale: float | None = None,
        heads: int | None = None,
    ) -> None:
        if mode not in MODES:
            raise ValueError(f"ContextParallel's mode is one of {', '.join(map(repr, MODES))}, not {mode!r}.")
        if sequence_dim not in (1, 2):
            raise ValueError(f"sequence_dim is 2 if heads come before tokens and 1 otherwise, not {sequence_dim!r}.")
        self.mode, self.balanced_inputs, self.sequence_dim = mode, balanced_inputs, sequence_dim
        self.window, self.scale, self.heads = AttentionMask(window=window).window, scale, heads

    def plan(self, site: Site) -> Change:
        if _PLANNED in vars(site.module):
            raise ValueError(f"{site.label} already has a ContextParallel style.")
        if next(named_parameters(modules, site.module), None) is not None:
            raise TypeError(
                f"ContextParallel goes on the module that maps queries, keys and values to their attention, but "
                f"{site.label} has parameters. Move that step into a submodule without any, and name that."
            )
        if computes_as(site.module, AttentionCore) and (self.window, self.scale, self.sequence_dim) != (None, None, 2):
            raise ValueError(f"{site.label} reads its rules from its mask. Leave out window, scale and sequence_dim.")
        if self.mode == "ulysses" and self.heads is not None:
            check_heads(self.heads, site.mesh.size(), site.label)
        return Change(around=_Core(self, site), finish=lambda: vars(site.module).update({_PLANNED: True}))


class _Core:
    def __init__(self, style: ContextParallel, site: Site) -> None:
        self._style, self._group, self._label = style, site.mesh.get_group(), site.label
        self._is_ours = computes_as(site.module, AttentionCore)
        self._names = list(inspect.signature(getattr(site.module, forward_name(site.module))).parameters)[:3]
        self._probed: dict[str, tuple[int, AttentionMask]] = {}  # by the other arguments: at what length, and the rules

    def __deepcopy__(self, memo: object) -> _Core:
        return self

    def __call__(self, module: Module, call: Method, /, *args: object, **kwargs: object) -> object:
        return autograd.untraced(self._attend, module, call, args, kwargs)

    def _attend(self, module: Module, call: Method, args: Sequence[object], kwargs: Kwargs) -> Tensor:
        style, group, label = self._style, self._group, self._label
        args = (*args, *[kwargs.pop(name) for name in self._names[len(args) :] if name in kwargs])
        query, key, value = inputs = self._checked(args[:3])
        held = Arrangement.found(group, query.shape, 2, style.balanced_inputs, f"the queries of {label}")
        rest = [self._whole(item, held) for item in args[3:]]
        named = {name: self._whole(item, held) for name, item in kwargs.items()}

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            output = call(*map(self._turned, (query, key, value)), *rest, **named)
            if not memory.is_tensor(output) or output.ndim != 4:
                raise TypeError(f"Under ContextParallel, {label} must return one tensor, laid out as its queries are.")
            return self._turned(output)

        others = [*rest, *named.values()]
        is_packed = any(isinstance(item, AttentionMask) and item.document_lengths is not None for item in others)
        setting = None if is_packed or tree_leaves(others) else repr((getattr(module, "training", None), rest, named))
        if style.mode == "ulysses":
            check_heads(query.shape[1], group.size, label)
            tried = setting or repr((getattr(module, "training", None), "with a mask"))
            if not self._is_ours and tried not in self._probed:
                _unrecorded(probe.check_heads_are_alike, attend, inputs, held.length, setting is None, label)
                self._probed[tried] = 0, AttentionMask()
            return self._turned(ulysses_attention(query, key, value, attend, group, held))
        scale = query.shape[3] ** -0.5 if style.scale is None else style.scale
        if self._is_ours:
            if len(others) > 1 or not set(named) <= {"mask"}:
                raise TypeError(f"{label} takes one AttentionMask after its values, and nothing else.")
            mask = (others[0] if others else None) or AttentionMask()
        else:
            mask = self._rules(attend, inputs, held.length, scale, setting)
        attention = ring_attention if style.mode == "ring" else gathered_attention
        return self._turned(attention(query, key, value, mask, scale, group, held))

    def _turned(self, tensor: Tensor) -> Tensor:
        return tensor if self._style.sequence_dim == 2 else ops.transpose(tensor, 1, 2)

    def _checked(self, inputs: Sequence[Any]) -> list[Tensor]:
        is_tensor = memory.is_tensor
        if len(inputs) < 3 or not all(is_tensor(item) and item.ndim == 4 for item in inputs):
            found = [tuple(item.shape) if is_tensor(item) else type(item).__name__ for item in inputs]
            raise TypeError(f"{self._label} must first take queries, keys and values of 4 dimensions, not {found}.")
        query, key, value = map(self._turned, inputs)
        if query.shape[2] != key.shape[2] or key.shape[:3] != value.shape[:3] or query.shape[1] % key.shape[1]:
            raise ValueError(
                f"ContextParallel needs self-attention with the tokens in dim {self._style.sequence_dim}, but "
                f"{self._label} got shapes {[tuple(item.shape) for item in inputs]}. Check sequence_dim, and turn "
                "any key-value cache off."
            )
        return [query, key, value]

    def _whole(self, item: object, held: Arrangement) -> Any:
        """An argument after the values, as one process would have passed it."""
        if isinstance(item, AttentionMask):
            return whole_mask(item, self._group, held, self._label)
        for tensor in tree_leaves(item):
            shape, length = tuple(tensor.shape), held.length
            fits = (
                shape[-1:] == (length,) and (len(shape) < 3 or shape[-2] in (1, length)) and shape[1:-2] in ((), (1,))
            )
            if self._is_ours or self._style.mode != "ulysses" or not fits or autograd.requires_grad(tensor):
                raise ValueError(
                    f"{self._label} got a tensor of shape {shape} after its values. Only mode 'ulysses' takes one, for "
                    f"a module of your own: a constant mask over all {length} tokens that is the same for every head. "
                    "In any mode, hyper_parallel.nn.AttentionCore takes padding and documents in an AttentionMask."
                )
        return item

    def _rules(
        self, attend: Attend, inputs: Sequence[Tensor], length: int, scale: float, setting: str | None
    ) -> AttentionMask:
        if setting is None:
            raise ValueError(
                f"Mode {self._style.mode!r} cannot tell what {self._label} does with padding or documents. Use "
                "hyper_parallel.nn.AttentionCore in its place, or mode 'ulysses'."
            )
        length = min(max(length, 2), probe.LONGEST_PROBE)
        if self._probed.get(setting, (0,))[0] < length:
            causal = AttentionMask(window=self._style.window)
            candidates = causal, replace(causal, causal=False)
            found = _unrecorded(probe.matching_mask, attend, inputs, length, candidates, scale, self._label)
            self._probed[setting] = length, found
        return self._probed[setting][1]


def _unrecorded(function: Method, *args: object) -> Any:
    """A probe runs once, so neither autograd nor a recompute's list of ops may see it."""
    with autograd.no_grad():
        return autograd.untraced(function, *args)
