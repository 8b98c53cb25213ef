"""Records a group's calls and waits. A job that is not traced has none of this in its way."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any

from hyper_parallel.platform.api import Group
from hyper_parallel.transport.trace import Tracer


class TracedGroup:
    """Acts as the group that it is given. Every call that says what it is `doing` goes into the trace."""

    def __init__(self, group: Group[Any], name: str, tracer: Tracer, bytes_sent: Counter[str]) -> None:
        self._group, self._name, self._tracer, self._bytes_sent = group, name, tracer, bytes_sent
        for call, member in vars(Group).items():
            if inspect.isfunction(member) and "doing" in (names := list(inspect.signature(member).parameters)[1:]):
                setattr(self, call, self._traced(call, names.index("doing")))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_group"), name)

    def __repr__(self) -> str:
        return repr(self._group)

    def _traced(self, call: str, place: int) -> Callable[..., object]:
        start, add = getattr(self._group, call), self._tracer.add

        def traced(*args: Any, **kwargs: Any) -> object:
            doing, before = args[place] if place < len(args) else kwargs["doing"], self._bytes_sent[self._name]
            label = f"{'wait' if call == 'barrier' else call}: {doing}"
            add("B", label, cat=call, args={"group": self._name})
            try:
                result = start(*args, **kwargs)
            finally:
                add("E", label, cat=call, args={"bytes_sent": self._bytes_sent[self._name] - before})
            return self._traced_wait(result, call, doing) if callable(result) else result

        return traced

    def _traced_wait(self, wait: Callable[[], object], call: str, doing: str) -> Callable[[], object]:
        add, flight, label = self._tracer.add, f"in flight: {call} on {self._name}", f"wait: {doing}"
        number = {"local": next(self._tracer.numbers)}
        add("b", flight, cat=call, id2=number, args={"doing": doing})

        def traced_wait() -> object:
            add("B", label, cat=call, args={"group": self._name})
            try:
                return wait()
            finally:
                add("E", label, cat=call)
                add("e", flight, cat=call, id2=number)

        return traced_wait
