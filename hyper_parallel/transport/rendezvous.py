"""How ranks find the coordinator: rank 0 pins its address on a board that the others can read."""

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
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

from hyper_parallel.errors import CommunicationError, RankTimeoutError
from hyper_parallel.transport.coordinator import Coordinator
from hyper_parallel.transport.monitor import Monitor
from hyper_parallel.transport.wire import Wire

LOOPBACK = "127.0.0.1"


class Address(NamedTuple):
    host: str
    port: int  # 0 until rank 0 listens
    token: str


class Board(Protocol):
    def draft(self) -> Address:
        """Where rank 0 should listen."""

    def pin(self, address: Address) -> None: ...

    def read(self) -> Address | None: ...

    def clear(self) -> None: ...


class FileBoard:
    """For ranks on one host: a file that only this user can read."""

    def __init__(self, job: str) -> None:
        folder = Path(tempfile.gettempdir(), f"hyper-parallel-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        info = folder.lstat()
        if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid() or info.st_mode & 0o077:
            raise CommunicationError(f"{folder} is not a private folder of this user. Remove it, or set TMPDIR.")
        self._job = job
        self._path = folder / hashlib.sha256(job.encode()).hexdigest()[:32]
        self._file: int | None = None

    def draft(self) -> Address:
        return Address(LOOPBACK, 0, secrets.token_hex(16))

    def pin(self, address: Address) -> None:
        file = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
        while not _locks(file, fcntl.LOCK_EX):
            if not _locks(file, fcntl.LOCK_SH):  # or only a rank of ours holds it, for one look
                os.close(file)
                raise CommunicationError(f"Another job is starting at {self._job}. Use another MASTER_PORT.")
            fcntl.flock(file, fcntl.LOCK_UN)
            time.sleep(0.001)
        self._file = file
        os.ftruncate(file, 0)
        os.write(file, json.dumps(address).encode())

    def read(self) -> Address | None:
        with contextlib.suppress(OSError, ValueError), self._path.open() as file:
            if not _locks(file, fcntl.LOCK_SH):  # it succeeds on what a killed job left behind
                return Address(*json.load(file))
        return None

    def clear(self) -> None:
        if self._file is not None:
            self._path.unlink(missing_ok=True)
            os.close(self._file)


def _locks(file: int | IO[str], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class StoreBoard:
    """A torch.distributed store that all ranks already share."""

    def __init__(self, store: Any, job: str, host: str) -> None:
        self._store, self._key, self._host = store, f"hyper_parallel/{job}", host

    def draft(self) -> Address:
        return Address(self._host, 0, secrets.token_hex(16))

    def pin(self, address: Address) -> None:
        self._store.set(self._key, json.dumps(address))

    def read(self) -> Address | None:
        if not self._store.check([self._key]):
            return None
        return Address(*json.loads(self._store.get(self._key)))

    def clear(self) -> None:
        pass


class FixedBoard:
    """For many hosts with no store: a port that all ranks know beforehand."""

    def __init__(self, host: str, port: int, job: str) -> None:
        self._address = Address(host, port, hashlib.sha256(job.encode()).hexdigest())

    def draft(self) -> Address:
        return self._address

    def pin(self, address: Address) -> None:
        pass

    def read(self) -> Address | None:
        return self._address

    def clear(self) -> None:
        pass


class Meeting(NamedTuple):
    monitor: Monitor
    coordinator: Coordinator | None
    one_host: bool


def meet(board: Board, rank: int, size: int, timeout: float) -> Meeting:
    """Return once all ranks have joined."""
    with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as always:
        coordinator = None
        if rank == 0:
            address = board.draft()
            coordinator = _start_coordinator(address, size, timeout)
            on_failure.callback(coordinator.close)
            board.pin(address._replace(port=coordinator.port))
            always.callback(board.clear)
        wire, token = _connect(board, rank, timeout)
        wire.send("join", token, rank, size, host_identity())
        monitor = Monitor(wire, rank, size, timeout)
        on_failure.callback(monitor.close)
        one_host = monitor.fetch("hosts", "joining the other ranks") == "1"
        on_failure.pop_all()
        return Meeting(monitor, coordinator, one_host)


def _start_coordinator(address: Address, size: int, timeout: float) -> Coordinator:
    # A host's own name often resolves to loopback on that host alone, so a shared one listens on every interface.
    host = LOOPBACK if address.host == LOOPBACK else ""
    try:
        return Coordinator(host, address.port, address.token, size, timeout)
    except OSError as error:
        raise CommunicationError(
            f"Rank 0 cannot listen on port {address.port}: {error.strerror}. Set HYPER_PARALLEL_PORT to a free port."
        ) from None


def _connect(board: Board, rank: int, timeout: float) -> tuple[Wire, str]:
    deadline, pause, trouble = time.monotonic() + timeout, 0.002, "it never announced itself"
    while time.monotonic() < deadline:
        if address := board.read():
            try:
                return Wire(socket.create_connection(address[:2], timeout=10), timeout), address.token
            except OSError as error:
                trouble = f"{address.host}:{address.port}: {error}"
        time.sleep(pause)
        pause = min(1.5 * pause, 0.2)
    raise RankTimeoutError(
        f"rank {rank} could not reach rank 0 in {timeout:g} s ({trouble}). Check that rank 0 has started, and that "
        "MASTER_ADDR and MASTER_PORT are the same on all ranks."
    )


def host_identity() -> str:
    """Equal for ranks that can share memory and local sockets; containers and network namespaces count as hosts."""
    parts = [socket.gethostname(), str(os.getuid())]
    with contextlib.suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/net")]
    return " ".join(parts)
