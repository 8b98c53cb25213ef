"""Values with arrays and tensors in them, as bytes for another rank: JSON, then the raw elements.

Unlike unpickling, decoding imports nothing and calls nothing that the bytes name. An object can only be of a class
that the receiver expects.
"""

from __future__ import annotations

import enum
import functools
import json
import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from hyper_parallel.platform import autograd, get_platform, memory
from hyper_parallel.transport.arrays import DTYPES, Array

_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_SCALARS = (bool, int, float, str)
_MOST_LEVELS = 64
_HEAP_TYPE = 1 << 9  # the flag of a class that a `class` statement has made


def encode(value: object) -> bytes:
    encoder = _Encoder()
    return b"".join([json.dumps(encoder.node(value)).encode(), b"\n", *encoder.buffers])


def decode(data: bytes, like: Callable[[], object] = tuple) -> Any:
    """`like` gives the classes that may occur, or values with objects of them. It is called only if one does."""
    end = data.index(b"\n")
    return _Decoder(memoryview(data)[end + 1 :], like).value(json.loads(data[:end]))


class _Encoder:
    def __init__(self) -> None:
        self.buffers: list[bytes] = []
        self.names: dict[str, Any] = {}

    def node(self, value: Any, level: int = 0) -> Any:
        if level > _MOST_LEVELS:
            raise TypeError(f"A value for another rank nests over {_MOST_LEVELS} deep, or contains itself. Flatten it.")
        node, kind = functools.partial(self.node, level=level + 1), type(value)
        if value is None or kind in _SCALARS:
            return value
        if kind in _SEQUENCES.values():
            return [kind.__name__, list(map(node, value))]
        if kind is dict:
            return ["dict", [[node(key), node(item)] for key, item in value.items()]]
        if kind is bytes:
            return ["bytes", self._array(np.frombuffer(value, np.uint8))]
        if kind in (slice, range):
            return [kind.__name__, node([value.start, value.stop, value.step])]
        if isinstance(value, np.ndarray | np.generic):
            return ["array" if isinstance(value, np.ndarray) else "number", self._array(np.asarray(value))]
        if get_platform().memory.is_tensor(value):
            return ["tensor", [self._array(memory.to_numpy(value)), autograd.requires_grad(value)]]
        if isinstance(value, enum.Enum):
            return ["member", [self._name(kind), node(value.value)]]
        if callable(value) and hasattr(value, "__qualname__"):
            return ["named", self._name(value)]
        base = next((base for base in (dict, *_SEQUENCES.values(), *_SCALARS) if isinstance(value, base)), None)
        slots = [name for name, slot in _members(kind) if base is None and _is_slot(slot) and hasattr(value, name)]
        if not (base or (kind.__flags__ & _HEAP_TYPE and (slots or hasattr(value, "__dict__")))):
            self.names[repr(value)] = value  # a constant of native code, such as a dtype
            return ["named", repr(value)]
        state = {**getattr(value, "__dict__", {}), **{name: getattr(value, name) for name in slots}}
        return ["object", [self._name(kind), node(base and base(value)), node(state)]]

    def _name(self, thing: Any) -> str:
        self.names[name := f"{thing.__module__}.{thing.__qualname__}"] = thing
        return name

    def _array(self, array: Array) -> Any:
        if array.dtype.kind in "OUS":
            return [array.dtype.kind, array.shape, self.node(array.ravel().tolist())]
        if array.dtype.name not in DTYPES and array.dtype.kind not in "biufcmM":
            raise TypeError(f"An array of {array.dtype} cannot be sent to another rank. Use a dict of plain arrays.")
        self.buffers.append(array.astype(array.dtype.newbyteorder("="), copy=False).tobytes())
        return [array.dtype.name, array.shape, None]


def _members(kind: type) -> list[tuple[str, object]]:
    return [member for each in kind.__mro__ for member in vars(each).items()]


def _is_slot(member: object) -> bool:
    return isinstance(member, types.MemberDescriptorType)


class _Decoder:
    def __init__(self, data: memoryview, like: Callable[[], object]) -> None:
        self._data, self._like = data, like

    @functools.cached_property
    def _expected(self) -> dict[str, Any]:
        encoder = _Encoder()
        encoder.node(self._like())
        return encoder.names

    def value(self, node: Any) -> Any:
        if not isinstance(node, list):
            return node
        kind, content = node
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(self.value, content))
        if kind == "dict":
            return {self.value(key): self.value(item) for key, item in content}
        if kind in ("slice", "range"):
            return (slice if kind == "slice" else range)(*self.value(content))
        if kind in ("array", "number", "bytes"):
            array = self._array(*content)
            return array if kind == "array" else array[()] if kind == "number" else array.tobytes()
        if kind == "tensor":
            tensor = memory.from_numpy(self._array(*content[0]), "cpu")
            return autograd.stand_in(tensor, True) if content[1] else tensor
        if kind == "named":
            return self._named(content)
        if kind == "member":
            return {member.value: member for member in self._named(content[0])}[self.value(content[1])]
        return _filled(self._named(content[0]), self.value(content[1]), self.value(content[2]))

    def _named(self, name: str) -> Any:
        if name not in self._expected:
            raise TypeError(
                f"Another rank has sent {name:.80}, which this one does not expect. Use tensors and plain values."
            )
        return self._expected[name]

    def _array(self, name: str, shape: list[int], items: object) -> Array:
        if name in ("O", "U", "S"):
            listed = np.fromiter(self.value(items), object, math.prod(shape))
            return listed.astype(name).reshape(shape)
        dtype = DTYPES[name] if name in DTYPES else np.dtype(name)
        array = np.frombuffer(self._data, dtype, math.prod(shape))  # it refuses pointers
        self._data = self._data[array.nbytes :]
        return array.reshape(shape).copy()


def _filled(kind: Any, items: Any, state: dict[str, object]) -> Any:
    """An object with these items and attributes. No code of a class that Python defined is run."""
    made = _native(kind, "__new__")(kind, *([items] if isinstance(items, (tuple, frozenset, *_SCALARS)) else []))
    if isinstance(items, dict):
        for key, item in items.items():
            _native(kind, "__setitem__")(made, key, item)
    elif isinstance(items, list | set):
        _native(kind, "__init__")(made, items)
    for name, item in state.items():
        if hasattr(made, "__dict__") and not _is_slot(getattr(kind, name, None)):
            vars(made)[name] = item
        else:
            object.__setattr__(made, name, item)
    return made


def _native(kind: type, method: str) -> Any:
    built_in = types.BuiltinFunctionType, types.WrapperDescriptorType
    return next(member for name, member in _members(kind) if name == method and isinstance(member, built_in))
