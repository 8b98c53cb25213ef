"""Trains a parallel model beside one that is whole, and compares them."""

import numpy as np

import hyper_parallel as hp
from hyper_parallel.dtensor.layout import layout_of
from hyper_parallel.platform.common.walk import named_parameters


class Mismatch(AssertionError):
    pass


def parameters(model):
    return dict(named_parameters(hp.get_platform().modules, model))


def to_numpy(tensor):
    return hp.get_platform().memory.to_numpy(tensor)


def assert_near(actual, expected, what, tolerance=1e-4, floor=1e-7):
    """Relative to the largest element, since single ones may cancel to nothing."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    error, size = np.abs(actual - expected).max(), np.abs(expected).max()
    if actual.shape != expected.shape or not error <= tolerance * size + floor:
        raise Mismatch(f"{what} is off by {error:.3g}, of {size:.3g}")


def randomize(model, seed=0):
    """Biases of zero and norms of one would hide mistakes."""
    memory, random = hp.get_platform().memory, np.random.default_rng(seed)
    for _, parameter in sorted(parameters(model).items()):
        shape = tuple(parameter.shape)
        values = random.normal(size=shape) * (shape[-1] ** -0.5 if len(shape) > 1 else 0.3) + (len(shape) == 1) * 0.5
        memory.write(parameter, memory.from_numpy(np.float32(values), "cpu"))
    return model


def sgd_step(model, loss, rate):
    """The loss, and the whole gradient of each trained parameter."""
    platform = hp.get_platform()
    trained = {name: p for name, p in parameters(model).items() if platform.autograd.requires_grad(p)}
    value, grads = platform.autograd.value_and_grad(loss, list(trained.values()))
    wholes = {}
    for (name, parameter), grad in zip(trained.items(), grads):
        wholes[name] = to_numpy(hp.full_tensor(grad, like=parameter))
        platform.memory.write(parameter, platform.memory.alias(parameter) - grad * rate)
    return float(value), wholes


def assert_trains_alike(reference, model, reference_loss, loss, steps=3, rate=0.1):
    """Each loss is a function of the step. `loss` gives the value that one process gets."""
    for step in range(steps):
        expected, expected_grads = sgd_step(reference, lambda step=step: reference_loss(step), rate)
        value, grads = sgd_step(model, lambda step=step: loss(step), rate)
        assert_near(value, expected, f"the loss of step {step}")
        assert grads.keys() == expected_grads.keys()
        for name, grad in grads.items():
            assert_near(grad, expected_grads[name], f"the gradient of {name} in step {step}")
    assert_replicas_are_bit_equal(model)


def assert_replicas_are_bit_equal(model):
    platform = hp.get_platform()
    for name, parameter in parameters(model).items():
        split = layout_of(parameter).splits[0]
        mine, group = split.mesh.get_local_rank(), split.mesh.get_group()
        checksum = int(np.frombuffer(to_numpy(parameter).tobytes(), np.uint32).sum(dtype=np.int64))
        own = platform.memory.from_numpy(np.array([checksum]), group.device_type)
        sums = to_numpy(group.all_gather([own], [(group.size,)], "comparing replicas")()[0])
        twins = [i for i in range(group.size) if split.dim is None or split.ranges[i] == split.ranges[mine]]
        assert len(set(sums[twins])) == 1, f"the replicas of {name} have drifted"
