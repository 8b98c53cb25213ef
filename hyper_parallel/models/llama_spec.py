"""`model.name: llama` and `moe`."""

from __future__ import annotations

import math
from typing import Any, cast

from hyper_parallel.core.guards import styles_of
from hyper_parallel.core.wrap import own_forward
from hyper_parallel.errors import UsageError, as_usage_error
from hyper_parallel.models.config import LlamaConfig, ModelConfig, MoEConfig
from hyper_parallel.models.huggingface.config import format_of, from_hf_config
from hyper_parallel.models.huggingface.hub_format import HubFormat
from hyper_parallel.models.huggingface.llama_format import LlamaFormat, MixtralFormat
from hyper_parallel.models.huggingface.source import Source
from hyper_parallel.models.llama import Llama
from hyper_parallel.models.llama_plan import context_parallel_plan, tensor_parallel_plan
from hyper_parallel.models.moe import MoE
from hyper_parallel.models.sizes import AttentionSizes, FeedForwardSizes, PerToken, first_run, near
from hyper_parallel.models.spec import ModelSpec, Part, hub_formats
from hyper_parallel.platform import Module, Shape
from hyper_parallel.tensor_parallel.layers import head_share
from hyper_parallel.tensor_parallel.parallelize import Plan
from hyper_parallel.transport.wire import Json


class LlamaSpec(ModelSpec):
    """For a variant, subclass it with another `name` and `model_class`. It keeps the plans.

    One with other weights overrides the sizes too, and needs a `hub_format` of its own to be loaded and exported.
    """

    name, seeds_itself = "llama", True
    config_class: type[Any] = LlamaConfig
    axes: tuple[str, ...] = ("tp", "cp", "pp")
    model_class: type[Llama] = Llama
    hub_format: HubFormat = LlamaFormat()

    @property
    def deferred_init(self) -> bool:
        """A variant may write to its weights while it is built."""
        return self.model_class.__module__.startswith("hyper_parallel.") and type(self).build is LlamaSpec.build

    def build(self, config: LlamaConfig, part: Part, seed: int) -> Llama:
        return self.model_class(config, seed=seed, **part._asdict())

    def tensor_parallel_plan(self, model: Module, sequence_parallel: bool) -> Plan:
        return tensor_parallel_plan(cast(Llama, model), sequence_parallel=sequence_parallel)

    def context_parallel_plan(self, model: Module, mode: str, tensor_parallel_size: int) -> Plan:
        return context_parallel_plan(
            cast(Llama, model), mode, balanced_inputs=True, tensor_parallel_size=tensor_parallel_size
        )

    def _mixes_rows(self, model: Module, settings: ModelConfig) -> bool:
        return type(self) is not LlamaSpec

    def _head_owner(self, model: Module) -> Module | None:
        is_ours = own_forward(model) in (Llama.forward, MoE.forward) and not styles_of(model)
        return model if is_ours and type(self).logits is ModelSpec.logits else None

    def completed(self, settings: ModelConfig, max_seq_len: int) -> dict[str, object]:
        if (path := settings.weights_path) is not None:
            with as_usage_error("model.weights_path: "):
                given = Source(path).config()
            return self.stored_shape(settings, given)
        if not self._is_built_in or self.config_class.model_fields.keys() <= ModelConfig.model_fields.keys():
            return {}
        # A checkpoint records the section whole, and would put the section's defaults in place of the model's.
        own, section = self.shape(settings).model_dump(), settings.model_dump()
        return {key: value for key, value in own.items() if key not in section or value != section[key]}

    def stored_shape(self, settings: ModelConfig, config_json: Json) -> dict[str, object]:
        """The keys that follow from the config.json of the weights. The settings may not contradict them."""
        with as_usage_error("model.weights_path: "):
            stored = from_hf_config(config_json, path := str(settings.weights_path))
        shape = stored.model_dump(exclude=stored.free_keys & settings.model_fields_set)
        if self._is_built_in:
            shape = {"name": hub_formats()[format_of(stored)], **shape}
        same = {"num_key_value_heads": stored.kv_heads, "head_dim": stored.head_size}
        given = settings.model_dump(exclude_unset=True) | settings.args
        for key, value in shape.items():
            if given.get(key, value) not in (value, same.get(key, value)):
                raise UsageError(
                    f"model.{key} is {given[key]}, but {value} in '{path}'. Leave the model's shape out of the config: "
                    "it comes with the weights."
                )
        return shape

    def shape(self, settings: ModelConfig) -> LlamaConfig:
        """The config that the sizes follow from."""
        return config if isinstance(config := self.configure(settings), LlamaConfig) else settings

    def check_layout(self, settings: ModelConfig, tp: int, head_ranks: int, ep: int) -> None:
        for key, axis, size in ("num_experts", "ep", ep), ("num_attention_heads", "tp", tp):
            if (count := getattr(settings, key)) % size:
                use = f"Use {'an' if axis == 'ep' else 'a'} {axis} of {_divisors(count)}."
                raise ValueError(f"model.{key} {count} does not divide among {axis} {size}. {use}")
        for key, count in self.shape(settings):
            if key.endswith(("vocab_size", "intermediate_size")) and isinstance(count, int) and 0 < count < tp:
                raise ValueError(f"model.{key} {count} is too small to split among tp {tp}. Lower tp.")
        if (heads := settings.num_attention_heads) // tp % head_ranks:
            raise ValueError(
                f"cp_mode ulysses splits heads too, and model.num_attention_heads {heads} does not divide among tp "
                f"{tp} x cp {head_ranks}. Use cp_mode ring or gather, which take any number."
            )

    def attention_sizes(self, config: Any, tp: int) -> AttentionSizes:
        """Like the next two, it takes what `shape` returns."""
        width, head, heads = config.hidden_size, config.head_size, config.num_attention_heads // tp
        share = head_share(config.num_attention_heads, config.kv_heads, tp, 0)
        kv_heads = len(share.held if len(share.replicas) == 1 else share.used)
        queries, keys, held = heads * head, kv_heads * head, len(share.held) * head
        weights: list[Shape] = [(queries, width), (held, width), (held, width), (width, queries)]
        weights += [(queries,), (held,), (held,)] * config.qkv_bias + [(width,)] * config.o_bias
        return AttentionSizes(
            (*weights, *[(head,)] * 2 * config.qk_norm),
            *(heads, kv_heads, head, head),
            saved=PerToken(width + (2 + config.qk_norm) * (queries + keys)),
            outputs=PerToken(queries + 2 * keys),
            inputs=(width,),
            summed=((held * (width + config.qkv_bias), len(share.replicas)), *[(head, tp)] * config.qk_norm) * 2,
            unsplit=(width,) * config.o_bias,
        )

    def feed_forward_sizes(self, config: Any, tp: int) -> list[FeedForwardSizes]:
        """Of each layer."""
        dense = FeedForwardSizes(first_run(config.intermediate_size, tp), config.mlp_bias)
        return [dense for _ in range(config.num_hidden_layers)]

    def smaller(self, config: Any, tp: int, ep: int, stages: int) -> Json:
        """The keys that shrink it for `verify`. The heads stay, and so does whatever does not divide evenly."""
        shape: Json = {
            "num_hidden_layers": near(config.num_hidden_layers, 2, stages),
            "hidden_size": min(config.hidden_size, 48),
            "head_dim": min(config.head_size, 8 if config.num_attention_heads <= 32 else 4),
            "intermediate_size": near(config.intermediate_size, 64, tp),
            "vocab_size": max(256, near(config.vocab_size, 256, tp)),  # tokens become bytes
        }
        if any(isinstance(value, list) for value in (config.rope_scaling or {}).values()):
            del shape["head_dim"]  # the scaling has a factor for each frequency
        return shape

    def parameter_count(self, settings: ModelConfig) -> int:
        """By arithmetic, so it needs no framework."""
        config = self.shape(settings)
        width, attention = config.hidden_size, self.attention_sizes(config, 1).weights
        layers = sum(
            sum(map(math.prod, (*attention, *each.weights(width), *each.expert_weights(width)))) + 2 * width
            for each in self.feed_forward_sizes(config, 1)
        )
        return layers + (2 - config.tie_word_embeddings) * config.vocab_size * width + width


