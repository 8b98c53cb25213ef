"""The shapes of our models, and the `model` section of a run's config."""

from __future__ import annotations

from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue, ValidationError, model_validator
from typing_extensions import Self

from hyper_parallel.expert_parallel.router import RouterOptions
from hyper_parallel.models.rope import rope_frequencies
from hyper_parallel.transport.wire import Json

# These change how a model is trained, and not what its weights mean.
FREE_MODEL_KEYS = {"hidden_dropout", "initializer_range", "max_position_embeddings", "router_aux_loss_coef"}
FREE_MODEL_KEYS |= {"router_aux_loss_scope", "router_z_loss_coef", "pad_token_id"}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def problems_in(error: ValidationError) -> str:
    found = (": ".join([*map(str, e["loc"]), e["msg"].removeprefix("Value error, ")]) for e in error.errors())
    return " ".join(f"{problem.rstrip('.')}." for problem in found)


class LlamaConfig(Section):
    """The keys are Hugging Face's wherever it has one."""

    aliases: ClassVar[dict[str, tuple[str, ...]]] = {"attention_bias": ("qkv_bias", "o_bias")}  # what each one sets
    free_keys: ClassVar[set[str]] = FREE_MODEL_KEYS

    vocab_size: int = Field(256, ge=1, description="Number of token ids.")
    hidden_size: int = Field(128, ge=1, description="Width of the residual stream.")
    intermediate_size: int = Field(352, ge=1, description="Width of the feed-forward layer.")
    num_hidden_layers: int = Field(4, ge=1, le=4096, description="Number of decoder layers.")
    num_attention_heads: int = Field(4, ge=1, description="Number of query heads.")
    num_key_value_heads: int | None = Field(None, ge=1, description="Key and value heads; by default one a query head.")
    head_dim: int | None = Field(None, ge=2, description="Width of a head; by default `hidden_size` over the heads.")
    max_position_embeddings: int = Field(2048, ge=1, description="Context length recorded on export; not a limit.")
    rms_norm_eps: float = Field(1e-6, gt=0, description="Added to the mean square in each norm.")
    rope_theta: float = Field(10000.0, gt=0, description="Base of the rotary frequencies.")
    rope_scaling: Json | None = Field(None, description="Hugging Face's `rope_scaling`.")
    sliding_window: int | None = Field(None, ge=1, description="Each token sees only this many of the latest.")
    tie_word_embeddings: bool = Field(False, description="The head shares the embedding's weight.")
    qkv_bias: bool = Field(False, description="Biases on the query, key and value projections, as in Qwen2.")
    o_bias: bool = Field(False, description="A bias on attention's output projection.")
    mlp_bias: bool = Field(False, description="Biases in the feed-forward layer.")
    qk_norm: bool = Field(False, description="RMSNorm over each query and key head, as in Qwen3.")
    hidden_dropout: float = Field(0.0, ge=0, lt=1, description="Dropout on what attention and feed-forward add.")
    initializer_range: float = Field(0.02, gt=0, description="Standard deviation of the initial weights.")
    pad_token_id: int | None = Field(None, description="The row of the embedding that a lookup gives no gradient.")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @model_validator(mode="before")
    @classmethod
    def _by_own_names(cls, given: object) -> object:
        """Of two names for one thing the later counts, as an override must."""
        if not isinstance(given, dict):
            return given
        return cls._arranged([(name, value) for key, value in given.items() for name in cls.aliases.get(key, (key,))])

    @classmethod
    def _arranged(cls, pairs: list[tuple[str, object]]) -> Json:
        return dict(pairs)

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        heads = self.num_attention_heads
        if self.head_dim is None and self.hidden_size % heads:
            raise ValueError(
                f"hidden_size {self.hidden_size} does not divide among num_attention_heads {heads}. Change one of "
                "them, or set head_dim."
            )
        if heads % self.kv_heads:
            raise ValueError(f"num_attention_heads {heads} must be a multiple of num_key_value_heads {self.kv_heads}.")
        if self.head_size % 2:
            raise ValueError(f"RoPE needs an even head_dim, not {self.head_size}. Change hidden_size or head_dim.")
        rope_frequencies(self.head_size, self.rope_theta, self.rope_scaling)
        return self


