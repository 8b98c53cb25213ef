"""Meshes, and tensors laid out over them."""

from hyper_parallel.dtensor.dtensor import DTensor, full_tensor
from hyper_parallel.dtensor.mesh import DeviceMesh, init_device_mesh
from hyper_parallel.dtensor.placements import Partial, Replicate, Shard

__all__ = ["DTensor", "DeviceMesh", "Partial", "Replicate", "Shard", "full_tensor", "init_device_mesh"]
