"""Places a schedule's sends and receives among its actions.

NCCL and HCCL run a rank's messages one after another, and a send ends only when its receive runs. Two ranks that both
send first would hang. So all messages get one global order, that in which a simulation makes them, and every rank
posts its own in that order: the earliest message not yet delivered is then always next on both its ranks.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from hyper_parallel.pipeline.actions import Action, Message, Rows, message_made, message_needed, stage_ranks
from hyper_parallel.pipeline.simulator import simulate


@dataclass(frozen=True)
class Send:
    message: Message
    peer: int


@dataclass(frozen=True)
class Receive:
    message: Message
    peer: int


Instruction = Action | Send | Receive


def lower(rows: Rows) -> list[list[Instruction]]:
    """Each rank's program. Neighbouring stages on one rank need no message."""
    homes = stage_ranks(rows)
    made = [
        (span.end, message)
        for spans in simulate(rows)
        for span in spans
        if (message := message_made(span.action, len(homes))) and homes[message.source] != homes[message.target]
    ]
    order = {message: place for place, (_, message) in enumerate(sorted(made))}
    incoming: list[deque[Receive]] = [deque() for _ in rows]
    for message in order:
        incoming[homes[message.target]].append(Receive(message, homes[message.source]))
    return [_program(row, receives, order, homes) for row, receives in zip(rows, incoming)]


def _program(
    row: Sequence[Action], receives: deque[Receive], order: dict[Message, int], homes: dict[int, int]
) -> list[Instruction]:
    program: list[Instruction] = []

    def receive_before(place: int, most: int = len(order)) -> None:
        while most and receives and order[receives[0].message] < place:
            program.append(receives.popleft())
            most -= 1

    sent = [message_made(action, len(homes)) for action in row]
    sends = deque(order[message] for message in sent if message in order)
    for action, message in zip(row, sent):
        if (needed := message_needed(action, len(homes))) in order:
            receive_before(order[needed] + 1)
        # One more travels while this action computes. A second would have to wait for the first one's header.
        receive_before(sends[0] if sends else len(order), most=1)
        program.append(action)
        if message in order:
            receive_before(sends.popleft())
            program.append(Send(message, homes[message.target]))
    return program


def check_channels(programs: Sequence[Sequence[Instruction]]) -> None:
    """Run the programs over the least forgiving channel: nothing is buffered, and both ends block until they meet.

    What finishes there also finishes where ranks go on computing, or where messages pass each other.
    """
    homes = stage_ranks([[step for step in program if isinstance(step, Action)] for program in programs])
    queues = [deque(program) for program in programs]
    held: list[set[Message | None]] = [{None} for _ in programs]
    awake = set(range(len(programs)))
    while awake:
        rank = awake.pop()
        queue = queues[rank]
        while queue:
            step = queue[0]
            if isinstance(step, Action):
                if message_needed(step, len(homes)) not in held[rank]:
                    break
                held[rank].add(message_made(step, len(homes)))
            else:
                other, sender = (Receive, rank) if isinstance(step, Send) else (Send, step.peer)
                meets = queues[step.peer] and queues[step.peer][0] == other(step.message, rank)
                if not meets or step.message not in held[sender]:
                    break
                queues[step.peer].popleft()
                held[rank].add(step.message)
                held[step.peer].add(step.message)
                awake.add(step.peer)
            queue.popleft()
    if stuck := [f"rank {rank} {_doing(queue[0])}" for rank, queue in enumerate(queues) if queue]:
        raise ValueError(f"The schedule would deadlock on an ordered channel: {'; '.join(stuck[:8])}.")


def _doing(step: Instruction) -> str:
    if isinstance(step, Action):
        return f"lacks the input of {step}"
    return f"{'sends' if isinstance(step, Send) else 'waits for'} {step.message}"
