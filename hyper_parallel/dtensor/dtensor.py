"""A rank's part of a tensor, together with what says which part it is."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, cast

from hyper_parallel.dtensor import views
from hyper_parallel.dtensor.layout import Layout, layout_of
from hyper_parallel.dtensor.mesh import DeviceMesh, as_mesh, mesh_of_axes, mesh_or_current
from hyper_parallel.dtensor.parts import broadcast, gather_whole
from hyper_parallel.dtensor.placements import Partial, Placement, Replicate, Shard, checked_placements
from hyper_parallel.dtensor.redistribute import copy_to_parallel_region, layout_for, route
from hyper_parallel.platform import Shape, Tensor, autograd, memory, ops
from hyper_parallel.platform.common.backend import MARK, term_of
from hyper_parallel.platform.common.collectives import LinearMap, chain, keep, resized, zeros_like
from hyper_parallel.platform.common.lengths import check_same_shape, ranges_in


class _Handlers(threading.local):
    by_name: Mapping[str, Callable[..., Any]] = {}


_handlers = _Handlers()


@contextmanager
def handling(name: str, handler: Callable[..., Any]) -> Iterator[None]:
    """Inside, `handler` stands in for "distribute_tensor", or for torch's function of this name on a DTensor."""
    outer = _handlers.by_name
    _handlers.by_name = {**outer, name: handler}
    try:
        yield
    finally:
        _handlers.by_name = outer


