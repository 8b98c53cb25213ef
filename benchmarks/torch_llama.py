"""A plain torch Llama, as a user would write it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from benchmarks.harness import mark_baseline
from benchmarks.shapes import Shape


class Rotation(NamedTuple):
    cos: torch.Tensor
    sin: torch.Tensor

    def apply(self, heads: torch.Tensor) -> torch.Tensor:
        left, right = heads.chunk(2, -1)
        return torch.cat([left * self.cos - right * self.sin, right * self.cos + left * self.sin], -1)


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_width = shape.head_width
        for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
            self.add_module(name, nn.Linear(shape.width, shape.width, bias=False))

    def forward(self, x: torch.Tensor, rotation: Rotation) -> torch.Tensor:
        query, key, value = self._heads(self.q_proj(x)), self._heads(self.k_proj(x)), self._heads(self.v_proj(x))
        mixed = functional.scaled_dot_product_attention(
            rotation.apply(query), rotation.apply(key), value, is_causal=True
        )
        return self.o_proj(mixed.transpose(1, 2).flatten(2))

    def _heads(self, x: torch.Tensor) -> torch.Tensor:
        return x.view(*x.shape[:2], -1, self.head_width).transpose(1, 2)


class FeedForward(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.width, shape.inner_width, bias=False)
        self.up_proj = nn.Linear(shape.width, shape.inner_width, bias=False)
        self.down_proj = nn.Linear(shape.inner_width, shape.width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(shape.width), Attention(shape)
        self.mlp_norm, self.mlp = nn.RMSNorm(shape.width), FeedForward(shape)
        speeds = 10_000.0 ** -(torch.arange(shape.head_width // 2) / (shape.head_width // 2))
        angles = torch.arange(shape.length)[:, None] * speeds
        self.rotation = Rotation(angles.cos(), angles.sin())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x), self.rotation)
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.blocks = nn.ModuleList([Block(shape) for _ in range(shape.layers)])
        self.norm = nn.RMSNorm(shape.width)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each next token."""
        x = self.embedding(tokens[:, :-1])
        for block in self.blocks:
            x = block(x)
        return functional.cross_entropy(self.head(self.norm(x)).flatten(0, 1), tokens[:, 1:].flatten())


def seeded_llama(shape: Shape) -> Llama:
    """The same on every rank. Memory is counted from just before it."""
    small = Shape(32, 1, 1, 8, vocabulary=8)
    Llama(small)(torch.zeros(1, 9, dtype=torch.long)).backward()  # pages the kernels in
    mark_baseline()
    torch.manual_seed(0)
    return Llama(shape)


def training_step(
    model: Callable[..., Any], optimizer: Any, shape: Shape, data_seed: int
) -> Callable[[], torch.Tensor]:
    data = torch.Generator().manual_seed(data_seed)

    def step() -> torch.Tensor:
        loss = model(torch.randint(shape.vocabulary, (shape.batch, shape.length + 1), generator=data))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step
