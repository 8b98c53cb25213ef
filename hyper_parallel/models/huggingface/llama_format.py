"""The families of transformers that our `llama` and `moe` models compute."""

from __future__ import annotations

from typing import ClassVar

from hyper_parallel.models.config import LlamaConfig, MoEConfig
from hyper_parallel.models.huggingface.expert_files import ExpertNames
from hyper_parallel.models.huggingface.hub_format import HubFormat, read_biases, read_router_loss, write_router_loss
from hyper_parallel.transport.wire import Json

_QWEN = {
    **{"num_key_value_heads": 32, "max_position_embeddings": 32768, "layer_types": None},
    **{"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28},
}


class LlamaFormat(HubFormat):
    config_class = LlamaConfig
    families: ClassVar[dict[str, Json]] = {
        "llama": {"attention_bias": False, "mlp_bias": False},
        "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
        "qwen2": _QWEN,
        "qwen3": {**_QWEN, "head_dim": 128, "attention_bias": False},
    }

    def read(self, family: str, values: Json) -> Json:
        return {
            **read_biases(values),
            **({"qkv_bias": True} if family == "qwen2" else {}),
            "sliding_window": _qwen_window(values) if family.startswith("qwen") else values.get("sliding_window"),
            "mlp_bias": values.get("mlp_bias") or False,
            "qk_norm": family == "qwen3",
        }

    def write(self, config: LlamaConfig) -> dict[str, Json]:
        window = config.sliding_window
        qwen = {"use_sliding_window": window is not None, "sliding_window": window, "max_window_layers": 0}
        families: dict[str, Json] = {
            "llama": {"attention_bias": config.o_bias, "mlp_bias": config.mlp_bias},
            "mistral": {"sliding_window": window},
            "qwen2": qwen,
            "qwen3": {**qwen, "attention_bias": config.o_bias},
        }
        if config.hidden_size % config.num_attention_heads:  # transformers insists
            del families["llama"]
        return families

    def refusal(self, config: LlamaConfig, differences: list[str]) -> str:
        used = [key for key in ("qkv_bias", "o_bias", "mlp_bias", "qk_norm", "sliding_window") if getattr(config, key)]
        return f"No transformers model has just {' and '.join(used)}, so this one cannot be exported."


class MixtralFormat(HubFormat):
    config_class = MoEConfig
    families: ClassVar[dict[str, Json]] = {
        "mixtral": {
            **{"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": None},
            **{"rms_norm_eps": 1e-5, "rope_theta": 1e6},
            **{"num_local_experts": 8, "num_experts_per_tok": 2},
            **{"router_aux_loss_coef": 0.001, "output_router_logits": False},
        }
    }
    expert_names = ExpertNames("block_sparse_moe", gate_proj="w1", up_proj="w3", down_proj="w2")

    def read(self, family: str, values: Json) -> Json:
        same = {key: values[key] for key in ("sliding_window", "num_experts_per_tok")}
        return {**same, "num_experts": values["num_local_experts"], **read_router_loss(values)}

    def write(self, config: MoEConfig) -> dict[str, Json]:
        same = config.model_dump(include={"sliding_window", "num_experts_per_tok"})
        return {"mixtral": {**same, "num_local_experts": config.num_experts, **write_router_loss(config)}}

    def refusal(self, config: MoEConfig, differences: list[str]) -> str:
        return (
            "Only a mixture of experts like Mixtral can be exported: with normalised softmax scores, and with no "
            "shared expert, expert bias, other bias or qk_norm. Use save_checkpoint for this one."
        )


def _qwen_window(values: Json) -> int | None:
    window: int | None = values["sliding_window"] if values["use_sliding_window"] else None
    kinds = set(values["layer_types"] or ())
    if not kinds:
        ends = (0, values["num_hidden_layers"] - 1)
        kinds = {"sliding_attention" if window and i >= values["max_window_layers"] else "full_attention" for i in ends}
    if kinds not in ({"full_attention"}, {"sliding_attention"}):
        raise ValueError(f"Layers of types {sorted(kinds)} in one model are not implemented.")
    return window if kinds == {"sliding_attention"} else None
