"""Seeded draws of models, wrappings, meshes and call patterns, each compared with one process."""

import contextlib
from random import Random

import pytest

import hyper_parallel as hp
from tests.fsdp.twins import *


def discards(seed):
    """Whether a rank may drop what a module computed. It would then not recompute it, while the others gather."""
    return seed % 2


def draw_module(rng, depth, linears, may_discard):
    if depth == 0 or (depth < 3 and rng.random() < 0.3):
        layer = rng.choice([linear, lambda: linear(bias=False), lambda: block(rng.randint(1, 7))])()
        linears += [layer] if hasattr(layer, "weight") else []
        return layer
    children = {
        f"part{number}": draw_module(rng, depth - 1, linears, may_discard) for number in range(rng.randint(1, 3))
    }
    orders = [rng.choices(list(children), k=rng.randint(1, 3)) for _ in range(3)]
    ignoring_rank = rng.choice([None, 0, 1]) if may_discard and depth < 3 else None

    def forward(self, x, turn, rank):
        for number, name in enumerate(orders[turn % 3]):
            child = getattr(self, name)
            y = child(x, turn, rank) if hasattr(child, "gain") else child(x)
            x = x if number and rank == ignoring_rank else squash(y) + x * 0.5
        return x if rank == ignoring_rank else x * self.gain

    return net(forward, gain=parameter(*rng.choice([(), (1,), (4,), (1, 4)])), **children)


def draw_model(seed):
    rng, linears = Random(seed), []
    model = draw_module(rng, 3, linears, discards(seed))
    if len(linears) > 1 and rng.random() < 0.5:
        first, second = rng.sample(linears, 2)
        second.weight = first.weight
    return model


def inner_paths(module, prefix=""):
    """Inner modules first."""
    for name, child in hp.get_platform().modules.children(module):
        yield from inner_paths(child, f"{prefix}{name}.")
        yield prefix + name


def check_draw(seed):
    rng, world = Random(seed), hp.get_world_size()
    shape = rng.choice([(world,), (world,), (world, 1), *[(2, 2)] * 3 * (world == 4)])
    paths = list(inner_paths(draw_model(seed)))
    units = [path for path in paths if rng.random() < 0.4]
    twins = Twins(lambda: draw_model(seed), units, seed=hp.get_rank(), mesh=hp.init_device_mesh("cpu", shape))
    twins.tolerance, model = 1e-4, twins.sharded
    for path in units:
        twins.at(path).set_reshard_after_forward(rng.random() < 0.7, recurse=False)
    for path in paths:
        if rng.random() < 0.15 and not discards(seed):
            hp.checkpoint_wrapper(twins.at(path))
    for step in range(3):
        frozen = {name for name in parameters_of(model) if rng.random() < 0.2 and "." in name}
        for name, p in (*parameters_of(model).items(), *parameters_of(twins.plain).items()):
            hp.get_platform().modules.set_requires_grad(p, name not in frozen)
        turns = [[rng.randrange(9) for _ in range(rng.randint(1, 2))] for _ in range(rng.randint(1, 3))]
        defers, evaluates, keeps = (rng.random() < 0.4 for _ in range(3))

        def losses(rank, turns=turns, step=step):
            def loss_of(model, own):
                return sum(energy(model(batch(rank, step + turn), turn, rank)) for turn in own)

            return [lambda model, own=own: loss_of(model, own) for own in turns]

        def before(number, turns=turns, defers=defers, evaluates=evaluates, keeps=keeps):
            is_last = number == len(turns) - 1
            model.set_requires_gradient_sync(is_last or not defers)
            model.set_reshard_after_backward(is_last or not keeps)
            if evaluates:
                with no_grad():
                    model(batch(0), number, hp.get_rank())

        with hp.gathered(model) if rng.random() < 0.15 else contextlib.nullcontext():
            grads = accumulated(model, losses(hp.get_rank()), before)
        twins.update(grads, twins.expected(lambda model, rank, losses=losses: sum(f(model) for f in losses(rank))))
    twins.check_weights()


@pytest.mark.ranks(1, 2, 3, 4, links=LINKS)
def test_drawn_models_match_one_process(link):
    first = 100 * hp.get_world_size() + 30 * ALL_LINKS.index(link)
    for seed in range(first, first + (8 if is_torch() else 2)):
        try:
            check_draw(seed)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
