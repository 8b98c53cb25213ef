"""Where gradients are kept, and how they are summed.

torch's backward leaves them on the parameters, and MindSpore's returns them. A unit may also keep a float32
`main_grad`. Only this module knows which is the case.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

from hyper_parallel.dtensor.dtensor import full_tensor
from hyper_parallel.dtensor.layout import Layout, layout_of
from hyper_parallel.dtensor.mesh import DeviceMesh
from hyper_parallel.platform import Group, Tensor, get_platform, memory, modules, ops
from hyper_parallel.platform.common.backend import HELD
from hyper_parallel.platform.common.collectives import zeros_like
from hyper_parallel.transport.arrays import HALF_DTYPES

K = TypeVar("K")

# On a module whose weights meet the samples of several ranks: how many. It divides their gradients by that, which with
# fully_shard's own division gives the mean over all ranks. An explicit divide factor is the whole one, and removes it.
AVERAGED_OVER = "_hyper_parallel_averaged_over"
_CHECKING = "checking gradients for overflow"
_DOING = "taking the norm of gradients"


class NoGradientsError(TypeError, ValueError):
    """The gradients had to be passed in."""


def backward_stores_gradients() -> bool:
    return modules.stores_gradients


class Totals(dict[K, "Tensor | None"]):
    """Sums that nobody else holds until they are complete, so that `accumulate` may add to them in place."""

    def __init__(self, *, takes_first: bool = False) -> None:
        """With `takes_first`, even the first term is written to."""
        super().__init__()
        self.takes_first, self.own = takes_first, set[K]()


def accumulate(totals: dict[K, Tensor | None], grads: Mapping[K, Tensor | None]) -> dict[K, Tensor | None]:
    """Add to `totals`, in float32 at least. A total may be the gradient itself. Only `Totals` are written in place."""
    own, takes_first = (totals.own, totals.takes_first) if isinstance(totals, Totals) else (set[K](), False)
    for key, grad in grads.items():
        total = totals.setdefault(key, None)
        if grad is None:
            continue
        if total is not None and key in own:
            memory.add([total], [grad])
        else:
            totals[key] = summed(total, grad)
            is_new = total is not None or takes_first or memory.dtype_name(grad) in HALF_DTYPES
            (own.add if is_new else own.discard)(key)
    return totals


def summed(total: Tensor | None, grad: Tensor) -> Tensor:
    return widened(grad) if total is None else widened(total) + widened(grad)


def widened(grad: Tensor) -> Tensor:
    grad = memory.contiguous(grad)
    return ops.cast(grad, "float32") if memory.dtype_name(grad) in HALF_DTYPES else grad


def main_grad(parameter: Tensor) -> Tensor | None:
    main: Tensor | None = getattr(parameter, "main_grad", None)
    return main


def stored_gradients(parameters: Sequence[Tensor], advice: str) -> list[Tensor | None]:
    """Each one's `main_grad`, else its `grad`."""
    platform, mains = get_platform(), list(map(main_grad, parameters))
    if not backward_stores_gradients() and all(main is None for main in mains):
        raise NoGradientsError(f"{platform.name} keeps no gradients on parameters. {advice}")
    return [modules.grad(p) if main is None else main for p, main in zip(parameters, mains)]


def clear_gradient(parameter: Tensor) -> None:
    modules.set_grad(parameter, None)
    if main_grad(parameter) is not None:
        cast(Any, parameter).main_grad = None


def store_gradient(parameter: Tensor, grad: Tensor) -> None:
    """Do what backward does with the gradient of a leaf, which may be nothing."""
    if backward_stores_gradients():
        modules.set_grad(parameter, _plus(modules.grad(parameter), grad, parameter))


def hold_gradient(parameter: Tensor, grad: Tensor) -> None:
    """Keep for `take_gradient` what backward has only returned."""
    if not backward_stores_gradients():
        vars(parameter)[HELD] = _plus(vars(parameter).get(HELD), grad, parameter)


