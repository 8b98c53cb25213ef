"""Finds the ties between stages that nobody named, from the clues of all ranks. All come to the same result."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.pipeline.stage import PipelineStage
from hyper_parallel.pipeline.tie_clues import Clue, find_clues
from hyper_parallel.platform import Group, memory

Copies = list[tuple[int, str]]  # each a stage and a parameter's name in it


class Findings(NamedTuple):
    certain: list[Copies]
    likely: list[Copies]
    was_deferred: bool  # whether some weights had no values to compare


def search(stages: Sequence[PipelineStage]) -> Findings:
    """All ranks of the pipeline call it together."""
    if stages[0].num_stages == 1:
        return Findings([], [], False)
    unnamed = [stage for stage in stages if not stage.names_its_ties]
    is_deferred = any(memory.device_of(p) == "meta" for stage in unnamed for p in stage.parameters())
    own = find_clues(stages), [stage.stage_index for stage in unnamed], is_deferred
    reports = gathered(own, stages[0].group, "setting up a pipeline")
    alike: dict[tuple[str, str], list[tuple[int, Clue]]] = {}
    for rank, (clues, _, _) in enumerate(reports):
        for clue in map(Clue._make, clues):
            alike.setdefault((clue.kind, clue.key), []).append((rank, clue))
    verdicts = [(_is_certain(members), {(c.stage, c.name) for _, c in members}) for members in alike.values()]
    certain = _merged(copies for verdict, copies in verdicts if verdict)
    open_stages = {index for _, indices, _ in reports for index in indices}
    likely = [
        copies
        for copies in _merged(copies for verdict, copies in verdicts if verdict is False)
        if not any(set(copies) <= set(tie) for tie in certain) and any(stage in open_stages for stage, _ in copies)
    ]
    return Findings(certain, likely, any(report[2] for report in reports))


def gathered(value: object, group: Group, doing: str) -> list[Any]:
    """Each rank's JSON value."""

    def joined(array: Any) -> Any:
        piece = memory.from_numpy(array, group.device_type)
        return memory.to_numpy(group.all_gather([piece], [(group.size, len(array))], doing)()[0])

    text = json.dumps(value).encode()
    longest = int(joined(np.array([len(text)], np.int64)).max())
    return [json.loads(row.tobytes()) for row in joined(np.frombuffer(text.ljust(longest), np.uint8))]


def _is_certain(members: Sequence[tuple[int, Clue]]) -> bool | None:
    """Of the weights with one key: True if they are tied, False if they may well be, and otherwise None."""
    clues = [clue for _, clue in members]
    if len({clue.stage for clue in clues}) < 2 or len({(rank, clue.identity) for rank, clue in members}) < 2:
        return None
    kind, details, is_strong = clues[0].kind, {clue.detail for clue in clues}, any(clue.is_strong for clue in clues)
    if kind == "words":
        return len(details) == 1  # with other values, a checkpoint may have untied them
    if kind == "values":
        return is_strong if "embedding" in details else None
    if kind == "model" and len(details) == 1 and "" not in details and len(dict(members)) > 1:
        return False if is_strong else None  # the ranks took the same parts, so each built a model of its own
    return is_strong


def _merged(sets: Iterable[set[tuple[int, str]]]) -> list[Copies]:
    """Those that overlap become one."""
    merged: list[set[tuple[int, str]]] = []
    for copies in sets:
        overlapping = [other for other in merged if other & copies]
        merged = [*(other for other in merged if not other & copies), copies.union(*overlapping)]
    return sorted(map(sorted, merged))
