"""Plays a schedule through with given costs, and with messages that take no time, and draws the result."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hyper_parallel.pipeline.actions import (
    BACKWARD,
    FORWARD,
    INPUT_GRAD,
    PASSES,
    WEIGHT_GRAD,
    Action,
    Message,
    Rows,
    message_made,
    message_needed,
    stage_ranks,
)

EQUAL_PASSES = {FORWARD: 1, INPUT_GRAD: 1, WEIGHT_GRAD: 1, BACKWARD: 2}
_COLOURS = {FORWARD: "#9ecae9", BACKWARD: "#f4b183", INPUT_GRAD: "#ffd966", WEIGHT_GRAD: "#a9d18e"}
_TERMINAL_COLOURS = {FORWARD: 153, BACKWARD: 216, INPUT_GRAD: 221, WEIGHT_GRAD: 150}
_MOST_COLUMNS = 40  # for one action, however unequal the costs
_LEFT, _ROW, _LETTER = 52, 26, 7  # pixels


class Span(NamedTuple):
    action: Action
    start: float
    end: float


def simulate(rows: Rows, costs: Mapping[str, float] = EQUAL_PASSES) -> list[list[Span]]:
    """When each rank runs each action, starting it as soon as it can."""
    homes = stage_ranks(rows)
    spans: list[list[Span]] = [[] for _ in rows]
    ready: dict[Message | None, float] = {None: 0}
    awake = set(range(len(rows)))
    while awake:
        rank = awake.pop()
        row, done = rows[rank], spans[rank]
        while len(done) < len(row) and (needed := message_needed(row[len(done)], len(homes))) in ready:
            action = row[len(done)]
            start = max(ready[needed], done[-1].end if done else 0)
            done.append(Span(action, start, start + costs[action.kind]))
            if made := message_made(action, len(homes)):
                ready[made] = done[-1].end
                awake.add(homes[made.target])
    stuck = {rank: row[len(done)] for rank, (row, done) in enumerate(zip(rows, spans)) if len(done) < len(row)}
    if stuck:
        raise ValueError(f"The schedule would deadlock: {_cycle(stuck, homes)}. Move the awaited work earlier.")
    return spans


def _cycle(stuck: dict[int, Action], homes: dict[int, int]) -> str:
    """The ranks that wait for each other, without those that only wait for them."""
    waits: dict[int, str] = {}
    rank = min(stuck)
    while rank not in waits:
        needed = message_needed(stuck[rank], len(homes))
        assert needed
        waits[rank] = f"rank {rank} waits at {stuck[rank]} for {needed}"
        rank = homes[needed.source]
    return "; ".join(list(waits.values())[list(waits).index(rank) :])


@dataclass(frozen=True)
class Timeline:
    spans: list[list[Span]]  # for each rank: (action, start, end)

    @property
    def makespan(self) -> float:
        return max(row[-1].end for row in self.spans)

    @property
    def bubble(self) -> float:
        """Idle time over busy time, of all ranks together."""
        busy = sum(span.end - span.start for row in self.spans for span in row)
        return (self.makespan * len(self.spans) - busy) / busy

    def text(self, colour: bool = False) -> str:
        """One line a rank, with dots where it is idle. `colour` adds a terminal's escape codes."""
        labels, scale = self._layout()
        lines = []
        for rank, row in enumerate(self.spans):
            line, column = f"rank {rank:<{len(str(len(self.spans) - 1))}} ", 0
            for action, start, end in row:
                left, right = round(start * scale), round(end * scale)
                cell = labels[action].ljust(right - left, " " if colour else "-")[: max(0, right - left - 1)]
                cell = f"\x1b[30;48;5;{_TERMINAL_COLOURS[action.kind]}m{cell}\x1b[0m" if colour else cell
                line, column = line + "." * (left - column) + (cell + " " if right > left else ""), right
            lines.append((line + "." * (round(self.makespan * scale) - column)).rstrip())
        return "\n".join(lines)

    def svg(self) -> str:
        labels, columns = self._layout()
        scale = columns * _LETTER
        kinds = [kind for kind in PASSES if any(action.kind == kind for action in labels)]
        width = max(_LEFT + round(self.makespan * scale) + 8, _LEFT + 140 * len(kinds) + 150)
        legend = _ROW * len(self.spans) + 14
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{legend + 22}" '
            f'viewBox="0 0 {width} {legend + 22}" font-family="sans-serif" font-size="11">',
            '<rect width="100%" height="100%" fill="#fff"/>',
        ]
        for rank, row in enumerate(self.spans):
            top = 6 + rank * _ROW
            parts += [_text(6, top + 16, f"rank {rank}"), _box(_LEFT, top, self.makespan * scale, _ROW - 2, "#eee")]
            for action, start, end in row:
                parts.append(_box(_LEFT + start * scale, top, (end - start) * scale, _ROW - 2, _COLOURS[action.kind]))
                parts.append(_text(_LEFT + (start + end) * scale / 2, top + 16, labels[action], "middle"))
        for place, kind in enumerate(kinds):
            left = _LEFT + 140 * place
            parts += [_box(left, legend, 14, 14, _COLOURS[kind]), _text(left + 19, legend + 11, PASSES[kind])]
        parts.append(_text(width - 8, legend + 11, f"idle / busy = {self.bubble:.3f}", "end"))
        return "\n".join([*parts, "</svg>\n"])

    def __str__(self) -> str:
        return self.text()

    def _layout(self) -> tuple[dict[Action, str], float]:
        """Each action's label, and the columns for a unit of time."""
        spans = [span for row in self.spans for span in row]
        one_stage_a_rank = all(span.action.stage == rank for rank, row in enumerate(self.spans) for span in row)
        labels = {a: f"{a.kind}{a.microbatch}" if one_stage_a_rank else str(a) for a, _, _ in spans}
        lengths = [span.end - span.start for span in spans]
        shortest = max(min(lengths), max(lengths) / 1e6)  # a tiny cost can vanish in a sum
        return labels, min((1 + max(map(len, labels.values()))) / shortest, _MOST_COLUMNS / max(lengths))


def _box(x: float, y: float, width: float, height: float, fill: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" fill="{fill}" stroke="#fff"/>'


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{text}</text>'
