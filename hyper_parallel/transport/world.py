"""The ranks of this job, as this process sees them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from hyper_parallel.errors import CommunicationError
from hyper_parallel.transport.api import Transport
from hyper_parallel.transport.monitor import Monitor
from hyper_parallel.transport.rendezvous import Meeting

HOST_TRANSPORTS = ("gloo",)


class World:
    def __init__(self, rank: int, size: int, local_rank: int, meeting: Meeting | None, transport: str | None) -> None:
        self.rank, self.size, self.local_rank = rank, size, local_rank
        self.one_host = meeting is None or meeting.one_host
        self.transport_name = transport or "gloo"
        self.bytes_sent: Counter[str] = Counter()  # by group name
        self._meeting = meeting
        self._transport: Transport | None = None
        self._closers: list[Callable[[], None]] = []

    @property
    def monitor(self) -> Monitor:
        assert self._meeting, "a world of one has nobody to watch"
        return self._meeting.monitor

    def transport(self) -> Transport:
        """The host transport. All ranks must make the first call together; a job on accelerators never does."""
        if self._transport is None:
            self._transport = self._open_transport()
            self.monitor.on_verdict(self._transport.abort)
            self.on_close(self._transport.close)
        return self._transport

    def on_close(self, closer: Callable[[], None]) -> None:
        self._closers.append(closer)

    def close(self, *, clean: bool = True) -> None:
        """Leave the job. Unless `clean`, the others learn that this rank has failed."""
        try:
            if self._meeting and clean:
                self.monitor.finish()
        finally:
            if self._meeting:
                self.monitor.close()
                if self._meeting.coordinator:
                    self._meeting.coordinator.close()
            while self._closers:
                self._closers.pop()()

    def _open_transport(self) -> Transport:
        try:
            from hyper_parallel.transport.gloo import GlooTransport
        except ModuleNotFoundError as error:
            raise CommunicationError("The gloo transport comes with torch. Install the `torch` extra.") from error
        return GlooTransport(self.monitor, self.one_host)
