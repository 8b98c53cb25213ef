"""`model.name: qwen3_moe`."""

from __future__ import annotations

from typing import ClassVar

from hyper_parallel.models.huggingface.hub_format import (
    HubFormat,
    read_biases,
    read_either,
    read_router_loss,
    write_router_loss,
)
from hyper_parallel.models.llama_spec import MoESpec
from hyper_parallel.models.qwen3_moe.model import Qwen3Moe, Qwen3MoeConfig
from hyper_parallel.models.sizes import near
from hyper_parallel.transport.wire import Json

_SAME = {"moe_intermediate_size": 768, "decoder_sparse_step": 1, "num_experts_per_tok": 8, "norm_topk_prob": False}


class Qwen3MoeFormat(HubFormat):
    config_class = Qwen3MoeConfig
    families: ClassVar[dict[str, Json]] = {
        "qwen3_moe": {
            **_SAME,
            **{"num_key_value_heads": 4, "max_position_embeddings": 32768, "attention_bias": False},
            **dict.fromkeys(("num_experts", "num_local_experts", "mlp_only_layers", "layer_types")),
            # Unlike in Qwen3, a window covers all layers whatever max_window_layers says.
            **{"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": None},
            **{"router_aux_loss_coef": 0.001, "output_router_logits": False},
        }
    }
    fixed: ClassVar[Json] = {"use_qk_norm": True, "qkv_bias": False, "shared_expert_intermediate_size": 0}

    def read(self, family: str, values: Json) -> Json:
        window = values["sliding_window"] if values["use_sliding_window"] else None
        if not set(values["layer_types"] or ()) <= {kind := "sliding_attention" if window else "full_attention"}:
            raise ValueError(f"By use_sliding_window all layers have {kind}. Other layer_types are not implemented.")
        return {
            **{key: values[key] for key in _SAME},
            **read_biases(values),
            **read_router_loss(values),
            "num_experts": read_either(values, "num_experts", "num_local_experts", 128),
            "mlp_only_layers": values["mlp_only_layers"] or [],
            "sliding_window": window,
        }

    def write(self, config: Qwen3MoeConfig) -> dict[str, Json]:
        same = config.model_dump(include={*_SAME, "num_experts", "mlp_only_layers", "sliding_window"})
        own = {"attention_bias": config.o_bias, "use_sliding_window": config.sliding_window is not None}
        return {"qwen3_moe": same | own | write_router_loss(config)}


class Qwen3MoeSpec(MoESpec):
    name, config_class, model_class, hub_format = "qwen3_moe", Qwen3MoeConfig, Qwen3Moe, Qwen3MoeFormat()

    def smaller(self, config: Qwen3MoeConfig, tp: int, ep: int, stages: int) -> Json:
        """It keeps both kinds of layer, if it has both."""
        is_mixed = 0 < len(config.expert_layers) < config.num_hidden_layers
        return {
            **super().smaller(config, tp, ep, stages),
            **({"decoder_sparse_step": 2, "mlp_only_layers": []} if is_mixed else {}),
            "moe_intermediate_size": near(config.moe_intermediate_size, 32, tp),
        }
