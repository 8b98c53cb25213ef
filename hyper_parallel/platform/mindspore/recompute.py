class MindSporeRecompute:
    pass
