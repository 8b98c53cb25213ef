"""Llama, with Hugging Face's parameter names.

Sizes are read from the tensors and not from the config, so that a plan may split heads and sequences among ranks.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.expert_parallel.balancing import router_loss
from hyper_parallel.models.config import LlamaConfig
from hyper_parallel.models.rope import rope_frequencies
from hyper_parallel.nn import AttentionCore, AttentionMask, Dropout, Embedding, Init, Layer, LayerList, Linear, RMSNorm
from hyper_parallel.nn.padding import PaddedEmbedding
from hyper_parallel.platform import Tensor, memory, ops
from hyper_parallel.platform.api import DTypeLike
from hyper_parallel.tensor_parallel.fused_loss import head_inputs, is_fusing

IGNORED = -100  # a label that does not count


class Attention(Layer):
    def __init__(self, config: LlamaConfig, init: Init) -> None:
        super().__init__()
        self.head_dim, self.qk_norm = config.head_size, config.qk_norm
        size, queries, keys = config.hidden_size, config.num_attention_heads, config.kv_heads
        self.q_proj = Linear(size, queries * self.head_dim, config.qkv_bias, init=init / "q_proj")
        self.k_proj = Linear(size, keys * self.head_dim, config.qkv_bias, init=init / "k_proj")
        self.v_proj = Linear(size, keys * self.head_dim, config.qkv_bias, init=init / "v_proj")
        if config.qk_norm:
            self.q_norm = RMSNorm(self.head_dim, config.rms_norm_eps, init=init / "q_norm")
            self.k_norm = RMSNorm(self.head_dim, config.rms_norm_eps, init=init / "k_norm")
        self.core = AttentionCore()
        self.o_proj = Linear(queries * self.head_dim, size, config.o_bias, init=init / "o_proj")

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor, mask: AttentionMask | None = None) -> Tensor:
        # No loop: torch.compile gives up on a function whose graph breaks within one.
        # No method waits for a layer's result either: torch 2.9 would compile the rest anew in each call.
        query, key, value = self.q_proj(hidden), self.k_proj(hidden), self.v_proj(hidden)
        query, key, value = self._heads(query), self._heads(key), self._heads(value)
        if self.qk_norm:
            query, key = self.q_norm(query), self.k_norm(key)
        dtype = memory.dtype_name(value)
        cos, sin = ops.cast(cos, dtype), ops.cast(sin, dtype)
        mixed = self.core(ops.rotary(query, cos, sin), ops.rotary(key, cos, sin), value, mask)
        batch, heads, length, width = mixed.shape
        output: Tensor = self.o_proj(ops.transpose(mixed, 1, 2).reshape((batch, length, heads * width)))
        return output

    def _heads(self, projected: Tensor) -> Tensor:
        batch, length, width = projected.shape
        return ops.transpose(projected.reshape((batch, length, width // self.head_dim, self.head_dim)), 1, 2)


class FeedForward(Layer):
    def __init__(self, size: int, inner_size: int, bias: bool, init: Init) -> None:
        super().__init__()
        self.gate_proj = Linear(size, inner_size, bias, init=init / "gate_proj")
        self.up_proj = Linear(size, inner_size, bias, init=init / "up_proj")
        self.down_proj = Linear(inner_size, size, bias, init=init / "down_proj")

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = self.down_proj(ops.swiglu(self.gate_proj(hidden), self.up_proj(hidden)))
        return output


class DecoderLayer(Layer):
    def __init__(
        self, config: LlamaConfig, init: Init, mlp: Layer | None = None, attention: Layer | None = None
    ) -> None:
        super().__init__()
        size, eps = config.hidden_size, config.rms_norm_eps
        self.self_attn = attention or Attention(config, init / "self_attn")
        self.mlp = mlp or FeedForward(size, config.intermediate_size, config.mlp_bias, init / "mlp")
        self.input_layernorm = RMSNorm(size, eps, init=init / "input_layernorm")
        self.post_attention_layernorm = RMSNorm(size, eps, init=init / "post_attention_layernorm")
        self.attn_dropout = Dropout(config.hidden_dropout, init=init / "attn_dropout")
        self.mlp_dropout = Dropout(config.hidden_dropout, init=init / "mlp_dropout")

    def forward(
        self,
        hidden: Tensor,
        cos: Tensor,
        sin: Tensor,
        mask: AttentionMask | None = None,
        dropout_keys: Tensor | None = None,
    ) -> Tensor:
        added: Tensor = self.self_attn(self.input_layernorm(hidden), cos, sin, mask)
        hidden = hidden + (added if dropout_keys is None else self.attn_dropout(added, dropout_keys))
        normed = self.post_attention_layernorm(hidden)
        added = self.feed_forward(normed, mask)
        added = added if dropout_keys is None else self.mlp_dropout(added, dropout_keys)
        return hidden + added

    def feed_forward(self, hidden: Tensor, mask: AttentionMask | None) -> Tensor:
        output: Tensor = self.mlp(hidden)
        return output


def _embedding(config: LlamaConfig, init: Init) -> Embedding:
    if config.pad_token_id is None:
        return Embedding(config.vocab_size, config.hidden_size, init=init)
    if not -config.vocab_size <= config.pad_token_id < config.vocab_size:
        raise ValueError(f"pad_token_id {config.pad_token_id} is outside the vocabulary of {config.vocab_size}.")
    return PaddedEmbedding(config.vocab_size, config.hidden_size, config.pad_token_id, init=init)


class Decoder(Layer):
    """Everything before the head."""

    def __init__(self, config: LlamaConfig, init: Init, layers: dict[int, Layer], first: bool, last: bool) -> None:
        super().__init__()
        self.first, self.last, self.window = first, last, config.sliding_window
        # A last part keeps a tied weight under the embedding's name too, as the whole model does.
        if first or (last and config.tie_word_embeddings):
            self.embed_tokens = _embedding(config, init / "embed_tokens")
        self.layers = LayerList(layers)
        if last:
            self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps, init=init / "norm")
        # Not a buffer: it is the same after deferred building, and no cast of the model can round it.
        frequencies, self._rope_factor = rope_frequencies(config.head_size, config.rope_theta, config.rope_scaling)
        self._frequencies = np.tile(frequencies, 2)

    def forward(
        self,
        inputs: Tensor,
        position_ids: Tensor | None = None,
        mask: AttentionMask | None = None,
        dropout_keys: Tensor | None = None,
    ) -> Tensor:
        if inputs.ndim != (2 if self.first else 3):
            wanted = "token ids of shape [batch, seq]" if self.first else "hidden states of shape [batch, seq, hidden]"
            raise ValueError(f"This model takes {wanted}, not a tensor of shape {tuple(inputs.shape)}.")
        cos, sin = self._rotation(inputs, position_ids)
        if self.window:
            mask = mask or AttentionMask()
            mask = replace(mask, window=min(self.window, mask.window or self.window))
        hidden: Tensor = self.embed_tokens(inputs) if self.first else inputs
        for layer in self.layers:
            hidden = layer(hidden, cos, sin, mask, dropout_keys)
        if self.last:
            hidden = self.norm(hidden)
        return hidden

    def _rotation(self, inputs: Tensor, position_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        device = memory.device_of(inputs)
        if position_ids is None:
            position_ids = memory.arange(0, inputs.shape[1], device)
        positions = ops.cast(position_ids, "float32").reshape((-1, 1, position_ids.shape[-1], 1))
        angles = positions * memory.from_numpy(self._frequencies, device)
        return ops.cos(angles) * self._rope_factor, ops.sin(angles) * self._rope_factor


class Llama(Layer):
    """Maps token ids [batch, seq] to logits [batch, seq, vocab]. Its first weights depend on `seed` and their names.

    A part of the model, such as a pipeline stage, has only `layers` and keeps their global names. Unless it is
    `first` it takes hidden states, and unless it is `last` it returns them.
    """

    def __init__(
        self,
        config: LlamaConfig,
        *,
        seed: int = 0,
        dtype: DTypeLike = "float32",
        layers: Iterable[int] | None = None,
        first: bool = True,
        last: bool = True,
    ) -> None:
        super().__init__()
        self.config, self.first, self.last = config, first, last
        numbers = list(range(config.num_hidden_layers) if layers is None else layers)
        if not all(0 <= number < config.num_hidden_layers for number in numbers):
            raise ValueError(
                f"The model has layers 0 to {config.num_hidden_layers - 1}, so it lacks some of {numbers}."
            )
        init = Init(seed, "", config.initializer_range, memory.dtype_name(dtype))
        built = {number: self.build_layer(init / "model" / "layers" / number) for number in numbers}
        self.model = Decoder(config, init / "model", built, first, last)
        if last:
            # Under one name, the two layers of a tie draw the same values whichever is reset last.
            head_init = init / ("model.embed_tokens" if config.tie_word_embeddings else "lm_head")
            self.lm_head = Linear(config.hidden_size, config.vocab_size, init=head_init)
            if config.tie_word_embeddings:
                self.lm_head.weight = self.model.embed_tokens.weight

    def build_layer(self, init: Init) -> Layer:
        """Override it for another kind of decoder layer."""
        return DecoderLayer(self.config, init)

    def forward(
        self,
        inputs: Tensor,
        position_ids: Tensor | None = None,
        mask: AttentionMask | None = None,
        dropout_keys: Tensor | None = None,
        *,
        labels: Tensor | None = None,
    ) -> Any:
        """`position_ids` is [batch, seq] or [seq], and counts from 0 by default. Dropout needs `dropout_keys`.

        With `labels`, which it shifts as transformers does, it returns their mean `loss` and the `logits`.
        """
        hidden: Tensor = self.model(inputs, position_ids, mask, dropout_keys)
        if not self.last:
            return self._with_loss(hidden, labels)
        head = head_inputs(self.lm_head, hidden) if is_fusing(self) else None
        return self._with_loss(self.lm_head(hidden), labels) if head is None else head

    def _with_loss(self, hidden: Tensor, labels: Tensor | None) -> Any:
        if labels is None:
            return hidden
        if not self.last or hidden.shape[-1] != self.config.vocab_size:
            raise ValueError(
                "labels need whole logits. Split the model with parallelize, or compute the loss yourself."
            )
        targets = shifted(labels)
        return CausalLMOutput(mean_loss(self, ops.cross_entropy(hidden, targets, IGNORED), targets), hidden)


class CausalLMOutput(NamedTuple):
    loss: Tensor
    logits: Tensor


def shifted(labels: Tensor) -> Tensor:
    """For each position, the label of the next."""
    nothing = memory.zeros((labels.shape[0], 1), memory.dtype_name(labels), memory.device_of(labels)) + IGNORED
    return ops.narrow(ops.cat([labels, nothing], 1), 1, 1, labels.shape[1])


def mean_loss(model: Llama, total: Tensor, targets: Tensor) -> Tensor:
    """From the sum over the tokens. The routers' losses are added."""
    loss, extra = total / ops.sum(ops.cast(~ops.equal(targets, IGNORED), "float32")), router_loss(model)
    return loss if extra is None else loss + extra
