class TorchRecompute:
    pass
