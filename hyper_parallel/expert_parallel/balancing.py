"""What keeps experts evenly loaded: the router's losses, and the expert bias."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hyper_parallel.dtensor.mesh import DeviceMesh, is_mesh
from hyper_parallel.expert_parallel.batches import joined
from hyper_parallel.expert_parallel.router import TINY, Router, RouterOptions
from hyper_parallel.expert_parallel.tally import Routed
from hyper_parallel.platform import Module, Tensor, autograd, get_platform, memory, modules, ops, platform_for
from hyper_parallel.platform.common.collectives import all_reduce
from hyper_parallel.platform.common.walk import named_modules
from hyper_parallel.transport.arrays import Array


def router_loss(model: Module) -> Tensor | None:
    """The routers' weighted losses since the last call, to add to the loss. None if no router has run since.

    It is the sum, over all calls of all layers, of the mean over this rank's sequences. A call whose output was dropped
    counts only if all were. The model's last forward without gradients counts only if there is no other, or if this is
    called without gradients too. Tensor- and context-parallel ranks get the same value; the latter must all call it.
    """
    alike: dict[tuple[RouterOptions, DeviceMesh | None, tuple[int, ...]], list[Routed]] = {}
    for _, router in routers_of(model):
        for routed in router.tally.take_calls():
            alike.setdefault((router.options, router.sequence_mesh, tuple(routed.logits.shape)), []).append(routed)
    untraced = autograd.untraced
    losses: list[Tensor] = [untraced(_loss, layers, options, mesh) for (options, mesh, _), layers in alike.items()]
    losses += [loss for layers in alike.values() for routed in layers for loss in routed.joint_losses]
    return sum(losses[1:], losses[0]) if losses else None


def balance_experts(
    model: Module | list[Module], mesh: DeviceMesh | None = None, *, update_bias: bool = True
) -> dict[str, Array]:
    """End a step: move each expert bias towards an even load, and return that load. All ranks of `mesh` call it.

    The load, by the name of each layer, is how many tokens went to each expert in the forwards that were recorded for
    backward since the last call. `mesh` has the ranks that ran these layers on different tokens: by default all.
    `model` may be a list of pipeline parts.
    """
    routers = dict(pair for part in (model if isinstance(model, list) else [model]) for pair in routers_of(part))
    if not routers:
        return {}
    if not (mesh is None or is_mesh(mesh)):
        raise TypeError(f"balance_experts takes a mesh from hyper_parallel.init_device_mesh, not {mesh!r}.")
    device, loads = _device_of(list(routers.values()), mesh), []
    for router in routers.values():
        load, router.tally.load = router.tally.load_on(device), None
        loads.append(memory.zeros((router.num_experts,), "int64", device) if load is None else load)
    group = get_platform().comm.group(None if mesh is None else mesh.mesh.ravel().tolist(), device, "metrics")
    # With the name in it, pipeline stages that add up different layers are told so.
    doing = f"summing the load on the experts of '{next(iter(routers))}' and later layers"
    (total,) = group.all_reduce([joined(loads)], doing)()
    totals = np.split(memory.to_numpy(total), np.cumsum([load.shape[0] for load in loads[:-1]], dtype=np.int64))
    for router, counts in zip(routers.values(), totals):
        if update_bias and (rate := router.options.bias_update_rate):
            step = (rate * np.sign(counts.sum() - counts * len(counts))).astype(np.float32)
            bias = getattr(router, router.bias_name)
            moved = ops.cast(memory.alias(bias), "float32") + memory.from_numpy(step, memory.device_of(bias))
            if memory.dtype_name(bias) == "float32":
                memory.write(bias, moved)
            else:  # it was replaced, and 16 bits would round the steps away
                modules.buffer_table(router)[router.bias_name] = moved
    return dict(zip(routers, totals))


def _device_of(routers: Sequence[Router], mesh: DeviceMesh | None) -> str:
    """Where the ranks compute. Offloaded weights do not tell, nor does a router that has yet to run."""
    signs = [router.tally.device for router in routers]
    signs += [None if mesh is None else mesh.device_type, memory.device_of(routers[0].weight)]
    return next((device for device in signs if device not in (None, "cpu", "meta")), None) or "cpu"


def forget_load(model: Module) -> None:
    """So that earlier forwards count in no step."""
    for _, router in routers_of(model):
        router.tally.load = None


def routers_of(model: Module) -> list[tuple[str, Router]]:
    """Each under the name of its layer."""
    found = named_modules(platform_for(model).modules, model)
    return [(name.rpartition(".")[0], module) for name, module in found if isinstance(module, Router)]


def _loss(layers: Sequence[Routed], options: RouterOptions, mesh: DeviceMesh | None) -> Tensor:
    """All layers go through the same few ops, and one collective."""
    logits, counts = joined([layer.logits for layer in layers]), joined([layer.counts for layer in layers])
    sequences, length, experts = layers[0].logits.shape
    terms = options.scores(logits)
    if options.score_function != "softmax":
        terms = terms / (ops.sum(terms, -1, keepdim=True) + TINY)
    if has_z := options.z_loss_coef or mesh is not None:  # what the ranks exchange depends on no coefficient
        log_sums = ops.logsumexp(logits, -1, keepdim=True)
        terms = ops.cat([terms, log_sums * log_sums], -1)
    if is_padded := any(layer.counted is not None for layer in layers):
        shape, device = (sequences, length, 1), memory.device_of(logits)
        flags = [~memory.zeros(shape, "bool", device) if layer.counted is None else layer.counted for layer in layers]
        terms = ops.where(joined(flags), terms, 0.0)
    sums = ops.sum(terms, 1)
    if mesh is not None:
        sums = get_platform().differentiable_all_reduce(sums, mesh.get_group())
        counts = all_reduce(counts, mesh.get_group(), "counting routed tokens")
    counts = ops.cast(counts, "float32")
    tokens: Tensor | int = length
    if is_padded or mesh is not None:
        chosen = ops.sum(counts, 1, keepdim=True)
        tokens = ops.where(chosen > 0, chosen / options.top_k, 1.0)  # a sequence of padding alone adds nothing
    factors = counts * (options.balance_loss_coef * experts / (options.top_k * sequences) / (tokens * tokens))
    if not has_z:
        return ops.sum(sums * factors)
    scores, squares = ops.split(sums, [experts, 1], 1)
    return ops.sum(scores * factors) + ops.sum(squares * (options.z_loss_coef / sequences / tokens))
