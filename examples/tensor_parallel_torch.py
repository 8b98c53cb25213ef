"""Trains a plain torch model under tensor parallel x context parallel x fully_shard, beside a whole copy of it.

hyper-parallel run --nproc 4 examples/tensor_parallel_torch.py
"""

import copy

import torch
from torch import nn
from torch.nn import functional

import hyper_parallel as hp

VOCABULARY, WIDTH, HEADS, LENGTH = 101, 32, 4, 18


class CausalAttention(nn.Module):
    """The step that mixes tokens is a module of its own, so that ContextParallel can go around it."""

    def forward(self, query, key, value):
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2, self.core = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), CausalAttention()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 75), nn.Linear(75, WIDTH)

    def forward(self, x):
        normed = self.norm1(x)
        # The -1 lets a rank have fewer heads than the whole model.
        heads = [
            f(normed).unflatten(2, (-1, WIDTH // HEADS)).transpose(1, 2) for f in (self.query, self.key, self.value)
        ]
        x = x + self.out(self.core(*heads).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids, positions):
        return self.head(self.blocks(self.tokens(ids) + self.positions(positions)))


def main():
    torch.manual_seed(0)
    model = Model()
    whole = copy.deepcopy(model)

    mesh = hp.init_device_mesh("cpu", (hp.get_world_size() // 2, 2), mesh_dim_names=("cp", "tp"))
    plan = {
        "tokens": hp.RowwiseParallel(),
        **{f"blocks.*.{name}": hp.ColwiseParallel(heads=HEADS) for name in ("query", "key", "value")},
        "blocks.*.out": hp.RowwiseParallel(),
        "blocks.*.up": hp.ColwiseParallel(),
        "blocks.*.down": hp.RowwiseParallel(),
        "head": hp.ColwiseParallel(),
    }
    hp.parallelize_module(model, mesh["tp"], plan)
    hp.parallelize_module(model, mesh["cp"], {"blocks.*.core": hp.ContextParallel("ring")})
    for module in (*model.blocks, model):
        hp.fully_shard(module, mesh=mesh["cp"])
    model.set_gradient_divide_factor(1)  # each rank's loss is its share of the whole one

    optimizer = torch.optim.SGD([*model.parameters(), *whole.parameters()], lr=0.3)
    text, positions = torch.randint(VOCABULARY, (4, LENGTH + 1)), torch.arange(LENGTH)[None]
    ids, labels = text[:, :-1], text[:, 1:]  # shifted before they are cut
    own_ids, own_labels, own_positions = (hp.shard_sequence(x, mesh["cp"]) for x in (ids, labels, positions))
    for step in range(5):
        logits = model(own_ids, own_positions)
        share = hp.vocab_parallel_cross_entropy(logits, own_labels, mesh["tp"], reduction="sum") / labels.numel()
        expected = functional.cross_entropy(whole(ids, positions).flatten(0, 1), labels.flatten())
        share.backward()
        expected.backward()
        optimizer.step()
        optimizer.zero_grad()

        loss = hp.DTensor.from_local(share.detach(), mesh["cp"], [hp.Partial()]).full_tensor()
        torch.testing.assert_close(loss, expected.detach(), rtol=1e-4, atol=0)
        if hp.get_rank() == 0:
            print(f"step {step}: loss {loss:.5f}, in one process {expected:.5f}")


if __name__ == "__main__":
    main()
