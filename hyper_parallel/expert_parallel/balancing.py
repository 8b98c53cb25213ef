"""What keeps experts evenly loaded: the router's losses, and the expert bias."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hyper_parallel.dtensor import DeviceMesh
from hyper_parallel.expert_parallel.router import TINY, Routed, Router, RouterOptions
from hyper_parallel.platform import Module, Tensor, autograd, get_platform, memory, modules, ops, platform_for
from hyper_parallel.platform.common.walk import named_modules
from hyper_parallel.transport.arrays import Array


def router_loss(model: Module) -> Tensor | None:
    """The routers' weighted losses from the last forward, to add to its loss. None if no router has run since.

    It is the sum over layers of the mean over this rank's sequences. Tensor- and context-parallel ranks all get the
    same value, and the latter must all call it.
    """
    alike: dict[tuple[RouterOptions, DeviceMesh | None, tuple[int, ...]], list[Routed]] = {}
    for _, router in routers_of(model):
        routed, router.tally.last = router.tally.last, None
        if routed is not None:
            alike.setdefault((router.options, router.sequence_mesh, tuple(routed.logits.shape)), []).append(routed)
    untraced = autograd.untraced
    losses: list[Tensor] = [untraced(_loss, layers, options, mesh) for (options, mesh, _), layers in alike.items()]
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
    if not (mesh is None or isinstance(mesh, DeviceMesh)):
        raise TypeError(f"balance_experts takes a mesh from hyper_parallel.init_device_mesh, not {mesh!r}.")
    platform = get_platform()
    tallies = [router.tally for router in routers.values()]
    hosts = platform.comm.group(None if mesh is None else mesh.mesh.ravel().tolist(), "cpu", "metrics")
    # With the name in it, pipeline stages that add up different layers are told so.
    doing = f"summing the load on the experts of '{next(iter(routers))}' and later layers"
    totals = hosts.all_reduce([memory.from_numpy(tally.load, "cpu") for tally in tallies], doing)()
    loads = dict(zip(routers, map(memory.to_numpy, totals)))
    for router, load in zip(routers.values(), loads.values()):
        router.tally.load[:] = 0
        if update_bias and (rate := router.options.bias_update_rate):
            step = (rate * np.sign(load.sum() - load * len(load))).astype(np.float32)
            bias = router.expert_bias
            moved = memory.from_numpy(memory.to_numpy(bias).astype(np.float32) + step, memory.device_of(bias))
            if memory.dtype_name(bias) == "float32":
                memory.write(bias, moved)
            else:  # the model was cast, and 16 bits would round the steps away
                modules.buffer_table(router)["expert_bias"] = moved
    return loads


def forget_load(model: Module) -> None:
    """So that earlier forwards count in no step."""
    for _, router in routers_of(model):
        router.tally.load[:] = 0


def routers_of(model: Module) -> list[tuple[str, Router]]:
    """Each under the name of its layer."""
    found = named_modules(platform_for(model).modules, model)
    return [(name.rpartition(".")[0], module) for name, module in found if isinstance(module, Router)]


def _loss(layers: Sequence[Routed], options: RouterOptions, mesh: DeviceMesh | None) -> Tensor:
    """All layers go through the same few ops, and one collective."""
    platform = get_platform()
    logits = ops.cat([layer.logits for layer in layers], 0)
    experts, device = logits.shape[-1], memory.device_of(logits)
    scores = options.scores(logits)
    if options.score_function != "softmax":
        scores = scores / (ops.sum(scores, -1, keepdim=True) + TINY)
    log_sums = ops.logsumexp(logits, -1, keepdim=True)
    counted = memory.from_numpy(np.concatenate([layer.counted for layer in layers])[..., None], device)
    sums = ops.sum(ops.where(counted, ops.cat([scores, log_sums * log_sums], -1), 0.0), 1)
    counts = np.concatenate([layer.counts for layer in layers])
    if mesh is not None:
        group = mesh.get_group()
        sums = platform.differentiable_all_reduce(sums, group)
        counts = memory.to_numpy(group.all_reduce([memory.from_numpy(counts, device)], "counting routed tokens")()[0])
    tokens = np.maximum(counts.sum(1, keepdims=True) / options.top_k, 1)  # a sequence of padding alone adds nothing
    balance = options.balance_loss_coef * experts * counts / (options.top_k * tokens**2)
    factors = np.concatenate([balance, options.z_loss_coef / tokens], 1) / len(layers[0].counts)
    return ops.sum(sums * memory.from_numpy(factors.astype(np.float32), device))
