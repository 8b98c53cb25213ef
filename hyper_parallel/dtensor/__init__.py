"""Meshes, and tensors laid out over them."""

from hyper_parallel.dtensor.dtensor import DTensor, distribute_tensor, full_tensor
from hyper_parallel.dtensor.local_map import local_map
from hyper_parallel.dtensor.mesh import DeviceMesh, init_device_mesh
from hyper_parallel.dtensor.placements import Partial, Placement, Replicate, Shard
from hyper_parallel.dtensor.visualize import visualize_sharding

__all__ = [
    "DTensor",
    "DeviceMesh",
    "Partial",
    "Placement",
    "Replicate",
    "Shard",
    "distribute_tensor",
    "full_tensor",
    "init_device_mesh",
    "local_map",
    "visualize_sharding",
]
