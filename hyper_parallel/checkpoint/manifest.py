"""manifest.json: what a checkpoint holds, and where. A checkpoint exists from the moment that this file does."""

from __future__ import annotations

import json
import os
import re
import zlib
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError

from hyper_parallel.checkpoint import disk, plain
from hyper_parallel.checkpoint.boxes import Box, tile_exactly
from hyper_parallel.checkpoint.tensor_file import CODES
from hyper_parallel.errors import CheckpointError, DamagedCheckpointError
from hyper_parallel.transport.arrays import FLOAT_DTYPES, Array
from hyper_parallel.transport.wire import Json

VERSION = 2  # the newest. Each one keeps a checkpoint in tests/checkpoint/fixtures for good
FORMAT = "hyper_parallel checkpoint"
MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 1 << 30
RANK_STATE = "rank_state"
# Only files with such a name are ever deleted.
OWN_FILE = re.compile(r"(?:shard-(?P<save_id>[0-9a-f]{32})-\d{5,}\.safetensors|manifest-[0-9a-f]{32}\.partial)")


def shard_name(save_id: str, rank: int) -> str:
    return f"shard-{save_id}-{rank:05d}.safetensors"


def model_key(name: str) -> str:
    return f"model/{name}"


def state_key(name: str, key: str) -> str:
    return f"optimizer/{name}/{key}"


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)


class FileRecord(_Record):
    name: str
    size: NonNegativeInt
    header_crc32: NonNegativeInt


class Partition(_Record):
    """One way of cutting a shape into boxes. Tensors share it, so a manifest does not grow as ranks times tensors."""

    shape: list[NonNegativeInt]
    starts: list[list[int]]
    stops: list[list[int]]
    holders: list[list[NonNegativeInt]]  # for each box, the ranks that held it; they took turns to write

    @cached_property
    def corners(self) -> tuple[Array, Array]:
        shape = len(self.holders), len(self.shape)
        return np.array(self.starts, np.int64).reshape(shape), np.array(self.stops, np.int64).reshape(shape)

    def is_exact(self) -> bool:
        return tile_exactly(tuple(self.shape), *self.corners)

    def touching(self, box: Box) -> list[tuple[Box, list[int]]]:
        starts, stops = self.corners
        found = np.flatnonzero(((starts < box.stop) & (stops > box.start)).all(axis=1))
        return [(Box(tuple(self.starts[i]), tuple(self.stops[i])), self.holders[i]) for i in found]


class TensorRecord(_Record):
    dtype: str
    partition: NonNegativeInt
    turn: NonNegativeInt  # a box is in the file of rank `holders[turn % len(holders)]`


class GroupRecord(_Record):
    kind: str
    options: Json


class StateRecord(_Record):
    group: NonNegativeInt
    tensors: list[str]
    scalars: Json


class BaseRecord(_Record):
    """A frozen weight that is left out."""

    shape: list[NonNegativeInt]
    dtype: str
    aliases: list[str]
    fingerprint: NonNegativeInt


class Manifest(_Record):
    save_id: str
    created: str
    platform: str
    extra: Any
    schedulers: list[Any]
    groups: list[GroupRecord]
    optimizer: dict[str, StateRecord]
    aliases: dict[str, str]
    tensors: dict[str, TensorRecord]
    partitions: list[Partition]
    files: list[FileRecord]  # one for each rank
    base: dict[str, BaseRecord] = {}  # from version 2 on

    @property
    def version(self) -> int:
        """The oldest that can hold it, so that earlier releases read what they can."""
        return 2 if self.base else 1


def checksum(content: Json) -> int:
    """Of the content and not of its layout in the file, which a tool may change."""
    rest = {key: value for key, value in content.items() if key != "crc32"}
    return zlib.crc32(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode())


