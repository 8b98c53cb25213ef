"""Makes MindSpore on the CPU act as on Ascend, so that the code for "npu" runs apart from the code for the host.

Only MindSpore is patched. On Ascend an op's result lies on the device, and a tensor made from an array lies on the
host. On the CPU the first comes from MindSpore's memory pool and the second does not, so the pool is our device.
Streams run in the order of the calls, so no race between them shows.
"""

import collections
import functools
import inspect
import math
import traceback
import weakref
from pathlib import Path
from types import SimpleNamespace

import mindspore
import numpy as np
from mindspore import Tensor, mint
from mindspore._c_expression import _unsafe_set_version_counter

import hyper_parallel
from hyper_parallel.platform.mindspore import private
from hyper_parallel.platform.mindspore.memory import NATIVE_DTYPES, MindSporeMemory
from hyper_parallel.runtime.process_group import current_world
from hyper_parallel.transport.arrays import DTYPES, array_at
from tests.harness import stand_in
from tests.harness.stand_in import Refused

DEVICES = 16
_POOL_BYTES = 1 << 30  # the pool's first block
_PACKAGE = str(Path(hyper_parallel.__file__).parent)
_NUMPY_DTYPES = {native: DTYPES[name] for name, native in NATIVE_DTYPES.items()}
_REAL = SimpleNamespace(
    empty=mint.empty,
    data_ptr=Tensor.data_ptr,
    asnumpy=Tensor.asnumpy,
    to=Tensor.to,
    device=Tensor.device.__get__,
)

syncs = []  # "file:line what" for each time that the host has waited for the device. Tests may clear it
kernels = collections.Counter()  # calls of the kernels that only Ascend has
_pool = range(0)
_pinned = weakref.WeakValueDictionary()  # arrays, by their address


def start():
    """Call it before any op, and after setting MindSpore's threads. It holds for the rest of the process."""
    global _pool
    if _pool:
        return
    first = _address(mint.empty((_POOL_BYTES,), dtype=mindspore.uint8))
    _pool = range(first, first + _POOL_BYTES)
    assert _address(mint.empty((1,))) in _pool, "an op has run before the stand-in was started"
    _patch_tensors()
    _patch_runtime()
    stand_in.current = hccl = Hccl(MindSporeMemory())
    for name, method in inspect.getmembers(hccl, inspect.ismethod):
        if name[0] != "_" and hasattr(mint.distributed, name):
            setattr(mint.distributed, name, method)

    from tests.harness import stand_in_kernels

    stand_in_kernels.install()


def host_transport_is_open():
    return current_world()._transport is not None


def on_device(tensor):
    return _address(tensor) in _pool


def raw(tensor):
    """A numpy view of a tensor's memory, wherever it lies. For kernels and tests: it counts no wait."""
    dtype, shape = _NUMPY_DTYPES[tensor.dtype], private.stored_shape(tensor)
    if not math.prod(shape):
        return np.empty(shape, dtype)
    strides = tensor.stride() if shape else ()
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    flat = array_at(_REAL.data_ptr(tensor), span, dtype)
    return np.lib.stride_tricks.as_strided(flat, shape, [stride * dtype.itemsize for stride in strides])


def device_tensor(array, dtype=None):
    tensor = _REAL.empty(np.shape(array), dtype=dtype or NATIVE_DTYPES[array.dtype.name])
    raw(tensor)[...] = array
    return tensor


class Hccl(stand_in.MindSporeStandIn):
    def array(self, tensor):
        if not on_device(tensor):
            raise Refused("HCCL got a host tensor")
        return raw(tensor).reshape(-1)


def _address(tensor):
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # it has no memory yet
        return 0


def _waited(what):
    ours = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_filename.startswith(_PACKAGE)]
    frame = next((frame for frame in ours if "/platform/mindspore/" not in frame.f_code.co_filename), None)
    syncs.append(f"{frame.f_code.co_filename[len(_PACKAGE) + 1 :]}:{frame.f_lineno} {what}" if frame else what)


def _patch_tensors():
    Tensor.device = property(lambda self: "Ascend:0" if on_device(self) else _REAL.device(self))
    Tensor.data_ptr, Tensor.asnumpy, Tensor.to, Tensor.copy_, Tensor.mul_ = _data_ptr, _asnumpy, _to, _copy_, _mul_
    Tensor.add_ = _add_
    Tensor.pin_memory = lambda self: _host_tensor(raw(self).copy(), pin=True)
    Tensor.is_pinned = lambda self: _address(self) in _pinned
    mint.empty = _empty
    for name in ("_item", "tolist"):
        setattr(Tensor, name, _reading(getattr(Tensor, name), name.strip("_")))
    for owner, names in ((Tensor, "reshape view narrow transpose __getitem__"), (mint, "narrow transpose")):
        for name in names.split():
            setattr(owner, name, _moving(getattr(owner, name)))


