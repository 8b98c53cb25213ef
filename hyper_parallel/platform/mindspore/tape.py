class MindSporeTape:
    pass
