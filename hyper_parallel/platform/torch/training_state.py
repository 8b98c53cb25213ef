class TorchTrainingState:
    pass
