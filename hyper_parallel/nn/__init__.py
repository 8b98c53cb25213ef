"""The few layers that our models need, each written once for both frameworks."""

from hyper_parallel.nn.attention import AttentionCore, AttentionMask
from hyper_parallel.nn.dropout import Dropout, dropout_keys
from hyper_parallel.nn.layer import Init, Layer, LayerList
from hyper_parallel.nn.weights import Embedding, Linear, RMSNorm, WeightedLayer

__all__ = [
    "AttentionCore",
    "AttentionMask",
    "Dropout",
    "Embedding",
    "Init",
    "Layer",
    "LayerList",
    "Linear",
    "RMSNorm",
    "WeightedLayer",
    "dropout_keys",
]
