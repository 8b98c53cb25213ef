"""A thread on rank 0 through which ranks meet, swap small values and learn of each other's failures.

It blocks on no rank, and a message costs it the same in a job of any size.
"""

from __future__ import annotations

import contextlib
import json
import selectors
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from hyper_parallel.transport.blame import Whereabouts, blame
from hyper_parallel.transport.clock import awake, ticks
from hyper_parallel.transport.divergence import DivergenceDetector, Failure, Overdue
from hyper_parallel.transport.door import Door, Visitor
from hyper_parallel.transport.lobby import Lobby
from hyper_parallel.transport.rank_sets import unpack
from hyper_parallel.transport.wire import Wire, line

_REVIEW_SECONDS = 0.1
_LAST_WORDS_SECONDS = 5.0


def roll_call_seconds(size: int) -> float:
    return 1 + size / 2000


class Coordinator:
    def __init__(self, doors: Iterable[Door], size: int, timeout: float) -> None:
        self._size, self._timeout = size, timeout
        self._selector = selectors.DefaultSelector()
        self.lobby = Lobby(self._selector, size, timeout)
        self.lobby.new_doors.extend(doors)
        self._detector = DivergenceDetector(timeout)
        self._ranks: dict[Wire, int] = {}
        self._wires: dict[int, Wire] = {}
        self._groups: dict[tuple[int, int], str] = {}
        self._values: dict[str, str] = {}
        self._fetchers: defaultdict[str, list[Wire]] = defaultdict(list)
        self._arrivals: defaultdict[str, list[Wire]] = defaultdict(list)
        self._overdue: tuple[Overdue, float] | None = None  # and when the roll was called for it
        self._answers: dict[int, Whereabouts] = {}
        self._verdict: Failure | None = None
        self._running = True
        self._thread = threading.Thread(target=self._serve, name="hyper_parallel coordinator", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._running = False
        self._thread.join()

    def _serve(self) -> None:
        reviewed, running = -1.0, True
        while running:
            running = self._running  # one more round, for what rank 0 said just before it left
            if awake() - reviewed > _REVIEW_SECONDS and not self._verdict:
                reviewed = awake()
                self._review()
            self._round(_REVIEW_SECONDS if running else 0)
        self.lobby.close()
        for tick in ticks(0 if self._verdict else _LAST_WORDS_SECONDS):
            if not any(wire.unsent for wire in self._ranks):
                break
            self._round(tick)
        for wire in self._ranks:
            wire.socket.close()
        self._selector.close()

    def _round(self, seconds: float) -> None:
        for key, events in self._selector.select(seconds):
            if isinstance(key.data, Wire):
                self._attend(key.data, events)
            elif isinstance(key.data, Visitor):
                if joined := self.lobby.hear(key.data):
                    self._admit(*joined)
            else:
                self._rule(self.lobby.accept(key.data))

    def _review(self) -> None:
        self._rule(self.lobby.review() or self._detector.deserted())
        if not self._overdue:
            self._call_the_roll(self._detector.overdue())
        elif awake() - self._overdue[1] > roll_call_seconds(self._size):
            self._blame()

    def _attend(self, wire: Wire, events: int) -> None:
        try:
            for kind, *fields in wire.receive() if events & selectors.EVENT_READ else ():
                self._handle(wire, self._ranks[wire], kind, fields)
            if events & selectors.EVENT_WRITE:
                wire.flush()
                if not wire.unsent:
                    self._selector.modify(wire.socket, selectors.EVENT_READ, wire)
        except (OSError, ValueError, TypeError, LookupError, RecursionError) as error:
            self._selector.unregister(wire.socket)
            wire.socket.close()
            self._wires.pop(rank := self._ranks.pop(wire), None)
            if not isinstance(error, OSError):
                text = f"rank 0 cannot read what rank {rank} sent ({error!r:.80}). Install one version on all hosts."
                self._rule(Failure("lost", text))
            elif rank not in self._detector.finished:
                self._rule(Failure("lost", wire.why_lost(rank)))

    def _admit(self, wire: Wire, rank: int, failure: Failure | None, messages: list[list[Any]]) -> None:
        self._selector.register(wire.socket, selectors.EVENT_READ, wire)
        self._ranks[wire], self._wires[rank] = rank, wire
        if self._verdict:
            self._tell([wire], "verdict", *self._verdict)
        self._rule(failure)
        if not self._verdict and (seats := self.lobby.seats()):
            self.lobby.close()
            for each, number in self._ranks.items():
                self._tell([each], "value", "seat", json.dumps(seats[number]))
        for kind, *fields in messages:
            self._handle(wire, rank, kind, fields)

    def _handle(self, wire: Wire, rank: int, kind: str, fields: list[Any]) -> None:
        if kind == "group":
            self._groups[rank, fields[0]] = sys.intern(fields[1])
        elif kind == "steps":
            self._rule(self._detector.report(rank, self._groups[rank, fields[0]], fields[1]))
        elif kind == "send":
            self._tell([self._wires[to] for to in unpack(fields[0]) if to in self._wires], "value", *fields[1:])
        elif kind == "publish":
            self._values[fields[0]] = fields[1]
            self._tell(self._fetchers.pop(fields[0], []), "value", *fields)
        elif kind == "fetch":
            if fields[0] in self._values:
                self._tell([wire], "value", fields[0], self._values[fields[0]])
            else:
                self._fetchers[fields[0]].append(wire)
        elif kind == "arrive":
            self._arrivals[fields[0]].append(wire)
            if len(self._arrivals[fields[0]]) == fields[1]:
                self._tell(self._arrivals.pop(fields[0]), "value", fields[0], "")
        elif kind == "overdue":
            self._call_the_roll(Overdue(rank, *fields))
        elif kind == "here":
            self._answers[rank] = Whereabouts(*fields)
            if len(self._answers) >= len(self._ranks):
                self._blame()
        elif kind == "verdict" and not self._verdict:
            self._rule(self._detector.deserted() or Failure(*fields))
        elif kind == "finished":
            self._detector.finished.add(rank)
            if rank == 0:  # from now on a closed connection is no failure
                self._rule(self._detector.deserted())
                self._tell(self._ranks, "value", "goodbye", "")
            if len(self._detector.finished) == self._size:
                self._rule(self._detector.deserted())
                self._tell(self._ranks, "value", "finished", "")

    def _call_the_roll(self, overdue: Overdue | None) -> None:
        if overdue and not self._overdue:
            self._overdue = overdue, awake()
            self._tell(self._ranks, "roll call")

    def _blame(self) -> None:
        if self._overdue and not self._verdict:
            answers = self._answers | dict.fromkeys(self._detector.finished, Whereabouts("has finished", []))
            self._rule(blame(self._overdue[0], answers, self._detector.stalls(), self._timeout))

    def _rule(self, failure: Failure | None) -> None:
        if failure and not self._verdict:
            self._verdict = failure
            self._tell(self._ranks, "verdict", *failure)

    def _tell(self, wires: Iterable[Wire], kind: str, *fields: object) -> None:
        data = line(kind, *fields)  # one copy, however many have yet to read it
        for wire in wires:
            if wire in self._ranks:
                with contextlib.suppress(OSError):  # reading notices a closed connection
                    wire.send_line(data)
                    if wire.unsent:
                        self._selector.modify(wire.socket, selectors.EVENT_READ | selectors.EVENT_WRITE, wire)
