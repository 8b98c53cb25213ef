"""Applies a chat template, and finds what the assistant says in the result."""

from __future__ import annotations

import contextlib
import datetime
import functools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from hyper_parallel.data.answers import Answers, Span
from hyper_parallel.data.dialect import TOOLS, Dialect
from hyper_parallel.data.documents import Chat
from hyper_parallel.data.marks import REASONING, TemplateError
from hyper_parallel.data.tokenizer import Tokenizer
from hyper_parallel.errors import UsageError
from hyper_parallel.models.huggingface.source import hf_library
from hyper_parallel.transport.wire import Json

_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")
_DATE = datetime.date(2025, 1, 1)  # some templates print today's, which would change the corpus overnight
_OTHER_TEMPLATE = "Set data.chat_template_path to a template that prints"
_NOTES = {
    "content": "The chat template leaves out some or all of the text of {count} answer(s), first at {place}, so that "
    f"is not learned. Many drop <think> blocks. {_OTHER_TEMPLATE} it.",
    "reasoning": "The chat template leaves out the reasoning of {count} answer(s), first at {place}, so that is not "
    "learned. If it keeps only the last turn's, end a chat at each answer whose reasoning should count.",
    "call": "The chat template leaves out a tool call, or its arguments, in {count} answer(s), first at {place}, so "
    f"that is not learned. {_OTHER_TEMPLATE} tool calls.",
    "message": "The chat template leaves out {count} message(s) other than answers, first at {place}, so answers are "
    f"learned without them. {_OTHER_TEMPLATE} their role.",
    "end": "The chat template ends {count} answer(s) with nothing but white space, first at {place}, so the model "
    "cannot learn to stop. Have it print eos_token after each answer.",
}


