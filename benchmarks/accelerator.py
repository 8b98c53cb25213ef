"""Times on one accelerator: a sharded step beside FSDP2's, attention in blocks, and grouped experts.

`make bench-gpu` runs it and writes the report. It needs 16 GB of device memory.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.distributed import fsdp
from torch.nn import functional

import hyper_parallel as hp
from benchmarks.harness import Table
from hyper_parallel.models import Llama, LlamaConfig
from hyper_parallel.platform.api.ops_attention import CAUSAL

LIBRARIES = {"cuda": "nccl", "npu": "hccl"}


class Sizes(NamedTuple):
    width: int
    layers: int
    vocabulary: int
    lengths: tuple[int, ...]  # of a step
    block: int  # tokens of an attention block, and rows of all experts
    experts: tuple[int, ...]
    repeats: int


FULL = Sizes(2048, 8, 32000, (256, 4096), 8192, (8, 128), 20)
SMALL = Sizes(64, 1, 64, (8,), 16, (4,), 2)


class Bench:
    def __init__(self, device: str, sizes: Sizes) -> None:
        self.device, self.api, self.sizes, self.ops = device, getattr(torch, device), sizes, hp.get_platform().ops

    def milliseconds(self, call: Callable[[], object]) -> float:
        """The median of three runs. The host may run ahead within one, as it does in training."""
        runs = []
        for _ in range(4):
            self.api.synchronize()
            start = time.perf_counter()
            for _ in range(self.sizes.repeats):
                call()
            self.api.synchronize()
            runs.append((time.perf_counter() - start) / self.sizes.repeats)
        return 1e3 * statistics.median(runs[1:])

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def step(self, library: Any, length: int) -> tuple[float, float, float]:
        """Its milliseconds, its peak in MiB, and the second loss, which depends on the first update."""
        width, layers, vocabulary = self.sizes[:3]
        heads = {"num_attention_heads": max(4, width // 128), "num_key_value_heads": max(1, width // 512)}
        widths = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": vocabulary}
        with hp.init_empty_weights():
            model = Llama(LlamaConfig(num_hidden_layers=layers, **widths, **heads))
        hp.materialize(model, device=self.device, init=False)
        torch.manual_seed(0)
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.02)
        for module in (*model.model.layers, model):
            library.fully_shard(module, mp_policy=library.MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        ids = torch.randint(vocabulary, (1, length), device=self.device)

        def step() -> torch.Tensor:
            loss = functional.cross_entropy(model(ids)[0].float(), ids[0])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        step()
        loss = step().item()
        gc.collect()  # the last contender
        self.api.reset_peak_memory_stats()
        return self.milliseconds(step), self.api.max_memory_allocated() / 2**20, loss

    def sharding(self) -> Table:
        rows = []
        for length in self.sizes.lengths:
            (ours, our_peak, our_loss), (theirs, their_peak, their_loss) = (self.step(x, length) for x in (hp, fsdp))
            assert abs(our_loss - their_loss) < 1e-2 * their_loss, f"our loss is {our_loss}, and FSDP2's {their_loss}"
            rows.append([length, ours, theirs, theirs / ours, our_peak, their_peak])
        header = ["Tokens", "Ours, ms", "FSDP2, ms", "Speed over FSDP2", "Our peak, MiB", "FSDP2's peak, MiB"]
        caption = (
            f"A Llama of width {self.sizes.width:,} and {self.sizes.layers} layers, with bfloat16 weights and fused "
            "AdamW. The losses agree. One rank sends nothing, so this shows the cost of casts, copies and hooks."
        )
        return Table("A sharded step on one rank", header, rows, caption)

    def attention(self) -> Table:
        length, scale = self.sizes.block, 128**-0.5
        query, key, value, grad = (self.random(1, heads, length, 128) for heads in (32, 8, 8, 32))
        leaves = [tensor.detach().requires_grad_() for tensor in (query, key, value)]

        def block() -> torch.Tensor:
            output, logsumexp = self.ops.attention_block(query, key, value, scale, band=CAUSAL)
            output = output.to(query.dtype)
            return self.ops.attention_block_backward(grad, query, key, value, output, logsumexp, scale, band=CAUSAL)[0]

        def whole() -> torch.Tensor:
            output = functional.scaled_dot_product_attention(*leaves, is_causal=True, enable_gqa=True)
            return torch.autograd.grad(output, leaves, grad)[0]

        _assert_close(block(), whole())
        ours, theirs = self.milliseconds(block), self.milliseconds(whole)
        row = [length, self.ops.attention_kernel(query, value), ours, theirs, theirs / ours]
        caption = "Causal, forward and backward, in bfloat16, with 32 query heads and 8 key heads of width 128."
        header = ["Tokens", "Kernel", "A ring's block, ms", "torch's attention, ms", "Speed over it"]
        return Table("Attention", header, [row], caption)

    def experts(self) -> Table:
        caption = f"{self.sizes.block:,} rows of width {self.sizes.width:,}, spread evenly, in bfloat16."
        header = ["Experts", "One kernel", "Grouped, ms", "A loop, ms", "Speed over the loop"]
        return Table("A grouped product", header, list(map(self._grouped, self.sizes.experts)), caption)

    def _grouped(self, count: int) -> list[object]:
        width, each = self.sizes.width, self.sizes.block // count
        rows, matrices = self.random(count * each, width), self.random(count, width, width // 2)
        ends = self.ops.group_by(torch.arange(count * each, device=self.device) // each, count)[2]

        def grouped() -> torch.Tensor:
            return self.ops.grouped_matmul(rows, matrices, ends)

        def loop() -> torch.Tensor:
            return torch.cat([part @ matrix for part, matrix in zip(rows.split(each), matrices)])

        _assert_close(grouped(), loop())
        ours, theirs = self.milliseconds(grouped), self.milliseconds(loop)
        return [count, "yes" if self.ops.has_grouped_kernel(matrices) else "no", ours, theirs, theirs / ours]


def _assert_close(ours: torch.Tensor, theirs: torch.Tensor) -> None:
    error = ((ours.float() - theirs.float()).norm() / theirs.float().norm()).item()
    assert error < 2e-2, f"the results differ by {error:.3g}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("parts", nargs="+", choices=("sharding", "attention", "experts"))
    parser.add_argument("--device", choices=LIBRARIES, default="cuda")
    parser.add_argument("--small", action="store_true", help="sizes that only show that it runs")
    args = parser.parse_args()
    getattr(torch, args.device).set_device(0)
    torch.distributed.init_process_group(
        LIBRARIES[args.device], store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    bench = Bench(args.device, SMALL if args.small else FULL)
    for part in args.parts:
        print(getattr(bench, part)().markdown(), flush=True)
    hp.destroy_process_group()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
