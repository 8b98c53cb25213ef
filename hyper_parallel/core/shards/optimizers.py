"""Finds out whether an optimizer may step shards, by trying a twin of it on small parameters.

It may if an element's update does not depend on the elements that other ranks hold. So the twin runs twice, with the
same values in the first half of each cut dimension and very different ones in the rest. Then it runs on that half.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np

from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.platform import Shape, Tensor, memory
from hyper_parallel.platform.api.guards import Rehearsal
from hyper_parallel.transport.arrays import Array

_STEPS = 12  # some estimate a global step size only after a few
_LARGEST = 128  # some factor only matrices of this size, and the blocks of a quantised state divide its half
_cleared: set[object] = set()


def refuse_unless_elementwise(
    name: str, key: object, groups: Sequence[Sequence[Tensor]], rehearse: Rehearsal | None
) -> None:
    """`key` stands for the optimizer's class and options. Without a rehearsal it is known not to be elementwise."""
    kinds = [(index, *_kind(p)) for index, group in enumerate(groups) for p in group]
    key = key, frozenset(kinds)
    if key in _cleared or not any(dims for _, _, dims in kinds):
        return
    if rehearse is None:
        raise _refusal(name)
    stepped = {position for position, kind in enumerate(kinds) if kinds[:position].count(kind) < 2}

    def kept(is_varied: bool = False, is_cut: bool = False, seed: int = 0) -> list[Array]:
        draw, owns = np.random.default_rng(0), [_own(shape, dims) for _, shape, dims in kinds]

        def drawn(index: int, factor_elsewhere: float) -> Array:
            values = _drawn(draw, *kinds[index][1:], factor_elsewhere if is_varied else 1)
            return np.array(values[owns[index]]) if is_cut else values

        weights, trends = [drawn(i, 30) for i in range(len(kinds))], {i: drawn(i, 1e4) for i in stepped}
        steps = [
            [trends[i] * (1 + drawn(i, 1e3)) if i in stepped else None for i in range(len(kinds))]
            for _ in range(_STEPS)
        ]
        results = rehearse(weights, steps, seed)
        if all(np.array_equal(results[i], weights[i]) for i in stepped):
            raise RuntimeError("it has moved nothing")
        return [(results[i] - weights[i])[() if is_cut else owns[i]] for i in stepped]

    is_random = False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            alone = kept()
            is_elementwise = _are_equal(alone, kept(is_varied=True))
            if not (is_elementwise or _are_equal(alone, kept())):
                raise RuntimeError("its steps cannot be repeated")
            # Nor may it depend on a shape. Random numbers do, and that is no fault.
            if is_elementwise and not _are_equal(alone, kept(is_cut=True), 1e-3):
                is_elementwise = is_random = not _are_equal(alone, kept(seed=1))
    except Exception as error:
        warnings.warn(
            f"{name} could not be tried on small parameters ({type(error).__name__}: {error!s:.200}). It sees only "
            "this rank's shards, so it is right only if it updates each element by itself.",
            stacklevel=2,
        )
        is_elementwise = True
    if not is_elementwise:
        raise _refusal(name)
    if is_random:
        warnings.warn(
            f"{name} draws random numbers for this rank's shards alone. Seed the ranks that hold different shards "
            "differently, or they repeat each other's rows.",
            stacklevel=2,
        )
    _cleared.add(key)


def _refusal(name: str) -> TypeError:
    return TypeError(
        f"{name} looks at a weight as a whole, but would see only this rank's shard: the update of an element depends "
        "on its shape, or on elements that other ranks hold. Use an elementwise optimizer such as AdamW or SGD for "
        "sharded parameters, or hyper_parallel.Muon, which orthogonalises each matrix whole."
    )


def _kind(parameter: Tensor) -> tuple[Shape, tuple[int, ...]]:
    """The shape of its small twin, and the dimensions that are cut."""
    layout = layout_of(parameter)
    shape = (layout.shape or (2,)) if layout and layout.cutting_groups else memory.shape_of(parameter)
    dims = {split.dim for split in layout.splits if split.dim is not None and split.mesh.size() > 1} if layout else ()
    largest = _LARGEST if len(shape) <= 2 else 8
    small = [largest if size >= largest else min(size, 8) for size in shape]
    return tuple(max(size, 2) if dim in dims else size for dim, size in enumerate(small)), tuple(sorted(dims))


def _own(shape: Shape, dims: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(size // 2) if dim in dims else slice(None) for dim, size in enumerate(shape))


def _drawn(draw: np.random.Generator, shape: Shape, dims: Sequence[int], factor_elsewhere: float) -> Array:
    factors = np.full(shape, factor_elsewhere, np.float32)
    factors[_own(shape, dims)] = 1
    return np.asarray(draw.standard_normal(shape) * factors / 100, np.float32)


def _are_equal(first: Sequence[Array], second: Sequence[Array], tolerance: float = 0) -> bool:
    margins = [tolerance and tolerance * np.abs(update).max(initial=0) + 1e-8 for update in first]
    return all(np.allclose(a, b, 0, margin, equal_nan=True) for a, b, margin in zip(first, second, margins))
