"""Starts and ends ranks."""

from hyper_parallel.runtime.process_group import (
    barrier,
    destroy_process_group,
    get_rank,
    get_world_size,
    init_process_group,
    is_initialized,
)

__all__ = ["barrier", "destroy_process_group", "get_rank", "get_world_size", "init_process_group", "is_initialized"]
