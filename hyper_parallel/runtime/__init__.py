"""Starts and ends ranks."""

from hyper_parallel.errors import RankFailedError
from hyper_parallel.runtime import reports
from hyper_parallel.runtime.process_group import (
    barrier,
    destroy_process_group,
    get_rank,
    get_world_size,
    init_process_group,
    is_initialized,
)
from hyper_parallel.runtime.spawning import spawn

__all__ = [
    "RankFailedError",
    "barrier",
    "destroy_process_group",
    "get_rank",
    "get_world_size",
    "init_process_group",
    "is_initialized",
    "spawn",
]

reports.connect_to_launcher()
