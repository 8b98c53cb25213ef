"""The ranks of this job, as this process sees them."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable

from hyper_parallel.errors import CommunicationError
from hyper_parallel.transport.api import Transport
from hyper_parallel.transport.divergence import Failure
from hyper_parallel.transport.handshake import NoSharedMemory
from hyper_parallel.transport.mailbox import Mailbox
from hyper_parallel.transport.monitor import Monitor
from hyper_parallel.transport.rank_sets import everyone
from hyper_parallel.transport.rendezvous import Meeting
from hyper_parallel.transport.shm import ShmTransport
from hyper_parallel.transport.trace import Tracer

HOST_TRANSPORTS = ("shm", "gloo")


class World:
    def __init__(self, rank: int, size: int, local_rank: int, meeting: Meeting | None, transport: str | None) -> None:
        self.rank, self.size, self.local_rank = rank, size, local_rank
        self.one_host = meeting is None or meeting.one_host
        self.transport_name = transport or ("shm" if self.one_host else "gloo")
        self._may_fall_back = transport is None
        self.bytes_sent: Counter[str] = Counter()  # by group name
        self.tracer: Tracer | None = None
        self.shares_devices = False  # whether ranks may outnumber devices. Device tensors then go through the host
        self._meeting = meeting
        self._transport: Transport | None = None
        self._mailboxes: dict[tuple[int, ...], Mailbox] = {}
        self._last_jobs: list[Callable[[], None]] = []
        self._closers: list[Callable[[], None]] = []

    @property
    def monitor(self) -> Monitor:
        assert self._meeting, "a world of one has nobody to watch"
        return self._meeting.monitor

    def transport(self) -> Transport:
        """The host transport. All ranks make the first call together, with their first group of host tensors."""
        if self._transport is None:
            self._transport = self._open_transport()
            self.monitor.on_failure(self._transport.abort)
            self.on_close(self._transport.close)
            if isinstance(self._transport, ShmTransport):
                self._transport.open_library()  # it waits for the others, so a failure must be able to abort it
        return self._transport

    def mailbox(self, ranks: tuple[int, ...]) -> Mailbox:
        """Shared memory among these ranks, whatever the transport. They make the first call together."""
        if isinstance(self._transport, ShmTransport):
            return self._transport.mailbox
        if ranks not in self._mailboxes:
            mailbox = self._mailboxes[ranks] = Mailbox(self.monitor, ranks)
            self.monitor.on_failure(mailbox.abort)
            self.on_close(mailbox.close)
        return self._mailboxes[ranks]

    def trace_with(self, tracer: Tracer) -> None:
        """Record the calls of the groups that are made from now on."""
        self.tracer = tracer
        self.on_close(tracer.flush)
        if self._meeting:
            self.monitor.on_tick(tracer.flush)  # so that a rank that hangs, or is killed, shows where

    def fail(self, text: str) -> None:
        """Make every rank's waits, present and future, raise CommunicationError(text)."""
        if self._meeting:
            self.monitor.propose(Failure("lost", text))

    def raise_if_failed(self) -> None:
        if self._meeting and self.monitor.failure:
            self.monitor.raise_failure()

    def before_close(self, job: Callable[[], None]) -> None:
        """Have `job` run first in a clean `close`, while the ranks can still talk. If it raises, this rank fails."""
        self._last_jobs.append(job)

    def on_close(self, closer: Callable[[], None]) -> None:
        self._closers.append(closer)

    def close(self, *, clean: bool = True) -> None:
        """Leave the job. Unless `clean`, the others learn that this rank has failed."""
        try:
            while clean and self._last_jobs:
                self._last_jobs.pop(0)()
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
        self.monitor.ledger(everyone(self.size)).note(f"opening the {self.transport_name} transport")
        why = "" if self.one_host else "The ranks are on several hosts. "
        if self.transport_name == "shm":
            try:
                return ShmTransport(self.monitor)
            except NoSharedMemory as error:
                why = f"The shm transport cannot work here: {error}. "
                if not self._may_fall_back:
                    raise CommunicationError(f"{why}Use the gloo transport.") from None
            self.transport_name = "gloo"
            if self.rank == 0:
                advice = "The ranks use gloo, which is slower. HYPER_PARALLEL_TRANSPORT=gloo says that this is meant."
                warnings.warn(why + advice, stacklevel=2)
        try:
            from hyper_parallel.transport.gloo import GlooTransport
        except ModuleNotFoundError as error:
            raise CommunicationError(f"{why}The gloo transport comes with torch. Install the `torch` extra.") from error
        return GlooTransport(self.monitor, self.one_host)
