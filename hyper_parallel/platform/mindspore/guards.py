class MindSporeGuards:
    pass
