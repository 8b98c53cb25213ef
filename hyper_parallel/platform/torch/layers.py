class TorchLayers:
    pass