class ChatTemplate:
    """It renders as transformers does, in Jinja's sandbox. Without `text`, the tokenizer's templates are used."""

    def __init__(self, text: str | None, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._sources = tokenizer, {"default": text or ""}
        if text is None or text == tokenizer.chat_template:
            self._sources = {**tokenizer.named_templates}
            if tokenizer.chat_template is not None:
                self._sources["default"] = tokenizer.chat_template
        if not self._sources.keys() & {"default", "tool_use"}:
            raise UsageError(
                "Chats need a template, and the tokenizer has none. Set data.chat_template_path to a Jinja file, or "
                "model.tokenizer_path to a chat model."
            )
        self._templates = {
            name: _compiled(source, tokenizer.special)
            for name, source in self._sources.items()
            if name in ("default", "tool_use")
        }
        self._dialect = functools.lru_cache(64)(self._new_dialect)
        self._stops: dict[str, None] = {}
        self._counts, self._first_places = Counter[str](), dict[str, str]()

    def render(self, chat: Chat, *, prompts: bool = False) -> str:
        """With `prompts`, it ends where the assistant's answer would start."""
        with _failing_at(chat.place):
            render, _, messages = self._prepared(chat)
            return render(messages, prompts)

    def render_as_given(self, chat: Chat, prompts: bool = False) -> str:
        """As the runs from before `data.packing` were rendered, which must go on with the same tokens."""
        with _failing_at(chat.place):
            template = self._template("default")
            return _run(template, {"messages": chat.messages, "tools": chat.tools, "add_generation_prompt": prompts})

    def with_answers(self, chat: Chat) -> tuple[str, list[Span]]:
        """The text, and the ranges that are to be learned. A last turn that the template leaves open is ended."""
        with _failing_at(chat.place):
            render, dialect, messages = self._prepared(chat)
            answers = Answers(render, dialect, messages)
        unlearned = {index for index in answers.spans if messages[index].get("weight") == 0}
        learned = [index for index in answers.spans if index not in unlearned]
        unended = [] if dialect.enders else [(index, "end") for index in learned]
        for index, kind in sorted({*answers.dropped(), *unended}):
            if index not in unlearned:
                self._counts[kind] += 1
                self._first_places.setdefault(kind, f"{chat.place}, message {index + 1}")
        return answers.text, [span for index in learned for span in answers.spans[index] if span[0] < span[1]]

    def notes(self) -> list[str]:
        """What the template has dropped from the chats so far."""
        return [_NOTES[kind].format(count=self._counts[kind], place=at) for kind, at in self._first_places.items()]

    def stop_texts(self) -> list[str]:
        """The markers that end an answer or a tool call, in the chats so far or else in a plain one."""
        if not self._stops:
            self._dialect("default" not in self._templates, "{}")
        return list(self._stops)

    def turn_ends(self) -> list[int]:
        """Those of `stop_texts` that are one token. The last token of a longer one could end any text."""
        tokenizer, texts = self._tokenizer, self.stop_texts()
        pairs = zip(texts, (ids.tolist()[-1:] for ids in tokenizer.encode(texts)))
        return [last[0] for text, last in pairs if last and tokenizer.decode(last).strip() == text]

    def _prepared(self, chat: Chat) -> tuple[Callable[[list[Json], bool], str], Dialect, list[Json]]:
        options = chat.options
        tools = options.get("tools") if chat.tools is None else chat.tools
        dialect = self._dialect(tools is not None, json.dumps(options, default=str))
        render = functools.partial(self._render, tools, options)
        return render, dialect, [dialect.adapted(self._cleaned(message, dialect)) for message in chat.messages]

    def _cleaned(self, message: Json, dialect: Dialect) -> Json:
        message = {key: value for key, value in message.items() if value is not None}
        content, end = message.get("content"), self._tokenizer.special.get("eos_token")
        is_ended = end in dialect.enders and isinstance(content, str) and content.rstrip().endswith(str(end))
        if is_ended and message["role"] == "assistant":  # the template is about to end it again
            message["content"] = str(content).rstrip().removesuffix(str(end))
        return message

    def _new_dialect(self, has_tools: bool, options: str) -> Dialect:
        render = functools.partial(self._render, TOOLS if has_tools else None, json.loads(options))
        dialect = Dialect(render, self._tokenizer, "".join(self._sources.values()))
        self._stops.update(dict.fromkeys(dialect.stops()))
        return dialect

    def _render(self, tools: Any, options: Json, messages: list[Json], prompts: bool) -> str:
        template = self._template("tool_use" if tools is not None and "tool_use" in self._templates else "default")
        given = {"messages": list(map(_with_aliases, messages)), "tools": tools, "add_generation_prompt": prompts}
        text, start = _run(template, {"documents": None, **options, **given}), self._tokenizer.special.get("bos_token")
        return text.removeprefix(start) if start and text.startswith(start * 2) else text

    def _template(self, name: str) -> Any:
        if name not in self._templates:
            raise TemplateError("The tokenizer has one only for chats with `tools`. Set data.chat_template_path.")
        return self._templates[name]


def _with_aliases(message: Json) -> Json:
    """Templates read the reasoning under different names."""
    for name in REASONING:
        if name in message:
            return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return message


def _compiled(source: str, special: dict[str, str]) -> Any:
    jinja, sandbox = (hf_library(name, "A chat template") for name in ("jinja2", "jinja2.sandbox"))
    if [int(number) for number in re.findall(r"\d+", jinja.__version__)[:3]] < [3, 1, 6]:
        raise UsageError(
            f"A chat template needs jinja2 3.1.6 or later: it could get out of the sandbox of {jinja.__version__}. Run "
            "`pip install -U jinja2`."
        )
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=_DATE.strftime, **special)
    try:
        return environment.from_string(_GENERATION_TAG.sub(r"\1with\2", source))
    except jinja.TemplateSyntaxError as error:
        raise UsageError(f"The chat template is not valid Jinja at line {error.lineno}: {error.message}") from None


def _run(template: Any, variables: Json) -> str:
    try:
        return str(template.render(variables))
    except Exception as error:
        raise TemplateError(error) from None


@contextlib.contextmanager
def _failing_at(place: str) -> Iterator[None]:
    try:
        yield
    except (TemplateError, RecursionError) as error:
        raise UsageError(f"{place}: the chat template failed. {error}") from None


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: object) -> NoReturn:
    raise ValueError(message)
