"""Rank 0 works out which rank writes what, from what each one holds.

Ranks with equal tables are handled together, and so are tensors that are cut alike. The work is that of the distinct
tables plus ranks times cuts: never ranks times tensors, nor ranks times ranks.
"""

from __future__ import annotations

import contextlib
import gc
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from hyper_parallel.checkpoint.inventory import are_apart
from hyper_parallel.checkpoint.manifest import GroupRecord, Partition, StateRecord, TensorRecord, model_key
from hyper_parallel.errors import listed
from hyper_parallel.transport.wire import Json

_Members = tuple[tuple[int, int], ...]  # each table that has a tensor, with the tensor's cut in that table


class WriteItem(NamedTuple):
    """A rank's place among those that hold one box of a partition."""

    partition: int
    cut: int
    keys: list[str] | None  # None: all of the cut that no other duty names
    position: int
    holders: int


def turns(partition: int, keys: Sequence[str], buffers: set[str]) -> Iterator[tuple[str, int]]:
    """Replicas share the writing. Buffers such as running means may differ among them: the lowest rank's are kept."""
    for index, key in enumerate(sorted(keys)):
        yield key, 0 if key in buffers else partition + index


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    """A plan is many small objects and no garbage. In a large job, collections took three quarters of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class SavePlan:
    @_without_gc()
    def __init__(self, tables: list[Any], ranks: list[tuple[int, Any]]) -> None:
        """`ranks` has, for each rank, the index of its table and its box of each cut."""
        self.partitions: list[Partition] = []
        self.tensors: dict[str, TensorRecord] = {}
        self.keys: list[list[str]] = []  # of each partition
        self.write_items: list[list[WriteItem]] = [[] for _ in ranks]
        self._tables, self._ranks = tables, ranks
        self._users: defaultdict[int, list[int]] = defaultdict(list)
        for rank, (table, _) in enumerate(ranks):
            self._users[table].append(rank)
        alike = self._group_tensors()
        # The largest set of keys in a cut goes unnamed, which keeps the answers short.
        unnamed = {member: members for members in sorted(alike, key=lambda m: len(alike[m])) for member in members}
        buffers = {key for table in tables for key in table["buffers"]}
        for members, keys in alike.items():
            self._add_partition(members, keys, buffers, {m for m in members if unnamed[m] is members})
        self.aliases = {
            alias: name
            for table in tables
            for alias, name in table["aliases"].items()
            if model_key(alias) not in self.tensors
        }
        self.groups, self.optimizer = self._merge_optimizers()

    def check_replicas(self, samples: list[dict[str, list[float]]]) -> None:
        """Refuse different weights under one name."""
        for number, partition in enumerate(self.partitions):
            for holders in partition.holders:
                found = [(rank, samples[rank][str(number)]) for rank in holders if str(number) in samples[rank]]
                for rank, sample in found[1:]:
                    first, expected = found[0]
                    if are_apart(sample, expected):
                        names = [
                            k.removeprefix(model_key("")) for k in self.keys[number] if k.startswith(model_key(""))
                        ]
                        raise ValueError(
                            f"Ranks {first} and {rank} hold different values under the same name, among "
                            f"{listed(names, most=6)}. Replicas must start from one seed and share their gradients. "
                            "Pipeline stages must keep the whole model's names, or be passed as {prefix: part}."
                        )

    def _group_tensors(self) -> dict[_Members, list[str]]:
        members: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        kinds: dict[str, tuple[int, str, Any]] = {}
        for number, table in enumerate(self._tables):
            for key, (dtype, cut) in table["tensors"].items():
                shape = table["shapes"][cut]
                first, first_dtype, first_shape = kinds.setdefault(key, (number, dtype, shape))
                if (dtype, shape) != (first_dtype, first_shape):
                    raise ValueError(
                        f"'{key}' is {first_dtype} {tuple(first_shape)} on rank {self._users[first][0]} but {dtype} "
                        f"{tuple(shape)} on rank {self._users[number][0]}. Give different tensors different names."
                    )
                members[key].append((number, cut))
        alike: defaultdict[_Members, list[str]] = defaultdict(list)
        for key, found in members.items():
            alike[tuple(found)].append(key)
        return alike

    def _add_partition(
        self, members: _Members, keys: list[str], buffers: set[str], unnamed: set[tuple[int, int]]
    ) -> None:
        number = len(self.partitions)
        holders: defaultdict[tuple[Any, Any], list[tuple[int, int, list[str] | None]]] = defaultdict(list)
        for table, cut in members:
            named = None if (table, cut) in unnamed else keys
            for rank in self._users[table]:
                if box := self._ranks[rank][1][cut]:
                    holders[tuple(box[0]), tuple(box[1])].append((rank, cut, named))
        for found in holders.values():
            found.sort()
            for position, (rank, cut, named) in enumerate(found):
                self.write_items[rank].append(WriteItem(number, cut, named, position, len(found)))
        table, cut = members[0]
        partition = Partition.model_construct(
            shape=list(self._tables[table]["shapes"][cut]),
            starts=[list(start) for start, _ in holders],
            stops=[list(stop) for _, stop in holders],
            holders=[[holder[0] for holder in found] for found in holders.values()],
        )
        if not partition.is_exact():
            raise ValueError(
                f"The ranks' parts of {listed(keys, most=6)} leave gaps or overlap. Every rank must pass all that it "
                "holds of the model and its optimizers, and ranks that share a name must shard it alike."
            )
        self.partitions.append(partition)
        self.keys.append(keys)
        for key, turn in turns(number, keys, buffers):
            self.tensors[key] = TensorRecord(dtype=self._tables[table]["tensors"][key][0], partition=number, turn=turn)

    def _merge_optimizers(self) -> tuple[list[GroupRecord], dict[str, StateRecord]]:
        groups: list[Any] = []
        states: Json = {}
        for table in self._tables:
            groups += [group for group in table["groups"] if group not in groups]
            numbers = [groups.index(group) for group in table["groups"]]
            for name, state in table["optimizer"].items():
                if name not in states or len(state["tensors"]) > len(states[name]["tensors"]):
                    states[name] = {**state, "group": numbers[state["group"]]}
        return [GroupRecord(**group) for group in groups], {name: StateRecord(**s) for name, s in states.items()}
