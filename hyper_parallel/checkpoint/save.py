"""Saves a checkpoint: each rank writes one file, and then rank 0 commits them all with one rename."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np

from hyper_parallel.checkpoint import disk, plain
from hyper_parallel.checkpoint.base import frozen_among, records_of, report_of
from hyper_parallel.checkpoint.heartbeat import Heartbeat
from hyper_parallel.checkpoint.holdings import Models, holdings
from hyper_parallel.checkpoint.inventory import Inventory, Item, sample
from hyper_parallel.checkpoint.manifest import (
    MANIFEST,
    RANK_STATE,
    BaseRecord,
    FileRecord,
    Manifest,
    has_own_manifest,
    own_files,
    read_manifest,
    shard_name,
    stage_manifest,
)
from hyper_parallel.checkpoint.plan import SavePlan, WriteItem, turns
from hyper_parallel.checkpoint.progress import as_list, random_record, scheduler_record
from hyper_parallel.checkpoint.reader import PathLike, as_folder
from hyper_parallel.checkpoint.tensor_file import Outgoing, write_file
from hyper_parallel.core.objects import ObjectCollectives
from hyper_parallel.core.replicas import leading_values
from hyper_parallel.errors import CheckpointError, CommunicationError, DamagedCheckpointError
from hyper_parallel.platform import get_platform, memory
from hyper_parallel.platform.common.transfers import finish_checks
from hyper_parallel.transport.world import World

_unreported: list[PendingSave] = []


class PendingSave:
    """A save in the background.

    Its error is raised by `wait`, else by the next save, load or `destroy_process_group`, else at exit, where it
    sets the exit status to 1.
    """

    def __init__(self, path: Path, work: Callable[[], None], world: World) -> None:
        self.path = path
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(work,), name="hyper_parallel checkpoint", daemon=True)
        _unreported.append(self)
        world.before_close(wait_for_saves)
        world.on_close(_unreported.clear)  # a rank that has left the job cannot finish
        self._thread.start()

    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once. Ranks may see this change at different steps."""
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Return when the checkpoint is on the disk, or raise what kept it from getting there."""
        self._thread.join()
        if self in _unreported:
            _unreported.remove(self)
        if self._error:
            raise self._error

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self._error = error


def new_marker(folder: Path) -> Path:
    """A name for a file that tells a save that never finished from one that has lost its manifest."""
    return folder / f"manifest-{uuid.uuid4().hex}.partial"


def wait_for_saves() -> None:
    while _unreported:
        _unreported[0].wait()


@atexit.register
def _finish_at_exit() -> None:
    """Also when the script has failed: that is when its last checkpoint is needed. Leaving the job reports errors."""
    for save in _unreported:
        save._thread.join()


os.register_at_fork(after_in_child=_unreported.clear)


@overload
def save_checkpoint(
    path: PathLike,
    model: Models,
    optimizer: object = None,
    *,
    scheduler: object = None,
    extra: object = None,
    rank_extra: object = None,
    background: Literal[True],
    trained_only: bool = False,
) -> PendingSave: ...


@overload
def save_checkpoint(
    path: PathLike,
    model: Models,
    optimizer: object = None,
    *,
    scheduler: object = None,
    extra: object = None,
    rank_extra: object = None,
    background: bool = False,
    trained_only: bool = False,
) -> PendingSave | None: ...


def save_checkpoint(
    path: PathLike,
    model: Models,
    optimizer: object = None,
    *,
    scheduler: object = None,
    extra: object = None,
    rank_extra: object = None,
    background: bool = False,
    trained_only: bool = False,
) -> PendingSave | None:
    """Save training state, and the random generators, to a folder that all ranks see. Every rank must call it.

    A checkpoint that is already there stays whole until this one has replaced it. An error is raised on all ranks.

    Args:
        model: A module, a list of this rank's pipeline parts, or a dict of modules by the prefix for their names.
        optimizer: One or a list.
        scheduler: One or a list: the framework's, or anything with `state_dict` and `load_state_dict`.
        extra: Plain values, such as the step and the data position. Rank 0's are saved.
        rank_extra: Plain values of this rank. They come back only to as many ranks.
        background: Return once this rank's part is copied to host memory, and write it from a thread.
        trained_only: Keep only a fingerprint of each frozen weight. The model that loads it must have those already.
    """
    everyone = ObjectCollectives("saving a checkpoint")
    save = everyone.together(
        lambda: _Save(everyone, path, model, optimizer, scheduler, extra, rank_extra, trained_only)
    )
    if trained_only:
        save.note_base()
    save.plan()
    if not background:
        save.collect(copy=False)
        save.finish()
        return None
    save.collect(copy=True)
    return PendingSave(save.folder, save.finish, everyone.world)


class _Save:
    def __init__(
        self,
        everyone: ObjectCollectives,
        path: PathLike,
        model: Models,
        optimizer: object,
        scheduler: object,
        extra: object,
        own: object,
        trained_only: bool,
    ) -> None:
        finish_checks()  # what a bad batch has led to must not be saved
        wait_for_saves()
        self.folder, self._everyone = as_folder(path), everyone
        held = holdings(model)
        self._frozen, self._base = frozen_among(held, optimizer) if trained_only else [], dict[str, BaseRecord]()
        self._inventory = Inventory(held, optimizer, left_out={id(one) for one in self._frozen})
        self._extra = plain.encode(extra, "extra")
        self._schedulers = [scheduler_record(one) for one in as_list(scheduler)]
        self._rank_state = json.dumps({"random": random_record(held), "extra": plain.encode(own, "rank_extra")})
        self._outgoing: list[Outgoing] = []
        self._samples: dict[int, list[float]] = {}
        self._failure: Exception | None = None
        self._is_committed = False

    def plan(self) -> None:
        inventory = self._inventory
        self._save_id, write_items = self._everyone.consult_distinct(inventory.table, inventory.boxes, self._make_plan)
        self._heartbeat = Heartbeat(self._everyone)
        try:
            self._heartbeat.on_first(self._prepare_folder)
        except BaseException:
            self._heartbeat.close()
            raise
        self._write_items = [WriteItem(*write_item) for write_item in write_items]

    def note_base(self) -> None:
        def note(reports: list[Any]) -> list[None]:
            self._base = records_of(reports)
            return [None] * len(reports)

        self._everyone.consult(lambda: [report_of(h, h.names, memory.dtype_name(h.tensor)) for h in self._frozen], note)

    def collect(self, *, copy: bool) -> None:
        """Take all that is needed from the live tensors, or with no `copy`, arrange to read them one by one."""
        try:
            self._collect(copy)
        except Exception as error:  # such as too little memory: `finish` tells the others
            self._failure = error

    def finish(self) -> None:
        reports: list[Any] = []

        def keep(found: list[Any]) -> list[None]:
            reports.extend(found)
            return [None] * len(found)

        try:
            self._heartbeat.consult(self._write, keep)
            self._heartbeat.on_first(lambda: self._commit(reports))
        except BaseException as error:
            if self._everyone.rank == 0 and not self._is_committed:
                with contextlib.suppress(OSError):
                    _delete([path for path in own_files(self.folder) if self._save_id in path.name])
                    # Otherwise some rank may yet write its shard, which must not lie there unmarked.
                    if isinstance(error, Exception) and not isinstance(error, CommunicationError):
                        self._marker.unlink()
                        if self._is_new:
                            _delete(self._replaced)
                            self.folder.rmdir()
            raise
        finally:
            self._heartbeat.close()
            self._outgoing.clear()

    def _make_plan(self, tables: list[object], ranks: list[tuple[int, object]]) -> list[object]:
        self._plan, save_id = SavePlan(tables, ranks), uuid.uuid4().hex
        return [[save_id, write_items] for write_items in self._plan.write_items]

    def _prepare_folder(self) -> None:
        self._is_new = not self.folder.exists()
        if not os.path.lexists(self.folder):  # it appears with a marker: left empty by a kill, it would count as lost
            disk.make_folder(staged := self.folder.with_name(f".{uuid.uuid4().hex}.partial"))
            new_marker(staged).touch()
            staged.rename(self.folder)
            disk.sync_folder(self.folder.parent)
        disk.make_folder(self.folder)
        if os.path.lexists(self.folder / MANIFEST) and not has_own_manifest(self.folder):
            raise FileExistsError(f"{self.folder / MANIFEST} is not from save_checkpoint. Save to another folder.")
        self._replaced = own_files(self.folder)
        with contextlib.suppress(FileNotFoundError, DamagedCheckpointError):  # a newer format is not replaced
            in_use = {file.name for file in read_manifest(self.folder).files}
            _delete([path for path in self._replaced if path.name not in in_use])  # from a save that was killed
        self._marker = new_marker(self.folder)
        with disk.new_file(self._marker):
            self._replaced.append(self._marker)

    def _collect(self, copy: bool) -> None:
        items, buffers = self._inventory.items, set(self._inventory.table["buffers"])
        named, unnamed = {key for write_item in self._write_items for key in write_item.keys or ()}, defaultdict(list)
        for key, item in items.items():
            if key not in named:
                unnamed[item.cut].append(key)
        for write_item in self._write_items:
            keys = write_item.keys or unnamed[write_item.cut]
            for key, turn in turns(write_item.partition, keys, buffers):
                if turn % write_item.holders == write_item.position:
                    self._outgoing.append(_outgoing(key, items[key], copy))
            weights = [items[key] for key in sorted(keys) if items[key].is_weight]
            if write_item.holders > 1 and weights and all(item.is_first_replica for item in weights):
                self._samples[write_item.partition] = sample((item.tensor, item.box) for item in weights)
        text = np.frombuffer(self._rank_state.encode(), np.uint8)
        self._outgoing.append(Outgoing(RANK_STATE, "uint8", text.shape, lambda: [text]))

    def _write(self) -> list[object]:
        if self._failure:
            raise self._failure
        path = self.folder / shard_name(self._save_id, self._everyone.rank)
        size, crc = write_file(path, self._outgoing, {"save_id": self._save_id}, checksums=True)
        disk.sync_folder(self.folder)
        return [size, crc, self._samples]

    def _commit(self, reports: list[Any]) -> None:
        plan, folder = self._plan, self.folder
        plan.check_replicas([samples for _, _, samples in reports])
        files = [
            FileRecord(name=shard_name(self._save_id, rank), size=size, header_crc32=crc)
            for rank, (size, crc, _) in enumerate(reports)
        ]
        present = set(os.listdir(folder))
        for rank, file in enumerate(files):
            if file.name not in present and not (folder / file.name).exists():
                raise CheckpointError(
                    f"Rank 0 does not find the file that rank {rank} wrote in {folder}. All ranks must name the same "
                    "folder, on a file system that they share."
                )
        manifest = Manifest.model_construct(
            save_id=self._save_id,
            created=datetime.now(timezone.utc).isoformat(),
            platform=get_platform().name,
            extra=self._extra,
            schedulers=self._schedulers,
            groups=plan.groups,
            optimizer=plan.optimizer,
            aliases=plan.aliases,
            tensors=plan.tensors,
            partitions=plan.partitions,
            files=files,
            base=self._base,
        )
        staged = stage_manifest(folder, manifest)
        self._is_committed = True  # set first: an interrupt must never lead to deleting what the manifest names
        os.replace(staged, folder / MANIFEST)
        disk.sync_folder(folder)
        _delete(self._replaced)


def _outgoing(key: str, item: Item, copy: bool) -> Outgoing:
    box = item.box
    assert box is not None
    if copy:
        values = leading_values(item.tensor, box.size, copy=True)
        return Outgoing(key, item.dtype, box.shape, lambda: [values])
    return Outgoing(key, item.dtype, box.shape, lambda: [leading_values(item.tensor, box.size, copy=False)])


def _delete(paths: list[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):  # litter does no harm, and the next save tries again
            path.unlink()
