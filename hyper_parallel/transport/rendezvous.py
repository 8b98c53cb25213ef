"""How ranks find the coordinator: rank 0 opens a door, and says where on a board that the others can read."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import secrets
import socket
import stat
import tempfile
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

from hyper_parallel.errors import CommunicationError, RankTimeoutError
from hyper_parallel.transport.access import is_loopback
from hyper_parallel.transport.clock import TICK, awake
from hyper_parallel.transport.coordinator import Coordinator
from hyper_parallel.transport.door import NAME_A_SECRET, Door, Keys, knock
from hyper_parallel.transport.lobby import Seat, make_room
from hyper_parallel.transport.monitor import Monitor
from hyper_parallel.transport.wire import Wire, name_ranks

LOOPBACK = "127.0.0.1"
_LOCAL_SECONDS = 2.0  # how long ranks that may all be on one host have, before rank 0 turns to the network too


class Address(NamedTuple):
    host: str
    port: int
    keys: Keys


class Board(Protocol):
    def open(self) -> Door:
        """On rank 0: listen, and say where."""

    def read(self) -> list[Address]:
        """Where rank 0 may be. An address may be left from an earlier start."""

    def clear(self) -> None: ...


class FileBoard:
    """For the ranks on rank 0's host: a file that only this user can read, with a secret for this start alone."""

    def __init__(self, job: str) -> None:
        folder = Path(tempfile.gettempdir(), f"hyper-parallel-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        info = folder.lstat()
        if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid() or info.st_mode & 0o077:
            raise CommunicationError(f"{folder} is not a private folder of this user. Remove it, or set TMPDIR.")
        self._job = job
        self._path = folder / hashlib.sha256(os.fsencode(f"{job} {_loopback_identity()}")).hexdigest()[:32]
        self._file: int | None = None

    def open(self) -> Door:
        secret = secrets.token_hex(32)
        file = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
        while not _locks(file, fcntl.LOCK_EX):
            if not _locks(file, fcntl.LOCK_SH):  # or only a rank of ours holds it, for one look
                os.close(file)
                raise CommunicationError(
                    f"Another job is starting at {self._job}, or two processes claim to be rank 0. Use another "
                    "MASTER_PORT, or give each its own RANK."
                )
            fcntl.flock(file, fcntl.LOCK_UN)
            time.sleep(0.001)
        self._file = file
        os.ftruncate(file, 0)
        door = Door(LOOPBACK, 0, Keys(secret, secret.encode()))
        os.write(file, json.dumps([door.port, secret]).encode())
        return door

    def read(self) -> list[Address]:
        with contextlib.suppress(OSError, ValueError), self._path.open() as file:
            if not _locks(file, fcntl.LOCK_SH):  # it succeeds on what a killed job left behind
                port, secret = json.load(file)
                return [Address(LOOPBACK, port, Keys(secret, secret.encode()))]
        return []

    def clear(self) -> None:
        if self._file is not None:
            self._path.unlink(missing_ok=True)
            os.close(self._file)
            self._file = None


def _locks(file: int | IO[str], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class StoreBoard:
    """A torch.distributed store that the ranks share. It may outlive them, so each start writes over the last."""

    def __init__(self, store: Any, host: str, keys: Keys, interface: str = "") -> None:
        """`host` is rank 0's as this rank spells it, if it does."""
        self._store, self._key = store, f"hyper_parallel/{keys.job}"
        self._host, self._keys, self._interface = host, keys, interface

    def open(self) -> Door:
        token = secrets.token_hex(16)
        door = _listen(self._interface, 0, self._keys_with(token))
        self._store.set(self._key, json.dumps([self._interface, self._host, socket.gethostname(), door.port, token]))
        return door

    def read(self) -> list[Address]:
        if not self._store.check([self._key]):
            return []
        only, spelling, name, port, token = json.loads(self._store.get(self._key))
        hosts = [only] if only else dict.fromkeys([self._host, "" if is_loopback(spelling) else spelling, name])
        return [Address(host, port, self._keys_with(token)) for host in hosts if host]

    def clear(self) -> None:
        pass

    def _keys_with(self, token: str) -> Keys:
        return replace(self._keys, job=token, open=token.encode())


class FixedBoard:
    """With no store: a port that all ranks know beforehand, on one of these hosts."""

    def __init__(self, hosts: Sequence[str], port: int, keys: Keys, interface: str = "") -> None:
        self._hosts, self._port, self._keys, self._interface = hosts, port, keys, interface

    def open(self) -> Door:
        return _listen(self._interface, self._port, self._keys)

    def read(self) -> list[Address]:
        return [Address(host, self._port, self._keys) for host in self._hosts]

    def clear(self) -> None:
        pass


def _listen(interface: str, port: int, keys: Keys) -> Door:
    # A host's own name often resolves to loopback on that host alone, so with no interface named it takes them all.
    try:
        return Door(interface, port, keys)
    except (OSError, OverflowError) as error:
        raise CommunicationError(
            f"Rank 0 cannot listen on port {port}: {getattr(error, 'strerror', error)}. Set HYPER_PARALLEL_PORT to a "
            "free port."
        ) from None


class Venue(NamedTuple):
    local: FileBoard | None  # None on a host that is not rank 0's
    network: Board | None = None  # None for a job on one host
    may_be_local: bool = False  # as far as rank 0 can tell
    interface: str = ""  # the address of the one that the job names


class Meeting(NamedTuple):
    monitor: Monitor
    coordinator: Coordinator | None
    one_host: bool
    local_rank: int


def meet(venue: Venue, rank: int, size: int, timeout: float) -> Meeting:
    """Return once all ranks have joined."""
    with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as always:
        coordinator = None
        if rank == 0:
            assert venue.local
            make_room(size)
            always.callback(venue.local.clear)
            doors = [venue.local.open()]
            on_failure.callback(doors[0].close)
            if venue.network and not venue.may_be_local:
                doors.append(venue.network.open())
            coordinator = Coordinator(doors, size, timeout)
            on_failure.callback(coordinator.close)
        wire = _connect(venue._replace(network=None) if rank == 0 else venue, rank, timeout)
        wire.send("join", rank, size, host_identity())
        monitor = Monitor(wire, rank, size, timeout)
        monitor.start()
        on_failure.callback(monitor.close)
        if coordinator and venue.network and venue.may_be_local and not monitor.has_come("seat", _LOCAL_SECONDS):
            with contextlib.suppress(CommunicationError):  # they may only be slow, and need no port
                coordinator.lobby.new_doors.append(venue.network.open())
        seat = Seat(*json.loads(monitor.receive("seat", "joining the other ranks", [0])))
        if seat.hosts > 1 and is_loopback(monitor.own_address):
            monitor.own_address = venue.interface or seat.address or LOOPBACK
        if coordinator and (strangers := sorted(coordinator.lobby.without_secret)):
            warnings.warn(
                f"{name_ranks(strangers)} joined without a secret, for lack of a home or working directory shared "
                f"with rank 0. Anyone who can reach the launcher's port could do the same. {NAME_A_SECRET}",
                stacklevel=2,
            )
        on_failure.pop_all()
        return Meeting(monitor, coordinator, seat.hosts == 1, seat.local_rank)


def _connect(venue: Venue, rank: int, timeout: float) -> Wire:
    deadline, pause, troubles = awake() + timeout, 0.002, {}
    while awake() < deadline:
        for board in filter(None, (venue.local, venue.network)):
            for host, port, keys in board.read():
                began = time.monotonic()
                try:
                    return knock(host, port, keys, timeout, venue.interface if board is venue.network else "")
                except (OSError, ValueError) as error:
                    troubles[host] = f"{host}:{port}: {error}"
                    if isinstance(error, TimeoutError | socket.gaierror):  # the clock took that for a suspension
                        deadline -= min(time.monotonic() - began, timeout / 4, 10)
        time.sleep(pause)
        pause = min(1.5 * pause, TICK)
    trouble = "; ".join(list(troubles.values())[:3]) or "it never announced itself on this host"
    if venue.local and not venue.network:
        raise RankTimeoutError(
            f"rank {rank} could not reach rank 0 in {timeout:g} s ({trouble}). Check that rank 0 has started on this "
            f"host, with the same TMPDIR (here {tempfile.gettempdir()}) and MASTER_PORT. If it is on another, "
            "MASTER_ADDR must name that."
        )
    raise RankTimeoutError(
        f"rank {rank} could not reach rank 0 in {timeout:g} s ({trouble}). Check that rank 0 has started, that "
        "MASTER_ADDR names its host (on HYPER_PARALLEL_INTERFACE, if that is set), and that MASTER_PORT is the same "
        "on all ranks."
    )


def host_identity() -> str:
    """Equal for ranks that can share memory and local sockets; containers and network namespaces count as hosts."""
    return f"{socket.gethostname()} {os.getuid()} {_loopback_identity()}"


def _loopback_identity() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
    return socket.gethostname()
