"""Llama with a mixture of experts in place of each feed-forward layer, as in Mixtral."""

from __future__ import annotations

from typing import Any

from hyper_parallel.expert_parallel import MixtureOfExperts
from hyper_parallel.models.config import MoEConfig
from hyper_parallel.models.joint_router_loss import Sums, add_joint_loss, listening_to
from hyper_parallel.models.llama import Attention, DecoderLayer, FeedForward, Llama
from hyper_parallel.nn import AttentionMask, Init, Layer
from hyper_parallel.platform import Tensor, autograd, modules


class MoEDecoderLayer(DecoderLayer):
    def feed_forward(self, hidden: Tensor, mask: AttentionMask | None) -> Tensor:
        unrouted = () if mask is None or mask.unrouted is None else (mask.unrouted,)
        output: Tensor = self.mlp(hidden, None if mask is None else mask.padding, *unrouted)
        return output


class MoE(Llama):
    """It is built, whole or in parts, and called like `Llama`. Add `router_loss(model)` to the loss of each forward.

    With a balance loss over the whole model, a part hands the next one a tuple if there are experts on both sides: the
    hidden states, and its sums.
    """

    config: MoEConfig
    mixture_class = MixtureOfExperts

    def forward(self, inputs: Any, *args: Any, labels: Tensor | None = None, **kwargs: Any) -> Any:
        if not self.config.has_joint_router_loss:
            return super().forward(inputs, *args, labels=labels, **kwargs)
        takes_sums, hands_on_sums = self._shares_sums()
        hidden, *others = (*inputs, *args) if isinstance(inputs, tuple) else (inputs, *args)
        earlier, others = (Sums.handed_over(others[:2]), others[2:]) if takes_sums else (None, others)
        with listening_to(self) as heard:
            output = super().forward(hidden, *others, **kwargs)
        if hands_on_sums:
            return self._with_loss(output, labels), *autograd.untraced(Sums.of, heard, earlier)
        if heard:
            autograd.untraced(add_joint_loss, heard, earlier, self.config.router_aux_loss_coef)
        return self._with_loss(output, labels)

    def _shares_sums(self) -> tuple[bool, bool]:
        """With the part before this one, and with that after it."""
        own, routed = [int(name) for name, _ in modules.children(self.model.layers)], self.config.expert_layers
        if not own:
            raise ValueError("With router_aux_loss_scope 'model', each part of a MoE needs a layer. Use fewer parts.")
        between = range(routed[0], routed[-1]) if routed else ()
        return not self.first and min(own) - 1 in between, not self.last and max(own) in between

    def build_attention(self, init: Init) -> Layer:
        """Override it for another kind of attention."""
        return Attention(self.config, init)

    def build_layer(self, init: Init) -> Layer:
        config = self.config
        if not isinstance(config, MoEConfig):
            raise TypeError(f"MoE takes a MoEConfig, not a {type(config).__name__}.")
        if config.mlp_bias:
            raise ValueError("Experts have no biases. Leave mlp_bias out.")
        attention, size, kind = self.build_attention(init / "self_attn"), config.hidden_size, self.mixture_class
        if int(init.name.rpartition(".")[2]) not in config.expert_layers:
            return DecoderLayer(config, init, None, attention)
        shared_size = config.shared_size
        shared = FeedForward(size, shared_size, False, init / "mlp" / kind.shared_name) if shared_size else None
        mixture = kind(
            size, config.expert_size, config.num_experts, config.router, shared_expert=shared, init=init / "mlp"
        )
        return MoEDecoderLayer(config, init, mixture, attention)
