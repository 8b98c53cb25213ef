"""A training step of this package's own Llama and AdamW, on either backend."""

from collections.abc import Callable
from typing import Any

import numpy as np

import hyper_parallel as hp
from benchmarks.harness import mark_baseline
from benchmarks.shapes import Shape
from hyper_parallel.models import Llama, LlamaConfig
from hyper_parallel.platform.common.walk import named_parameters


def build(shape: Shape, sharded: bool = True, recompute: str = "off") -> Callable[[], Any]:
    """Memory is counted from just before the model is built."""
    _step(Shape(32, 1, 1, 8, vocabulary=8), sharded, recompute)()  # pages the kernels in
    mark_baseline()
    return _step(shape, sharded, recompute)


def _step(shape: Shape, sharded: bool, recompute: str) -> Callable[[], Any]:
    platform, data = hp.get_platform(), np.random.default_rng(hp.get_rank())
    config = LlamaConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.inner_width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.width // shape.head_width,
    )
    with hp.init_empty_weights():
        model = hp.apply_activation_checkpointing(Llama(config), recompute)
    for module in [*model.model.layers, model] if sharded else []:
        hp.fully_shard(module)
    parameters = [parameter for _, parameter in named_parameters(platform.modules, hp.materialize(model))]
    optimizer = hp.AdamW(parameters)

    def step() -> Any:
        tokens = data.integers(shape.vocabulary, size=(shape.batch, shape.length + 1))
        inputs, labels = (platform.memory.from_numpy(ids, "cpu") for ids in (tokens[:, :-1], tokens[:, 1:]))
        loss, grads = platform.autograd.value_and_grad(
            lambda: platform.ops.cross_entropy(model(inputs), labels) / (shape.batch * shape.length), parameters
        )
        optimizer.step(grads)
        return loss

    return step
