"""`model.name: deepseek_v3`: how its attention is split, and its sizes."""

from __future__ import annotations

import math
from typing import Any

from hyper_parallel.core.wrap import Method
from hyper_parallel.dtensor import DeviceMesh, Placement, Shard
from hyper_parallel.models.deepseek_v3.config import DeepseekV3Config
from hyper_parallel.models.deepseek_v3.hub_format import DeepseekV3Format
from hyper_parallel.models.deepseek_v3.model import DeepseekV3, LatentAttention
from hyper_parallel.models.llama_plan import attention_plan
from hyper_parallel.models.llama_spec import MoESpec
from hyper_parallel.models.sizes import AttentionSizes, PerToken, near
from hyper_parallel.platform import Shape, Tensor
from hyper_parallel.tensor_parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, SequenceParallel
from hyper_parallel.tensor_parallel.edges import placed, whole_for_split_use
from hyper_parallel.transport.wire import Json


class DeepseekV3Spec(MoESpec):
    name, config_class, model_class, hub_format = "deepseek_v3", DeepseekV3Config, DeepseekV3, DeepseekV3Format()

    def attention_sizes(self, config: DeepseekV3Config, tp: int) -> AttentionSizes:
        width, heads, bias = config.hidden_size, config.num_attention_heads // tp, config.qkv_bias
        key, value, rope = config.key_size, config.v_head_dim, config.head_size
        queries, expanded = heads * key, heads * (config.qk_nope_head_dim + value)
        inputs = config.q_lora_rank or width, config.kv_lora_rank
        # For each latent, the outputs of its projection and the width of its norm.
        latents = [(rank + extra, rank) for rank, extra in ((config.q_lora_rank, 0), (inputs[1], rope)) if rank]
        weights: list[Shape] = [(queries, inputs[0]), (expanded, inputs[1]), (width, heads * value)]
        weights += [shape for rows, rank in latents for shape in ((rows, width), (rank,), *[(rows,)] * bias)]
        unsplit = [count for rows, rank in latents for count in (rows * (width + bias), rank)]
        compressed = sum(rows for rows, _ in latents)
        # Narrower values are padded to the keys' width, and so is the output until it is copied for its projection.
        saved = 2 * queries + (2 * queries + heads * value if value < key else expanded + heads * value)
        return AttentionSizes(
            (*weights, *[(width,)] * config.o_bias),
            *(heads, heads, key, value),
            saved=PerToken(saved + sum(inputs), compressed + width * (tp > 1 or config.q_lora_rank is not None)),
            outputs=PerToken(queries + expanded, compressed),
            inputs=inputs,
            unsplit=(*unsplit, *[width] * config.o_bias),
            shared=(rope,),
        )

    def smaller(self, config: DeepseekV3Config, tp: int, ep: int, stages: int) -> Json:
        """It keeps both kinds of layer, narrower values, and a choice between groups."""
        shape = super().smaller(config, tp, ep, stages)
        groups = math.gcd(config.n_group, shape["num_experts"] // math.gcd(shape["num_experts"], 2))
        top_groups = min(config.topk_group, max(1, groups // 2))
        within = shape["num_experts"] // groups * top_groups
        return shape | {
            **{"n_group": groups, "topk_group": top_groups},
            "num_experts_per_tok": min(config.num_experts_per_tok, max(1, within - 1)),
            "first_k_dense_replace": min(config.first_k_dense_replace, shape["num_hidden_layers"] // 2),
            "moe_intermediate_size": near(config.moe_intermediate_size, 32, tp),
            "q_lora_rank": config.q_lora_rank and min(config.q_lora_rank, 24),
            "kv_lora_rank": min(config.kv_lora_rank, 16),
            **{key: min(getattr(config, key), 4) for key in ("qk_nope_head_dim", "v_head_dim")},
        }


@attention_plan.register(LatentAttention)
def _latent_plan(attention: LatentAttention, config: DeepseekV3Config, between: Placement) -> dict[str, ParallelStyle]:
    """The latents are not split. Under sequence parallelism a rank makes those of its own tokens, and they travel."""
    expanding = ColwiseParallel(input_layouts=between, heads=config.num_attention_heads)
    plan: dict[str, ParallelStyle] = {"q_b_proj" if attention.q_rank else "q_proj": expanding, "kv_b_proj": expanding}
    plan |= {"shared_key": _ForOwnHeads(between), "o_proj": RowwiseParallel(output_layouts=between)}
    return plan | {"*_a_*": SequenceParallel()} if isinstance(between, Shard) else plan


class _ForOwnHeads(ParallelStyle):
    """Each rank reads the whole input for its own heads, so backward sums the gradients."""

    def __init__(self, layout: Placement) -> None:
        self._layout = layout

    def forward(self, module: Any, mesh: DeviceMesh, call: Method, /, key: Tensor) -> Any:
        label = "the keys' shared part"
        return call(whole_for_split_use(placed(key, self._layout, mesh, label), mesh.get_group(), label))
