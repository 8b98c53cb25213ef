"""Recognises the shape of a row, and makes the document that it stands for."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from hyper_parallel.data.config import DataConfig
from hyper_parallel.data.documents import Chat, Piece, Tokenized, pieces
from hyper_parallel.data.messages import checked_messages, checked_tools, shown, unknown_roles, with_declared_arguments
from hyper_parallel.data.token_rows import TOKEN_KEYS, tokenized
from hyper_parallel.errors import UsageError
from hyper_parallel.transport.wire import Json

_SYSTEM, _INPUT = ("system", "system_prompt"), ("input", "context")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_OTHERS = ("history", "tools", "chat_template_kwargs", "chosen", "rejected", "label", "kto_tag")
_MOST_DOUBTS = 10  # a role play may have a role for each name


class Shapes:
    """For the rows of one file. What the user should be told collects in `doubts`, once each."""

    def __init__(self, settings: DataConfig) -> None:
        self._settings, self.text = settings, settings.text_field
        self._roles = {name.strip().lower(): role for name, role in settings.roles.items()}
        completions = (
            ("completion", "response") if settings.completion_field == "completion" else (settings.completion_field,)
        )
        # For each shape, in order of precedence, the keys that it needs. Each goes by any of some names.
        needs: dict[str, list[tuple[str, ...]]] = {
            "messages": [(settings.messages_field,)],
            "text": [(settings.text_field,)],
            "input_ids": [("input_ids",)],
            "sharegpt": [("conversations", "conversation")],
            "prompt_completion": [(settings.prompt_field,), completions],
            "alpaca": [("instruction",), ("output", "response")],
        }
        self._is_asked_for = {"text": self.text != "text", "messages": settings.messages_field != "messages"}
        if (settings.prompt_field, settings.completion_field) != ("prompt", "completion"):
            needs = {"prompt_completion": needs["prompt_completion"], **needs}
            self._is_asked_for["prompt_completion"] = True
        self._needs = {shape: keys for shape, keys in needs.items() if settings.row_shape in ("auto", shape)}
        names = [name for keys in self._needs.values() for names in keys for name in names]
        self._names = {*names, *_SYSTEM, *_INPUT, *_MEDIA, *_OTHERS, *TOKEN_KEYS}
        self._folded = {_folded(name): name for name in sorted(self._names)}
        self._unused = {shape for shape, is_asked in self._is_asked_for.items() if is_asked and shape in self._needs}
        self._doubted: set[str] = set()
        self.doubts: list[str] = []

    def reads(self, key: str) -> bool:
        return _folded(key) in self._folded

    def knows(self, keys: Iterable[str]) -> bool:
        """Whether rows with these keys can be read."""
        return bool(self._matching(self._renamed(dict.fromkeys(keys))))

    def unknown(self, keys: list[str], place: str) -> str:
        """Why rows with these keys cannot."""
        settings, folded = self._settings, set(map(_folded, keys))
        if settings.row_shape != "auto":
            needed = " and ".join(repr(names[0]) for names in self._needs[settings.row_shape])
            return f"{place} has {keys!s:.200}, but data.row_shape {settings.row_shape} needs {needed}."
        if {"chosen", "rejected"} <= folded:
            return (
                f"{place} has a preference pair, 'chosen' and 'rejected', which needs another loss. To fine-tune on "
                "the chosen answers, set data.completion_field to chosen."
            )
        return (
            f"{place} has neither {settings.text_field!r} nor {settings.messages_field!r}, but {keys!s:.200}. Set "
            "data.text_field, data.messages_field, or data.prompt_field and data.completion_field."
        )

    def documents(self, given: Json, place: str) -> Iterator[Piece | Chat | Tokenized]:
        row = self._renamed(given)
        # Where shapes share a table, each row has the others' cells empty.
        shapes = self._matching({name for name, value in row.items() if not _is_empty(value)})
        if not (shapes := shapes or self._matching({name for name, value in row.items() if value is not None})):
            if not (shapes := self._matching(row)):
                raise UsageError(self._wrapped(given, place) or self.unknown(list(given), place))
            shapes.sort(key=lambda shape: shape != "text")
        shape, *others = shapes
        self._unused.discard(shape)
        is_in_doubt = others and (shape in ("text", "input_ids") or "input_ids" in others)
        if is_in_doubt and not self._is_asked_for.get(shape):
            other = "input_ids" if shape == "messages" else others[0]
            self._doubt(place, f"is read as {shape}, but fits {other} too. Set data.row_shape to the one you mean.")
        names = [next(filter(row.__contains__, _filled_first(names, row))) for names in self._needs[shape]]
        if shape == "text":
            yield from pieces([_text(row[self.text], f"{place}: {self.text!r}", strictly=True)])
        elif shape == "input_ids":
            yield from tokenized({name: _parsed(row.get(name), f"{place}: {name!r}") for name in TOKEN_KEYS}, place)
        else:
            yield self._chat(shape, names, row, place)

    def finish(self, file: str) -> None:
        """After the last row. A renamed key that served no row may be misspelt, and another was learned instead."""
        for shape in sorted(self._unused):
            keys = " and ".join(repr(names[0]) for names in self._needs[shape])
            self._doubt(file, f"had no row read from {keys}, which the config names. Check that, or data.row_shape.")

    def _renamed(self, row: Json) -> Json:
        """The keys that are read. One that is spelled exactly wins over one in another case."""
        near = {name: value for key, value in row.items() if (name := self._folded.get(_folded(key)))}
        if self._settings.row_shape == "auto" and not _is_empty(row.get(self.text)):
            near.pop(self._settings.messages_field, None)  # nor does that one win over the text
        return near | {key: value for key, value in row.items() if key in self._names}

    def _wrapped(self, row: Json, place: str) -> str | None:
        for key, value in row.items():
            if (
                isinstance(value, list)
                and value
                and isinstance(value[0], dict)
                and self.knows(value[0])
                and "role" not in value[0]
            ):
                return f"{place} has its rows inside {key!r}. Save that list as a file of its own."
        return None

    def _matching(self, keys: set[str] | Json) -> list[str]:
        return [shape for shape, needs in self._needs.items() if all(any(n in keys for n in names) for names in needs)]

    def _doubt(self, place: str, doubt: str) -> None:
        if doubt not in self._doubted:
            self._doubted.add(doubt)
            self.doubts.append(f"{place} {doubt}")

    def _chat(self, shape: str, names: list[str], row: Json, place: str) -> Chat:
        what = [f"{place}: {name!r}" for name in names]
        if shape != "messages":
            _check_is_for_fine_tuning(row, names, place)
        if shape == "alpaca":
            messages = _alpaca(row, names[1], place)
        elif shape == "prompt_completion":
            messages = self._prompted(row[names[0]], row[names[1]], what)
        else:
            messages = checked_messages(_parsed(row[names[0]], what[0]), what[0], self._roles)
        unknown = [
            f"has the unknown role {role!r}, which is not learned. Use system, user, assistant or tool, or say what it "
            f"stands for, as in data.roles: {{{role}: user}}."
            for role in unknown_roles(messages, self._roles)
        ]
        if not any(message["role"] == "assistant" for message in messages):
            raise UsageError(
                f"{what[-1]} has no message with the role 'assistant', so there is nothing to learn from it."
                + "".join(f" It {doubt}" for doubt in unknown[-1:])
            )
        for doubt in unknown if len(self._doubted) < _MOST_DOUBTS else ():
            self._doubt(place, doubt)
        for name in [*_INPUT, "history"] if shape == "prompt_completion" else []:
            if name not in names and not _is_empty(row.get(name)):
                self._doubt(place, f"has {name!r}, which is not read. If the answer needs it, put it in the prompt.")
        for name in (
            (self._settings.completion_field, "response", "output") if messages[-1]["role"] != "assistant" else ()
        ):
            if name not in names and not _is_empty(row.get(name)):
                self._doubt(place, f"has {name!r} after its last question, where it is not read. Make it a message.")
        if shape != "messages" and not any(message.get("content") for message in messages[:-1]):
            self._doubt(place, f"has an empty {names[0]!r}, so its answer is learned with no question. Fill it in.")
        is_mute = messages[-1] == {"role": "assistant", "content": ""}
        if is_mute and shape != "messages":
            self._doubt(place, "has an empty answer, which teaches the model to say nothing. Remove such rows.")
        system = next((name for name in _SYSTEM if name not in names and not _is_empty(row.get(name))), None)
        if system and messages[0]["role"] != "system":
            if shape == "messages":
                self._doubt(place, f"has {system!r} beside its messages, where it is not read. Make it the first one.")
            else:
                messages.insert(0, {"role": "system", "content": _text(row[system], f"{place}: {system!r}")})
        tools = checked_tools(_parsed(row.get("tools"), f"{place}: 'tools'"), f"{place}: 'tools'")
        options = _parsed(row.get("chat_template_kwargs"), f"{place}: 'chat_template_kwargs'") or {}
        if not isinstance(options, dict):
            raise UsageError(f"{place}: 'chat_template_kwargs' must be an object, not {shown(options)}.")
        options = {name: value for name, value in options.items() if value is not None}
        return Chat(with_declared_arguments(messages, tools), tools, place, options)

    def _prompted(self, prompt: Any, completion: Any, what: list[str]) -> list[Json]:
        asked = self._turns(prompt, "user", what[0])
        answered = self._turns(completion, "assistant", what[1])
        if len(answered) > len(asked) and answered[: len(asked)] == asked:  # it repeats the prompt
            answered = answered[len(asked) :]
        if not any(message["role"] == "assistant" for message in answered):
            raise UsageError(
                f"{what[1]} has no message with the role 'assistant', so there is nothing to learn from it."
            )
        return [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in asked] + answered

    def _turns(self, value: Any, role: str, what: str) -> list[Json]:
        """A string is what `role` says, unless it is a list of messages in JSON."""
        if isinstance(value, str) and _MESSAGES.match(value):
            value = _parsed(value, what)
        if isinstance(value, dict) and isinstance(value.get("role", value.get("from")), str):
            value = [value]
        if not isinstance(value, (list, dict)):
            value = [{"role": role, "content": _text(value, what)}]
        return checked_messages(value, what, self._roles)


_MESSAGES = re.compile(r"""(?s)\s*\[\s*\{(?=.*?["'](role|from)["']\s*:)(?=.*?["'](content|value|tool_calls)["']\s*:)""")


def check_characters(source: str, value: Any, place: str) -> None:
    """`value` was parsed from the JSON in `source`."""
    if "\\ud" in source or "\\uD" in source:
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise UsageError(f"{place} has half of a surrogate pair, which is no character. Remove it.") from None


def _alpaca(row: Json, answer: str, place: str) -> list[Json]:
    history = _parsed(row.get("history"), f"{place}: 'history'") or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise UsageError(f"{place}: 'history' must be a list of [question, answer] pairs, not {shown(history)}.")
    texts = [_text(text, f"{place}: each part of 'history'") for pair in history for text in pair]
    parts = [_text(row["instruction"], f"{place}: 'instruction'")]
    parts += [_text(row[name], f"{place}: {name!r}") for name in _INPUT if not _is_empty(row.get(name))]
    texts += ["\n\n".join(filter(None, parts)), _text(row[answer], f"{place}: {answer!r}")]
    return [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(texts)]


def _check_is_for_fine_tuning(row: Json, used: list[str], place: str) -> None:
    if media := [name for name in _MEDIA if not _is_empty(row.get(name))]:
        raise UsageError(f"{place} has {media[0]!r}, and only text can be learned. Remove such rows.")
    if not {"chosen", "rejected"} & set(used) and not any(_is_empty(row.get(name)) for name in ("chosen", "rejected")):
        raise UsageError(
            f"{place} has a preference pair, 'chosen' and 'rejected', which needs another loss. To fine-tune on the "
            f"chosen answers, set data.prompt_field to {used[0]} and data.completion_field to chosen."
        )
    for name in {"label", "kto_tag"} - set(used):
        if str(row.get(name)).lower() == "false":
            raise UsageError(f"{place} has {name!r} false, which marks an answer to avoid. Remove such rows.")


def _parsed(value: Any, what: str) -> Any:
    """Tables keep lists and objects as JSON in a string."""
    if isinstance(value, list) and value and all(isinstance(item, str) and item[:1] == "{" for item in value):
        return [_parsed(item, what) for item in value]
    if not isinstance(value, str) or _is_empty(value):
        return None if isinstance(value, (str, float)) and _is_empty(value) else value
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError) as error:
        hint = "Write it with json.dumps, not as Python prints it" if "{'" in value[:9] else str(error)[:80]
        raise UsageError(f"{what} must be a list of values or the JSON for one, not {shown(value)}. {hint}.") from None
    check_characters(value, parsed, what)
    return parsed


def _text(value: Any, what: str, *, strictly: bool = False) -> str:
    if isinstance(value, str) or (type(value) is int and not strictly):  # an answer such as 4
        return str(value)
    hint = ' With pandas, save it with orient="records".' if isinstance(value, dict) and "0" in value else ""
    raise UsageError(f"{what} must be a string, not {shown(value)}.{hint}")


def _is_empty(value: Any) -> bool:
    """pandas writes NaN for an empty cell."""
    return not value.strip() if isinstance(value, str) else value is None or value == [] or value != value


def _filled_first(names: tuple[str, ...], row: Json) -> list[str]:
    return sorted(names, key=lambda name: _is_empty(row.get(name)))


@functools.lru_cache(1024)
def _folded(key: str) -> str:
    return re.sub(r"[\s_-]+", "_", key.strip().casefold())
