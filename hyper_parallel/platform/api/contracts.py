"""What shared code relies on every backend to do. The protocols cite these by id, and tests/contract checks them."""

from __future__ import annotations

from typing import NamedTuple


class Contract(NamedTuple):
    id: str
    statement: str
    reason: str


_ALL = (
    Contract(
        "layout.backward-contiguous",
        "Gradients that backward hands to a collective are contiguous",
        "HCCL raises on a strided tensor, and gloo corrupts it without a word.",
    ),
    Contract(
        "layout.forward-contiguous",
        "Forward inputs to a collective are contiguous, with no copy if they already were",
        "The same, and a copy of every activation would cost time and memory.",
    ),
    Contract(
        "layout.rank-order",
        "Pieces come in the order of the group's ranks, sorted or not",
        "NCCL and HCCL sort a group's ranks, which would shuffle a tensor on a transposed mesh.",
    ),
    Contract(
        "layout.no-alias",
        "A caller's tensor is never changed or freed, even after a cast that did nothing",
        "Such a cast returns its argument, so reducing the result in place would overwrite the caller's tensor.",
    ),
    Contract(
        "layout.write-through",
        "A write into a buffer, or a range of it, is seen by every later reader",
        "On MindSpore's CPU `mul_` makes a new tensor, and `copy_` into a view never reaches the base.",
    ),
    Contract(
        "layout.stream-safe",
        "No buffer is read early, freed or reused while a collective or another stream still uses it",
        "Collectives and ops run behind the host's back, so such a race gives wrong numbers and no error.",
    ),
    Contract(
        "layout.storage-views",
        "A view is recognised by its storage, and can be rebuilt over an equal storage",
        "Resharding swaps each saved view of a gathered weight for its location, and gathers again in backward.",
    ),
    Contract(
        "autograd.views-unrecorded",
        "Internal view ops are not recorded by autograd",
        "Recompute counts a recorded view as an activation, and fails if only one of its two passes makes it.",
    ),
    Contract(
        "autograd.keeps-requires-grad",
        "Internal ops leave `requires_grad` as it was",
        "A weight that is frozen by accident stops training, and nothing says so.",
    ),
    Contract(
        "autograd.adjoint",
        "The backward of each of the four collectives is the adjoint of its forward",
        "Any other backward scales or drops gradients while the loss still looks right.",
    ),
    Contract(
        "autograd.recompute-invisible",
        "Recompute changes no gradient, around sharded modules and with the platform's dropout too",
        "MindSpore's own dropout draws another mask on the second pass.",
    ),
    Contract(
        "autograd.saved-checked",
        "A saved tensor that was changed in place raises, under our saved-tensor hooks too",
        "Any such hook turns off the framework's own check, and the gradient would be silently wrong.",
    ),
    Contract(
        "autograd.call-recorded",
        "What we wrap around a module's call encloses its hooks, and is recorded when the module is differentiated",
        "MindSpore's `value_and_grad(cell)` starts recording inside the call, so a gather before that gives zeros.",
    ),
    Contract(
        "autograd.complete",
        "Backward gives the same gradients whole, in two halves, and through a custom node",
        "Pipelines and fused kernels drive autograd by hand, and a gradient lost there raises nothing.",
    ),
    Contract(
        "leaf.optimizable",
        "A shard is a leaf parameter that the framework's own optimizers move",
        "AdamW rejects a view of a parameter, and MindSpore's optimizers leave one where it is.",
    ),
    Contract(
        "leaf.stable-identity",
        "After `fully_shard`, `parameters()` always yields the same objects, and ties stay tied",
        "An optimizer holds the objects that it was built with.",
    ),
    Contract(
        "leaf.materialized",
        "After deferred initialisation no shard or cached view is still on meta",
        "A shard that stays there holds no values to gather or to train.",
    ),
    Contract(
        "leaf.size-one",
        "A group of one takes the same path: plain tensors in forward, gradients on the shard",
        "Shortcuts for one rank skip steps, and the optimizer then does nothing.",
    ),
    Contract(
        "leaf.guarded",
        "The framework's own tools act on the whole of a sharded parameter, or raise",
        "A shard looks like any parameter, so a norm, a hook or a list made earlier would be silently wrong.",
    ),
    Contract(
        "ops.as-defined",
        "Each op gives the values and gradients of its formula, whatever the strides",
        "A model is written once, so it must be the same model on each framework.",
    ),
    Contract(
        "state.round-trip",
        "An optimizer, a scheduler or a generator that is given its saved state goes on as the original does",
        "A resumed run that has lost some state still trains, but it is another run.",
    ),
    Contract(
        "isolation.imports",
        "Importing the package loads no framework; a backend loads no optional library, nor the other framework "
        "unless gloo is chosen",
        "Each takes seconds and hundreds of MiB per rank, and may not be installed.",
    ),
)

CONTRACTS = {contract.id: contract for contract in _ALL}
