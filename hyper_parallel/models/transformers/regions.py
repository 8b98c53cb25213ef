"""Finds where tensor parallelism can keep features split: from column-wise layers to the row-wise one that they feed.

The model's own plan says which layers to split. Without one, all that lie in such a region are.
"""

from __future__ import annotations

import fnmatch
import itertools
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from hyper_parallel.models.transformers.layers import expert_count, linear_layers
from hyper_parallel.models.transformers.twin import Flow, Twin, first_of, hooked
from hyper_parallel.recompute.hugging_face import is_model

_Sources = set[tuple[str, str]]


@dataclass(frozen=True)
class Region:
    """By full names. Whatever is whole and meets a rank's features gets only that rank's term of its gradient."""

    row: str
    columns: tuple[str, ...]
    inner: frozenset[str] = frozenset()  # the columns whose inputs lie in the region already
    entering: frozenset[str] = frozenset()  # layers that stay whole, and whose outputs go into it
    weights: frozenset[str] = frozenset()  # other parameters that only it uses
    is_closed: bool = True  # whether nothing else enters or leaves it

    @property
    def scope(self) -> str:
        """The innermost module that holds its layers."""
        paths = [name.split(".")[:-1] for name in (self.row, *self.columns)]
        return ".".join(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, zip(*paths)))


class Graph:
    """What each linear layer's input is made from."""

    def __init__(self, twin: Twin) -> None:
        self._flow, self._inputs, self._elsewhere = Flow(twin), dict[str, _Sources](), _Sources()
        self.layers = dict(linear_layers(twin.model))
        blocks = {call.name: twin.model.get_submodule(call.name) for call in twin.plain.calls}
        others = {name: m for name, m in twin.model.named_modules() if isinstance(m, nn.Embedding) or expert_count(m)}
        before = {layer: partial(self._arrive, name) for name, layer in self.layers.items()}
        after = {layer: partial(self._flow.cut, kind="layer", name=name) for name, layer in self.layers.items()}
        after |= {
            m: partial(self._leave, name, name in others) for name, m in (blocks | others).items() if m not in after
        }
        before |= {module: self._pass for name, module in others.items()}
        with Flow.recording(), hooked(before, after):
            self._elsewhere |= self._flow.sources(twin.run().result)
        self.planned = _planned(twin.model, self.layers)

    def is_read_directly(self, weight: str) -> bool:
        """Not through the layer that owns it, so that layer cannot hold a part of it."""
        return bool(self._users(("weight", weight)))

    def regions(self, block: str) -> list[Region]:
        names = [name for name in self._inputs if name.startswith(f"{block}.")]
        allowed = set(names if self.planned is None else self.planned.keys() & names)
        found: list[Region] = []
        for row in reversed(names):
            if row in allowed and (self.planned is None or "row" in self.planned[row]):
                feeding = [name for name in names if ("layer", name) in self._inputs[row]]
                columns = tuple(n for n in feeding if n in allowed and self._users(("layer", n)) == {row})
                if columns:
                    found.append(self._region(row, columns, frozenset(feeding) - set(columns)))
                    allowed -= {row, *columns}
        return found

    def _region(self, row: str, columns: tuple[str, ...], entering: frozenset[str]) -> Region:
        outputs = {("layer", name) for name in entering}
        inner = frozenset(name for name in columns if self._inputs[name] & outputs)
        sources = set().union(*(self._inputs[name] for name in (row, *inner))) - {("layer", n) for n in columns}
        weights = frozenset(name for kind, name in sources if kind == "weight")
        is_closed = all(
            (source in outputs or source[0] == "weight") and self._users(source) <= {row, *inner} for source in sources
        )
        return Region(row, columns, inner, entering, weights, is_closed)

    def _users(self, source: tuple[str, str]) -> set[str]:
        users = {name for name, sources in self._inputs.items() if source in sources}
        return users | {""} if source in self._elsewhere else users

    def _arrive(self, name: str, value: object) -> None:
        self._inputs.setdefault(name, set()).update(self._flow.sources(value))

    def _pass(self, value: object) -> None:
        self._elsewhere |= self._flow.sources(value)

    def _leave(self, name: str, is_opaque: bool, output: Any) -> object:
        sources = self._flow.sources(first_of(output))
        self._elsewhere |= {
            (k, n) for k, n in sources if not (is_opaque and k == "weight" and n.startswith(f"{name}."))
        }
        hidden = self._flow.cut(first_of(output), "other", name)
        return type(output)([hidden, *output[1:]]) if isinstance(output, tuple | list) else hidden


def _planned(model: nn.Module, layers: dict[str, nn.Module]) -> dict[str, str] | None:
    """The style of each linear layer in the plans of the model's configs. None if they name none in its layers."""
    styles: dict[str, str] = {}
    for prefix, module in model.named_modules():
        plan = getattr(module.config, "base_model_tp_plan", None) if is_model(module) else None
        for key, style in (plan or {}).items():
            pattern = f"{prefix}.{key}".lstrip(".")
            if "colwise" in style or "rowwise" in style:
                matches = (name for name in fnmatch.filter(layers, pattern) if name.count(".") == pattern.count("."))
                styles |= dict.fromkeys(matches, style)
    return styles or None
