"""The styles for a mixture of experts, in the order in which they are applied: tensor, context, expert."""

from __future__ import annotations

from functools import partial

from hyper_parallel.core.grads import AVERAGED_OVER
from hyper_parallel.core.guards import guard_split
from hyper_parallel.core.params import replace_parameter, shadowed, shard_parameter
from hyper_parallel.core.style import Change, ParallelStyle, Site, even_cut
from hyper_parallel.core.wrap import Method
from hyper_parallel.dtensor import Partial, Replicate
from hyper_parallel.dtensor.layout import Layout, layout_of
from hyper_parallel.dtensor.redistribute import copy_to_parallel_region, redistribute_along
from hyper_parallel.expert_parallel.layer import FACTORS, MATRICES, Experts, MixtureOfExperts, Spread
from hyper_parallel.platform import Module, Tensor, memory, modules
from hyper_parallel.platform.common.collectives import even_ranges, with_summed_gradients

MOST_CHUNKS = 1024
_OF_HIDDEN_SIZE = FACTORS[0][0], FACTORS[2][1]


class ExpertParallel(ParallelStyle):
    """Gives each rank some of the experts of a `MixtureOfExperts`. Tokens travel to their experts and back.

    The ranks hold different samples, as data-parallel ranks do, and the experts' gradients are those of the mean of
    their losses. With `chunks`, the fused path sends the tokens in that many parts and computes while they travel.
    The experts start from the first rank's values.
    """

    replicates_parameters = False  # fully_shard sums the others' gradients

    def __init__(self, *, chunks: int | None = None) -> None:
        if not (chunks is None or (type(chunks) is int and 1 <= chunks <= MOST_CHUNKS)):
            raise ValueError(f"chunks is from 1 to {MOST_CHUNKS}, or None for the plain path, not {chunks!r}.")
        self.chunks = chunks

    def plan(self, site: Site) -> Change:
        experts = site.module.experts if isinstance(site.module, MixtureOfExperts) else site.module
        if not isinstance(experts, Experts):
            raise _misplaced(self, site, "a MixtureOfExperts")
        count, ranks = experts.num_experts, site.mesh.size()
        if experts.spread is not None:
            raise ValueError(f"{site.label} already has an ExpertParallel style.")
        if count < ranks:
            raise ValueError(f"{site.label} has {count} experts, too few for {ranks} ranks. Use a smaller mesh.")
        others = set(site.mesh.mesh.tolist()) - {site.mesh.get_rank()}
        for _, matrix in modules.parameter_table(experts).items():
            for split in ((matrix is not None and layout_of(matrix)) or Layout(())).splits:
                if split.dim == 0:
                    raise ValueError(f"{site.label} is already sharded. Apply ExpertParallel before fully_shard.")
                if not others.isdisjoint(split.mesh.mesh.tolist()):
                    raise ValueError(
                        f"{site.label} is tensor-parallel over {split.mesh!r}, which overlaps {site.mesh!r}. Give "
                        "ExpertParallel ranks that hold different samples, in a parallelize_module call of its own."
                    )
        owned = even_ranges(count, ranks)
        return Change(finish=partial(_spread_out, experts, Spread(site.mesh, owned, self.chunks)))


class ExpertTensorParallel(ParallelStyle):
    """For the `experts` of a `MixtureOfExperts` whose input is replicated: splits each expert's inner features."""

    def plan(self, site: Site) -> Change:
        if not isinstance(site.module, Experts):
            raise _misplaced(self, site, "the `experts` of a MixtureOfExperts")
        group = site.mesh.get_group()
        entering = copy_to_parallel_region(group, f"summing the gradients of the inputs of {site.label}")
        leaving = redistribute_along(group, Partial(), Replicate(), doing=f"summing the outputs of {site.label}")

        own, label = _weights_of(site.module), f"the adapters of {site.label}"
        whole = [name for name in _OF_HIDDEN_SIZE if name in own]

        def around(module: Module, call: Method, /, tokens: Tensor, weights: Tensor, choices: Tensor) -> Tensor:
            factors = with_summed_gradients([getattr(module, name) for name in whole], group, label)
            with shadowed([(module, name) for name in whole], factors):
                return leaving(call(entering(tokens), entering(weights), choices))

        return Change({name: even_cut(site, name, 1) for name in own if name not in whole}, around)


class RouterContextParallel(ParallelStyle):
    """For a `MixtureOfExperts` whose ranks each hold a part of every sequence: its losses cover whole sequences."""

    replicates_parameters = False

    def plan(self, site: Site) -> Change:
        if not isinstance(site.module, MixtureOfExperts):
            raise _misplaced(self, site, "a MixtureOfExperts")
        return Change(finish=partial(setattr, site.module.gate, "sequence_mesh", site.mesh))


def _spread_out(experts: Experts, spread: Spread) -> None:
    if experts.spread is not None:  # the plan matched both the layer and its experts
        return
    for name in _weights_of(experts):
        matrix = modules.parameter_table(experts)[name]
        assert matrix is not None
        size = memory.shape_of(matrix)[0] // experts.num_experts
        rows = [range(run.start * size, run.stop * size) for run in spread.owned]
        cut = partial(Layout.split, mesh=spread.mesh, dim=0, ranges=rows)
        shard = shard_parameter(matrix, cut, "spreading experts over their ranks")
        replace_parameter(experts, name, shard)
    experts.spread = spread
    vars(experts)[AVERAGED_OVER] = spread.mesh.size()
    guard_split(experts)


def _weights_of(experts: Experts) -> list[str]:
    return [*MATRICES, *dict.fromkeys(name for pair in FACTORS if pair[0] in experts._scales for name in pair)]


def _misplaced(style: ParallelStyle, site: Site, wanted: str) -> TypeError:
    return TypeError(f"{type(style).__name__} goes on {wanted}, but {site.label} is a {type(site.module).__name__}.")