class MoESpec(LlamaSpec):
    name, axes = "moe", ("tp", "cp", "pp", "ep")
    config_class: type[Any] = MoEConfig
    model_class: type[Llama] = MoE
    hub_format: HubFormat = MixtralFormat()

    def configure(self, settings: ModelConfig) -> object:
        if settings.mlp_bias:
            raise UsageError("Experts have no biases. Leave model.mlp_bias out.")
        return super().configure(settings)

    def feed_forward_sizes(self, config: Any, tp: int) -> list[FeedForwardSizes]:
        shared, inner = first_run(config.shared_size, tp), first_run(config.expert_size, tp)
        mixture = FeedForwardSizes(shared, False, config.num_experts, config.num_experts_per_tok, inner)
        routed = set(config.expert_layers)
        return [mixture if n in routed else dense for n, dense in enumerate(super().feed_forward_sizes(config, tp))]

    def smaller(self, config: Any, tp: int, ep: int, stages: int) -> Json:
        return super().smaller(config, tp, ep, stages) | {
            "num_experts": (experts := near(config.num_experts, 8, ep)),
            "num_experts_per_tok": min(config.num_experts_per_tok, max(1, experts // 2)),
            "shared_expert_intermediate_size": near(config.shared_expert_intermediate_size, 64, tp),
        }


def _divisors(number: int) -> str:
    *others, last = (str(n) for n in range(1, min(number, 1024) + 1) if number % n == 0)
    return f"{', '.join(others)} or {last}" if others else last
