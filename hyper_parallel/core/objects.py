"""Python values between ranks.

`ObjectCollectives` lets all ranks take a step together, so that an error on one is raised on all. Its values are small
JSON, and go through the job's coordinator with no collective: so a background thread may use it while training goes
on, and a job on accelerators needs no host transport. `from_first` and `to_first` carry arrays too, by an all-to-all.
Nothing is pickled.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from hyper_parallel.core.codec import decode, encode
from hyper_parallel.errors import CheckpointError, CheckpointMismatchError, CommunicationError, DamagedCheckpointError
from hyper_parallel.platform import get_platform, memory
from hyper_parallel.platform.common.collectives import ranges_of
from hyper_parallel.runtime import get_rank, get_world_size
from hyper_parallel.runtime.process_group import current_world
from hyper_parallel.transport.wire import Json, name_ranks
from hyper_parallel.transport.world import World

R = TypeVar("R")

_FAN_IN = 32  # reports climb a tree, so that no rank waits for thousands of round trips
_KEPT_ERRORS = (
    CheckpointMismatchError,
    DamagedCheckpointError,
    FileNotFoundError,
    FileExistsError,
    ImportError,
    TypeError,
    ValueError,
    CheckpointError,
)
_sittings: weakref.WeakKeyDictionary[World, Iterator[int]] = weakref.WeakKeyDictionary()


class ObjectCollectives:
    def __init__(self, doing: str, world: World | None = None) -> None:
        """Every rank must make it, on its main thread. `doing` completes "rank 3 is ..."."""
        self.world, self.doing = world or current_world(), doing
        self.rank, self.size = self.world.rank, self.world.size
        if self.size > 1:
            self.world.monitor.barrier(doing)  # names a rank that is doing something else
        self._name = f"checkpoint/{next(_sittings.setdefault(self.world, itertools.count()))}"
        self._rounds = itertools.count()

    def together(self, work: Callable[[], R]) -> R:
        """The result of this rank's work, once it has succeeded on all."""
        results = []
        self.consult(lambda: results.append(work()), lambda reports: reports)
        return results[0]

    def on_first(self, work: Callable[[], Any]) -> Any:
        """The result, as JSON, of work that only rank 0 does."""
        return self.consult(lambda: None, lambda reports: [work()] * self.size)

    def consult(self, report: Callable[[], Any], decide: Callable[[list[Any]], list[Any]]) -> Any:
        """Rank 0 turns the reports of all ranks into an answer for each. Both are JSON."""
        key, cause = f"{self._name}/{next(self._rounds)}", None
        try:
            outcome = {"value": report()}
        except CommunicationError:
            raise
        except Exception as error:
            outcome, cause = _failure(error), error
        outcomes = self._climb(key, outcome)
        if self.rank == 0:
            answers, late_cause = self._rule([outcomes[str(rank)] for rank in range(self.size)], decide)
            self._answer(key, answers)
            answer, cause = answers[0], cause or late_cause
        else:
            answer = self._receive(f"{key}/answer", 0)
        if "error" in answer:
            raise _KEPT_ERRORS[answer["error"]](answer["text"]) from cause
        return answer["value"]

    def consult_distinct(
        self, common: object, own: object, decide: Callable[[list[Any], list[tuple[int, Any]]], list[Any]]
    ) -> Any:
        """As `consult`, for a large report `common` that many ranks share: each distinct one travels once.

        `decide` gets the distinct ones, and for each rank the index of its own among them, with its `own`.
        """
        senders: dict[str, int] = {}
        firsts: list[Any] = []

        def choose_senders(reports: list[Any]) -> list[bool]:
            firsts.extend(reports)
            return [senders.setdefault(digest, rank) == rank for rank, (digest, _) in enumerate(reports)]

        def decide_all(reports: list[object]) -> list[object]:
            index = {digest: number for number, digest in enumerate(senders)}
            return decide([reports[rank] for rank in senders.values()], [(index[d], mine) for d, mine in firsts])

        sends = self.consult(lambda: [hashlib.sha256(json.dumps(common).encode()).hexdigest(), own], choose_senders)
        return self.consult(lambda: common if sends else None, decide_all)

    def _climb(self, key: str, outcome: Json) -> Json:
        outcomes = {str(self.rank): json.loads(json.dumps(outcome))}
        for child in range(self.rank * _FAN_IN + 1, min((self.rank + 1) * _FAN_IN + 1, self.size)):
            outcomes.update(self._receive(f"{key}/report/{child}", child))
        if self.rank:
            self.world.monitor.send([(self.rank - 1) // _FAN_IN], f"{key}/report/{self.rank}", json.dumps(outcomes))
        return outcomes

    def _answer(self, key: str, answers: list[Json]) -> None:
        """An answer that many ranks share is written and sent once."""
        texts: dict[int, str] = {}
        readers: dict[str, list[int]] = {}
        for rank in range(1, self.size):
            if (same := id(answers[rank].get("value", answers[rank]))) not in texts:
                texts[same] = json.dumps(answers[rank])
            readers.setdefault(texts[same], []).append(rank)
        for text, ranks in readers.items():
            self.world.monitor.send(ranks, f"{key}/answer", text)

    def _receive(self, key: str, source: int) -> Any:
        return json.loads(self.world.monitor.receive(key, self.doing, [source]))

    def _rule(
        self, outcomes: list[Json], decide: Callable[[list[object]], list[object]]
    ) -> tuple[list[Json], Exception | None]:
        failed = [rank for rank, outcome in enumerate(outcomes) if "error" in outcome]
        if failed:
            first = outcomes[failed[0]]
            where = f" (on {name_ranks(failed)}, while {self.doing})" if len(failed) < self.size else ""
            return [{**first, "text": first["text"] + where}] * self.size, None
        try:
            return [{"value": value} for value in decide([outcome["value"] for outcome in outcomes])], None
        except Exception as error:
            return [_failure(error)] * self.size, error


def _failure(error: Exception) -> Json:
    for index, kind in enumerate(_KEPT_ERRORS):
        if isinstance(error, kind):
            return {"error": index, "text": str(error)}
    return {"error": _KEPT_ERRORS.index(CheckpointError), "text": f"{type(error).__name__}: {error}"}


def from_first(work: Callable[[], R], like: Callable[[], object] = tuple) -> R:
    """The result of work that only rank 0 does. If it raises, all ranks do. `like` is that of `decode`."""
    size = get_world_size()
    if get_rank():
        kind, result = decode(_deal([b""] * size)[0], like)
        if kind:
            raise {"TypeError": TypeError, "ValueError": ValueError}.get(kind, RuntimeError)(result)
        return cast(R, result)
    try:
        result = work()
        message = encode(("", result))
    except Exception as error:
        _deal([encode((type(error).__name__, f"On rank 0: {type(error).__name__}: {error}"))] * size)
        raise
    _deal([b"", *[message] * (size - 1)])
    return result


def to_first(value: R, like: Callable[[], object] = tuple) -> list[R]:
    """Every rank's value on rank 0, and nothing on the others."""
    messages = _deal([encode(value), *[b""] * (get_world_size() - 1)])
    return [decode(message, lambda: (like(), value)) for message in messages]


def _deal(messages: Sequence[bytes]) -> list[bytes]:
    """Send each rank its message, and return those received that are not empty."""
    group = get_platform().comm.group(None, "cpu", "verify")
    doing, ones, sent = "handing round what verify has seen", [1] * group.size, list(map(len, messages))
    received = memory.to_numpy(group.all_to_all(memory.from_numpy(np.array(sent), "cpu"), ones, ones, doing)()[0])
    # One byte more for each, so that no tensor is empty.
    joined = memory.from_numpy(np.frombuffer(b"".join(message + b"." for message in messages), np.uint8), "cpu")
    lengths = (received + 1).tolist()
    data = memory.to_numpy(group.all_to_all(joined, [n + 1 for n in sent], lengths, doing)()[0])
    return [data[run.start : run.stop - 1].tobytes() for run in ranges_of(lengths) if len(run) > 1]
