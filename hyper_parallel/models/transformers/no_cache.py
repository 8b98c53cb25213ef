"""Stands where one process would return a cache. With None there, a decoding loop would silently lose its past."""

from __future__ import annotations

from collections.abc import Mapping

from hyper_parallel.errors import UsageError

CACHES = ("cache", "past_key_values", "cache_params")


class NoCache:
    def __init__(self, cause: str) -> None:
        self.cause = cause

    def __repr__(self) -> str:
        return f"NoCache({self.cause!r})"

    def __getattr__(self, name: str) -> object:
        raise AttributeError(vars(self).get("cause", name))


def refuse_missing_cache(kwargs: Mapping[str, object]) -> None:
    for value in map(kwargs.get, CACHES):
        if isinstance(value, NoCache):
            raise UsageError(value.cause)
