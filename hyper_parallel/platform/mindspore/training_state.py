class MindSporeTrainingState:
    pass