class DTensor:
    """An explicit value for state dicts and the edges of modules. It does no arithmetic: `local_map` does."""

    def __init__(
        self,
        local: Tensor,
        layout: Layout,
        placements: Sequence[Placement] | None = None,
        device_mesh: DeviceMesh | None = None,
    ) -> None:
        """`local` has no padding. Each cut of `layout` is a mesh dimension. Users call `from_local`."""
        self._local, self._layout, self._mesh = local, layout, device_mesh
        self.placements: tuple[Placement, ...] = tuple(
            placements or (Replicate() if split.dim is None else Shard(split.dim) for split in layout.splits)
        )

    @staticmethod
    def from_local(
        local_tensor: Tensor,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[Placement] | None = None,
        *,
        run_check: bool = False,
        shape: Sequence[int] | None = None,
        stride: Sequence[int] | None = None,
    ) -> DTensor:
        """The tensor that the ranks' parts make up. Gradients flow back to them.

        Without the whole's `shape`, the ranks tell each other their sizes, so uneven parts come out right.
        With `run_check`, replicas take the values of the first of them. torch wants a `stride` with the shape; it has
        no use here.
        """
        device_mesh = mesh_or_current(device_mesh, "DTensor.from_local")
        placements = _checked(local_tensor, device_mesh, placements, "DTensor.from_local")
        if Partial("avg") in placements and "int" in (dtype := memory.dtype_name(local_tensor)):
            raise TypeError(f"The average of {dtype} terms is no integer. Cast them to floats, or use Partial('sum').")
        if shape is None:
            layout = _layout_of_parts(tuple(local_tensor.shape), device_mesh, placements)
        elif len(shape) != local_tensor.ndim:
            raise ValueError(f"A part of shape {tuple(local_tensor.shape)} cannot be of a whole of shape {shape}.")
        else:
            layout = layout_for(tuple(shape), device_mesh.axes, placements)
        if layout.local_shape != tuple(local_tensor.shape):
            raise ValueError(
                f"Under {placements}, this rank's part of a tensor of shape {layout.shape} has shape "
                f"{layout.local_shape}, not {tuple(local_tensor.shape)}. Cut it as torch.chunk does."
            )
        if hasattr(local_tensor, MARK):
            adding = [axis for axis, p in zip(device_mesh.axes, placements) if _may_add(p)]
            ranks = {rank for axis in adding for rank in axis.get_group().ranks}
            local_tensor = term_of(local_tensor, ranks, Partial("avg") not in placements)
        if run_check:
            replicated = [axis for axis, p in zip(device_mesh.axes, placements) if isinstance(p, Replicate)]
            local_tensor = LinearMap(lambda x: broadcast(x, replicated, 0), keep)(local_tensor)
        return DTensor(local_tensor, layout, placements, device_mesh)

    @property
    def layout(self) -> Layout:
        """Where this rank's values lie in the whole."""
        if any(isinstance(placement, Partial) for placement in self.placements):
            raise ValueError(
                f"No rank holds any of the values of a DTensor under {self.placements}, only terms of them. "
                "Redistribute it to Replicate() or Shard(dim) first."
            )
        return self._layout

    @property
    def device_mesh(self) -> DeviceMesh:
        """For a parameter's DTensor, one dimension for each cut, in the order they were made."""
        if self._mesh is None:
            self._mesh = mesh_of_axes([split.mesh for split in self._layout.splits])
        return self._mesh

    @property
    def shape(self) -> Shape:
        return self._layout.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        """The framework's own."""
        return self._local.dtype  # type: ignore[attr-defined]

    @property
    def requires_grad(self) -> bool:
        return autograd.requires_grad(self._local)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def detach(self) -> DTensor:
        return DTensor(memory.alias(self._local), self._layout, self.placements, self._mesh)

    def clone(self) -> DTensor:
        local = LinearMap(memory.copy, keep)(self._local)
        return DTensor(local, self._layout, self.placements, self._mesh)

    def numel(self) -> int:
        return math.prod(self.shape)

    def dim(self) -> int:
        return self.ndim

    def item(self) -> Any:
        """The value of a scalar. All ranks of the mesh must call it."""
        return memory.to_numpy(self.detach().full_tensor()).item()

    def float(self) -> DTensor:
        return DTensor(ops.cast(self._local, "float32"), self._layout, self.placements, self._mesh)

    def reshape(self, *shape: Any) -> DTensor:
        """No rank's values move, so a sharded dimension cannot be merged or cut."""
        layout = views.reshaped(self._layout, shape[0] if shape and isinstance(shape[0], Sequence) else shape)
        return self._viewed(self._local.reshape(layout.local_shape), layout)

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> DTensor:
        return self.reshape(views.flattened(self.shape, start_dim, end_dim))

    def transpose(self, dim0: int, dim1: int) -> DTensor:
        layout = views.transposed(self._layout, dim0, dim1)
        return self._viewed(ops.transpose(self._local, dim0, dim1), layout)

    def _viewed(self, local: Tensor, layout: Layout) -> DTensor:
        placements = [p if split.dim is None else Shard(split.dim) for split, p in zip(layout.splits, self.placements)]
        return DTensor(local, layout, placements, self._mesh)

    def backward(
        self,
        gradient: Tensor | DTensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Sequence[Tensor] | Tensor | None = None,
    ) -> None:
        """Run backward from the whole value, whose gradient is `gradient`. All ranks of the mesh must call it."""
        if not hasattr(self._local, "backward"):
            raise TypeError(
                "DTensor.backward needs a framework whose tensors have `backward`, which MindSpore's lack. Return "
                "x.full_tensor(), or (x.full_tensor() * gradient).sum(), from the function that value_and_grad takes."
            )
        if gradient is None and self.numel() != 1:
            raise ValueError(f"backward needs a `gradient` for a DTensor of shape {self.shape}, which is no scalar.")
        if gradient is not None and tuple(gradient.shape) != self.shape:
            raise ValueError(f"A DTensor of shape {self.shape} cannot have a gradient of {tuple(gradient.shape)}.")
        root = self.redistribute(placements=[Replicate() if p.is_partial() else p for p in self.placements])
        if isinstance(gradient, DTensor):
            gradient = gradient.redistribute(self.device_mesh, root.placements).to_local()
        elif gradient is not None:
            gradient = root.layout.cut(gradient)
        local: Any = root.to_local()
        local.backward(
            local.new_ones(local.shape) if gradient is None else gradient, retain_graph, create_graph, inputs
        )

    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        """This rank's part, or under Partial its term.

        Where each rank makes another use of a replicated value, say Partial() there in `grad_placements`.
        """
        if grad_placements is None:
            return self._local
        wanted = checked_placements(grad_placements, len(self.placements), self.ndim)
        steps = []
        for split, held, grad in zip(self._layout.splits, self.placements, wanted):
            if grad == Partial() and held == Replicate():
                steps.append(copy_to_parallel_region(split.mesh.get_group(), "summing a DTensor's gradient"))
            elif grad != held and not (isinstance(held, Partial) and grad == Replicate()):
                raise ValueError(
                    f"The gradient of a part under {held} cannot lie as {grad}. It lies as the part does, or as "
                    "Partial() for a replicated one."
                )
        return chain(steps)(self._local) if steps else self._local

    def redistribute(
        self,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[Placement] | None = None,
        *,
        async_op: bool = False,
    ) -> DTensor:
        """The same value under other placements. It is differentiable, and all ranks of the mesh must call it.

        `async_op` is ignored: on an accelerator the host never waits for the result.
        """
        if isinstance(device_mesh, Sequence):
            raise TypeError("redistribute takes the mesh first. Write redistribute(placements=[...]).")
        if device_mesh is not None and as_mesh(device_mesh).mesh.tolist() != self.device_mesh.mesh.tolist():
            raise ValueError(
                f"A DTensor on {self.device_mesh!r} cannot move to {device_mesh!r}. Use "
                "distribute_tensor(x.full_tensor(), mesh, placements)."
            )
        if placements is None:
            raise ValueError("redistribute needs the placements to go to.")
        target = checked_placements(placements, len(self.placements), self.ndim)
        axes = [split.mesh for split in self._layout.splits]
        local, layout, source = self._local, self._layout, self.placements
        if not self.shape and layout.box:  # a scalar parameter, cut as if it had one dimension
            local, source = gather_whole(local, layout, "gathering a scalar"), (Replicate(),) * len(axes)
            layout = layout_for((), axes, source)
        if steps := route(layout, source, target):
            local = chain(steps)(local)
        return DTensor(local, layout_for(self.shape, axes, target), target, self._mesh)

    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        """The whole, in memory of its own, on every rank of the mesh. It is differentiable."""
        if not self.requires_grad and not any(isinstance(placement, Partial) for placement in self.placements):
            return gather_whole(self._local, self._layout, "gathering a full tensor")
        whole = self.redistribute(placements=[Replicate()] * len(self.placements))
        local = whole.to_local(grad_placements=grad_placements)
        is_shared = memory.storage_key(local) == memory.storage_key(self._local)
        return LinearMap(memory.copy, keep)(local) if is_shared else local

    def __repr__(self) -> str:
        return (
            f"DTensor(shape={self.shape}, dtype={memory.dtype_name(self._local)}, "
            f"placements={self.placements}, local_shape={tuple(self._local.shape)})"
        )

    def __deepcopy__(self, memo: object) -> DTensor:
        return DTensor(memory.copy(self._local), self._layout, self.placements, self._mesh)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A DTensor cannot be pickled: one rank's part would be stored as the whole. Use "
            "hyper_parallel.full_state_dict(model), or hyper_parallel.save_checkpoint."
        )

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(_NO_ARITHMETIC)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __matmul__ = __rmatmul__ = __pow__ = __rpow__ = __neg__ = __abs__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __getitem__ = __setitem__ = __float__ = __int__ = __bool__ = __array__ = _refuse

    @classmethod
    def __torch_function__(cls, func: object, types: object, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if handler := _handlers.by_name.get(name):
            return handler(*args, **kwargs or {})
        hint = " Or call it inside `with hyper_parallel.loss_parallel():`." if name == "cross_entropy" else ""
        raise TypeError(_NO_ARITHMETIC + hint)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"A DTensor has no {name!r}. {_NO_ARITHMETIC} {_FOR_PLAIN_STATE}")


