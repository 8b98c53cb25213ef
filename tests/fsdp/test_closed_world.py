"""Walks the framework's public methods, functions and initialisers over a sharded parameter.

Each gives the whole tensor's answer, raises, or is documented as local. An elementwise one must then give this rank's
part of the whole answer.
"""

import inspect
import warnings

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.core.shards.local import Kind, kind_of
from hyper_parallel.dtensor.layout import layout_of
from tests.fsdp.twins import *
from tests.harness import rank as this_rank

SHAPE = (5, 4)
# With arbitrary arguments they end the process, replace the tensor's memory or class, or read unwritten memory.
UNSAFE = """
    resize resize_ resize_as resize_as_ set_ share_memory_ as_subclass module_load backward register_hook rename_
    requires_grad_ detach_ retain_grad new new_empty new_empty_strided as_strided as_strided_ as_strided_scatter
    to_mkldnn delete_ offload set_device_address set_param_info set_dtype set_cast_dtype set_const_arg set_init_flag
    load to_ from_dlpack to_dlpack bernoulli bernoulli_ cauchy log_normal uniform multinomial random_categorical
    add_pipeline_stage assign_value assign_value_cpp
"""
FUNCTIONS = """
    sum mean prod std var max min amax amin argmax argmin norm median cumsum softmax logsumexp sort topk flip roll tril
    transpose permute matmul cat count_nonzero trace diag tile split chunk abs square sqrt add mul maximum clamp
    isfinite zeros_like where tanh
"""


def drawn(seed, shape=SHAPE):
    return np.random.default_rng(seed).uniform(0.1, 0.9, shape).astype(np.float32)


def arguments():
    index = hp.get_platform().memory.from_numpy(np.array([4, 0]), this_rank.DEVICE)
    whole, right = tensor(drawn(1)), tensor(drawn(2, (4, 3)))
    return [(), (0,), (0.5,), (2,), (-1,), (1, 0), (whole,), (right,), (0, index), (0, 3, 2), (0, index, 7.0)]


class Pair:
    """A sharded parameter and its whole, which each call finds as they were at first."""

    def __init__(self, style=None):
        self.module, plain = seeded(linear(*SHAPE[::-1], bias=False)), seeded(linear(*SHAPE[::-1], bias=False))
        mesh = hp.init_device_mesh(this_rank.DEVICE, (hp.get_world_size(),))
        hp.parallelize_module(self.module, mesh, style) if style else hp.fully_shard(self.module, mesh=mesh)
        self.shard, self.whole = self.module.weight, plain.weight

    def outcomes(self, call):
        """What the whole and the shard give, or None if either raises."""
        hp.get_platform().modules.set_data(self.whole, tensor(drawn(0)))
        hp.load_full_state_dict(self.module, {"weight": drawn(0)})
        results = []
        for target in (self.whole, self.shard):
            framework().manual_seed(3) if is_torch() else framework().set_seed(3)
            try:
                with no_grad(), warnings.catch_warnings(action="ignore"):
                    result = call(target)
                    results.append("itself" if result is target else self.plain(result))
            except hp.CommunicationError:
                raise
            except Exception:
                return None
        return results

    def plain(self, result):
        if isinstance(result, (tuple, list)):
            return [self.plain(item) for item in result]
        if hp.get_platform().memory.is_tensor(result):
            whole = np.array(result.tolist() if is_torch() else result)  # a shard gives its whole
            return whole.astype(np.complex128)
        return result

    def fault(self, name, call):
        """None if it keeps the promise, and False if it raises."""
        if (results := self.outcomes(call)) is None:
            return False
        expected, found = results
        if not is_same(values(hp.full_tensor(self.shard)), values(self.whole)):
            return f"{name} leaves other weights"
        kind, layout = kind_of(name), layout_of(self.shard)
        if is_same(found, expected) or kind in (Kind.ABOUT, Kind.SHAPE):
            return None
        is_part = isinstance(found, np.ndarray) and np.shape(expected) == SHAPE and found.ndim == 2
        if kind is not Kind.WHOLE and is_part and is_same(found[: layout.local_shape[0]], expected[layout.box]):
            return None
        return f"{name} gives {found!r:.80}, not {expected!r:.80}"


