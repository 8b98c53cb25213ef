"""Makes an op one kernel of the device. An op that is one kernel on hardware must be one here, or the counts swell.

An op with a CPU kernel needs nothing: the device falls back to it.
"""

import functools

import torch
from torch.utils import _pytree as pytree

from tests.simulator import journal
from tests.simulator.session import settings


def dispatch_key():
    return "CUDA" if settings.flavour == "cuda" else "PrivateUse1"


def kernel(op, flops=None):
    """Register a function as ONE kernel. Use it inside a `register` hook.

    The function gets the op's arguments, less trailing defaults, with each device tensor as a CPU tensor on the same
    memory (a meta tensor when hollow). It runs without autograd, and nothing that it does is counted. The kernel reads
    every tensor argument, and writes those that the schema marks and its results.

    Args:
        op: The name of one that exists, as "aten::_grouped_mm", or a new one's schema, as "npu::f(Tensor x) -> Tensor".
            Give a new op its gradient with `torch.library.register_autograd`.
        flops: Gets the same arguments. They run on tensor cores unless the first float tensor is float32.
    """

    def register(function):
        name = _define(op)
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        schema = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")._schema
        _library(namespace).impl(name, functools.partial(_launch, packet, schema, function, flops), dispatch_key())
        return function

    return register


def composite(op):
    """Register a function that stands for an op on device tensors, above autograd. Each op in it counts."""

    def register(function):
        name = _define(op)
        for key in (dispatch_key(), f"Autograd{dispatch_key()}"):
            _library(name.partition("::")[0]).impl(name, function, key)
        return function

    return register


def use_cpu_kernel(*names):
    """Register aten ops as one kernel each, which is the CPU's. torch then also says that the device has them."""
    for name in names:
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", dispatch_key()):
            journal.native.use_cpu_kernel(name)


def autocast(*names):
    """Have `torch.autocast` run these aten ops in its dtype, and leave all others alone. CUDA has its own list."""
    key = "AutocastPrivateUse1"

    def narrowed(op, *args, **kwargs):
        def narrow(tensor):
            is_cast = tensor.is_floating_point() and tensor.dtype != torch.float64 and not tensor.is_cpu
            return tensor.to(torch.get_autocast_dtype(settings.device_type)) if is_cast else tensor

        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))):
            args, kwargs = pytree.tree_map_only(torch.Tensor, narrow, (args, kwargs))
            return op(*args, **kwargs)

    _library("_").fallback(torch.library.fallthrough_kernel, key)
    for name in names:
        _library("aten").impl(name, functools.partial(narrowed, getattr(torch.ops.aten, name).default), key)


@functools.cache
def _library(namespace):
    return torch.library.Library(namespace, "IMPL" if namespace == "_" else "FRAGMENT")


def _define(op):
    name = op.partition("(")[0]
    if name != op:
        namespace, _, schema = op.partition("::")
        _library(namespace).define(schema)
    return name


def _launch(name, schema, function, flops, *args, **kwargs):
    given = {**dict(zip((argument.name for argument in schema.arguments), args)), **kwargs}
    marked = [argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write]
    reads = [tensor for tensor in _tensors(given) if tensor.ndim or not tensor.is_cpu]
    writes = _tensors([given.get(argument) for argument in marked])
    if len(devices := {tensor.device for tensor in reads}) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {sorted(map(str, devices))}")
    (device,) = devices

    with journal.unseen():
        aliases = {id(tensor): journal.host_alias(tensor) for tensor in _tensors(given)}
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda tensor: aliases[id(tensor)], (args, kwargs))
        written = {id(aliases[id(tensor)]): tensor for tensor in writes}

        def to_device(result):
            return written[id(result)] if id(result) in written else journal.native.device_result(result, device)

        results = pytree.tree_map_only(torch.Tensor, to_device, function(*args, **kwargs))
        count = flops(*args, **kwargs) if flops else 0
    writes += [result for result in _tensors(results) if not any(result is tensor for tensor in writes)]
    itemsize = next((tensor.itemsize for tensor in reads if tensor.is_floating_point()), 0)
    stream = torch.accelerator.current_stream().stream_id
    journal.note(f"kernel {stream} {name} {count} {itemsize}{journal.accesses(reads, writes)}")
    return results


def _tensors(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
