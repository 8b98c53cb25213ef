"""Counts and modelled times on the simulated device, at the width of Llama 3 8B. Nothing here is a measurement."""

import argparse
import contextlib
from collections.abc import Callable
from typing import Any

import hyper_parallel as hp
from benchmarks import head
from benchmarks.__main__ import PAGE, write_section
from benchmarks.harness import Table, verdict
from hyper_parallel import models
from tests import simulator
from tests.harness.pool import Pool
from tests.simulator import Report
from tests.simulator.timeline import LINK, SLOW_LINK

LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
DEVICES = {
    "`cuda`": {"flavour": "cuda"},
    "`npu`, no coalescing": {"flavour": "ascend", "coalescing": False},
}
REDUCE_DTYPES = ("float32", "bfloat16")


def empty_llama(layers: int, vocabulary: int = 1024, dtype: str = "float32") -> Any:
    with hp.init_empty_weights():
        return models.Llama(models.LlamaConfig(vocab_size=vocabulary, num_hidden_layers=layers, **LLAMA), dtype=dtype)


def line() -> hp.DeviceMesh:
    return hp.init_device_mesh(simulator.settings.device_type, (hp.get_world_size(),))


def sharded(is_ours: bool, reduce_dtype: str, layers: int, links: tuple[float, ...] = (LINK,)) -> list[Report]:
    """A training step on 4,096 tokens, for each speed of the link. Each peak is above what was there before."""
    import torch
    from torch.distributed import fsdp

    device, library = line().device_type, hp if is_ours else fsdp
    simulator.finish()
    before = simulator.report().peak
    model, policy = (
        empty_llama(layers, 32000),
        library.MixedPrecisionPolicy(torch.bfloat16, getattr(torch, reduce_dtype)),
    )
    for module in (*model.model.layers, model):
        library.fully_shard(module, mp_policy=policy)
    if is_ours:
        hp.materialize(model, init=False)
    else:
        model.to_empty(device=device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ids = torch.zeros(1, 4096, dtype=torch.int64, device=device)

    def step() -> None:
        torch.nn.functional.cross_entropy(model(ids)[0].float(), ids[0]).backward()
        optimizer.step()
        optimizer.zero_grad()

    reports = [simulator.measure(step, warm_ups=0 if number else 2, link=link) for number, link in enumerate(links)]
    for report in reports:
        report.peak -= before
    return reports


def planned(plan_of: Callable[[Any], Any], layers: int, shape: tuple[int, int]) -> Report:
    """Forward and backward in bfloat16, on ids of this shape."""
    import torch

    mesh, model = line(), empty_llama(layers, dtype="bfloat16")
    hp.parallelize_module(model, mesh, plan_of(model))
    hp.materialize(model, device=mesh.device_type, init=False)
    ids = torch.zeros(shape, dtype=torch.int64, device=mesh.device_type)
    return simulator.measure(lambda: model(ids).sum().backward(), warm_ups=2)


def context_parallel(mode: str) -> Report:
    return planned(lambda model: models.context_parallel_plan(model, mode, balanced_inputs=True), 1, (1, 8192))


def tensor_parallel(layers: int) -> Report:
    return planned(models.tensor_parallel_plan, layers, (2, 8192))


def experts(count: int) -> Report:
    """Routing needs real numbers, so this layer is narrow."""
    import torch

    mesh = line()
    model = torch.nn.Sequential(hp.MixtureOfExperts(16, 16, count, hp.RouterOptions(top_k=8)))
    hp.parallelize_module(model.to(mesh.device_type, torch.bfloat16), mesh, {"0": hp.ExpertParallel()})
    hidden = torch.randn(1, 512, 16, dtype=torch.bfloat16, device=mesh.device_type, requires_grad=True)
    return simulator.measure(lambda: (model(hidden).sum() + hp.router_loss(model)).backward())


def column(pool: Pool, options: dict[str, Any]) -> dict[str, object]:
    def first_of(size: int, function: Callable[..., Any], *args: object, hollow: bool = True) -> Any:
        with contextlib.closing(pool.fresh("torch", size)) as ranks:
            ranks.run(simulator.start, hollow=hollow, **options)
            return ranks.run(function, *args)[0]

    fast, slow = [], []  # ours and FSDP2's, for each reduce dtype
    for dtype in REDUCE_DTYPES:
        pairs = zip(*(first_of(8, sharded, is_ours, dtype, 8, (LINK, SLOW_LINK)) for is_ours in (True, False)))
        for each, pair in zip((fast, slow), pairs):
            each.append(pair)
    ring, ulysses = (first_of(2, context_parallel, mode) for mode in ("ring", "ulysses"))
    split = first_of(8, tensor_parallel, 4)
    few, many = (first_of(2, experts, count, hollow=False) for count in (8, 128))
    plain, fused, half = (first_of(1, head.measured, "bfloat16", way) for way in ("plain", "fused", "half"))
    assert not any(report.faults for report in (*(ours for ours, _ in fast), ring, ulysses, split, few, many))

    def most(of: Callable[[Report], float]) -> float:
        return max(of(ours) / of(theirs) for ours, theirs in fast)

    return {
        "Modelled speed over FSDP2 at 350 GB/s": verdict(1 / most(lambda r: r.time), at_least=1.05),
        "Modelled speed over FSDP2 at 50 GB/s": verdict(min(b.time / a.time for a, b in slow), at_least=1),
        "Bytes copied, over FSDP2's": verdict(most(lambda r: r.copied), at_most=0.8),
        "Peak memory, over FSDP2's": verdict(most(lambda r: r.peak), at_most=1),
        "Bytes sent, over FSDP2's": verdict(round(most(lambda r: r.wire.total()), 3), at_most=1),
        "Ring's modelled time over Ulysses'": verdict(ring.time / ulysses.time, at_most=1.2),
        "Host syncs in a sharded step": max(ours.syncs.total() for ours, _ in fast),
        "Host syncs in a tensor-parallel forward and backward": split.syncs.total(),
        "Host syncs in a layer of experts": many.syncs.total(),
        "Kernels for 128 experts over those for 8": verdict(many.kernels.total() / few.kernels.total(), at_most=1.1),
        "Peak of a plain head and loss, over the fused": verdict(plain.peak / fused.peak, at_least=4),
        "Modelled time of the fused, over the plain": fused.time / plain.time,
        "The same, with labels on half of the tokens": half.time / plain.time,
        "Host syncs in that fused loss": half.syncs.total(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.modelled", description=__doc__)
    parser.add_argument("--write", action="store_true", help="put the table into docs/simulator.md")
    args = parser.parse_args()
    with contextlib.closing(Pool()) as pool:
        columns = [column(pool, options) for options in DEVICES.values()]
    caption = (
        "**Times are modelled, not measured.** Counts are exact. The sharded step is eight layers of Llama 3 8B on "
        "eight ranks, with 4,096 tokens each, bfloat16 weights and fused AdamW; a row gives the worse of reducing in "
        "float32 and in bfloat16. Context parallel is one layer on two ranks and 16,384 tokens. Tensor parallel is "
        "four layers on eight ranks. The experts are on two ranks, eight to a token. The head has 8,192 tokens "
        "and a vocabulary of 128,256, in bfloat16. A target stands in brackets."
    )
    rows = [[name, *(each[name] for each in columns)] for name in columns[0]]
    text = Table("On a modelled H100", ["", *DEVICES], rows, caption).markdown()
    print(text)
    if args.write:
        write_section("modelled", text, PAGE.with_name("simulator.md"))


if __name__ == "__main__":
    from benchmarks import modelled  # the ranks find a function by its module's name

    modelled.main()
