"""Context parallelism: the ranks of a mesh share the tokens of each sequence."""

from hyper_parallel.context_parallel.style import ContextParallel
from hyper_parallel.context_parallel.tokens import gather_sequence, shard_sequence

__all__ = ["ContextParallel", "gather_sequence", "shard_sequence"]
