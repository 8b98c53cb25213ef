"""Finds where a backward graph forks into the gradients of its inputs and those of its weights.

Both frameworks show their graph the same way: a node lists its `next_functions` and takes a hook.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

Edge = tuple[Any, int]  # a node, and which of its incoming gradients


class Fork:
    """A node on the way to the inputs that also leads to weights, such as that of a matrix product."""

    def __init__(self, node: Any, input_slots: list[int], weight_edges: dict[int, Edge], is_custom: bool) -> None:
        self.node, self.input_slots, self.weight_edges = node, input_slots, weight_edges
        self._is_custom = is_custom
        self.incoming: Sequence[Any] = ()  # what it must be run with again, if it left weight gradients out
        self.finished: list[tuple[Edge, Any]] = []  # otherwise, those gradients

    def observe(self, results: Sequence[object], incoming: Sequence[object]) -> None:
        given = [(edge, results[slot]) for slot, edge in self.weight_edges.items() if results[slot] is not None]
        if self._is_custom or len(given) == len(self.weight_edges):
            self.finished = given
        elif any(grad is not None for grad in incoming):
            self.incoming = incoming


def find_forks(
    roots: Sequence[object], is_anchor: Callable[[object], bool], key: Callable[[object], int], custom: type
) -> tuple[list[Fork], list[bool]]:
    """The forks below `roots`, those nearest the outputs first, and for each root whether it leads to the anchor."""
    leads: dict[int, bool] = {}
    forks: list[Fork] = []
    alive = []  # a key may be the address of a wrapper
    stack: list[tuple[Any, Any]] = [(root, None) for root in roots if root is not None]
    while stack:
        node, edges = stack.pop()
        if edges is None:
            if key(node) not in leads:
                alive.append(node)
                edges = node.next_functions
                leads[key(node)] = not edges and is_anchor(node)
                if edges:
                    stack.append((node, edges))
                    stack += [(child, None) for child, _ in edges if child is not None]
            continue
        inputs, weights = [], {}
        for slot, edge in enumerate(edges):
            if edge[0] is not None:
                if leads[key(edge[0])]:
                    inputs.append(slot)
                else:
                    weights[slot] = edge
        if inputs:
            leads[key(node)] = True
            if weights:
                forks.append(Fork(node, inputs, weights, isinstance(node, custom)))
    return forks[::-1], [root is not None and leads[key(root)] for root in roots]


@contextlib.contextmanager
def observing(forks: Sequence[Fork]) -> Iterator[None]:
    handles = [fork.node.register_hook(fork.observe) for fork in forks]
    try:
        yield
    finally:
        for handle in handles:  # a hook holds its fork, which holds the node: the graph would never be freed
            handle.remove()
