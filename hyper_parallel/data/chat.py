"""Applies a chat template, and finds what the assistant says in the result."""

from __future__ import annotations

import datetime
import json
import os
import re
from typing import NoReturn

from hyper_parallel.data.documents import Chat
from hyper_parallel.data.tokenizer import Tokenizer
from hyper_parallel.errors import UsageError
from hyper_parallel.models.huggingface.source import hf_library

_PROBE = "\ue000\ue001"  # private-use characters, which no template has a rule for
_GENERATION_TAG = re.compile(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})")
_DATE = datetime.date(2025, 1, 1)  # some templates print today's, which would change the corpus overnight


class ChatTemplate:
    """It renders as transformers does, in Jinja's sandbox."""

    def __init__(self, text: str | None, tokenizer: Tokenizer) -> None:
        if text is None:
            raise UsageError(
                "Chats need a template, and the tokenizer has none. Set data.chat_template_path to a Jinja file, or "
                "model.tokenizer_path to a chat model."
            )
        jinja, sandbox = (hf_library(name, "A chat template") for name in ("jinja2", "jinja2.sandbox"))
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        environment.globals.update(raise_exception=_refuse, strftime_now=_DATE.strftime, **tokenizer.special)
        try:
            self._template = environment.from_string(_GENERATION_TAG.sub(r"\1with\2", text))
        except jinja.TemplateSyntaxError as error:
            raise UsageError(f"The chat template is not valid Jinja at line {error.lineno}: {error.message}") from None

    def render(self, chat: Chat, *, prompts: bool = False) -> str:
        """With `prompts`, it ends where the assistant's answer would start."""
        try:
            return str(self._template.render(messages=chat.messages, tools=chat.tools, add_generation_prompt=prompts))
        except Exception as error:  # a template is a program, and can fail in any way
            raise UsageError(f"{chat.place}: the chat template failed. {error}") from None

    def render_as_given(self, chat: Chat, prompts: bool = False) -> str:
        """As runs from before `data.packing` were rendered."""
        return self.render(chat, prompts=prompts)

    def notes(self) -> list[str]:
        """What the template has dropped from the answers so far."""
        return []

    def turn_ends(self) -> list[int]:
        """The tokens that end an answer or a tool call."""
        return []

    def with_answers(self, chat: Chat) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the range of each of the assistant's messages with whatever ends its turn."""
        text = self.render(chat)
        turns = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        return text, [self._answer(chat, index, text) for index in turns]

    def _answer(self, chat: Chat, index: int, text: str) -> tuple[int, int]:
        # Comparing with a shorter chat would not do: templates trim, move and drop parts of earlier turns.
        messages = [*chat.messages[:index], {**chat.messages[index], "content": _PROBE}, *chat.messages[index + 1 :]]
        before, found, after = self.render(chat._replace(messages=messages)).partition(_PROBE)
        ending = self.render(chat._replace(messages=messages[: index + 1])).partition(_PROBE)[2]
        later = after[_common_length(after, ending) :]
        if not (text.endswith(later) and (found or chat.messages[index].get("tool_calls"))):
            raise UsageError(f"{chat.place}: the chat template does not show where message {index + 1} lies.")
        if not found:  # it prints the calls in place of the content
            prompt = self.render(chat._replace(messages=messages[:index]), prompts=True)
            turn = self.render(chat._replace(messages=messages[: index + 1]))
            return _common_length(text, prompt), _common_length(text, turn)
        return _common_length(text, before), len(text) - len(later)


def _common_length(first: str, second: str) -> int:
    return len(second if first.startswith(second) else os.path.commonprefix([first, second]))  # noqa: RUF071


def _refuse(message: object) -> NoReturn:
    raise ValueError(message)
