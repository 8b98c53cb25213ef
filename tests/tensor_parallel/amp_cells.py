"""MindSpore's amp level O1 reads the source of each Cell's class, and imports it by name."""

from mindspore import nn, ops


class Gated(nn.Cell):
    def __init__(self):
        super().__init__()
        self.up, self.gate, self.down = nn.Dense(6, 7, activation="tanh"), nn.Dense(6, 7), nn.Dense(7, 6)

    def construct(self, x):
        return self.down(self.up(x) * ops.sigmoid(self.gate(x)))


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.mlp = nn.Embedding(9, 6), nn.LayerNorm((6,)), Gated()

    def construct(self, ids):
        return self.mlp(self.norm(self.table(ids)))
