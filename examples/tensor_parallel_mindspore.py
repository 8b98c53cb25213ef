"""Trains a plain MindSpore Cell under tensor parallel x context parallel x fully_shard, beside a whole copy of it.

hyper-parallel run --nproc 4 examples/tensor_parallel_mindspore.py
"""

import mindspore
import numpy as np
from mindspore import Tensor, nn, ops

import hyper_parallel as hp

VOCABULARY, WIDTH, HEADS, LENGTH = 101, 32, 4, 18


class CausalAttention(nn.Cell):
    """The step that mixes tokens is a cell of its own, so that ContextParallel can go around it."""

    def construct(self, query, key, value):
        future = Tensor(np.triu(np.full((query.shape[2],) * 2, -1e9, np.float32), 1))
        scores = ops.matmul(query, key.swapaxes(2, 3)) * query.shape[3] ** -0.5
        return ops.matmul(ops.softmax(scores + future), value)


class Block(nn.Cell):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2, self.core = nn.LayerNorm((WIDTH,)), nn.LayerNorm((WIDTH,)), CausalAttention()
        self.query, self.key, self.value, self.out = (nn.Dense(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Dense(WIDTH, 75, activation="relu"), nn.Dense(75, WIDTH)

    def construct(self, x):
        normed, tokens = self.norm1(x), x.shape[:2]
        # The -1 lets a rank have fewer heads than the whole model.
        heads = [
            f(normed).reshape(*tokens, -1, WIDTH // HEADS).swapaxes(1, 2) for f in (self.query, self.key, self.value)
        ]
        x = x + self.out(self.core(*heads).swapaxes(1, 2).reshape(*tokens, -1))
        return x + self.down(self.up(self.norm2(x)))


class Model(nn.Cell):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks, self.head = nn.SequentialCell(Block(), Block()), nn.Dense(WIDTH, VOCABULARY)

    def construct(self, ids, positions):
        return self.head(self.blocks(self.tokens(ids) + self.positions(positions)))


def trainer(model, loss_of):
    differentiate = mindspore.value_and_grad(loss_of, None, model.trainable_params())
    optimizer = nn.SGD(model.trainable_params(), learning_rate=0.1)

    def step():
        loss, grads = differentiate()
        optimizer(grads)
        return loss

    return step


def main():
    model, whole = Model(), Model()

    mesh = hp.init_device_mesh("cpu", (hp.get_world_size() // 2, 2), mesh_dim_names=("cp", "tp"))
    plan = {
        "tokens": hp.RowwiseParallel(),
        **{f"blocks.*.{name}": hp.ColwiseParallel(heads=HEADS) for name in ("query", "key", "value")},
        "blocks.*.out": hp.RowwiseParallel(),
        "blocks.*.up": hp.ColwiseParallel(),
        "blocks.*.down": hp.RowwiseParallel(),
        "head": hp.ColwiseParallel(),
    }
    hp.parallelize_module(model, mesh["tp"], plan)
    hp.parallelize_module(model, mesh["cp"], {"blocks.*.core": hp.ContextParallel("ring")})
    for cell in (*model.blocks, model):
        hp.fully_shard(cell, mesh=mesh["cp"])
    model.set_gradient_divide_factor(1)  # each rank's loss is its share of the whole one
    for parameter, part in zip(whole.trainable_params(), model.trainable_params()):
        parameter.set_data(hp.full_tensor(part))

    text = np.random.default_rng(0).integers(VOCABULARY, size=(4, LENGTH + 1), dtype=np.int32)
    ids, labels = Tensor(text[:, :-1]), Tensor(text[:, 1:])  # shifted before they are cut
    positions = Tensor(np.arange(LENGTH, dtype=np.int32)[None])
    own_ids, own_labels, own_positions = (hp.shard_sequence(x, mesh["cp"]) for x in (ids, labels, positions))

    def share():
        logits = model(own_ids, own_positions)
        return hp.vocab_parallel_cross_entropy(logits, own_labels, mesh["tp"], reduction="sum") / labels.size

    def whole_loss():
        return ops.cross_entropy(whole(ids, positions).reshape(-1, VOCABULARY), labels.reshape(-1))

    parallel_step, whole_step = trainer(model, share), trainer(whole, whole_loss)
    for step in range(5):
        loss = float(hp.DTensor.from_local(parallel_step(), mesh["cp"], [hp.Partial()]).full_tensor())
        expected = float(whole_step())
        np.testing.assert_allclose(loss, expected, rtol=1e-4)
        if hp.get_rank() == 0:
            print(f"step {step}: loss {loss:.5f}, in one process {expected:.5f}")


if __name__ == "__main__":
    main()
