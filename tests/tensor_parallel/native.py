"""Small models made of the running framework's own layers."""

import importlib

import hyper_parallel as hp


def is_torch():
    return hp.get_platform().name == "torch"


def nn():
    return importlib.import_module("torch.nn" if is_torch() else "mindspore.nn")


def linear(inputs, outputs, bias=True):
    return nn().Linear(inputs, outputs, bias) if is_torch() else nn().Dense(inputs, outputs, has_bias=bias)


def layer_norm(size):
    return nn().LayerNorm(size) if is_torch() else nn().LayerNorm((size,))


def dropout(rate):
    return nn().Dropout(p=rate)


def seed(number):
    if is_torch():
        importlib.import_module("torch").manual_seed(number)
    else:
        importlib.import_module("mindspore").set_seed(number)


def module(forward, **members):
    """A native module in training mode with these members, which computes `forward(self, ...)`."""
    modules = hp.get_platform().modules
    result = type("Net", (modules.base,), {modules.forward_name: forward})()
    for name, member in members.items():
        setattr(result, name, member)
    return result.train() if is_torch() else result.set_train()


def placed(model, device):
    return model.to(device) if is_torch() else model
