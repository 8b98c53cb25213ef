"""Streams the rows of Parquet and Arrow files, as the values that JSON would have given."""

from __future__ import annotations

import contextlib
import datetime
import decimal
import io
import itertools
import json
import mmap
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from hyper_parallel.data.rows import Shapes
from hyper_parallel.data.text import opened
from hyper_parallel.errors import UsageError
from hyper_parallel.models.huggingface.source import hf_library
from hyper_parallel.transport.wire import Json

_ROWS_AT_ONCE, _BYTES_AT_ONCE = 64, 1 << 20


def parquet_rows(path: Path, key: str, shapes: Shapes) -> Iterator[tuple[str, Json]]:
    parquet = hf_library("pyarrow.parquet", f"'{path}'")
    with _read_as("Parquet", path, key) as file:
        # By default, it would hold a whole row group's bytes.
        source = parquet.ParquetFile(file, buffer_size=_BYTES_AT_ONCE, pre_buffer=False)
        columns = _wanted(source.schema_arrow.names, path, shapes)
        groups = map(source.metadata.row_group, range(source.num_row_groups))
        count = min((_rows_at_once(group.num_rows, group.total_byte_size) for group in groups), default=1)
        yield from _rows(source.iter_batches(count, columns=columns, use_threads=False), columns, path)


def arrow_rows(path: Path, key: str, shapes: Shapes) -> Iterator[tuple[str, Json]]:
    arrow = hf_library("pyarrow", f"'{path}'")
    with _read_as("Arrow", path, key) as file:
        # One batch can be the whole file. Mapped, only the pages of the rows at hand need to be in memory.
        is_plain = isinstance(file.raw, io.FileIO)
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if is_plain else None
        source = file if mapped is None else arrow.py_buffer(mapped)
        if file.peek(6).startswith(b"ARROW1"):
            reader = arrow.ipc.open_file(source)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = arrow.ipc.open_stream(source)

        def slices() -> Iterator[Any]:
            for batch in batches:
                count = _rows_at_once(len(batch), batch.get_total_buffer_size())
                for start in range(0, len(batch), count):
                    yield batch.slice(start, count)
                    if mapped is not None:
                        mapped.madvise(mmap.MADV_DONTNEED)

        yield from _rows(slices(), _wanted(reader.schema.names, path, shapes), path)


@contextlib.contextmanager
def _read_as(name: str, path: Path, key: str) -> Iterator[io.BufferedReader]:
    arrow = hf_library("pyarrow", f"'{path}'")
    with opened(path, key) as file:
        try:
            yield file
        except (arrow.ArrowException, OSError) as error:
            problem = " ".join(str(error).split()).rstrip(".")
            raise UsageError(f"{key} '{path}' is not a whole {name} file: {problem}. Fetch or save it again.") from None


def _rows_at_once(rows: int, size: int) -> int:
    """Fewer where they are long, as books are."""
    return min(_ROWS_AT_ONCE, 1 + _BYTES_AT_ONCE * rows // (size + 1)) if rows else _ROWS_AT_ONCE


def _wanted(names: list[str], path: Path, shapes: Shapes) -> list[str]:
    if not shapes.knows(names):
        raise UsageError(shapes.unknown(names, str(path)))
    if twice := [name for name in names if shapes.reads(name) and names.count(name) > 1]:
        raise UsageError(f"{path} has two columns named {twice[0]!r}. Rename one.")
    return [name for name in names if shapes.reads(name)]


def _rows(batches: Iterable[Any], columns: list[str], path: Path) -> Iterator[tuple[str, Json]]:
    numbers, plain = itertools.count(1), dict[str, Callable[[Any], Any]]()
    for batch in batches:
        plain = plain or {name: _converter(batch.schema.field(name).type) for name in columns}
        for cells in zip(*map(batch.column, columns)):
            place = f"{path}, row {next(numbers)}"
            try:
                row = {name: plain[name](cell.as_py()) for name, cell in zip(columns, cells)}
            except (ValueError, RecursionError) as error:
                raise UsageError(f"{place} cannot be read: {error}. Text must be UTF-8, and JSON valid.") from None
            yield place, row


def _converter(kind: Any) -> Callable[[Any], Any]:
    """Undoes what a schema did to JSON."""
    types = hf_library("pyarrow.types", "Arrow")
    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda value: None if value is None else json.loads(value)
    if types.is_struct(kind):
        # A struct has the keys of all rows, with null for those that this one lacked.
        fields = {field.name: _converter(field.type) for field in kind}
        return lambda value: value and {name: fields[name](item) for name, item in value.items() if item is not None}
    if types.is_map(kind):
        inner = _converter(kind.item_type)
        return lambda pairs: None if pairs is None else {name: inner(item) for name, item in pairs}
    if types.is_nested(kind) and hasattr(kind, "value_type"):
        if types.is_integer(kind.value_type):
            return lambda items: items
        inner = _converter(kind.value_type)
        return lambda items: items and [inner(item) for item in items]
    return _scalar


def _scalar(value: Any) -> Any:
    if isinstance(value, bytes):
        # Text without its annotation. The bytes of an image stay, to be refused where they are used.
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode()
    if isinstance(value, (datetime.date, datetime.time)):  # pyarrow's JSON reader makes these of ISO strings
        return value.isoformat().removesuffix("T00:00:00")
    return float(value) if isinstance(value, decimal.Decimal) else value