class MoEConfig(LlamaConfig):
    """`intermediate_size` is the width of each expert. A model with other keys overrides the properties."""

    num_experts: int = Field(8, ge=1, le=1 << 16, description="Experts in each layer that has them.")
    num_experts_per_tok: int = Field(2, ge=1, description="With experts: how many each token visits.")
    shared_expert_intermediate_size: int = Field(
        0, ge=0, description="`moe` only: width of an expert that all tokens visit; 0 for none."
    )
    router_score_function: Literal["softmax", "sigmoid"] = Field(
        "softmax", description="With experts: what turns the router's logits into scores."
    )
    norm_topk_prob: bool = Field(True, description="With experts: a token's chosen scores are scaled to add up to 1.")
    router_aux_loss_coef: float = Field(0.01, ge=0, description="With experts: weight of the load-balance loss.")
    router_aux_loss_scope: Literal["layer", "model"] = Field(
        "layer", description="With experts: add up a loss for each layer, or take one over all layers, as Mixtral does."
    )
    router_z_loss_coef: float = Field(0.0, ge=0, description="With experts: weight of the z-loss.")
    router_bias_update_rate: float = Field(
        0.0, ge=0, description="With experts: how far a step moves each expert's bias; 0 for no bias."
    )

    @property
    def expert_layers(self) -> list[int]:
        """The others have a plain feed-forward layer, of `intermediate_size`."""
        return list(range(self.num_hidden_layers))

    @property
    def expert_size(self) -> int:
        return self.intermediate_size

    @property
    def shared_size(self) -> int:
        return self.shared_expert_intermediate_size

    @property
    def router(self) -> RouterOptions:
        return RouterOptions(
            self.num_experts_per_tok,
            self.router_score_function,
            self.norm_topk_prob,
            self.router_aux_loss_coef if self.router_aux_loss_scope == "layer" else 0.0,
            self.router_z_loss_coef,
            self.router_bias_update_rate,
        )

    @property
    def has_joint_router_loss(self) -> bool:
        return self.router_aux_loss_scope == "model" and self.router_aux_loss_coef > 0

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError(
                f"num_experts_per_tok {self.num_experts_per_tok} cannot be more than num_experts {self.num_experts}."
            )
        self.router.check(self.num_experts)
        return self


class LoraConfig(Section):
    r: int = Field(
        0, ge=0, le=1 << 16, description="The rank of [LoRA](lora.md) adapters, which alone are trained. 0 is none."
    )
    alpha: float | None = Field(None, gt=0, description="Adapters are scaled by `alpha / r`; by default, by 2.")
    dropout: float = Field(0.0, ge=0, lt=1, description="Dropout on the adapters' inputs.")
    target_modules: list[str] | None = Field(
        None, description="Such as `[q_proj, v_proj]`; by default, every linear layer but the head."
    )
    base_dtype: Literal["float32", "bfloat16", "float16"] = Field(
        "float32", description="What the frozen weights are stored in. It does not change what they compute in."
    )
    adapter_path: str | None = Field(
        None, description="A PEFT adapter to start from. It brings its own `r`, `alpha` and targets."
    )

    @property
    def is_on(self) -> bool:
        return bool(self.r or self.adapter_path)

    @property
    def lora_alpha(self) -> float:
        return self.alpha or 2 * self.r

    @model_validator(mode="after")
    def _check_rank(self) -> Self:
        if not self.is_on and (self.alpha or self.dropout or self.target_modules or self.base_dtype != "float32"):
            raise ValueError("LoRA is off while r is 0. Set r, such as 8, or remove the section.")
        if self.adapter_path and self.target_modules:
            raise ValueError("An adapter to start from says itself where it goes. Leave target_modules out.")
        return self


class ModelConfig(MoEConfig):
    # The registered models add to these two.
    aliases: ClassVar[dict[str, tuple[str, ...]]] = dict(MoEConfig.aliases)
    further_keys: ClassVar[dict[str, list[str]]] = {}  # those that are kept in `args`, and the models that have each

    name: Annotated[str, AfterValidator(str.lower)] = Field(
        "llama", description="One of [our models](models.md), `hf`, or the name of [your own model](own_model.md)."
    )
    weights_path: str | None = Field(None, description="A Hugging Face folder or hub name to start from.")
    tokenizer_path: str | None = Field(
        None,
        description="A `tokenizer.json`, its folder or a hub name; by default that of the weights, else UTF-8 bytes.",
    )
    lora: LoraConfig = LoraConfig()
    args: dict[str, JsonValue] = Field(
        {},
        description="Further settings, for the model's `config_class`. Those of our models need no `args.`.",
    )

    @classmethod
    def _arranged(cls, pairs: list[tuple[str, object]]) -> Json:
        own = {key: value for key, value in pairs if key not in cls.further_keys}
        if not isinstance(args := own.get("args", {}), dict):
            return own
        further: Json = {}
        for key, value in pairs:
            further |= args if key == "args" else {key: value} if key in cls.further_keys else {}
        return own | {"args": further} if further else own

    @property
    def has_dropout(self) -> bool:
        """Of the kind that needs keys."""
        return self.hidden_dropout > 0 or (self.lora.dropout > 0 and self.name != "hf")
