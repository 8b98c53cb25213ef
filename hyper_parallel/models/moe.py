"""Llama with a mixture of experts in place of each feed-forward layer, as in Mixtral."""

from __future__ import annotations

from typing import Any

from hyper_parallel.expert_parallel import MixtureOfExperts, RouterOptions
from hyper_parallel.models.config import MoEConfig
from hyper_parallel.models.joint_router_loss import Sums, add_joint_loss, listening_to
from hyper_parallel.models.llama import DecoderLayer, FeedForward, Llama
from hyper_parallel.nn import AttentionMask, Init, Layer
from hyper_parallel.platform import Tensor, autograd


class MoEDecoderLayer(DecoderLayer):
    def feed_forward(self, hidden: Tensor, mask: AttentionMask | None) -> Tensor:
        unrouted = () if mask is None or mask.unrouted is None else (mask.unrouted,)
        output: Tensor = self.mlp(hidden, None if mask is None else mask.padding, *unrouted)
        return output


class MoE(Llama):
    """It is built, whole or in parts, and called like `Llama`. Add `router_loss(model)` to the loss of each forward.

    With a balance loss over the whole model, a part hands the next one a tuple: the hidden states, and its sums.
    """

    config: MoEConfig

    def forward(self, inputs: Any, *args: Any, labels: Tensor | None = None, **kwargs: Any) -> Any:
        if not self.config.has_joint_router_loss:
            return super().forward(inputs, *args, labels=labels, **kwargs)
        hidden, *others = (*inputs, *args) if isinstance(inputs, tuple) else (inputs, *args)
        earlier, others = (None, others) if self.first else (Sums.handed_over(others[:2]), others[2:])
        with listening_to(self) as heard:
            output = super().forward(hidden, *others, **kwargs)
        if self.last:
            autograd.untraced(add_joint_loss, heard, earlier, self.config.router_aux_loss_coef)
            return self._with_loss(output, labels)
        return self._with_loss(output, labels), *autograd.untraced(Sums.of, heard, earlier)

    def build_layer(self, init: Init) -> Layer:
        config = self.config
        if not isinstance(config, MoEConfig):
            raise TypeError(f"MoE takes a MoEConfig, not a {type(config).__name__}.")
        if config.mlp_bias:
            raise ValueError("Experts have no biases. Leave mlp_bias out.")
        router = RouterOptions(
            config.num_experts_per_tok,
            config.router_score_function,
            config.norm_topk_prob,
            config.router_aux_loss_coef if config.router_aux_loss_scope == "layer" else 0.0,
            config.router_z_loss_coef,
            config.router_bias_update_rate,
        )
        size, shared_size = config.hidden_size, config.shared_expert_intermediate_size
        shared = FeedForward(size, shared_size, False, init / "mlp" / "shared_expert") if shared_size else None
        mixture = MixtureOfExperts(
            size, config.intermediate_size, config.num_experts, router, shared_expert=shared, init=init / "mlp"
        )
        return MoEDecoderLayer(config, init, mixture)
