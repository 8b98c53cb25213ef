"""What the contract suite needs from the framework itself, so that it can stay free of backend names."""

import importlib

import hyper_parallel as hp
from hyper_parallel.platform import NAMES


class Torch:
    # What its recompute says when the two passes saved different tensors.
    recompute_mismatch = "different number of tensors|different metadata"

    def __init__(self):
        self.torch = importlib.import_module("torch")

    def linear(self, inputs, outputs):
        return self.torch.nn.Linear(inputs, outputs)

    def norm(self, width):
        return self.torch.nn.LayerNorm(width)

    def batch_norm(self, width):
        return self.torch.nn.BatchNorm1d(width)

    def dropout(self, p):
        return self.torch.nn.Dropout(p)

    def parameters(self, module):
        return dict(module.named_parameters())

    def is_leaf_parameter(self, tensor):
        return isinstance(tensor, self.torch.nn.Parameter) and tensor.is_leaf

    def is_plain(self, tensor):
        return type(tensor) is self.torch.Tensor

    def recomputed(self, module):
        checkpoint = importlib.import_module("torch.utils.checkpoint").checkpoint
        return lambda *inputs: checkpoint(module, *inputs, use_reentrant=False)

    def change_in_place(self, tensor):
        with self.torch.no_grad():
            tensor.add_(1)

    def differentiate(self, module, x):
        """The gradients of a module's parameters, with the module itself as the function."""
        return self.torch.autograd.grad(module(x).sum(), list(module.parameters()))

    def build_deferred(self, build):
        with self.torch.device("meta"):
            return build()

    def fill_deferred(self, model, device):
        model.to_empty(device=device)
        for module in model.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()

    def optimizers(self):
        optim = self.torch.optim
        return [lambda p: optim.AdamW(p, lr=0.05), lambda p: optim.SGD(p, lr=0.05, momentum=0.9)]

    def trainer(self, parameters, make_optimizer):
        """A function that takes one step on a loss, and returns the loss and the gradients."""
        optimizer = make_optimizer(parameters)

        def step(loss_of):
            optimizer.zero_grad()
            loss = loss_of()
            loss.backward()
            optimizer.step()
            return loss.item(), [parameter.grad for parameter in parameters]

        return step


class MindSpore:
    recompute_mismatch = "Unpack is being triggered for a tensor, make sure to do this only once"

    def __init__(self):
        self.ms = importlib.import_module("mindspore")

    def linear(self, inputs, outputs):
        return self.ms.nn.Dense(inputs, outputs)

    def norm(self, width):
        return self.ms.nn.LayerNorm((width,))

    def batch_norm(self, width):
        return self.ms.nn.BatchNorm1d(width)

    def dropout(self, p):
        return self.ms.nn.Dropout(p=p).set_train()

    def parameters(self, module):
        return dict(module.parameters_and_names())

    def is_leaf_parameter(self, tensor):
        return isinstance(tensor, self.ms.Parameter)

    def is_plain(self, tensor):
        return type(tensor) is self.ms.Tensor

    def recomputed(self, module):
        return lambda *inputs: self.ms.recompute(module, *inputs, use_reentrant=False)

    def change_in_place(self, tensor):
        with self.ms._no_grad():
            tensor.copy_(tensor + 1)

    def differentiate(self, module, x):
        return self.ms.value_and_grad(module, None, module.trainable_params())(x)[1]

    def build_deferred(self, build):
        with hp.init_empty_weights():
            return build()

    def fill_deferred(self, model, device):
        hp.materialize(model, device=device)

    def optimizers(self):
        nn = self.ms.nn
        return [lambda p: nn.AdamWeightDecay(p, 0.05), lambda p: nn.SGD(p, 0.05, momentum=0.9)]

    def trainer(self, parameters, make_optimizer):
        optimizer = make_optimizer(parameters)

        def step(loss_of):
            loss, grads = self.ms.value_and_grad(lambda: loss_of(), None, parameters)()
            with self.ms._no_grad():
                optimizer(grads)
            return float(loss), list(grads)

        return step


def native(platform):
    return {"torch": Torch, "mindspore": MindSpore}[platform.name]()


def other_frameworks(platform):
    return [name for name in NAMES if name != platform.name]
