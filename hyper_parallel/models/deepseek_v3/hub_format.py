"""DeepSeek-V3 in transformers' files."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from hyper_parallel.models.config import LlamaConfig
from hyper_parallel.models.deepseek_v3.config import DeepseekV3Config
from hyper_parallel.models.deepseek_v3.model import DeepseekV3Mixture
from hyper_parallel.models.huggingface.expert_files import Readable
from hyper_parallel.models.huggingface.hub_format import HubFormat, read_biases, read_either
from hyper_parallel.platform import Shape
from hyper_parallel.transport.wire import Json

_SAME = {
    **{"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128, "rope_interleave": True},
    **{"first_k_dense_replace": 3, "moe_intermediate_size": 2048, "n_shared_experts": 1, "num_experts_per_tok": 8},
    **{"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "norm_topk_prob": True},
}
_PREDICTION = "num_nextn_predict_layers", "num_mtp_layers"
_UNREAD = "aux_loss_alpha", "seq_aux", "ep_size", "qk_head_dim"  # by transformers, and they bear on no logits


class DeepseekV3Format(HubFormat):
    config_class = DeepseekV3Config
    families: ClassVar[dict[str, Json]] = {
        family: {
            **_SAME,
            **{"qk_rope_head_dim": 64, "max_position_embeddings": 4096, "attention_bias": False},
            **dict.fromkeys(("n_routed_experts", "num_local_experts", *_PREDICTION, *_UNREAD)),
        }
        for family in ("deepseek_v3", "kimi_k2")  # transformers knows only the first, so an export has that
    }
    # The code that came with the first release computes the same. Any other might not.
    fixed: ClassVar[Json] = {
        **{"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
        "auto_map": {
            "AutoConfig": "configuration_deepseek.DeepseekV3Config",
            "AutoModel": "modeling_deepseek.DeepseekV3Model",
            "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
        },
    }
    never_copied = _PREDICTION
    buffers = (DeepseekV3Mixture.bias_name,)

    def read(self, family: str, values: Json) -> Json:
        """transformers has no loss for this router, and leaves its bias as it is."""
        return {
            **{key: values[key] for key in _SAME},
            **{key: values[key] or False for key in ("rope_interleave", "norm_topk_prob")},
            **read_biases(values),
            "head_dim": read_either(values, "qk_rope_head_dim", "head_dim", None),
            "num_experts": read_either(values, "n_routed_experts", "num_local_experts", 256),
            **{"router_aux_loss_coef": 0.0, "router_bias_update_rate": 0.0},
        }

    def write(self, config: DeepseekV3Config) -> dict[str, Json]:
        own = {"qk_rope_head_dim": config.head_size, "n_routed_experts": config.num_experts, _PREDICTION[0]: 0}
        return {"deepseek_v3": config.model_dump(include=set(_SAME)) | own | {"attention_bias": config.o_bias}}

    def empty_tensors(self, config: DeepseekV3Config) -> dict[str, Shape]:
        width = config.hidden_size
        shapes = {"gate_proj": (0, width), "up_proj": (0, width), "down_proj": (width, 0)}
        return {
            f"model.layers.{number}.mlp.shared_experts.{name}.weight": shape
            for number in (() if config.shared_size else config.expert_layers)
            for name, shape in shapes.items()
        }

    def as_ours(self, files: Mapping[str, Readable], config: LlamaConfig) -> Mapping[str, Readable]:
        """Less the layers for multi-token prediction. They follow the others, and only they have an `eh_proj`."""
        number, unused = config.num_hidden_layers, tuple[str, ...]()
        while f"model.layers.{number}.eh_proj.weight" in files:
            number, unused = number + 1, (*unused, f"model.layers.{number}.")
        return super().as_ours({key: file for key, file in files.items() if not key.startswith(unused)}, config)
