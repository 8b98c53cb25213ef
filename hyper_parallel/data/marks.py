"""Finds where a template prints the strings of a chat, by marking their ends. Searching would find quotes of them."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from hyper_parallel.transport.wire import Json

REASONING = ("reasoning_content", "thinking", "reasoning")  # in transformers' order of preference
Render = Callable[[list[Json]], str]


class Part(NamedTuple):
    message: int
    kind: str  # content, reasoning, name or arguments
    call: int = 0


class TemplateError(Exception):
    """A template is a program, and can fail in any way."""


def common_length(first: str, second: str) -> int:
    return len(second if first.startswith(second) else os.path.commonprefix([first, second]))  # noqa: RUF071


def function_of(call: Any) -> Json:
    """Calls come with the `function` level and without it."""
    function = call.get("function", call) if isinstance(call, dict) else None
    return function if isinstance(function, dict) else {}


def with_function(call: Any, **changes: Any) -> Any:
    if not (function := function_of(call)):
        return call
    return {**call, **changes} if function is call else {**call, "function": {**function, **changes}}


def calls_of(message: Json) -> list[Any]:
    calls = message.get("tool_calls")
    return calls if isinstance(calls, list) else []


def locate(render: Render, messages: list[Json], text: str, only: Part | None = None) -> dict[Part, int | None]:
    """Where each part ends in `text`, which is `render(messages)`. None for one that the template leaves out."""
    lead = "90817263"  # digits pass through every escape and change of case
    while lead in text:
        lead += "1"
    pattern, parts = re.compile(rf"{lead}(\d{{8}})"), list[Part]()
    found: dict[Part, int | None] = {}

    def rendered(chosen: Collection[int] | None) -> list[str]:
        """Text and numbers of marks in turn."""
        parts.clear()

        def mark(part: Part) -> str:
            parts.append(part)
            is_chosen = (chosen is None or len(parts) - 1 in chosen) and only in (None, part)
            return f"{lead}{len(parts) - 1:08}" if is_chosen else ""

        marked = [_marked(message, index, mark) for index, message in enumerate(messages)]
        with contextlib.suppress(TemplateError):
            return pattern.split(render(marked))
        return [""]

    def place(number: str, at: int) -> None:
        found[parts[int(number)]] = max(at, found.get(parts[int(number)]) or 0)

    def search(chosen: Collection[int] | None) -> None:
        pieces = rendered(chosen)
        if "".join(pieces[::2]) == text:
            at, seen = 0, set()
            for before, number in zip(pieces[::2], pieces[1::2]):
                at += len(before)
                # A call's name may come again with its result, and a question may have been shown in a preamble.
                if number not in seen or messages[parts[int(number)].message]["role"] != "assistant":
                    place(number, at)
                seen.add(number)
        elif len(numbers := [n for n in chosen or range(len(parts)) if only in (None, parts[n])]) > 1:
            search(numbers[: len(numbers) // 2])  # some mark changes what the template does
            search(numbers[len(numbers) // 2 :])
        elif len(pieces) > 1:  # go by the side of the mark that is less disturbed
            before, after = pieces[0], "".join(pieces[2::2])
            head, tail = common_length(text, before), common_length(text[::-1], after[::-1])
            place(pieces[1], head if len(before) - head <= len(after) - tail else len(text) - tail)

    search(None)
    return {part: found.get(part) for part in parts}


def _marked(message: Json, index: int, mark: Callable[[Part], str]) -> Json:
    is_answer = message["role"] == "assistant"

    def marked(value: Any, part: Part) -> Any:
        if isinstance(value, dict):
            return {key: each if key == "type" else marked(each, part) for key, each in value.items()}
        if isinstance(value, list):
            return [marked(each, part) for each in value]
        if not isinstance(value, str) or (not (kept := value.rstrip()) and is_answer):
            return value
        return kept + mark(part) + value[len(kept) :]  # so that trimming does the same

    def marked_call(call: Any, number: int) -> Any:
        function = function_of(call)
        keys = [key for key in ("name", "arguments") if key in function]
        return with_function(call, **{key: marked(function[key], Part(index, key, number)) for key in keys})

    kinds = {"content": "content", **dict.fromkeys(REASONING if is_answer else (), "reasoning")}
    changes = {key: marked(message[key], Part(index, kind)) for key, kind in kinds.items() if key in message}
    if is_answer and (calls := calls_of(message)):
        changes["tool_calls"] = [marked_call(call, number) for number, call in enumerate(calls)]
    return {**message, **changes}