def take_gradient(parameter: Tensor) -> Tensor | None:
    """What was stored or held. With neither, what the framework would give: None on torch, zeros on MindSpore."""
    grad = vars(parameter).pop(HELD, None) if (stored := modules.grad(parameter)) is None else stored
    modules.set_grad(parameter, None)
    return zeros_like(parameter) if grad is None and not backward_stores_gradients() else grad


def gradient_places(parameter: Tensor) -> list[Tensor]:
    """The contiguous tensors in which the user will find a gradient, the most exact first."""
    if (grad := modules.grad(parameter)) is not None and not memory.is_contiguous(grad):
        modules.set_grad(parameter, grad := memory.contiguous(grad))
    places = main_grad(parameter), grad, vars(parameter).get(HELD)
    return list({id(tensor): tensor for tensor in places if tensor is not None}.values())


@contextlib.contextmanager
def changing_gradients(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Around a write in place. One to `.grad` would otherwise count as newer than `main_grad`."""
    mains = [(parameter, main) for parameter in parameters if (main := main_grad(parameter)) is not None]
    yield
    for parameter, main in mains:
        cast(Any, parameter).main_grad = main


def _plus(earlier: Tensor | None, grad: Tensor, parameter: Tensor) -> Tensor:
    """In memory of its own, since clipping scales in place."""
    return ops.cast(memory.copy(grad) if earlier is None else summed(earlier, grad), memory.dtype_name(parameter))


Parameters = Tensor | Iterable[Tensor]

Grads = Tensor | Sequence["Tensor | None"] | None


class Gradients:
    """The gradients of some parameters, wherever the framework keeps them."""

    def __init__(self, parameters: Parameters, grads: Grads, caller: str) -> None:
        is_tensor = memory.is_tensor
        self._all: list[Tensor] = [parameters] if is_tensor(parameters) else list(parameters)  # type: ignore[arg-type]
        self._stored = self._all if grads is None else []
        if grads is None:
            found = stored_gradients(self._all, f"Give {caller} the ones that value_and_grad returned, as grads=.")
        else:
            found = [grads] if is_tensor(grads) else list(grads)  # type: ignore[arg-type]
            _check_match(self._all, found, caller)
        self.pairs = list({id(p): (p, grad) for p, grad in zip(self._all, found)}.values())

    def norm(self, order: float, pp_mesh: DeviceMesh | None) -> Tensor:
        return total_norm(self.pairs, order, pp_mesh)

    def scale(self, factor: Tensor) -> None:
        grads = [grad for _, grad in self.pairs if grad is not None]
        if not backward_stores_gradients():  # autograd may have returned one tensor for two parameters
            grads = list({(memory.storage_key(grad), memory.locate(grad)[-1]): grad for grad in grads}.values())
        with changing_gradients(self._stored):
            memory.scale(grads, factor)


def _check_match(parameters: Sequence[Tensor], grads: Sequence[Tensor | None], caller: str) -> None:
    if len(parameters) != len(grads):
        raise ValueError(f"{caller} got {len(grads)} gradients for {len(parameters)} parameters. Give one for each.")
    shape_of = memory.shape_of
    for index, (parameter, grad) in enumerate(zip(parameters, grads)):
        if grad is not None and tuple(grad.shape) != shape_of(parameter):
            raise ValueError(
                f"{caller}: gradient {index} has shape {tuple(grad.shape)}, but its parameter has shape "
                f"{shape_of(parameter)}. Give the gradients in the order of the parameters."
            )


def full_grad(param: Tensor, grad: Tensor | None = None) -> Tensor | None:
    """A copy of a parameter's whole gradient, or None if it has none. All ranks call it. MindSpore needs `grad`."""
    ((_, found),) = Gradients(param, grad, "full_grad").pairs
    return None if found is None else full_tensor(found, like=param)


def total_norm(pairs: Sequence[tuple[Tensor, Tensor | None]], order: float, pp_mesh: DeviceMesh | None) -> Tensor:
    """One norm over all of several tensors, each given after the parameter that it is laid out like."""
    stages = set(pp_mesh.mesh.ravel().tolist()) if pp_mesh else set()
    alike: dict[tuple[tuple[Group, ...], str], list[Tensor]] = {}
    for parameter, tensor in pairs:
        layout = layout_of(parameter)
        tensors = alike.setdefault((layout.cutting_groups if layout else (), memory.device_of(parameter)), [])
        if tensor is None or (layout and not _counts(layout, stages)):
            continue
        is_padded = layout is not None and memory.shape_of(tensor) != layout.local_shape
        tensors.append(layout.trim(memory.contiguous(tensor)) if layout and is_padded else tensor)
    norms = {
        key: ops.norm(tensors, order) if tensors else memory.zeros((), "float32", key[1])
        for key, tensors in alike.items()
    }
    first_split = next((key for key in norms if key[0]), None)
    for key in [key for key in norms if first_split and not key[0]]:
        # Ranks should agree on what is not split. Averaging makes sure that they at least agree on the norm.
        assert first_split
        share = math.prod(group.size for group in first_split[0]) ** (-1 / order)
        norms[first_split] = ops.norm([norms[first_split], _on(norms.pop(key) * share, first_split[1])], order)
    device = next(iter(norms))[1] if norms else "cpu"
    parts = [_on(joined_norm(norm, groups, order), device) for (groups, _), norm in norms.items()]
    norm = parts[0] if len(parts) == 1 else ops.norm(parts or [memory.zeros((), "float32", device)], order)
    return _on(joined_norm(norm, [axis.get_group() for axis in pp_mesh.axes], order), device) if pp_mesh else norm


def whole_norms(local: Sequence[Tensor], layouts: Sequence[Layout], order: float) -> list[Tensor]:
    """The norm of each of several tensors, from the norms of this rank's parts."""
    alike: dict[tuple[Group, ...], list[int]] = {}
    for index, layout in enumerate(layouts):
        alike.setdefault(layout.cutting_groups, []).append(index)
    results = list(local)
    for groups, indices in alike.items():
        if groups:
            own = [local[i] if _counts(layouts[i], set()) else local[i] * 0 for i in indices]
            terms = ops.cat([ops.cast(_on(norm, groups[0].device_type), "float32").reshape((1,)) for norm in own], 0)
            terms = terms if order == math.inf else terms**order
            for group in groups:
                (terms,) = group.all_reduce([terms], _DOING, "max" if order == math.inf else "sum")()
            terms = terms if order == math.inf else terms ** (1 / order)
            for position, i in enumerate(indices):
                results[i] = ops.cast(_on(terms[position], memory.device_of(local[i])), memory.dtype_name(local[i]))
    return results


def any_rank(flag: Tensor, groups: Iterable[Group], doing: str = _CHECKING) -> Tensor:
    """The largest `flag` among the ranks that these groups span."""
    for group in dict.fromkeys(groups):
        (flag,) = group.all_reduce([_on(flag, group.device_type)], doing, "max")()
    return flag


def _counts(layout: Layout, stages: set[int]) -> bool:
    """Whether this rank's part is to be counted, among the ranks that will add theirs."""
    return layout.local_count > 0 and (
        layout.is_first_replica
        or all(
            split.is_first_replica
            for split in layout.splits
            if split.dim is not None or stages.issuperset(split.mesh.get_group().ranks)
        )
    )


def joined_norm(norm: Tensor, groups: Sequence[Group], order: float) -> Tensor:
    for group in groups:
        piece = _on(norm, group.device_type)
        norm = ops.norm(group.all_gather([piece], [(group.size,)], _DOING)(), order)
    return norm


def _on(tensor: Tensor, device: str) -> Tensor:
    return tensor if memory.device_of(tensor) == device else memory.copy(tensor, device)
