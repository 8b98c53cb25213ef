class MindSporeLayers:
    pass
