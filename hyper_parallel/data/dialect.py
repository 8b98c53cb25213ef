"""What a chat template takes, and how it opens and ends an answer. All is learned by rendering small chats."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from hyper_parallel.data.marks import TemplateError, calls_of, common_length, function_of, with_function
from hyper_parallel.data.tokenizer import Tokenizer
from hyper_parallel.transport.wire import Json

_ASK, _SAY, _THINK, _NEXT, _NAME, _VALUE, _ID = (f"probe{number:04}" for number in range(7))
_SYSTEM, _QUESTION = {"role": "system", "content": "Help."}, {"role": "user", "content": _ASK}
_ANSWER, _FOLLOW_UP = {"role": "assistant", "content": _SAY}, {"role": "user", "content": _NEXT}
_RESULT = {"role": "tool", "content": _NEXT, "name": _NAME, "tool_call_id": _ID}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": _PARAMETERS}}]
_TAG = r"<\|[^<>|\n]+\|>|<[^<>\s]+>|\[/?[A-Z_]+\]"


class Dialect:
    """A marker is a token that was added to the tokenizer, or looks like one. An ender is the last that a turn has."""

    def __init__(self, render: Callable[[list[Json], bool], str], tokenizer: Tokenizer, source: str) -> None:
        self._render, self._opening = render, [_QUESTION]
        self._needs_parts = self._needs_content = False
        self._arguments: type | None = None  # what calls' arguments must be converted to
        self._learn_forms()
        named = {*tokenizer.special.values(), *(token for token in tokenizer.added if token in source)}
        tokens = sorted(filter(str.strip, named), key=len, reverse=True)
        self.marker = re.compile("|".join([*map(re.escape, tokens), _TAG]))
        self._known = {tokenizer.decode([token]) for token in tokenizer.stops}
        self.enders: list[str] = []
        # Of a last turn, by whether it has calls: its text after the last string, and the ender that it then lacks.
        self.closing, self.lacking = {False: "", True: ""}, {False: "", True: ""}
        self._learn_answer()
        self._learn_call()
        prompt = self._after([_ANSWER], prompts=True) or ""
        self.header = prompt[self.end_in(prompt, 0, len(prompt)) or 0 :]  # between one answer and the next

    def adapted(self, message: Json) -> Json:
        """In the form that the template reads as it was meant. A template that takes the given form gets it."""
        if self._needs_content:
            message = {"content": "", **message}
        if self._needs_parts and isinstance(content := message.get("content"), str):
            message = {**message, "content": [{"type": "text", "text": content}]}
        if self._arguments and (calls := calls_of(message)):
            message = {**message, "tool_calls": [self._adapted_call(call) for call in calls]}
        return message

    def end_in(self, text: str, start: int, limit: int) -> int | None:
        """Just after the first ender."""
        found = [(at, at + len(ender)) for ender in self.enders if (at := text.find(ender, start, limit)) >= 0]
        return min(found)[1] if found else None

    def shared(self, text: str, other: str) -> str:
        """What both start with, up to a marker in which they differ."""
        length = common_length(text, other)
        if length < len(text):
            length = next((m.start() for m in self.marker.finditer(text) if m.start() < length < m.end()), length)
        return text[:length]

    def stops(self) -> list[str]:
        """The enders that are markers, less those that also come between the parts of one answer."""
        texts = [self._tried([message]) or "" for message in ({**_ANSWER, "reasoning_content": _THINK}, _call(2))]
        inside = [re.search(f"(?s)(?:{_THINK}|{_VALUE})(.*)(?:{_SAY}|{_VALUE})", text) for text in texts]
        within = "".join(match[1] for match in inside if match)
        markers = [ender for ender in self.enders if self.marker.fullmatch(ender)]
        return [ender for ender in markers if ender not in within] or markers

    def _learn_forms(self) -> None:
        forms = [(parts, opening) for parts in (False, True) for opening in ([_QUESTION], [_SYSTEM, _QUESTION])]
        for self._needs_parts, self._opening in (*forms, forms[0]):
            if _SAY in (self._tried([_ANSWER]) or ""):
                break
        as_mapping, as_string = (self._tried([_call(1, encode)]) for encode in (dict, json.dumps))
        if as_mapping is None or _VALUE not in as_mapping:
            self._arguments = str if _VALUE in (as_string or "") else None
        elif as_string != as_mapping and str({"key": _VALUE}) not in as_mapping:
            self._arguments = dict  # it would refuse a string, or quote it a second time
        bare = {key: value for key, value in _call(1).items() if key != "content"}
        without, empty = self._after([bare]), self._after([_call(1)])
        # Without content, some fail and some leave the turn open.
        self._needs_content = self._tried([bare]) is None or bool(without and empty and without in empty.rstrip()[:-1])

    def _learn_answer(self) -> None:
        last, earlier = self._after([_ANSWER]) or "", self._after([_ANSWER, _FOLLOW_UP]) or ""
        shared = self.shared(last, earlier) if earlier else last
        self.closing[False] = shared or last
        if shared.strip():
            # What only the last turn has belongs to the chat. If it is a prompt, its start looks like a user's turn.
            self._add(self._ender(shared, 0 if last[len(shared) :].strip() else -1))
            return
        following = self._leading(earlier)
        self._add(self._ender(last, 0), following.strip())
        if not last.strip():
            self.lacking[False] = following.removeprefix(shared)

    def _learn_call(self) -> None:
        if (last := self._after([_call(1)])) is None:
            self.closing[True], self.lacking[True] = self.closing[False], self.lacking[False]
            return
        earlier = self._after([_call(1), _RESULT]) or self._after([_call(1), _FOLLOW_UP]) or last
        shared = self.shared(last, earlier)
        self.closing[True] = last
        if self.end_in(shared, 0, len(shared)) is not None:
            return
        rests = [self._leading(text[len(shared) :]) for text in (last, earlier)]
        if rests[0]:
            self._add(*map(str.strip, rests))
        elif self.lacking[False]:
            self.lacking[True] = rests[1]
            self._add(rests[1].strip())
        elif self.enders and self.marker.search(shared):
            self._add(self._ender(shared, -1))

    def _add(self, *enders: str) -> None:
        self.enders += [ender for ender in dict.fromkeys(enders) if ender and ender not in self.enders]

    def _ender(self, closing: str, which: int) -> str:
        markers: list[str] = self.marker.findall(closing)
        return next((m for m in markers if m in self._known), markers[which]) if markers else closing.strip()

    def _leading(self, text: str) -> str:
        """The marker that it starts with, and the white space before that."""
        match = self.marker.match(text, len(text) - len(text.lstrip()))
        return text[: match.end()] if match else ""

    def _after(self, messages: list[Json], prompts: bool = False) -> str | None:
        """The text from the last string of the first message to the next message's. None if it is not shown."""
        text = (self._tried(messages, prompts) or "").partition(_NEXT)[0]
        shown = next((string for string in (_SAY, _VALUE, _NAME) if string in text), None)
        return text.partition(shown)[2] if shown else None

    def _tried(self, messages: Iterable[Json], prompts: bool = False) -> str | None:
        with contextlib.suppress(TemplateError):
            return self._render([self.adapted(message) for message in (*self._opening, *messages)], prompts)
        return None

    def _adapted_call(self, call: Any) -> Any:
        arguments = function_of(call).get("arguments")
        if self._arguments is str and isinstance(arguments, dict):
            return with_function(call, arguments=json.dumps(arguments, ensure_ascii=False))
        if self._arguments is dict and isinstance(arguments, str):
            try:
                return with_function(call, arguments=json.loads(arguments.strip() or "{}"))
            except (ValueError, RecursionError):
                raise TemplateError(f"It needs a tool call's arguments as JSON, not {arguments!r:.60}.") from None
        return call


def _call(count: int, encode: Callable[[Json], Any] = dict) -> Json:
    call = {"type": "function", "id": _ID, "function": {"name": _NAME, "arguments": encode({"key": _VALUE})}}
    return {"role": "assistant", "content": "", "tool_calls": [call] * count}
