"""Reads any box of any tensor in a checkpoint. It needs no ranks and no framework."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from hyper_parallel.checkpoint import plain
from hyper_parallel.checkpoint.boxes import Box
from hyper_parallel.checkpoint.manifest import OWN_FILE, RANK_STATE, model_key, own_files, read_manifest
from hyper_parallel.checkpoint.tensor_file import TensorFile
from hyper_parallel.errors import DamagedCheckpointError
from hyper_parallel.paths import local_path
from hyper_parallel.platform import Shape
from hyper_parallel.transport.arrays import DTYPES, Array
from hyper_parallel.transport.wire import Json

PathLike = str | os.PathLike[str]


def as_folder(path: PathLike) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"The first argument is the checkpoint's folder, not a {type(path).__name__}.")
    return local_path(path, "The path").absolute()


class Checkpoint:
    """A saved checkpoint. Opening it reads and checks the manifest alone."""

    def __init__(self, path: PathLike) -> None:
        self.path = as_folder(path)
        self.manifest = read_manifest(self.path)
        self._files: dict[int, TensorFile] = {}
        self._touching: dict[tuple[int, Box], list[tuple[Box, list[int]]]] = {}

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.path)!r})"

    @property
    def extra(self) -> Any:
        """What `save_checkpoint` was given as `extra`."""
        return plain.decode(self.manifest.extra)

    @property
    def world_size(self) -> int:
        return len(self.manifest.files)

    @property
    def shapes(self) -> dict[str, Shape]:
        """The whole shape of each of the model's tensors, under each of its names."""
        names = [key.removeprefix(model_key("")) for key in self.manifest.tensors if key.startswith(model_key(""))]
        return {name: self.shape(model_key(self.stored_name(name))) for name in (*names, *self.manifest.aliases)}

    def tensor(self, name: str) -> Array:
        """One of the model's tensors, whole and checked."""
        key = model_key(self.stored_name(name))
        if key not in self.manifest.tensors:
            raise KeyError(f"{self.path} has no tensor '{name}'. `shapes` lists those that it has.")
        box, out = Box.whole(self.shape(key)), np.empty(self.shape(key), DTYPES[self.dtype(key)])
        self.verify_box(key, box)
        self.read(key, box, out)
        return out

    def verify(self, *, data: bool = True, part: int = 0, parts: int = 1) -> None:
        """Raise DamagedCheckpointError unless all files, or every `parts`-th from `part` on, are as they were saved.

        Without `data`, only sizes and headers are checked.
        """
        for rank in range(part, self.world_size, parts):
            file = self._open(rank)
            for key, stored in file.tensors.items() if data else ():
                file.verify(key, Box.whole(stored.shape))

    def stored_name(self, name: str) -> str:
        return self.manifest.aliases.get(name, name)

    def shape(self, key: str) -> Shape:
        return tuple(self.manifest.partitions[self.manifest.tensors[key].partition].shape)

    def dtype(self, key: str) -> str:
        return self.manifest.tensors[key].dtype

    def verify_box(self, key: str, box: Box) -> None:
        for file, piece, common in self._pieces(key, box, box):
            file.verify(key, common.within(piece))

    def read(self, key: str, box: Box, out: Array, part_of: Box | None = None) -> None:
        """Fill `out`, unchecked. For many boxes that are `part_of` a larger one, all pieces are searched only once."""
        for file, piece, common in self._pieces(key, box, part_of or box):
            file.read(key, common.within(piece), common.within(box).of(out))

    def rank_state(self, rank: int) -> Json:
        file = self._file(rank)
        box = Box.whole(file.tensors[RANK_STATE].shape)
        text = np.empty(box.shape, np.uint8)
        file.verify(RANK_STATE, box)
        file.read(RANK_STATE, box, text)
        state: Json = json.loads(text.tobytes())
        return state

    def _pieces(self, key: str, box: Box, outer: Box) -> list[tuple[TensorFile, Box, Box]]:
        record, found = self.manifest.tensors[key], []
        if (record.partition, outer) not in self._touching:
            self._touching[record.partition, outer] = self.manifest.partitions[record.partition].touching(outer)
        for piece, holders in self._touching[record.partition, outer]:
            if common := piece.overlap(box):
                file = self._file(holders[record.turn % len(holders)])
                if key not in file.tensors or file.tensors[key][:2] != (record.dtype, piece.shape):
                    raise DamagedCheckpointError(f"{file.path} lacks the part of '{key}' that the manifest puts there.")
                found.append((file, piece, common))
        return found

    def _file(self, rank: int) -> TensorFile:
        if rank not in self._files:
            self._files[rank] = self._open(rank)
        return self._files[rank]

    def _open(self, rank: int) -> TensorFile:
        record, save_id = self.manifest.files[rank], self.manifest.save_id
        path = self.path / record.name
        if path.is_symlink() and path.resolve().parent != self.path.resolve():
            raise DamagedCheckpointError(f"{path} is a link to outside its folder. Put the file itself there.")
        if not path.exists():
            found = {match["save_id"] for p in own_files(self.path) if (match := OWN_FILE.fullmatch(p.name))}
            others = sorted(found - {save_id, None})
            hint = f" The folder has shards of a different save ({others[0]})." if others else ""
            raise DamagedCheckpointError(f"{path} is missing.{hint}")
        file = TensorFile(path)
        if file.header_crc != record.header_crc32:
            if (other := file.metadata.get("save_id", save_id)) != save_id:
                raise DamagedCheckpointError(
                    f"{path} is from a different save ({other}) than the manifest ({save_id})."
                )
            raise DamagedCheckpointError(f"{path} is corrupt: its header does not match its checksum.")
        if file.size != record.size:
            raise DamagedCheckpointError(f"{path} is corrupt: it has {file.size} bytes, not {record.size}.")
        return file