def _reading(read, what):
    def counted(tensor):
        if on_device(tensor):
            _waited(what)
        return read(tensor)

    return counted


def _moving(view):
    """Ascend moves the input of every op. It matters for a view, which then misses the host's memory."""

    @functools.wraps(view)
    def moved(tensor, *args, **kwargs):
        if _address(tensor) and not on_device(tensor):
            tensor.data = device_tensor(raw(tensor), tensor.dtype)
        return view(tensor, *args, **kwargs)

    return moved


def _host_tensor(array, pin=False):
    tensor = mindspore.from_numpy(array)
    if pin:
        _pinned[_address(tensor)] = array
    return tensor


def _empty(*size, dtype=None, device=None, pin_memory=False):
    if pin_memory and device != "CPU":
        raise Refused("only host memory can be pinned")
    tensor = _REAL.empty(*size, dtype=dtype)
    if tensor.is_meta:
        return tensor
    if device == "CPU":
        tensor = _host_tensor(np.empty_like(raw(tensor)), pin_memory)
    raw(tensor).reshape(-1).view(np.uint8)[:] = 0xFF  # NaN in every float dtype
    return tensor


def _data_ptr(self):
    if on_device(self):
        raise Refused("the host cannot reach the device's memory")
    return _REAL.data_ptr(self)


def _asnumpy(self):
    if not on_device(self):
        return _REAL.asnumpy(self)
    _waited("asnumpy")
    return _REAL.asnumpy(self).copy()


def _to(self, *args, **kwargs):
    device = kwargs.get("device") or next((value for value in args if isinstance(value, str)), None)
    if device is None:
        return _REAL.to(self, *args, **kwargs)
    if len(args) > 1 or set(kwargs) - {"device", "non_blocking"} or (private.is_recording() and self._requires_grad):
        raise NotImplementedError("the stand-in moves a tensor only as it is, and with no gradient")
    if on_device(self) == (device in ("Ascend", "npu")):
        return self
    target = _empty(self.shape, dtype=self.dtype, device="CPU" if on_device(self) else "Ascend")
    return _copy_(target, self.contiguous(), kwargs.get("non_blocking", False))


def _copy_(self, src, non_blocking=False):
    if not (on_device(self) and on_device(src)):
        if (self.shape, self.dtype) != (src.shape, src.dtype) or not (self.is_contiguous() and src.is_contiguous()):
            raise Refused("a copy to or from the host needs contiguous tensors of one shape and dtype")
        if on_device(self) != on_device(src) and not non_blocking:
            _waited("a blocking copy")
    with np.errstate(all="ignore"):
        raw(self)[...] = raw(src)
    return _changed(self)


def _in_place(operation):
    def method(self, other):
        if not on_device(self):
            raise Refused("an in-place op would move this host tensor, and miss its memory")
        with np.errstate(all="ignore"):
            raw(self)[...] = operation(raw(self), raw(other) if isinstance(other, Tensor) else other)
        return _changed(self)

    return method


_mul_, _add_ = _in_place(np.multiply), _in_place(np.add)


def _changed(tensor):
    _unsafe_set_version_counter([tensor], [private.version(tensor) + 1])
    return tensor


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.is_recorded = False

    def record(self, stream=None):
        self.is_recorded = True

    def wait(self, stream=None):
        if not self.is_recorded:
            raise Refused("a wait for an event that was never recorded orders nothing")

    def synchronize(self):
        _waited("an event")

    def query(self):
        return True


class Stream:
    current = None

    def __init__(self, priority=0, **kwargs):
        pass

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        _waited("a stream")

    def query(self):
        return True


class StreamCtx:
    def __init__(self, ctx_stream):
        self._stream = ctx_stream

    def __enter__(self):
        self._before, Stream.current = Stream.current, self._stream or Stream.current

    def __exit__(self, exc_type, exc_val, exc_tb):
        Stream.current = self._before


def _patch_runtime():
    device, synchronize_cpu = SimpleNamespace(device_target="Ascend", device_id=0), private.synchronize

    def set_device(device_target, device_id=None):
        if device_target != "Ascend":
            raise RuntimeError("The 'mindspore.set_device' can not be modified.")
        device.device_id = device_id or 0

    def synchronize():
        _waited("the device")
        synchronize_cpu()

    mindspore.get_current_device, mindspore.set_device = lambda: device, set_device
    mindspore.device_context.ascend.device_count = lambda: DEVICES
    private.device_target, private.synchronize = lambda: "Ascend", synchronize
    runtime, Stream.current = mindspore.runtime, Stream()
    runtime.Event, runtime.Stream, runtime.StreamCtx, runtime.synchronize = Event, Stream, StreamCtx, synchronize
    runtime.current_stream = lambda: Stream.current
