"""`model.name: llama` and `moe`."""

from __future__ import annotations

from typing import cast

from hyper_parallel.core.guards import styles_of
from hyper_parallel.core.wrap import own_forward
from hyper_parallel.errors import UsageError, as_usage_error
from hyper_parallel.models.config import FREE_MODEL_KEYS, LlamaConfig, ModelConfig, MoEConfig
from hyper_parallel.models.huggingface.config import from_hf_config
from hyper_parallel.models.huggingface.source import Source
from hyper_parallel.models.llama import Llama
from hyper_parallel.models.llama_plan import context_parallel_plan, tensor_parallel_plan
from hyper_parallel.models.moe import MoE
from hyper_parallel.models.spec import ModelSpec, Part
from hyper_parallel.platform import Module
from hyper_parallel.tensor_parallel.parallelize import Plan


class LlamaSpec(ModelSpec):
    """For a variant, subclass it with another `name` and `model_class`. It keeps the plans."""

    name, config_class, seeds_itself = "llama", LlamaConfig, True
    axes: tuple[str, ...] = ("tp", "cp", "pp")
    model_class: type[Llama] = Llama

    @property
    def deferred_init(self) -> bool:
        """A variant may write to its weights while it is built."""
        return self.model_class in (Llama, MoE) and type(self).build is LlamaSpec.build

    def build(self, config: LlamaConfig, part: Part, seed: int) -> Llama:
        return self.model_class(config, seed=seed, **part._asdict())

    def tensor_parallel_plan(self, model: Module, sequence_parallel: bool) -> Plan:
        return tensor_parallel_plan(cast(Llama, model), sequence_parallel=sequence_parallel)

    def context_parallel_plan(self, model: Module, mode: str, tensor_parallel_size: int) -> Plan:
        return context_parallel_plan(
            cast(Llama, model), mode, balanced_inputs=True, tensor_parallel_size=tensor_parallel_size
        )

    def _mixes_rows(self, model: Module) -> bool:
        return type(self) is not LlamaSpec

    def _head_owner(self, model: Module) -> Module | None:
        is_ours = own_forward(model) in (Llama.forward, MoE.forward) and not styles_of(model)
        return model if is_ours and type(self).logits is ModelSpec.logits else None

    def completed(self, settings: ModelConfig, max_seq_len: int) -> dict[str, object]:
        if (path := settings.weights_path) is None:
            return {}
        with as_usage_error("model.weights_path: "):
            stored = from_hf_config(Source(path).config(), path)
        shape = stored.model_dump(exclude=FREE_MODEL_KEYS & settings.model_fields_set)
        if type(self) in (LlamaSpec, MoESpec):
            shape["name"] = (MoESpec if isinstance(stored, MoEConfig) else LlamaSpec).name
        same = {"num_key_value_heads": stored.kv_heads, "head_dim": stored.head_size}
        for key, value in shape.items():
            if key in settings.model_fields_set and (given := getattr(settings, key)) not in (
                value,
                same.get(key, value),
            ):
                raise UsageError(
                    f"model.{key} is {given}, but {value} in '{path}'. Leave the model's shape out of the config: it "
                    "comes with the weights."
                )
        return shape

    def check_layout(self, settings: ModelConfig, tp: int, head_ranks: int, ep: int) -> None:
        for key, axis, size in ("num_experts", "ep", ep), ("num_attention_heads", "tp", tp):
            if (count := getattr(settings, key)) % size:
                use = f"Use {'an' if axis == 'ep' else 'a'} {axis} of {_divisors(count)}."
                raise ValueError(f"model.{key} {count} does not divide among {axis} {size}. {use}")
        for key in ("vocab_size", "intermediate_size"):
            if getattr(settings, key) < tp:
                raise ValueError(f"model.{key} {getattr(settings, key)} is too small to split among tp {tp}. Lower tp.")
        if (heads := settings.num_attention_heads) // tp % head_ranks:
            raise ValueError(
                f"cp_mode ulysses splits heads too, and model.num_attention_heads {heads} does not divide among tp "
                f"{tp} x cp {head_ranks}. Use cp_mode ring or gather, which take any number."
            )

    def parameter_count(self, settings: ModelConfig) -> int:
        """By arithmetic, so it needs no framework."""
        width, head = settings.hidden_size, settings.head_size
        queries, keys = settings.num_attention_heads * head, settings.kv_heads * head
        attention = 2 * width * (queries + keys) + (queries + 2 * keys) * settings.qkv_bias + width * settings.o_bias
        layer = attention + 2 * head * settings.qk_norm + 2 * width + self._feed_forward_count(settings)
        tables = (2 - settings.tie_word_embeddings) * settings.vocab_size * width
        return settings.num_hidden_layers * layer + tables + width

    def _feed_forward_count(self, settings: ModelConfig) -> int:
        width, inner = settings.hidden_size, settings.intermediate_size
        return 3 * width * inner + (2 * inner + width) * settings.mlp_bias


class MoESpec(LlamaSpec):
    name, config_class, model_class, axes = "moe", MoEConfig, MoE, ("tp", "cp", "pp", "ep")

    def configure(self, settings: ModelConfig) -> object:
        if settings.mlp_bias:
            raise UsageError("Experts have no biases. Leave model.mlp_bias out.")
        return super().configure(settings)

    def _feed_forward_count(self, settings: ModelConfig) -> int:
        inner = settings.num_experts * settings.intermediate_size + settings.shared_expert_intermediate_size
        return settings.hidden_size * (3 * inner + settings.num_experts)


def _divisors(number: int) -> str:
    *others, last = (str(n) for n in range(1, min(number, 1024) + 1) if number % n == 0)
    return f"{', '.join(others)} or {last}" if others else last
