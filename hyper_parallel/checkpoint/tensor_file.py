"""Safetensors files, read and written a part at a time.

The `safetensors` library opens them too. It needs all tensors of a file in memory to write it, and gives no access to
the byte ranges that checksums cover.
"""

from __future__ import annotations

import importlib.util
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.checkpoint import disk
from hyper_parallel.checkpoint.boxes import Box, bands, spans
from hyper_parallel.errors import DamagedCheckpointError
from hyper_parallel.platform import Shape
from hyper_parallel.transport.arrays import DTYPES, Array
from hyper_parallel.transport.wire import Json

BLOCK_BYTES = 1 << 18  # what one checksum covers
MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors format
CODES = {
    **{"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "complex64": "C64"},
    **{"int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8", "uint8": "U8", "bool": "BOOL"},
}
_NAMES = {code: name for name, code in CODES.items()}
_GAP_BYTES = 1 << 15  # reading this much for nothing costs less than another call
_RUN_BYTES = 1 << 20  # handled at a time, so that a second pass over it hits the cache
_FLUSH_BYTES = 8 << 20
# The same checksum, several times as fast. It is installed only on the processors that it has wheels for.
crc32 = importlib.import_module("zlib_ng.zlib_ng" if importlib.util.find_spec("zlib_ng") else "zlib").crc32


class Outgoing(NamedTuple):
    key: str
    dtype: str
    shape: Shape
    runs: Callable[[], Iterable[Array]]  # its values, as contiguous arrays in row-major order

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


class Stored(NamedTuple):
    dtype: str  # our name, or the file's code for one that we lack
    shape: Shape
    offset: int  # from the start of the file
    nbytes: int


def as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def write_file(
    path: Path, tensors: Sequence[Outgoing], metadata: Mapping[str, str], *, checksums: bool
) -> tuple[int, int]:
    """Write a new file durably, and return its size and the CRC-32 of its header.

    With `checksums`, each tensor must come as one run, and the metadata gets the CRC-32 of each of its blocks.
    """
    tensors = sorted(tensors, key=lambda tensor: -DTYPES[tensor.dtype].itemsize)  # keeps all of them aligned
    # The header comes first but is written last. Checksums have a fixed width, so its length is known.
    sums = {f"crc32:{t.key}": "0" * 8 * -(-t.nbytes // BLOCK_BYTES) for t in tensors if checksums}
    position = flushed = len(_header(tensors, {**metadata, **sums}))
    with disk.new_file(path) as descriptor:
        for tensor in tensors:
            blocks, end = [], position + tensor.nbytes
            for data in map(as_bytes, tensor.runs()):
                for start in range(0, data.size, _RUN_BYTES):
                    run = data[start : start + _RUN_BYTES]
                    if checksums:
                        blocks += [crc32(run[at : at + BLOCK_BYTES].data) for at in range(0, run.size, BLOCK_BYTES)]
                    disk.write_at(descriptor, run, position)
                    position += run.size
                    if position - flushed >= _FLUSH_BYTES:
                        disk.start_flushing(descriptor, flushed, position - flushed)
                        flushed = position
            assert position == end, f"{tensor.key} does not have the shape {tensor.shape}"
            if checksums:
                sums[f"crc32:{tensor.key}"] = "".join(f"{block:08x}" for block in blocks)
        header = _header(tensors, {**metadata, **sums})
        disk.write_at(descriptor, header, 0)
    return position, crc32(header)


def _header(tensors: Sequence[Outgoing], metadata: Mapping[str, str]) -> bytes:
    entries: Json = {"__metadata__": metadata}
    offset = 0
    for tensor in tensors:
        ends = [offset, offset := offset + tensor.nbytes]
        entries[tensor.key] = {"dtype": CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": ends}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


class TensorFile:
    """The header of a file. No descriptor is held between reads, as a checkpoint may have thousands of files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise DamagedCheckpointError(f"{path} is missing.")
        with path.open("rb") as file:
            self.size = os.fstat(file.fileno()).st_size
            prefix = file.read(8)
            length = int.from_bytes(prefix, "little")
            if len(prefix) < 8 or length > min(MAX_HEADER_BYTES, self.size - 8):
                raise DamagedCheckpointError(f"{path} is truncated, or is not a safetensors file.")
            text = file.read(length)
        self.header_crc = crc32(prefix + text)
        try:
            entries = json.loads(text)
            self.metadata: dict[str, str] = dict(entries.pop("__metadata__", None) or {})
            self.tensors = {key: _stored(entry, 8 + length) for key, entry in entries.items()}
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise DamagedCheckpointError(f"{path} has a damaged header: {error!r}.") from None
        needed = max((stored.offset + stored.nbytes for stored in self.tensors.values()), default=0)
        if needed > self.size:
            raise DamagedCheckpointError(f"{path} is truncated: it has {self.size} bytes of {needed}.")

    def read(self, key: str, box: Box, out: Array) -> None:
        """Fill `out`, of any dtype and strides, with a box of a tensor."""
        stored = self.tensors[key]
        dtype = DTYPES[stored.dtype]
        with self.path.open("rb", buffering=0) as file:
            for first, span in self._spans(stored, box):
                offset = stored.offset + first * dtype.itemsize
                if span.overlap(box) == span:
                    target = span.within(box).of(out)
                    if target.dtype == dtype and target.flags.c_contiguous:
                        self._read_at(file.fileno(), as_bytes(target), offset)
                        continue
                for band in bands(span, _RUN_BYTES // dtype.itemsize):
                    if wanted := band.overlap(box):
                        values = np.empty(band.shape, dtype)
                        self._read_at(file.fileno(), as_bytes(values), offset)
                        wanted.within(box).of(out)[...] = wanted.within(band).of(values)
                    offset += band.size * dtype.itemsize

    def verify(self, key: str, box: Box) -> None:
        """Check the blocks that hold a box of a tensor against their checksums."""
        stored, sums = self.tensors[key], self.metadata.get(f"crc32:{key}", "")
        size, buffer, unchecked = DTYPES[stored.dtype].itemsize, np.empty(BLOCK_BYTES, np.uint8), 0
        with self.path.open("rb", buffering=0) as file:
            for first, span in self._spans(stored, box):
                end = -(-(first + span.size) * size // BLOCK_BYTES)
                for block in range(max(first * size // BLOCK_BYTES, unchecked), end):
                    data, offset = buffer[: stored.nbytes - block * BLOCK_BYTES], stored.offset + block * BLOCK_BYTES
                    self._read_at(file.fileno(), data, offset)
                    if f"{crc32(data.data):08x}" != sums[8 * block : 8 * block + 8]:
                        raise DamagedCheckpointError(
                            f"{self.path} is corrupt: bytes {offset} to {offset + data.size}, in '{key}', do not "
                            "match their checksum."
                        )
                unchecked = end

    def _spans(self, stored: Stored, box: Box) -> Iterator[tuple[int, Box]]:
        return spans(stored.shape, box, _GAP_BYTES // DTYPES[stored.dtype].itemsize)

    def _read_at(self, descriptor: int, out: Array, offset: int) -> None:
        rest = out.data
        while rest:
            count = os.preadv(descriptor, [rest], offset)
            if not count:
                raise DamagedCheckpointError(f"{self.path} was truncated while it was being read.")
            rest, offset = rest[count:], offset + count


def _stored(entry: Any, data_start: int) -> Stored:
    dtype, shape, (start, stop) = _NAMES.get(entry["dtype"], entry["dtype"]), entry["shape"], entry["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, start, stop, stop - start)):
        raise ValueError(f"bad shape or offsets in {entry}")
    if dtype in DTYPES and math.prod(shape) * DTYPES[dtype].itemsize != stop - start:
        raise ValueError(f"the shape does not fit the offsets in {entry}")
    return Stored(str(dtype), tuple(shape), data_start + start, stop - start)