def is_same(found, expected):
    if isinstance(expected, list):
        return isinstance(found, list) and len(found) == len(expected) and all(map(is_same, found, expected))
    if isinstance(expected, (np.ndarray, float)):
        return np.shape(found) == np.shape(expected) and np.allclose(found, expected, 1e-4, 1e-6, equal_nan=True)
    return type(found) is type(expected) and (not isinstance(expected, (int, str, bytes)) or found == expected)


def walk(pair, calls, seed, most_tries):
    """Each call with a few of the arguments. Returns the names of those that ran."""
    faults, ran, choices = [], set(), arguments()
    for name, call in calls.items():
        order = np.random.default_rng([seed, len(name), *name.encode()]).permutation(len(choices) - 1) + 1
        for args in [choices[index] for index in (0, *order)][:most_tries]:
            fault = pair.fault(name, lambda target, call=call, args=args: call(target, *args))
            ran.update([] if fault is False else [name])
            faults += [f"{fault} for {args!r:.60}"] if fault else []
    assert not faults, "\n".join(faults)
    return ran


def methods(kind):
    names = [name for name in dir(kind) if not name.startswith("_") and name not in UNSAFE.split()]
    names = [
        name
        for name in names
        if callable(member := inspect.getattr_static(kind, name)) and type(member) is not staticmethod
    ]
    return {name: lambda target, *args, name=name: getattr(target, name)(*args) for name in names}


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_every_public_method():
    pair = Pair()
    ran = walk(pair, methods(type(pair.whole)), 0, 11)
    assert len(ran) > (300 if is_torch() else 130) and {"sum", "std", "max", "tolist", "flatten", "abs"} <= ran


def unsafe_calls():
    """Those of UNSAFE that compute or write, with arguments that they can take."""
    whole, small = tensor(drawn(1)), tensor(drawn(2, (2, 3)))
    if not is_torch():
        return {"resize": [(2, 3)], "assign_value": [whole], "set_dtype": [framework().float16], "to_": ["CPU"]}
    return {
        **dict.fromkeys(("resize", "resize_"), ((2, 3),)),
        **dict.fromkeys(("resize_as", "resize_as_"), (small,)),
        **dict.fromkeys(("set_", "module_load", "new"), (whole,)),
        **dict.fromkeys(("as_strided", "as_strided_"), ((2, 3), (9, 2))),
        **dict.fromkeys(("share_memory_", "requires_grad_", "detach_", "bernoulli", "bernoulli_", "to_mkldnn"), ()),
        "as_strided_scatter": (small, (2, 3), (9, 2)),
        "multinomial": (2,),
    }


@pytest.mark.ranks(2)
def test_methods_that_replace_memory_each_on_a_new_shard():
    faults = [
        Pair().fault(name, lambda target, name=name, args=args: getattr(target, name)(*args))
        for name, args in unsafe_calls().items()
    ]
    assert None in faults and not any(faults), faults


@pytest.mark.ranks(1, 3, links=("default", "simulated"))
@pytest.mark.parametrize("style", [None, "ColwiseParallel", "RowwiseParallel"])
def test_functions_and_operators(style):
    space = framework() if is_torch() else framework().ops
    calls = {name: getattr(space, name) for name in FUNCTIONS.split()}
    calls.update(
        cat=lambda p, *args: space.cat([p, p], *args),
        stack=lambda p, *args: space.stack([p, p]),
        __getitem__=lambda p, *args: (p[-1], p[1:4], p[:, 2], p[3, 1], p.T),
        __setitem__=lambda p, *args: p.__setitem__(slice(-2, None), p[:-2].mean(0)),
        __rmatmul__=lambda p, *args: tensor(drawn(4, (2, 5))) @ p,
        __radd__=lambda p, *args: tensor(drawn(5)) + p,
        __iter__=lambda p, *args: list(p),
        __array__=lambda p, *args: np.asarray(p.data.cpu() if is_torch() else p.data),
    )
    ran = walk(Pair(style and getattr(hp, style)()), calls, 1, 2)
    assert {"sum", "max", "std", "cat", "stack", "abs", "__getitem__", "__setitem__", "__iter__", "__radd__"} <= ran


