"""Turns a file's bytes into text, as a stream."""

from __future__ import annotations

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

from hyper_parallel.errors import UsageError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BLOCK = 1 << 16
# No valid text decodes to a lone surrogate. Marking bad bytes with one, and raising later, tells their line.
_BAD, _MARK_BAD = "\udc80", "hyper_parallel.mark"

codecs.register_error(_MARK_BAD, lambda error: (_BAD, getattr(error, "end", 0)))


def read_text(path: Path, what: str, most_characters: int) -> str:
    blocks: list[str] = []
    for block in read_blocks(path, what):
        blocks.append(block)
        if len(blocks) * _BLOCK > most_characters:
            raise UsageError(f"{what} '{path}' is over the limit of {most_characters >> 20} MiB. Check the path.")
    return "".join(blocks)


def read_lines(path: Path, what: str, most_characters: int) -> Iterator[tuple[int, str]]:
    """Each line with its number. `most_characters` is the limit for one."""
    number, parts = 1, list[str]()
    for block in read_blocks(path, what):
        *lines, rest = block.split("\n")
        for line in lines:
            yield number, "".join([*parts, line])
            number, parts = number + 1, []
        parts.append(rest)
        if (len(parts) - 1) * _BLOCK > most_characters:
            raise UsageError(f"{path}, line {number} is over the limit of {most_characters >> 20} MiB. Split it.")
    yield number, "".join(parts)


def read_blocks(path: Path, what: str) -> Iterator[str]:
    """The text in pieces, with "\\n" line ends and no byte-order mark. `what` names the file in errors."""
    line = 1
    with _opened(path, what) as file:
        while block := file.read(_BLOCK):
            if "\0" in block:
                raise UsageError(
                    f"{what} '{path}' holds NUL bytes: it is binary, or UTF-16 with no mark. Save it as UTF-8 text."
                )
            if _BAD in block:
                line += block.count("\n", 0, block.index(_BAD))
                encoding = file.encoding.removesuffix("-sig").upper()
                raise UsageError(f"{what} '{path}' is not valid {encoding} at line {line}. Save it as UTF-8.")
            line += block.count("\n")
            yield block


@contextlib.contextmanager
def _opened(path: Path, what: str) -> Iterator[io.TextIOWrapper]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
            start = raw.peek(4)
            encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
            yield io.TextIOWrapper(raw, encoding, _MARK_BAD)
    except UsageError:
        raise
    except FileNotFoundError:
        raise UsageError(f"{what} '{path}' does not exist. Paths are relative to {Path.cwd()}.") from None
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise UsageError(f"{what} '{path}' cannot be read: {getattr(error, 'strerror', None) or error}.") from None
