"""Reads a user's text file, however their editor saved it."""

from __future__ import annotations

import codecs
from pathlib import Path

from hyper_parallel.errors import UsageError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path, what: str, most_bytes: int) -> str:
    """The text with "\\n" line ends and no byte-order mark. `what` names the file in errors."""
    try:
        with path.open("rb") as file:
            raw = file.read(most_bytes + 1)
    except FileNotFoundError:
        raise UsageError(f"{what} '{path}' does not exist. Paths are relative to {Path.cwd()}.") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"{what} '{path}' cannot be read: {getattr(error, 'strerror', error)}.") from None
    if len(raw) > most_bytes:
        raise UsageError(f"{what} '{path}' is over the limit of {most_bytes >> 20} MiB. Check the path.")
    encoding = next((name for mark, name in _MARKS.items() if raw.startswith(mark)), "utf-8")
    try:
        text = raw.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding).count("\n") + 1
        raise UsageError(f"{what} '{path}' is not valid {encoding.upper()} at line {line}. Save it as UTF-8.") from None
    if "\0" in text:
        raise UsageError(f"{what} '{path}' holds NUL bytes: it is binary, or UTF-16 with no mark. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
