"""The role that moves tensors between ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from hyper_parallel.platform.api.tensor import Shape, T
from hyper_parallel.transport.arrays import ReduceOp
from hyper_parallel.transport.world import World


class Incoming(NamedTuple):
    """A tensor that a rank expects."""

    source: int  # an index into the group's ranks
    shape: Shape
    dtype: str


class Group(Protocol[T]):
    """Some ranks, in an order, and the collectives among them.

    A call starts one operation on all its tensors, which may differ in dtype, and returns a function that waits and
    gives the results. Call that function exactly once, and leave the inputs alone until then [layout.stream-safe].
    Inputs must be contiguous and are never changed [layout.no-alias]. Results carry no history; in a group of one
    they may share memory with the inputs. `doing` completes "rank 3 is ..." in errors, and must be the same on all
    ranks.
    """

    @property
    def ranks(self) -> tuple[int, ...]:
        """Global ranks. Pieces come in this order, sorted or not [layout.rank-order]."""

    @property
    def size(self) -> int: ...

    @property
    def index(self) -> int:
        """This rank's position in `ranks`."""

    @property
    def device_type(self) -> str: ...

    @property
    def queues_messages(self) -> bool:
        """Whether a rank's sends and receives run one after another, as on NCCL, so that one can hold up the next."""

    def all_gather(
        self, pieces: Sequence[T], shapes: Sequence[Shape], doing: str, dtypes: Sequence[str] = ()
    ) -> Callable[[], list[T]]:
        """Join the ranks' equally large pieces end to end, into `shapes`. Elements beyond a shape are dropped.

        With `dtypes` they are cast first, and may lie on the host. A device does that beside its computation.
        """

    def reduce_scatter(
        self,
        wholes: Sequence[T],
        shapes: Sequence[Shape],
        doing: str,
        op: ReduceOp = "sum",
        scale: float = 1.0,
        dtypes: Sequence[str] = (),
        result_dtypes: Sequence[str] = (),
    ) -> Callable[[], list[T]]:
        """Reduce, scale, and keep this rank's run of elements, in `shapes`. Elements beyond a whole are zeros.

        The wholes are cast to `dtypes` first, and the results to `result_dtypes`, beside a device's computation.
        """

    def all_reduce(
        self, tensors: Sequence[T], doing: str, op: ReduceOp = "sum", scale: float = 1.0
    ) -> Callable[[], list[T]]:
        """Reduce and scale. All ranks get the same bits.

        16-bit floats travel as they are, and a sum overflows only if its scaled terms do. The host adds them in
        float32, and a device's library in their own dtype.
        """

    def broadcast(self, tensors: Sequence[T], source: int, doing: str) -> Callable[[], list[T]]:
        """The tensors of the rank at index `source`. The others' give only shapes and dtypes."""

    def all_to_all(
        self, tensor: T, send_rows: Sequence[int], receive_rows: Sequence[int], doing: str
    ) -> Callable[[], list[T]]:
        """Send each rank its run of rows along dim 0. The one result joins the rows received."""

    def exchange(
        self, sends: Sequence[tuple[int, T]], receives: Sequence[Incoming], doing: str
    ) -> Callable[[], list[T]]:
        """Messages to and from other ranks, by index. Only those take part; between two ranks they match in order."""

    def barrier(self, doing: str) -> None:
        """Return when all ranks have called it. Each then sees what the others had written to shared tensors."""

    def share(
        self, shapes: Sequence[Shape], piece_shapes: Sequence[Shape], dtypes: Sequence[str], doing: str
    ) -> tuple[list[T], list[T]] | None:
        """Zeroed wholes that all ranks see, and this rank's pieces of them; None on all if they share no memory.

        Piece i is run `index` of whole i, which is padded to `size` equal pieces, so a gather needs only a barrier.
        Each tensor has a storage of its own, and the memory is freed when all ranks have dropped all of them.
        """

    def note(self, doing: str) -> None:
        """Record a step that all ranks must take, so that a divergence is named by it. It moves no data."""


class Link(Protocol[T]):
    """Carries the tensors of one device type."""

    def group(self, ranks: tuple[int, ...], name: str) -> Group[T]:
        """A group of two or more. Its members make their groups in the same order."""


class Comm(Protocol[T]):
    def open(self, start_world: Callable[[], World]) -> None:
        """Say how to get the world when the first group is needed."""

    def group(self, ranks: Sequence[int] | None, device_type: str, name: str = "world") -> Group[T]:
        """The group of these global ranks, or of all. Its traffic is counted under `name`."""

    def attach(self, device_type: str, link: Link[T] | None = None) -> None:
        """Carry a device type over `link` for the life of this world; by default, start its own link now."""
