class TorchTape:
    pass
