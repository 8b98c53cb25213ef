"""The device's fused optimizers."""

from tests.simulator.kernels import use_cpu_kernel


def register(flavour):
    if flavour == "cuda":
        use_cpu_kernel("_fused_adamw_", "_fused_adamw_.tensor_lr")
