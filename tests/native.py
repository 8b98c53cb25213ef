"""What the contract suite needs from the framework itself, so that it can stay free of backend names."""

import importlib
import warnings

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

    def embedding(self, ids, width):
        return self.torch.nn.Embedding(ids, width)

    def seed(self, seed):
        self.torch.manual_seed(seed)

    def generator_state(self):
        return self.torch.get_rng_state().tolist()

    def stored_gradient(self, parameter):
        return parameter.grad

    def in_mixed_precision(self, module, device):
        return self.torch.autocast(device, self.torch.float16)(module.__call__)

    def recompute_from_now_on(self, module):
        checkpoint, forward = importlib.import_module("torch.utils.checkpoint").checkpoint, module.forward
        module.forward = lambda *inputs: checkpoint(forward, *inputs, use_reentrant=False)

    def initialize(self, parameter, values):
        """As an initializer would."""
        with self.torch.no_grad():
            parameter.copy_(values)

    def backward(self, loss_of, parameters):
        """The gradients that a user finds after one more backward."""
        loss_of().backward()
        return [parameter.grad for parameter in parameters]

    def gradient_norm(self, parameters, grads):
        return self.torch.nn.utils.clip_grad_norm_(parameters, 1e9)

    def whole_weight_optimizer(self, parameters):
        return self.torch.optim.Adafactor(parameters)

    def scheduled_optimizers(self):
        """The namespaces of the optimizers that have groups of options, and of their schedulers."""
        return self.torch.optim, self.torch.optim.lr_scheduler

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

    def through_file(self, state, path, model):
        self.torch.save(state, path)
        model.load_state_dict(self.torch.load(path))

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

    def embedding(self, ids, width):
        return self.ms.nn.Embedding(ids, width)

    def seed(self, seed):
        self.ms.set_seed(seed)
        self.ms.manual_seed(seed)

    def generator_state(self):
        return self.ms.get_rng_state().asnumpy().tolist()

    def stored_gradient(self, parameter):
        return getattr(parameter, "grad", None)

    def in_mixed_precision(self, module, device):
        return importlib.import_module("mindspore.amp").auto_mixed_precision(module, "auto", self.ms.float16)

    def recompute_from_now_on(self, module):
        module.recompute()

    def initialize(self, parameter, values):
        parameter.set_data(values)

    def backward(self, loss_of, parameters):
        return list(self.ms.value_and_grad(lambda: loss_of(), None, parameters)()[1])

    def gradient_norm(self, parameters, grads):
        """From the factor by which its clipping scales them."""
        clipped = self.ms.ops.clip_by_global_norm(tuple(grads), 1e-3)
        return (grads[0].abs().sum() / clipped[0].abs().sum() * 1e-3).reshape(())

    def whole_weight_optimizer(self, parameters):
        return self.ms.nn.Lamb(parameters, 0.1)

    def scheduled_optimizers(self):
        optim = importlib.import_module("mindspore.experimental.optim")
        return optim, optim.lr_scheduler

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

    def through_file(self, state, path, model):
        self.ms.save_checkpoint(state, path)
        self.ms.load_param_into_net(model, self.ms.load_checkpoint(path))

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


# Apart from the classes above, because the fast tier leaves out every test that can reach a compiler.
class TorchCompiler:
    takes_sharded_modules = True

    def __init__(self):
        self.torch = importlib.import_module("torch")
        self.is_compiling = self.torch.compiler.is_compiling

    def compiled(self, function):
        self.torch.compiler.reset()
        warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")
        return self.torch.compile(function, backend="eager")

    traced = compiled  # under the compiler that may meet our code

    def compiled_linear(self):
        return self.torch.jit.script(self.torch.nn.Linear(2, 2))

    def ops_seen(self, function, *args):
        """What a dispatch mode sees."""
        seen = []

        class Watching(importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                seen.append(func)
                return func(*args, **kwargs or {})

        with Watching():
            function(*args)
        return seen


class MindSporeCompiler:
    takes_sharded_modules = False

    def __init__(self):
        self.ms = importlib.import_module("mindspore")

    def is_compiling(self):
        return False

    def compiled(self, function):
        @self.ms.jit
        def call(x):
            return function(x)

        return call

    def traced(self, function):
        return function  # no compiler may meet our code

    def compiled_linear(self):
        class Compiled(self.ms.nn.Dense):
            @self.ms.jit
            def construct(self, x):
                return x @ self.weight

        return Compiled(2, 2)

    def ops_seen(self, function, *args):
        return []  # it has no dispatch modes


# Mutants that nothing can tell from the real member on one backend. See tests/contract/mutants.py.
EQUIVALENT_MUTANTS = {
    "torch": {
        "modules.portable_key idle": "the portable keys are its own",
        "modules.saveable idle": "it saves any dict of tensors",
        "device.repeatable_draws idle": "its generator's state covers every random op",
        **dict.fromkeys(("guards.guard_entry idle", "guards.guard_entry wrong"), "its compiler needs no guard"),
        **dict.fromkeys(("guards.refresh idle", "guards.refresh wrong"), "sharding keeps the parameter objects"),
    },
    "mindspore": {
        **dict.fromkeys(("memory.mark_changed idle", "memory.mark_changed wrong"), "its check cannot be told"),
        **dict.fromkeys(
            ("autograd.untraced idle", "autograd.uncompiled idle", "autograd.uncompilable idle"),
            "PyNative mode traces nothing",
        ),
        **dict.fromkeys(("autograd.compiled idle", "autograd.compiled wrong"), "it answers None here"),
        **dict.fromkeys(
            [
                *("modules.grad idle", "modules.set_grad idle", "modules.set_grad wrong"),
            ],
            "it stores no gradients",
        ),
    },
}


def compiler(platform):
    return {"torch": TorchCompiler, "mindspore": MindSporeCompiler}[platform.name]()


def native(platform):
    return {"torch": Torch, "mindspore": MindSpore}[platform.name]()


def other_frameworks(platform):
    return [name for name in NAMES if name != platform.name]
