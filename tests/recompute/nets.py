"""Small native models, built the same way on either framework."""

import collections

import numpy as np

import hyper_parallel as hp
from hyper_parallel.platform.common.walk import named_parameters

WIDTH = 6


def on_torch():
    return hp.get_platform().name == "torch"


def framework():
    return __import__(hp.get_platform().name)


def module(forward, **children):
    """A native module whose forward is `forward(self, ...)`."""
    modules = hp.get_platform().modules
    made = type("Block", (modules.base,), {modules.forward_name: forward})()
    for name, child in children.items():
        setattr(made, name, child)
    return made


def module_list(entries):
    return framework().nn.ModuleList(entries) if on_torch() else framework().nn.CellList(entries)


def linear(inputs=WIDTH, outputs=WIDTH):
    return framework().nn.Linear(inputs, outputs)


def tanh(x):
    return x.tanh()


def tensor(seed, shape=(5, WIDTH)):
    return hp.get_platform().memory.from_numpy(np.random.default_rng(seed).normal(size=shape).astype("f"), "cpu")


def parameters(model):
    return dict(named_parameters(hp.get_platform().modules, model))


def seeded(model):
    platform = hp.get_platform()
    for seed, parameter in enumerate(parameters(model).values()):
        if platform.autograd.requires_grad(parameter):
            platform.memory.write(parameter, tensor(100 + seed, tuple(parameter.shape)) * 0.4)
    return model


def block(runs, middle=None):
    def forward(self, x, scale=None):
        runs["block"] += 1
        hidden = tanh(self.up(x * x if scale is None else x * scale))
        return x + self.down(self.middle(hidden) if middle else hidden)

    return module(forward, up=linear(), down=linear(), **({"middle": middle()} if middle else {}))


def stack(depth=3, middle=None, make=block):
    """A model, and a counter of its blocks' runs."""
    runs = collections.Counter()

    def forward(self, x, **kwargs):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x, **kwargs)
        return x

    return seeded(module(forward, first=linear(), layers=module_list([make(runs, middle) for _ in range(depth)]))), runs


def set_training(model, mode=True):
    return model.train(mode) if on_torch() else model.set_train(mode)


def step(model, loss):
    """The loss and every gradient, after which the weights take a step."""
    platform = hp.get_platform()
    trained = {name: p for name, p in parameters(model).items() if platform.autograd.requires_grad(p)}
    value, grads = platform.autograd.value_and_grad(loss, list(trained.values()))
    found = {"loss": platform.memory.to_numpy(value)}
    for (name, parameter), grad in zip(trained.items(), grads):
        if grad is not None:
            found[name] = platform.memory.to_numpy(hp.full_grad(parameter, grad) if is_split(parameter) else grad)
            moved = platform.memory.to_numpy(parameter) - 0.01 * platform.memory.to_numpy(grad)
            platform.memory.write(parameter, platform.memory.from_numpy(moved, "cpu"))
    return found


def is_split(parameter):
    from hyper_parallel.dtensor.layout import layout_of

    return layout_of(parameter) is not None


def train(model, loss=lambda model, x: (model(x) ** 2).mean(), steps=3):
    return [step(model, lambda seed=seed: loss(model, tensor(seed))) for seed in range(steps)]


def assert_same(found, expected, tolerance=1e-5):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.keys() == theirs.keys()
        for name in theirs:
            np.testing.assert_allclose(ours[name], theirs[name], rtol=10 * tolerance, atol=tolerance, err_msg=name)
