"""Brings the ways of writing a chat to the one that templates take."""

from __future__ import annotations

import json
from typing import Any

from hyper_parallel.errors import UsageError
from hyper_parallel.transport.wire import Json

_KNOWN = (
    *("system", "developer", "user", "assistant", "tool", "function", "ipython", "observation", "environment"),
    *("tool_results", "available_tools", "document", "documents", "context", "control"),
)
_ROLES = {
    **{role: role for role in _KNOWN},
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bot", "chatbot", "model", "ai", "bard", "bing"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "function_call"),
    **dict.fromkeys(["function_response", "tool_response"], "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")


def checked_messages(given: Any, what: str, own_roles: dict[str, str]) -> list[Json]:
    has_columns = isinstance(given, dict) and all(isinstance(column, list) for column in given.values())
    if has_columns and len(set(map(len, given.values()))) == 1:  # `datasets` turned a Sequence of objects inside out
        given = [dict(zip(given, values)) for values in zip(*given.values())]
    if not (isinstance(given, list) and all(isinstance(message, dict) for message in given)):
        raise UsageError(f'{what} must be a list of {{"role": "...", "content": "..."}}, not {shown(given)}.')
    return [_message(message, f"{what}, message {number}", own_roles) for number, message in enumerate(given, 1)]


def unknown_roles(messages: list[Json], own_roles: dict[str, str]) -> list[str]:
    return [role for message in messages if (role := message["role"]) not in (*_KNOWN, *own_roles.values())]


def checked_tools(tools: Any, what: str) -> list[Json] | None:
    if tools is None:
        return None
    tools = tools if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise UsageError(f"{what} must be a list of objects, not {shown(tools)}.")
    try:
        return [_schema(tool) for tool in tools]
    except RecursionError:
        raise UsageError(f"{what} is too deeply nested.") from None


def with_declared_arguments(messages: list[Json], tools: list[Json] | None) -> list[Json]:
    """A table gives each call the arguments of all tools, and one type of number. The declarations undo that."""
    declared = {}
    for tool in tools or ():
        function = tool.get("function", tool)
        if isinstance(properties := _inside(function, "parameters", "properties"), dict):
            declared[str(function.get("name"))] = properties
    for call in (call for message in messages for call in message.get("tool_calls", ())) if declared else ():
        function = call.get("function", call)
        properties = declared.get(str(_inside(function, "name")))
        if properties is not None and isinstance(arguments := function.get("arguments"), dict):
            function["arguments"] = {
                name: int(value) if _is_whole(value) and _inside(properties, name, "type") == "integer" else value
                for name, value in arguments.items()
                if value is not None or name in properties
            }
    return messages


def shown(value: Any) -> str:
    return f"{json.dumps(value, ensure_ascii=False, default=repr):.60}"


def _message(given: Json, what: str, own_roles: dict[str, str]) -> Json:
    message: Json = _without_nulls(given)
    if "role" not in message or not message.keys() & {"content", "tool_calls"}:
        message = {_key(key): value for key, value in message.items()}
    if not isinstance(written := message.get("role"), str):
        raise UsageError(f'{what} has no role. It must be like {{"role": "...", "content": "..."}}: {shown(given)}.')
    name = written.strip().lower()
    # ShareGPT's word for a tool's result. As a `role`, it is one that GLM's templates know.
    usual = "tool" if name == "observation" and given.get("role") is None else _ROLES.get(name)
    message["role"] = role = own_roles.get(name, usual) or written
    if role == "function_call":
        calls = _calls(message.pop("content", None), what)
        calls = [call if "function" in call else {"type": "function", "function": call} for call in calls]
        message.update(role="assistant", tool_calls=calls)
    if "function_call" in message:  # OpenAI's earlier form
        calls = _calls(message.pop("function_call"), what)
        message.setdefault("tool_calls", [{"type": "function", "function": call} for call in calls])
    if calls := message.pop("tool_calls", None) or []:
        message["tool_calls"] = _calls(calls, what)
    if not message.get("tool_calls") and "content" not in message:
        raise UsageError(f'{what} has no content. It must be like {{"role": "...", "content": "..."}}: {shown(given)}.')
    message.update(_content(message.get("content", ""), role, what))
    if "weight" in message:
        if message["weight"] not in (0, 1, "0", "1"):
            raise UsageError(f"{what} has the weight {shown(message['weight'])}. It must be 0 or 1.")
        message["weight"] = int(message["weight"])
    return message


def _key(key: str) -> str:
    folded = key.strip().lower()
    return {"role": "role", "from": "role", "content": "content", "value": "content"}.get(folded, key)


def _calls(given: Any, what: str) -> list[Json]:
    try:
        calls = json.loads(given) if isinstance(given, str) else given
        json.dumps(calls, ensure_ascii=False).encode()  # neither bytes nor half of a surrogate pair
    except (ValueError, TypeError, RecursionError):
        calls = None
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) for call in calls):
        raise UsageError(f'{what} must have calls like {{"name": "...", "arguments": {{...}}}}, not {shown(given)}.')
    # An argument that is null may be meant.
    return [
        {key: _without_nulls(value) if key == "function" else value for key, value in _without_nulls(call).items()}
        for call in calls
    ]


def _content(given: Any, role: str, what: str) -> dict[str, str]:
    """The message's `content`, and its `thinking` if that was one of the parts."""
    if isinstance(given, str) or type(given) is int:
        return {"content": str(given)}
    parts = given if isinstance(given, list) else [given]
    kinds = [_kind_of_part(part) for part in parts]
    if role in ("tool", "function", "ipython") and not (parts and all(map(_is_part, parts))):
        return {"content": json.dumps(given, ensure_ascii=False, default=repr)}  # a result that was left as data
    found = {"content": ""}
    for part, kind in zip(parts, kinds):
        if kind is not None and kind not in (*_TEXT_PARTS, "thinking"):
            raise UsageError(f"{what} has a part of the type {kind!r}, and only text can be learned. Remove such rows.")
        text = part if isinstance(part, str) else _inside(part, "thinking" if kind == "thinking" else "text")
        if not isinstance(text, str):
            raise UsageError(f"{what} must have a string or a list of text parts as its content, not {shown(given)}.")
        key = "thinking" if kind == "thinking" else "content"
        found[key] = found.get(key, "") + text
    return found


def _kind_of_part(part: Any) -> str | None:
    return kind if isinstance(kind := _inside(part, "type"), str) else None


def _is_part(part: Any) -> bool:
    kind = _kind_of_part(part) or ""
    return kind in _TEXT_PARTS or any(medium in kind for medium in ("image", "audio", "video"))


def _schema(value: Any) -> Any:
    """In a JSON schema, null means something only as a value: the others are a table's filling."""
    if not isinstance(value, dict):
        return [_schema(item) for item in value] if isinstance(value, list) else value
    return {
        key: item if key in ("default", "const", "examples") else _schema(item)
        for key, item in value.items()
        if item is not None or key in ("default", "const")
    }


def _without_nulls(value: Any) -> Any:
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


def _inside(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _is_whole(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer()
