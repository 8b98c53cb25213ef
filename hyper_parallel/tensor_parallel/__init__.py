"""Tensor parallelism: the ranks of a mesh share each layer's weights and work."""

from hyper_parallel.core.style import ParallelStyle
from hyper_parallel.tensor_parallel.distribute import distribute_module
from hyper_parallel.tensor_parallel.dropout import ParallelDropout
from hyper_parallel.tensor_parallel.fused_loss import linear_cross_entropy
from hyper_parallel.tensor_parallel.linear import ColwiseParallel, RowwiseParallel
from hyper_parallel.tensor_parallel.loss import loss_parallel
from hyper_parallel.tensor_parallel.parallelize import parallelize_module
from hyper_parallel.tensor_parallel.prepare import (
    PrepareModuleInput,
    PrepareModuleInputOutput,
    PrepareModuleOutput,
    SequenceParallel,
)
from hyper_parallel.tensor_parallel.vocabulary import vocab_parallel_cross_entropy

__all__ = [
    "ColwiseParallel",
    "ParallelDropout",
    "ParallelStyle",
    "PrepareModuleInput",
    "PrepareModuleInputOutput",
    "PrepareModuleOutput",
    "RowwiseParallel",
    "SequenceParallel",
    "distribute_module",
    "linear_cross_entropy",
    "loss_parallel",
    "parallelize_module",
    "vocab_parallel_cross_entropy",
]