def stage_manifest(folder: Path, manifest: Manifest) -> Path:
    """Write it durably under another name. Renaming that file commits the save."""
    content = {"format": FORMAT, "version": manifest.version, "crc32": 0}
    content |= manifest.model_dump(exclude=None if manifest.base else {"base"})
    content["crc32"] = checksum(content)
    lines = [f"{json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in content.items()]
    path = folder / f"manifest-{manifest.save_id}.partial"
    with disk.new_file(path) as descriptor:
        disk.write_at(descriptor, ("{\n" + ",\n".join(lines) + "\n}\n").encode(), 0)
    return path


def own_files(folder: Path) -> list[Path]:
    """The shards and staged manifests in a folder, of any save."""
    return sorted(folder / name for name in os.listdir(folder) if OWN_FILE.fullmatch(name))


def has_own_manifest(folder: Path) -> bool:
    """Whether manifest.json is ours, whole or not."""
    path = folder / MANIFEST
    if not path.is_file():
        return False
    with path.open("rb") as file:
        if json.dumps(FORMAT).encode() in file.read(256):
            return True
    try:
        content = _parse(path)
    except DamagedCheckpointError:
        return bool(own_files(folder))
    return content.get("format") == FORMAT or ("save_id" in content and bool(own_files(folder)))


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no checkpoint at {folder}: it is not a folder.")
    if not has_own_manifest(folder):
        if own_files(folder):
            raise DamagedCheckpointError(f"{folder} has no {MANIFEST}: its save did not finish.")
        raise FileNotFoundError(f"There is no checkpoint at {folder}: it has no {MANIFEST} from save_checkpoint.")
    content = _parse(path)
    version, is_intact = content.get("version"), content.get("crc32") == checksum(content)
    if type(version) is int and version > VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, from a newer hyper_parallel: this one reads up to version "
            f"{VERSION}. Upgrade hyper_parallel." + ("" if is_intact else " It may also be corrupt.")
        )
    try:
        manifest = Manifest.model_validate(
            {k: v for k, v in content.items() if k not in ("format", "version", "crc32")}
        )
        _check(manifest)
    except ValidationError as error:
        first = error.errors()[0]
        raise DamagedCheckpointError(
            f"{path} is corrupt: {'.'.join(map(str, first['loc']))}: {first['msg']}."
        ) from None
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise DamagedCheckpointError(f"{path} is corrupt: {error}.") from None
    if not is_intact or version != manifest.version or content.get("format") != FORMAT:
        raise DamagedCheckpointError(f"{path} is corrupt, or was edited: it does not match its checksum.")
    return manifest


def _parse(path: Path) -> Json:
    if path.stat().st_size > MAX_MANIFEST_BYTES:
        raise DamagedCheckpointError(f"{path} is larger than the {MAX_MANIFEST_BYTES} bytes that a manifest may have.")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DamagedCheckpointError(f"{path} is truncated or corrupt: {error}.") from None
    if not isinstance(content, dict):
        raise DamagedCheckpointError(f"{path} is corrupt: it holds no JSON object.")
    return content


def _check(manifest: Manifest) -> None:
    """Raise ValueError unless every reference in it leads somewhere."""
    for file in manifest.files:
        if not OWN_FILE.fullmatch(file.name):
            raise ValueError(f"{file.name!r} is not the name of a shard, and nothing outside the folder is read")
    for number, partition in enumerate(manifest.partitions):
        if not partition.is_exact() or not all(h and max(h) < len(manifest.files) for h in partition.holders):
            raise ValueError(f"the boxes of partition {number} do not make up a tensor")
    for key, tensor in manifest.tensors.items():
        if tensor.dtype not in CODES or tensor.partition >= len(manifest.partitions):
            raise ValueError(f"'{key}' has an unknown dtype or partition")
    for name, state in manifest.optimizer.items():
        if state.group >= len(manifest.groups) or any(
            state_key(name, k) not in manifest.tensors for k in state.tensors
        ):
            raise ValueError(f"the optimizer state of '{name}' is incomplete")
    for alias, name in manifest.aliases.items():
        if model_key(name) not in manifest.tensors:
            raise ValueError(f"'{alias}' is tied to '{name}', which is absent")
    for name, record in manifest.base.items():
        if record.dtype not in FLOAT_DTYPES:
            raise ValueError(f"the frozen '{name}' has an unknown dtype")
    plain.decode([manifest.extra, manifest.schedulers, [group.options for group in manifest.groups]])
