"""Finds in a rendered chat what the model must write: from the end of each generation prompt through its turn's end."""

from __future__ import annotations

import bisect
import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from hyper_parallel.data.dialect import Dialect
from hyper_parallel.data.marks import Part, TemplateError, calls_of, function_of, locate
from hyper_parallel.transport.wire import Json

Span = tuple[int, int]


class Answers:
    """It takes a few renderings of the whole chat, and two of a few messages for each answer.

    Comparing with the chat up to each answer would not do: templates trim, move and drop parts of earlier turns, and
    the time would grow with the square of the length.
    """

    def __init__(self, render: Callable[[list[Json], bool], str], dialect: Dialect, messages: list[Json]) -> None:
        self._render, self._dialect, self._messages = render, dialect, messages
        self.text = render(messages, False)
        self._ends = locate(lambda marked: render(marked, False), messages, self.text)
        self._shown = defaultdict[int, list[int]](list)  # by message
        for part, end in self._ends.items():
            if end is not None:
                self._shown[part.message].append(end)
        self.spans: dict[int, list[Span]] = {}  # by message
        self._questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
        previous, stop = -1, 0
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                self.spans[index] = self._turn(index, max(stop, self._start(index, previous, stop)))
                previous, stop = index, self.spans[index][-1][1]

    def dropped(self) -> Iterator[tuple[int, str]]:
        """The messages of which something is not in the text, and what."""
        for part, end in self._ends.items():
            if end is None and part.message not in self.spans and _content(self._messages[part.message]):
                yield part.message, "message"
            elif end is None and part.message in self.spans and part.kind != "content":
                yield part.message, "reasoning" if part.kind == "reasoning" else "call"
        for index, spans in self.spans.items():
            message, written = self._messages[index], "".join(self.text[start:stop] for start, stop in spans)
            is_lost = self._ends.get(Part(index, "content"), 0) is None
            if is_lost or not self._holds(written, _content(message)):
                yield index, "content"
            if str(function_of(message.get("function_call")).get("name", "")) not in written:
                yield index, "call"

    def _holds(self, written: str, content: str) -> bool:
        """Templates may respace a text, and rewrite its markers."""
        at = 0
        for word in () if content in written else re.findall(r"\w+", self._dialect.marker.sub(" ", content)):
            if (at := written.find(word, at)) < 0:
                return False
            at += len(word)
        return True

    def _start(self, index: int, previous: int, stop: int) -> int:
        """`previous` is the answer before, and `stop` its end."""
        first = min(self._shown[index], default=len(self.text))
        if previous < 0 and self._shown[index]:  # a template may move a later system message to the top
            moved = (end for later in range(index + 1, len(self._messages)) for end in self._shown[later])
            stop = max([stop, *(end for end in moved if end < first)])
        cues = [(end, cue) for cue in range(previous + 1, index) for end in self._shown[cue] if stop <= end <= first]
        if cues:
            for kept in (self._context(index, previous), list(range(index))):
                with contextlib.suppress(TemplateError):
                    if (start := self._after_prompt(kept, *max(cues))) is not None:
                        return start
            stop = max(cues)[0]
        # It follows another answer, or nothing before it is shown, or the template gives no prompt there.
        header, at = self._dialect.header.lstrip(), self._past_spaces(stop)
        edges = [edge for match in self._dialect.marker.finditer(header) for edge in match.span() if edge]
        if previous < 0 or previous < index - 1:
            found = (self.text.find(header[:edge], stop, first) for edge in (len(header), *reversed(edges)))
            at = next((place for place in found if place >= 0), at)
        if length := len(self._dialect.shared(header, self.text[at : at + len(header)])):
            return at + length
        if previous < 0 and not cues:
            return max(stop, self.text.rfind(_content(self._messages[index]), stop, first))
        return self._past_spaces(stop) if header != self._dialect.header else stop

    def _past_spaces(self, at: int) -> int:
        while self.text[at : at + 1].isspace():
            at += 1
        return at

    def _context(self, index: int, previous: int) -> list[int]:
        """The messages that a prompt can depend on: the system's, the question, and the call that was just answered."""
        before = bisect.bisect(self._questions, index)
        if before == 0 or previous < 0:
            return list(range(index))
        question = self._questions[before - 1]
        opening = range(min(self._questions[0], next(iter(self.spans))))
        return [*opening, question, *range(max(question + 1, previous), index)]

    def _after_prompt(self, kept: list[int], end: int, cue: int) -> int | None:
        """As far as the text follows the prompt, from where both have shown message `cue`."""
        messages, is_whole = [self._messages[index] for index in kept], len(kept) == kept[-1] + 1
        prompt = self._render(messages, True)
        if is_whole and self.text.startswith(prompt):
            return len(prompt)
        if cue not in kept:
            return None
        part = Part(kept.index(cue), "content")
        if (at := locate(lambda marked: self._render(marked, True), messages, prompt, part)[part]) is None:
            return None
        lead = prompt[at:]
        length = len(self._dialect.shared(lead, self.text[end : end + len(lead)]))
        numbers_turns = not is_whole and any(map(str.isdigit, lead[max(0, length - 1) : length + 1]))
        return None if numbers_turns and length < len(lead) else end + length

    def _turn(self, index: int, start: int) -> list[Span]:
        message, limit = self._messages[index], self._next_after(index, start)
        content, content_end = _content(message), self._ends.get(Part(index, "content"))
        has_calls = bool(calls_of(message))
        if content_end is not None and content_end > limit and self.text.endswith(content, 0, content_end):
            cut = limit  # the content comes after the calls' results
        elif message.get("tool_responses") and content_end is not None:
            cut = content_end - len(content)  # the same, where the message itself holds them
        else:
            cut = None
        limit = limit if cut is None else cut
        stop = self._stop(index, max([start, *(end for end in self._shown[index] if end <= limit)]), limit, has_calls)
        if cut is None or content_end is None:
            return [(start, stop)]
        rest = max(stop, content_end - len(content))
        return [(start, stop), (rest, self._stop(index, content_end, self._next_after(index, content_end), False))]

    def _next_after(self, index: int, at: int) -> int:
        """A place that lies in a later message."""
        ends = (end for later in range(index + 1, len(self._messages)) for end in sorted(self._shown[later]))
        return next((end for end in ends if end > at), len(self.text))

    def _stop(self, index: int, at: int, limit: int, has_calls: bool) -> int:
        """`at` is past all of the message's own strings."""
        dialect = self._dialect
        if (stop := dialect.end_in(self.text, at, limit)) is not None:
            return stop
        if index == len(self._messages) - 1:
            self.text += dialect.lacking[has_calls]  # or the model would never learn to stop
            return len(self.text)
        closing = dialect.closing[has_calls]
        if not has_calls:
            return self._past_spaces(at) if closing.isspace() else at
        for ender in dialect.enders:
            closing = closing.partition(ender)[0]
        for ending in (closing[cut:] for cut in range(len(closing))):
            if (found := self.text.find(ending, at, limit)) >= 0:
                return found + len(ending)
        return at


def _content(message: Json) -> str:
    content = message.get("content")
    if isinstance(content, list):
        content = "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return content.strip() if isinstance(content, str) else ""