_FOR_PLAIN_STATE = "For a state dict of plain tensors, use hyper_parallel.full_state_dict(model)."
_NO_ARITHMETIC = (
    "A DTensor does no arithmetic. Compute on the ranks' parts with hyper_parallel.local_map or .to_local(), or on "
    "the whole with .full_tensor()."
)


def distribute_tensor(
    tensor: Tensor,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[Placement] | None = None,
    *,
    src_data_rank: int | None = 0,
) -> DTensor:
    """Lay out the whole that the rank at index `src_data_rank` of each mesh dimension holds; with None, this rank's.

    The gradient that flows back to `tensor` is the whole one, on every rank.
    """
    mesh = mesh_or_current(device_mesh, "distribute_tensor")
    checked = _checked(tensor, mesh, placements, "distribute_tensor", may_be_elsewhere=True)
    if handler := _handlers.by_name.get("distribute_tensor"):
        return cast(DTensor, handler(tensor, mesh, checked))
    return _distributed(tensor, mesh, checked, src_data_rank)


def _distributed(
    tensor: Tensor, device_mesh: DeviceMesh, placements: Sequence[Placement], src_data_rank: int | None
) -> DTensor:
    device = memory.device_of(tensor)
    layout = layout_for(tuple(tensor.shape), device_mesh.axes, placements)
    if device == "meta":
        return DTensor(zeros_like(tensor, layout.local_shape), layout, placements, device_mesh)
    axes = () if src_data_rank is None else device_mesh.axes
    arrive = LinearMap(
        lambda x: broadcast(memory.copy(x, device_mesh.device_type), axes, src_data_rank or 0),
        lambda g: g if device == device_mesh.device_type else memory.copy(g, device),
    )
    whole = (Replicate(),) * device_mesh.ndim
    steps = route(layout_for(layout.shape, device_mesh.axes, whole), whole, placements)
    return DTensor(chain([arrive, *steps])(tensor), layout, placements, device_mesh)


