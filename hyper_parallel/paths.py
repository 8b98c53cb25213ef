"""Turns a path as the user typed it into a local one. A config file has no shell to do that."""

from __future__ import annotations

import os
import re
from pathlib import Path

from hyper_parallel.errors import UsageError

# Path() makes s3:/ of s3://. The others are user@host:path, C:\ and \\server.
_ELSEWHERE = re.compile(r".*://|[A-Za-z][\w+.-]*:[/\\]|[\w.-]+@[\w.-]+:|\\\\")
# $NAME, ${NAME}, %NAME%, or what only a shell or a template engine could fill in.
_VARIABLE = re.compile(
    r"\$([A-Za-z_]\w*)|\$\{(\w+)\}|(?<![0-9])%([A-Za-z]\w+)%|\$\{[^}]*\}?|\$\([^)]*\)?|\{\{.*?\}\}|`.*?`", re.ASCII
)


def local_path(given: str | os.PathLike[str], what: str) -> Path:
    """With `~` and environment variables filled in. `what` names the key or argument in a `UsageError`.

    A URL, an unset variable and an unknown user are refused. What exists under the very name is taken as it is.
    """
    text = os.fspath(given)

    def refusal(problem: str) -> UsageError:
        return UsageError(f"{what} {text!r} {problem}")

    def value_of(match: re.Match[str]) -> str:
        name = match[1] or match[2] or match[3]
        value = os.environ.get(name) if name else None
        is_real = os.path.lexists(text[: match.end()] + text[match.end() :].partition("/")[0])
        if is_real and os.path.isabs(text) and not (value and isinstance(given, str)):
            return match[0]  # a folder above it has that name, as the working directory may
        if not name:
            raise refusal(f"has {match[0]}, which nothing here fills in. Write $NAME, ${{NAME}} or the path itself.")
        if not value:
            state = "not set" if value is None else "empty"
            raise refusal(f"needs the environment variable {name}, which is {state}. Export it, or write the path out.")
        return value

    if is_taken_literally(text):
        return Path(text).absolute()  # so that the paths below it are not filled in either
    filled = os.path.expanduser(_VARIABLE.sub(value_of, text))
    if not filled or "\0" in filled or _ELSEWHERE.match(filled):
        meant = "" if filled == text else f"is {filled!r}, which "
        raise refusal(f"{meant}is not a folder or file here. Name one on a local or mounted file system.")
    if filled.startswith("~"):
        raise refusal(f"starts with the home of an unknown user, {filled.partition('/')[0]}. For your own, write ~/.")
    return Path(filled)


def is_taken_literally(text: str) -> bool:
    """Whether it looks like a URL or has something to fill in, but exists as it stands."""
    is_special = text.startswith("~") or _VARIABLE.search(text) or _ELSEWHERE.match(text)
    return bool(is_special) and os.path.expanduser(text) == text and os.path.lexists(text)
