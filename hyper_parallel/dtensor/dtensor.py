"""A rank's part of a tensor, together with what says which part it is."""

from __future__ import annotations

from typing import NoReturn

from hyper_parallel.dtensor.layout import Layout, layout_of
from hyper_parallel.dtensor.whole import gather_whole
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.api import Shape, Tensor


class DTensor:
    def __init__(self, local: Tensor, layout: Layout) -> None:
        """`local` has no padding."""
        self._local, self.layout = local, layout

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    def to_local(self) -> Tensor:
        return self._local

    def full_tensor(self) -> Tensor:
        return gather_whole(self._local, self.layout, "gathering a full tensor")

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A DTensor cannot be pickled: one rank's part would be stored as the whole. Use "
            "hyper_parallel.full_state_dict(model), or hyper_parallel.save_checkpoint."
        )


def full_tensor(x: Tensor | DTensor, *, like: Tensor | None = None) -> Tensor:
    """The whole of a parameter, a DTensor or a plain tensor, or of a gradient or state laid out `like` a parameter."""
    if isinstance(x, DTensor):
        return x.full_tensor()
    layout = layout_of(x if like is None else like)
    return get_platform().memory.copy(x) if layout is None else gather_whole(x, layout, "gathering a full tensor")
