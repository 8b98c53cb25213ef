"""Trains a model through `parallelize` beside its whole self, and compares the loss and every gradient."""

import copy

import numpy as np

import hyper_parallel as hp
from hyper_parallel.core.axes import axes_of
from hyper_parallel.core.objects import to_first
from tests.families.tiny import VOCAB_SIZE

ROWS, LENGTH = 3, 13  # for each data-parallel rank. Neither divides among two ranks


def mesh_of(device="cpu", **sizes):
    return hp.init_device_mesh(device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def batch(step, data_rank, kind="padded"):
    """The three kinds of batch that transformers knows: plain, padded (on either side) and packed."""
    import torch

    ids = torch.from_numpy(np.random.default_rng([step, data_rank]).integers(3, VOCAB_SIZE, (ROWS, LENGTH)))
    inputs = {"input_ids": ids, "labels": ids.clone(), "use_cache": False}
    if kind == "padded":
        mask = inputs["attention_mask"] = torch.ones_like(ids)
        mask[1, -4:] = mask[2, :3] = 0
        inputs["labels"][1, -4:] = inputs["labels"][2, :4] = -100
    if kind == "packed":
        rows = ([13], [4, 9], [7, 1, 5])
        inputs["position_ids"] = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows])
    return inputs


def on(device, inputs):
    return {key: value.to(device) if hasattr(value, "to") else value for key, value in inputs.items()}


def assert_trains_alike(whole, mesh, *, kinds=("padded", "plain", "packed"), model=None, tolerance=2e-3, **options):
    """A step for each kind of batch. Returns the parallel model."""
    import torch

    model = hp.parallelize(copy.deepcopy(whole), mesh, **options) if model is None else model
    device = (data := axes_of(model).data).device_type
    optimizers = [torch.optim.SGD([p for p in each.parameters() if p.requires_grad], 0.02) for each in (whole, model)]
    for step, kind in enumerate(kinds):
        expected = [whole(**batch(step, rank, kind)) for rank in range(data.size())]
        (sum(output.loss for output in expected) / len(expected)).backward()
        output = model(**on(device, batch(step, data.get_local_rank(), kind)))
        output.loss.backward()
        wanted = expected[data.get_local_rank()]
        faults = gradient_faults(whole, model, tolerance)
        if not abs(output.loss.item() - wanted.loss.item()) < 1e-4 * max(1, wanted.loss.item()):
            faults.insert(0, f"the loss is {output.loss.item():.5f} for {wanted.loss.item():.5f}")
        if output.logits is not None:
            counted = batch(step, 0, kind).get("attention_mask", torch.ones(ROWS, LENGTH)).bool()
            if not (gap := relative(output.logits.cpu()[counted], wanted.logits[counted])) < tolerance:
                faults.insert(0, f"the logits are off by {gap:.2g}")
        faults = [fault for each in on_all_ranks(faults) for fault in each]
        assert not faults, f"{kind} batch: {'; '.join(faults[:3])}"
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return model


def gradient_faults(whole, model, tolerance=2e-3):
    import torch

    wanted = dict(whole.named_parameters(remove_duplicate=False))
    floor = 1e-4 * max(p.grad.norm() for p in wanted.values() if p.grad is not None)
    gaps = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        found = None if parameter.grad is None else hp.full_grad(parameter).cpu()
        found, right = (torch.zeros(()) if grad is None else grad for grad in (found, wanted[name].grad))
        gaps[name] = relative(found, right, floor)
    absent = wanted.keys() - {name for names in on_all_ranks(list(gaps)) for name in names}
    worst = sorted((name for name in gaps if not gaps[name] < tolerance), key=gaps.get, reverse=True)
    return [*(f"no rank has {name}" for name in absent), *(f"{name} is off by {gaps[name]:.2g}" for name in worst)]


def relative(found, right, floor=1e-12):
    return float((found - right).detach().norm() / (right.detach().norm() + floor))


def on_all_ranks(value):
    from hyper_parallel.core.objects import from_first

    values = to_first(value)
    return from_first(lambda: values)