def full_tensor(x: Tensor | DTensor, *, like: Tensor | None = None) -> Tensor:
    """The whole of a parameter, a DTensor or a plain tensor, or of a gradient or state laid out `like` a parameter."""
    if isinstance(x, DTensor):
        return x.full_tensor()
    for value in (x,) if like is None else (x, like):
        if not memory.is_tensor(value):
            raise TypeError(f"full_tensor takes tensors of this process's framework, not {type(value).__name__}.")
    layout = layout_of(x if like is None else like)
    return memory.copy(x) if layout is None else gather_whole(x, layout, "gathering a full tensor")


def _checked(
    tensor: Tensor, mesh: DeviceMesh, placements: Sequence[Placement] | None, name: str, may_be_elsewhere: bool = False
) -> tuple[Placement, ...]:
    if not memory.is_tensor(tensor):
        raise TypeError(f"{name} takes a plain tensor of this process's framework, not {type(tensor).__name__}.")
    if not may_be_elsewhere and memory.device_of(tensor) not in (mesh.device_type, "meta"):
        raise ValueError(f"{name} got a tensor on '{memory.device_of(tensor)}' for {mesh!r}. Move it.")
    return checked_placements(placements, mesh.ndim, tensor.ndim)


def _may_add(placement: Placement) -> bool:
    return isinstance(placement, Shard) or placement in (Partial(), Partial("avg"))


def _layout_of_parts(shape: Shape, mesh: DeviceMesh, placements: Sequence[Placement]) -> Layout:
    """Parts of any lengths are laid end to end, from the innermost cut outwards."""
    cuts: list[Sequence[range]] = []
    for axis, placement in zip(reversed(mesh.axes), reversed(placements)):
        group, doing = axis.get_group(), "finding the shape of a DTensor"
        if isinstance(placement, Shard):
            cuts.append(ranges_in(group, shape, placement.dim, doing))
            shape = resized(shape, placement.dim, cuts[-1][-1].stop)
        else:
            check_same_shape(group, shape, doing, f"Under {placement}")
    layout = Layout(shape)
    for axis, placement in zip(mesh.axes, placements):
        layout = (
            layout.split(axis, placement.dim, cuts.pop()) if isinstance(placement, Shard) else layout.replicated(axis)
        )
    return layout