def initialisers():
    if is_torch():
        init = framework().nn.init
        return {name: getattr(init, name) for name in dir(init) if name.endswith("_") and not name.startswith("_")}
    from mindspore.common import initializer as space

    def filling(kind):
        return lambda p, *args: p.set_data(space.initializer(kind(*args), p.shape, p.dtype))

    kinds = {name: getattr(space, name) for name in space.__all__}
    return {name: filling(kind) for name, kind in kinds.items() if isinstance(kind, type)}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("style", [None, "RowwiseParallel"])
def test_every_initialiser(style):
    pair, ran = Pair(style and getattr(hp, style)()), 0
    for name, initialise in initialisers().items():
        for args in [(), (0.5,)]:
            if pair.outcomes(lambda p, initialise=initialise, args=args: initialise(p, *args)):
                close(hp.full_tensor(pair.shard), pair.whole, name)
                ran += 1
    assert ran > 15


def accumulated_in_clones(parameters, grads):
    sums = framework().ParameterTuple(parameters).clone("sum", "zeros")
    for total, grad in zip(sums, grads):
        framework().ops.assign_add(total, grad)
    return sums


def gradient_utilities():
    """Each takes the parameters and their gradients, and returns its answer or the gradients that it has changed."""
    if not is_torch():
        ms = framework()
        scaler = ms.amp.StaticLossScaler(4)
        return [
            lambda ps, gs: ms.ops.clip_by_global_norm(gs, 0.01),
            lambda ps, gs: ms.ops.clip_by_global_norm(scaler.unscale(gs), 0.01),
            lambda ps, gs: ms.ops.clip_by_norm(gs, 0.01),
            lambda ps, gs: ms.ops.clip_by_norm([g * 2 for g in gs], 0.01, float("inf")),
            lambda ps, gs: [ms.ops.clip_by_norm(g, 0.01, 4.0) for g in gs],
            lambda ps, gs: [ms.nn.ClipByNorm()(x=g, clip_norm=tensor([0.01])) for g in gs],
            lambda ps, gs: ms.ops.clip_by_global_norm(accumulated_in_clones(ps, gs), 0.01),
            lambda ps, gs: ms.ops.clip_by_norm(list(accumulated_in_clones(ps, gs)), 0.01),
            lambda ps, gs: ms.ops.clip_by_global_norm([g * 2 for g in gs * 2], 0.01)[: len(gs)],
            lambda ps, gs: ms.ops.clip_by_value(gs, -0.01, 0.01),
        ]
    torch, utils = framework(), framework().nn.utils

    def set_rows(ps, gs):
        for grad in gs:
            grad[-1:] = 0
        return gs

    def put_back(ps, gs):
        for p, grad in zip(ps, gs):
            p.grad = grad.new_zeros(grad.shape).add_(grad)
        return utils.clip_grad_norm_(ps, 0.01)

    return [
        lambda ps, gs: utils.get_total_norm(gs, 3.0),
        lambda ps, gs: utils.get_total_norm(ps),
        lambda ps, gs: (utils.clip_grad_value_(ps, 0.01), gs)[1],
        lambda ps, gs: (utils.clip_grad_norm_(ps, 0.01, foreach=True), gs)[1],
        lambda ps, gs: utils.parameters_to_vector(gs),
        lambda ps, gs: utils.parameters_to_vector(ps),
        lambda ps, gs: torch.cat([g.view(-1) for g in gs]).norm(),
        lambda ps, gs: torch.stack([g.mean() + g.std(unbiased=False) + g.max() for g in gs]),
        set_rows,
        put_back,
    ]


@pytest.mark.ranks(1, 3, links=("default", "simulated"))
def test_gradient_utilities():
    twins = Twins()
    shards, wholes = (list(parameters_of(model).values()) for model in (twins.sharded, twins.plain))
    for number, utility in enumerate(gradient_utilities()):
        expected = utility(wholes, tuple(twins.expected(lambda model, rank: energy(model(batch(rank)))).values()))
        found = utility(shards, tuple(gradients(twins.sharded, lambda m: energy(m(batch(hp.get_rank()))))[1].values()))
        if isinstance(expected, (tuple, list)):
            for shard, grad, whole in zip(shards, found, expected, strict=True):
                close(hp.full_grad(shard, grad), whole, f"utility {number}")
        else:
            close(found, expected, f"utility {number}")
