"""Turns a file's bytes into text, as a stream."""

from __future__ import annotations

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from hyper_parallel.errors import UsageError
from hyper_parallel.models.huggingface.source import hf_library

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a frame, or one to skip
_BZIP2 = re.compile(rb"BZh\d(1AY&SY|\x17rE8P)")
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


def read_blocks(path: Path, what: str) -> Generator[str, None, None]:
    """The text in pieces, with "\\n" line ends and no byte-order mark. `what` names the file in errors."""
    line = 1
    with opened(path, what) as raw:
        start = raw.peek(4)
        encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
        file = io.TextIOWrapper(raw, encoding, _MARK_BAD)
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
def opened(path: Path, what: str) -> Iterator[io.BufferedReader]:
    """The file's bytes, unpacked. A failure to read them names the file."""
    try:
        with path.open("rb") as raw, _unpacked(raw, path) as file:
            yield file
    except UsageError:
        raise
    except FileNotFoundError:
        raise UsageError(f"{what} '{path}' does not exist. Paths are relative to {Path.cwd()}.") from None
    except (OSError, ValueError, EOFError, zlib.error, lzma.LZMAError) as error:
        problem = " ".join(str(getattr(error, "strerror", None) or error).split()).rstrip(".")
        raise UsageError(f"{what} '{path}' cannot be read: {problem}.") from None


def _unpacked(raw: io.BufferedReader, path: Path) -> io.BufferedReader:
    start = raw.peek(10)
    stream: Any
    if start.startswith(b"\x1f\x8b"):
        stream = gzip.open(raw)  # noqa: SIM115
    elif start.startswith(b"\xfd7zXZ\0"):
        stream = lzma.open(raw)  # noqa: SIM115
    elif _BZIP2.match(start):
        stream = bz2.open(raw)  # noqa: SIM115
    elif _ZSTD.match(start):
        stream = hf_library("pyarrow", f"'{path}'").CompressedInputStream(raw, "zstd")
    else:
        return raw
    return io.BufferedReader(stream)
