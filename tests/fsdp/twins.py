"""A sharded model beside the same model in one process, written once for both frameworks."""

import numpy as np

import hyper_parallel as hp
from hyper_parallel.nn import Layer
from hyper_parallel.platform.common.walk import named_parameters
from tests.harness import rank as this_rank

# Shared pages, and gathered copies. gloo takes the same path through the engine as the stand-in.
LINKS, ALL_LINKS = ("default", "stand-in"), ("default", "gloo", "stand-in")


def is_torch():
    return hp.get_platform().name == "torch"


def framework():
    return __import__(hp.get_platform().name)


def tensor(array, dtype="float32"):
    platform = hp.get_platform()
    return platform.ops.cast(platform.memory.from_numpy(np.asarray(array, np.float32), this_rank.DEVICE), dtype)


def values(x):
    return hp.get_platform().memory.to_numpy(x).astype(np.float64)


def random(shape, *seed):
    return tensor(np.random.default_rng(seed).normal(size=shape))


def batch(rank, step=0, rows=3, width=4):
    return random((rows, width), 7, rank, step)


def parameter(*shape):
    return hp.get_platform().modules.new_parameter(tensor(np.ones(shape)))


def linear(inputs=4, outputs=4, bias=True):
    """The framework's own."""
    nn = framework().nn
    return nn.Linear(inputs, outputs, bias=bias) if is_torch() else nn.Dense(inputs, outputs, has_bias=bias)


def squash(x):
    return hp.get_platform().ops.sigmoid(x) * 2 - 1


def energy(x):
    ops = hp.get_platform().ops
    x = ops.cast(x, "float32")
    return ops.mean(x * x)


def net(forward, **members):
    """A native module with these members, whose forward is `forward(self, ...)`."""
    module = type("Net", (Layer,), {"forward": forward})()
    for name, member in members.items():
        setattr(module, name, member)
    return module


def block(hidden=5):
    """Sizes that neither two nor three ranks divide."""
    return net(lambda self, x: x + self.down(squash(self.up(x))), up=linear(4, hidden), down=linear(hidden, 4))


def stack(forward=lambda self, x: self.head(self.b(self.a(x)))):
    return net(forward, a=block(), b=block(7), head=linear(4, 1))


def parameters_of(model):
    return dict(named_parameters(hp.get_platform().modules, model))


def seeded(model, seed=0):
    platform = hp.get_platform()
    for number, (name, p) in enumerate(parameters_of(model).items()):
        if "moving" not in name:
            platform.memory.write(p, random(tuple(p.shape), seed, number) * 0.5)
    if is_torch():
        return model.to(this_rank.DEVICE)
    model.update_parameters_name("net.")
    return model


def freeze(module, is_frozen=True):
    for p in parameters_of(module).values():
        hp.get_platform().modules.set_requires_grad(p, not is_frozen)


def gradients(model, loss_of):
    """The loss and the gradients by name, got as each framework's users get them."""
    trainable = {name: p for name, p in parameters_of(model).items() if p.requires_grad}
    if not is_torch():
        loss, grads = framework().value_and_grad(lambda: loss_of(model), None, list(trainable.values()))()
        return loss, dict(zip(trainable, grads))
    for p in trainable.values():
        p.grad = None
    loss = loss_of(model)
    loss.backward()
    return loss.detach(), {name: p.grad for name, p in trainable.items()}


def accumulated(model, losses, before=lambda number: None):
    """The sum of the gradients of several backward passes, as each framework's users get it."""
    trainable, total = {name: p for name, p in parameters_of(model).items() if p.requires_grad}, None
    for number, loss_of in enumerate(losses):
        before(number)
        if total is None:
            total = gradients(model, loss_of)[1]
        elif is_torch():
            loss_of(model).backward()
        else:
            total = {name: total[name] + grad for name, grad in gradients(model, loss_of)[1].items()}
    return {name: p.grad for name, p in trainable.items()} if is_torch() else total


def no_grad():
    return hp.get_platform().autograd.no_grad()


def sgd_step(model, grads, lr=0.1):
    own = [parameters_of(model)[name] for name in grads]
    if is_torch():
        for p, grad in zip(own, grads.values()):
            p.grad = grad
        framework().optim.SGD(own, lr=lr).step()
    else:
        with no_grad():  # a new optimizer would be compiled, which takes a second
            for p, grad in zip(own, grads.values()):
                framework().ops.assign(p, p - grad * lr)


def close(actual, expected, what="", tolerance=1e-5):
    actual, expected = (x if isinstance(x, np.ndarray) else values(x) for x in (actual, expected))
    assert actual.shape == expected.shape, what
    largest = np.abs(expected).max(initial=1.0)  # an element that sums to little still has the rounding of its terms
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest, equal_nan=False, err_msg=what)


class Twins:
    """`units` names the inner modules to shard, by attribute path; a tuple of paths makes one unit."""

    def __init__(self, build=stack, units=("a", "b"), *, root=True, seed=0, tolerance=1e-5, **options):
        self.plain, self.sharded, self.tolerance = seeded(build()), seeded(build(), seed), tolerance
        options.setdefault("mesh", hp.init_device_mesh(this_rank.DEVICE, (hp.get_world_size(),)))
        for path in units:
            hp.fully_shard(list(map(self.at, path)) if isinstance(path, tuple) else self.at(path), **options)
        if root:
            hp.fully_shard(self.sharded, **options)

    def at(self, path):
        module = self.sharded
        for name in path.split("."):
            module = getattr(module, name)
        return module

    def expected(self, loss_of):
        """The gradients of the mean of all ranks' losses, in one process."""
        ranks = range(hp.get_world_size())
        return gradients(self.plain, lambda model: sum(loss_of(model, rank) for rank in ranks) / len(ranks))[1]

    def check(self, grads, expected):
        shards = parameters_of(self.sharded)
        assert grads.keys() == expected.keys()
        for name, grad in grads.items():
            assert (grad is None) == (expected[name] is None), name
            if grad is not None:
                close(hp.full_grad(shards[name], grad), expected[name], f"gradient of {name}", self.tolerance)

    def check_weights(self):
        for (name, shard), whole in zip(parameters_of(self.sharded).items(), parameters_of(self.plain).values()):
            close(hp.full_tensor(shard), whole, name, self.tolerance)

    def step(self, loss_of):
        """`loss_of(model, rank)`. Compares this rank's loss and every gradient, then steps both models."""
        rank = hp.get_rank()
        loss, grads = gradients(self.sharded, lambda model: loss_of(model, rank))
        close(loss, loss_of(self.plain, rank), "loss", self.tolerance)
        self.update(grads, self.expected(loss_of))

    def update(self, grads, expected):
        self.check(grads, expected)
        sgd_step(self.sharded, grads)
        sgd_step(self.plain, expected)

    def train(self, loss_of=lambda model, x, rank: energy(model(x)), steps=3):
        """`loss_of(model, batch, rank)`."""
        for step in range(steps):
            self.step(lambda model, rank, step=step: loss_of(model, batch(rank, step), rank))
        self.check_weights()
        return self
