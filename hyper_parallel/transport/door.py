"""How a rank and the coordinator show each other that they belong to one job, without sending its secret.

    coordinator: hello, the job, a challenge
    rank:        prove, the kind of key, its own challenge, an HMAC of both
    coordinator: welcome, another HMAC of both; or refused, and the rank tries its next kind of key

The kinds are "secret"; then "folder", a file that rank 0 puts into the working directory for hosts that share that
and no home; then "open", which proves only that the rank knows what the launcher tells anyone who asks.
"""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import os
import re
import secrets
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hyper_parallel.errors import CommunicationError
from hyper_parallel.transport.access import HOME_SECRET, SECRET, SECRET_FILE, home_secret, read_private, write_secret
from hyper_parallel.transport.clock import awake, ticks
from hyper_parallel.transport.wire import Wire, close_on_fork

NAME_A_SECRET = f"Set {SECRET} or {SECRET_FILE} alike on all hosts, or copy {HOME_SECRET} from rank 0's."
_KINDS = ("secret", "folder", "open")
_FOLDER_KEY = re.compile(r"\.hyper-parallel-[0-9a-f]{16}")
_ANSWER_SECONDS = 10.0


@dataclass(frozen=True)
class Keys:
    job: str
    secret: bytes | None = None  # None leaves it to the files that only this user can read
    open: bytes | None = None  # for hosts that share none of those, where the launcher is as open itself

    @property
    def job_digest(self) -> str:
        return hashlib.sha256(os.fsencode(self.job)).hexdigest()[:32]


class Visitor:
    """A connection that has not joined yet."""

    def __init__(self, door: Door, wire: Wire, address: str) -> None:
        self.door, self.wire, self.address = door, wire, address
        self.came_at, self.challenge = awake(), secrets.token_hex(16)
        self.kinds_left = list(_KINDS)
        self.proved = ""  # with which kind


class Door:
    """The coordinator's side."""

    def __init__(self, host: str, port: int, keys: Keys) -> None:
        self._job, self._is_named = keys.job_digest, keys.secret is not None
        self._keys = {"secret": keys.secret or home_secret(create=True), "open": None if keys.secret else keys.open}
        self._file: Path | None = None
        self.listener = close_on_fork(socket.create_server((host, port), backlog=1 << 15))
        self.listener.setblocking(False)
        self.port: int = self.listener.getsockname()[1]
        self.refused = ""  # the address of the last visitor with a wrong key

    def accept(self, timeout: float) -> Visitor:
        connection, address = self.listener.accept()
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(connection)
            visitor = Visitor(self, Wire(connection, timeout), address[0])
            visitor.wire.send("hello", self._job, visitor.challenge)
            on_failure.pop_all()
        return visitor

    def examine(self, visitor: Visitor, kind: str, challenge: str, proof: str) -> None:
        """Raises ValueError or TypeError on nonsense."""
        visitor.kinds_left.remove(kind)
        key, said = self._keys.get(kind), (self._job, visitor.challenge, challenge)
        if key and hmac.compare_digest(proof, _proof(key, "rank", *said)):
            visitor.proved, visitor.wire.is_trusted = kind, True
            visitor.wire.send("welcome", _proof(key, "coordinator", *said))
        else:
            self.refused = visitor.address
            visitor.wire.send("refused", "" if self._is_named else self._folder_key())

    def close(self) -> None:
        self.listener.close()
        if self._file:
            with contextlib.suppress(OSError):
                self._file.unlink()

    def _folder_key(self) -> str:
        if "folder" not in self._keys:
            self._keys["folder"] = None
            with contextlib.suppress(OSError):
                path = Path(f".hyper-parallel-{secrets.token_hex(8)}").absolute()
                with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                    self._file = path
                    write_secret(file.fileno())
                self._keys["folder"] = read_private(path)
        return self._file.name if self._file else ""


def knock(host: str, port: int, keys: Keys, timeout: float, source: str = "") -> Wire:
    """A rank's side. OSError and ValueError are worth another try, and CommunicationError is not."""
    patience = min(timeout, _ANSWER_SECONDS)
    with contextlib.ExitStack() as on_failure:
        connection = socket.create_connection((host, port), patience, (source, 0) if source else None)
        wire = Wire(on_failure.enter_context(connection), timeout)
        if connection.getsockname() == connection.getpeername():  # TCP lets a socket answer its own call
            raise ConnectionRefusedError("nothing listens there")
        _, job, theirs = _answer(wire, patience)
        if job != keys.job_digest:
            raise ConnectionRefusedError("another job is meeting there")
        file = ""
        for kind in _KINDS[: 1 if keys.secret else None]:
            key, ours = _key(keys, kind, file), secrets.token_hex(16)
            wire.send("prove", kind, ours, _proof(key, "rank", job, theirs, ours) if key else "")
            verdict, text = _answer(wire, patience)
            if verdict == "welcome":
                if not (
                    key and hmac.compare_digest(text.encode(), _proof(key, "coordinator", job, theirs, ours).encode())
                ):
                    raise ConnectionRefusedError("what listens there does not know the job's secret")
                wire.is_trusted = True
                on_failure.pop_all()
                return wire
            file = text
    lacking = (
        "it was given another secret, or none"
        if keys.secret
        else "it was given a secret, or the two share neither a home nor a working directory with private files"
    )
    raise CommunicationError(f"Rank 0 on {host} refused {socket.gethostname()}: {lacking}. {NAME_A_SECRET}")


def _key(keys: Keys, kind: str, file: str) -> bytes | None:
    if kind == "secret":
        return keys.secret or home_secret(create=False)
    if kind == "folder":
        return read_private(Path(file)) if _FOLDER_KEY.fullmatch(file) else None
    return keys.open


def _proof(key: bytes, *words: str) -> str:
    return hmac.new(key, " ".join(words).encode(), "sha256").hexdigest()


def _answer(wire: Wire, seconds: float) -> list[str]:
    for tick in ticks(seconds):
        messages: list[Any] = []
        with contextlib.suppress(RecursionError):
            messages = wire.receive() if wire.wait(tick) else []
        for message in messages:
            if not (isinstance(message, list) and all(isinstance(word, str) for word in message)):
                raise ValueError("another program listens there")
            return message
    raise TimeoutError("it does not answer")
