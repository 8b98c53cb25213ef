"""All the kinds of parallelism in one call."""

from hyper_parallel.composition.api import parallelize

__all__ = ["parallelize"]
