"""Loads a model that TRL is given by name, so that no rank holds the whole of it.

transformers builds it as it would, but its weights stay in the files. One that is used before the model is sharded, as
by DoRA's initializer, is read whole at that moment. Of the others, a rank then reads only its part.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from hyper_parallel.checkpoint.boxes import Box, bands
from hyper_parallel.checkpoint.holdings import BAND_BYTES, fill, holdings, make_writable
from hyper_parallel.fsdp import init_empty_weights
from hyper_parallel.integrations import private
from hyper_parallel.models.huggingface.load import Reader, stored_weights
from hyper_parallel.models.huggingface.private import build, ties_of
from hyper_parallel.models.huggingface.source import Source
from hyper_parallel.platform import modules

# The arguments of `from_pretrained` that leave the files and their meaning as they are, like the keys of a config.
_PLAIN = ("attn_implementation", "dtype", "experts_implementation", "revision", "token", "trust_remote_code")
_READER = "_hyper_parallel_reader"


class _Unread(torch.nn.Parameter):
    """It holds a single NaN, so no use can go unseen."""

    needs_no_values: ClassVar = {
        "__set__",
        "dim",
        "element_size",
        "is_floating_point",
        "numel",
        "requires_grad_",
        "size",
    }

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> object:
        if func.__name__ in (*cls.needs_no_values, "__get__") and func != torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            result = torch.nn.Parameter.__torch_function__(func, (), args, kwargs or {})  # type: ignore[no-untyped-call]
            if not (func.__name__ == "__get__" and isinstance(result, torch.Tensor)):
                return result
        _read_all_in([args, kwargs])
        return func(*args, **kwargs or {})

    def __deepcopy__(self, memo: Any) -> Any:
        _read_all_in(self)
        return copy.deepcopy(self, memo)


@contextlib.contextmanager
def loading_later(trainer: type) -> Iterator[None]:
    """Within it, the trainer's classes load their models so."""
    with contextlib.ExitStack() as stack:
        for module in filter(None, {sys.modules.get(kind.__module__) for kind in trainer.__mro__}):
            if load := vars(module).get(private.LOAD_BY_NAME):
                stack.enter_context(private.replaced(module, {private.LOAD_BY_NAME: functools.partial(_loaded, load)}))
        yield


@contextlib.contextmanager
def read_afterwards(model: Any) -> Iterator[None]:
    """Around the sharding of any model."""
    unread = {name: weight for name, weight in model.named_parameters() if isinstance(weight, _Unread)}
    readers = {name: _taken_reader(weight, "meta") for name, weight in unread.items()}
    yield
    for held in holdings(model) if readers else ():
        if read := next((readers[name] for name in held.names if name in readers), None):
            make_writable(held)
            if held.box:
                fill(held.tensor, held.box, read)


def _loaded(load: Callable[..., Any], name: str, /, *args: Any, **options: Any) -> Any:
    """Whole, unless all its weights lie in safetensors files as transformers would take them."""
    with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]):  # TRL's own call then gives any error
        source = Source(name, options.get("revision"), cached=True)
        keys = {key for key, value in options.items() if value is not None} - {*_PLAIN, *source.config()}
        if not (keys or options.get("quantization_config") or source.config().get("quantization_config")):
            model = load(name, *args, **options | {"device_map": "meta", "use_kernels": False})
            if readers := stored_weights(model, source):
                _leave_unread(model, readers)
                model.set_use_kernels(private.require(private.KERNELS_ENABLED)())  # they are chosen by device
                return model
    return load(name, *args, **options)


def _leave_unread(model: Any, readers: Mapping[str, Reader]) -> None:
    _tie(model, readers)
    with init_empty_weights():
        built = build(type(model), copy.deepcopy(model.config), dtype=model.dtype)
    for name, buffer in model.named_buffers(remove_duplicate=False):
        path, _, key = name.rpartition(".")
        values = _read(readers[name], buffer) if name in readers else built.get_buffer(name).to("cpu", buffer.dtype)
        modules.buffer_table(model.get_submodule(path))[key] = values
    for name, weight in model.named_parameters():
        modules.set_data(weight, torch.tensor(torch.nan).to(weight.dtype).expand(weight.shape))
        vars(weight)[_READER], weight.__class__ = readers[name], _Unread


def _tie(model: Any, readers: Mapping[str, Reader]) -> None:
    """transformers ties two weights that are both stored only if they are equal, which it cannot see on meta."""
    for target, source in ties_of(model).items():
        if (weight := model.get_parameter(source)) is not model.get_parameter(target):
            for band in bands(Box.whole(tuple(weight.shape)), BAND_BYTES // 4):
                values = np.empty((2, *band.shape), np.float32)
                readers[source](band, values[0]), readers[target](band, values[1])
                if not np.array_equal(*values):
                    raise ValueError(f"The config ties {target} to {source}, but they differ.")
            path, _, key = target.rpartition(".")
            setattr(model.get_submodule(path), key, weight)


def _read_all_in(value: object) -> None:
    if isinstance(value, _Unread):
        modules.set_data(value, _read(_taken_reader(value, None), value))
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        _read_all_in(item)


def _taken_reader(weight: Any, device: str | None) -> Reader:
    weight.__class__ = torch.nn.Parameter
    read: Reader = vars(weight).pop(_READER)
    if device:
        modules.set_data(weight, torch.empty(weight.shape, dtype=weight.dtype, device=device))
    return read


def _read(read: Reader, like: Any) -> Any:
    values = torch.empty(like.shape, dtype=like.dtype, device="cpu")
    if values.numel():
        fill(values, Box.whole(tuple(like.shape)), read)
    return values
