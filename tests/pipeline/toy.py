"""A small language model in parts, and what one process makes of it."""

import numpy as np

import hyper_parallel as hp
from hyper_parallel.platform.common.walk import named_parameters

VOCAB, WIDTH = 11, 6
SCHEDULES = {
    "gpipe": hp.ScheduleGPipe,
    "1f1b": hp.Schedule1F1B,
    "interleaved": hp.ScheduleInterleaved1F1B,
    "zero_bubble": hp.ScheduleZeroBubble,
    "looped_bfs": hp.ScheduleLoopedBFS,
    "interleaved_zero_bubble": hp.ScheduleInterleavedZeroBubble,
    "zbv_zero_bubble": hp.ScheduleZBVZeroBubble,
}


def module(forward, device="cpu", seed=0, **shapes):
    """A native module with random parameters of these shapes."""
    platform, rng = hp.get_platform(), np.random.default_rng(seed)
    made = type("Toy", (platform.modules.base,), {platform.modules.forward_name: forward})()
    for name, shape in shapes.items():
        setattr(made, name, platform.modules.new_parameter(tensor(rng.normal(0, 0.4, shape), device)))
    return made


def tensor(values, device="cpu"):
    array = np.asarray(values)
    return hp.get_platform().memory.from_numpy(array.astype(np.float32) if array.dtype == float else array, device)


def array(value):
    return hp.get_platform().memory.to_numpy(value)


def part(index, count, device):
    """Between parts go a strided tensor, integers, None, a tensor that nobody uses and one made of weights alone."""
    ops = hp.get_platform().ops

    def forward(self, *inputs, gain=1.0):
        if index == 0:
            (ids,) = inputs
            hidden = ops.embedding(ids, self.embed)
        else:
            turned, ids, nothing, _, shift = inputs
            assert nothing is None
            hidden = ops.transpose(turned, 1, 2) + shift + ops.cast(ids, "float32").reshape((*ids.shape, 1)) * 0.05
        for _ in range(2):  # a weight that is used twice must not count its later use twice
            hidden = hidden + ops.sigmoid(ops.linear(hidden, self.weight, self.bias)) * self.scale * gain
        if index == count - 1:
            return ops.linear(hidden, self.head)
        return ops.transpose(hidden, 1, 2), ids, None, hidden * self.unused, self.shift * 2

    shapes = {"weight": (WIDTH, WIDTH), "bias": (WIDTH,), "scale": (WIDTH,), "unused": (WIDTH,), "shift": (WIDTH,)}
    shapes |= {"embed": (VOCAB, WIDTH)} if index == 0 else {}
    shapes |= {"head": (VOCAB, WIDTH)} if index == count - 1 else {}
    return module(forward, device, index, **shapes)


def parts(count, device):
    return [part(index, count, device) for index in range(count)]


def chain(modules, *args, **kwargs):
    for each in modules:
        output = each(*args, **kwargs)
        args = output if isinstance(output, tuple) else (output,)
    return output


def tokens(seed, rows, length, device, ignored=0.0):
    rng = np.random.default_rng(seed)
    ids, labels = rng.integers(VOCAB, size=(2, rows, length))
    return tensor(ids, device), tensor(np.where(rng.random(labels.shape) < ignored, -100, labels), device)


def summed_loss(logits, labels):
    return hp.get_platform().ops.cross_entropy(logits, labels)


def mean_loss(logits, labels):
    return summed_loss(logits, labels) / counted(labels)


def counted(labels):
    return int((array(labels) != -100).sum())


def trainable(*modules):
    platform = hp.get_platform()
    found = {id(p): p for each in modules for _, p in named_parameters(platform.modules, each)}
    return [p for p in found.values() if platform.autograd.requires_grad(p)]


def one_process(modules, objective):
    """The objective's value, and its gradients by the parameter's id."""
    leaves = trainable(*modules)
    value, grads = hp.get_platform().autograd.value_and_grad(objective, leaves)
    return float(value), {id(leaf): grad for leaf, grad in zip(leaves, grads)}


def own_stages(modules, device, indices=None, **options):
    indices = range(hp.get_rank(), len(modules), hp.get_world_size()) if indices is None else indices
    return [hp.PipelineStage(modules[index], index, len(modules), device, **options) for index in indices]


def assert_close(actual, expected, tolerance=2e-5):
    assert (actual is None) == (expected is None)
    if actual is not None:
        assert tuple(actual.shape) == tuple(expected.shape)
        np.testing.assert_allclose(array(actual), array(expected), rtol=10 * tolerance, atol=tolerance)


def assert_step_equal(schedule, value, expected):
    """Takes the schedule's gradients, and returns them."""
    if schedule.stages[-1].is_last:
        np.testing.assert_allclose(float(schedule.loss), value, rtol=1e-5)
    grads = schedule.take_gradients()
    assert len(grads) == len(schedule.parameters())
    for parameter, grad in zip(schedule.parameters(), grads):
        assert_close(grad, expected[id(parameter)])
    return grads


def descend(parameters, grads):
    memory = hp.get_platform().memory
    for parameter, grad in zip(parameters, grads):
        if grad is not None:
            memory.write(parameter, memory.alias(parameter) - memory.alias(grad) * 0.2)
