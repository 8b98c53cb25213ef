"""The device's kernels for a mixture of experts."""


def register(flavour):
    pass
