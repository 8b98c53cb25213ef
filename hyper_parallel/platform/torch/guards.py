class TorchGuards:
    pass
