"""The little of the CUDA driver that loading and launching a compiled kernel takes, through ctypes."""

import contextlib
import ctypes
import functools
import struct
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor

# From cuda.h.
_INVALID_VALUE = 1
_MOST_DYNAMIC_SHARED, _LARGE_CLUSTERS = 8, 14  # CUfunction_attribute
_CLUSTER_DIMENSION, _DEPENDENT_LAUNCH = 4, 6  # CUlaunchAttributeID
_CONFIG = "I28sQ16s"  # CUlaunchConfig: the grid's width, the other sizes, the stream, the attributes
_ATTRIBUTE = "i4x3I52x"  # CUlaunchAttribute: an ID, and a union of 64 bytes
_PORTABLE_CLUSTER = 8

_SLOT, _MOST_PARAMETERS = 16, 128


class DriverError(RuntimeError):
    pass


@functools.cache
def library() -> Any:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise DriverError(f"cannot load the CUDA driver ({error}); check that `nvidia-smi` works") from None


def _check(status: int, action: str) -> None:
    if status:
        name, text = c_char_p(b"error %d" % status), c_char_p(b"unknown")
        library().cuGetErrorName(status, byref(name))
        library().cuGetErrorString(status, byref(text))
        raise DriverError(f"{action} failed with {(name.value or b'').decode()}: {(text.value or b'').decode()}")


def call(function: str, *arguments: Any) -> None:
    """A bare integer is passed as a C int, so wrap handles and sizes in their ctypes."""
    _check(getattr(library(), function)(*arguments), function)


@functools.cache
def _primary_context(device: int) -> c_void_p:
    handle, context = c_int(), c_void_p()
    call("cuInit", 0)
    call("cuDeviceGet", byref(handle), device)
    call("cuDevicePrimaryCtxRetain", byref(context), handle)
    return context


def ensure_context(device: int) -> None:
    """A new thread, such as autograd's, has no context until its first call of the CUDA runtime. This does the same."""
    current = c_void_p()
    call("cuCtxGetCurrent", byref(current))
    if not current:
        call("cuCtxSetCurrent", _primary_context(device))


@contextlib.contextmanager
def context(device: int) -> Iterator[None]:
    """Makes current the context that PyTorch uses on this device."""
    call("cuCtxPushCurrent_v2", _primary_context(device))
    try:
        yield
    finally:
        call("cuCtxPopCurrent_v2", byref(c_void_p()))


class _Thread(threading.local):
    """Each thread's room for one launch: its configuration, then a slot for each argument.

    The driver is given a table of the slots' addresses, and lays the arguments out itself.
    """

    def __init__(self) -> None:
        self.recorder: Any = None  # while there is one, it gets the launches and the device gets none
        room = (ctypes.c_uint64 * (8 + _MOST_PARAMETERS * _SLOT // 8))()
        first = ctypes.addressof(room) + 64
        table = (c_void_p * _MOST_PARAMETERS)(*range(first, first + _MOST_PARAMETERS * _SLOT, _SLOT))
        self.room = memoryview(room).cast("B"), byref(room), byref(table)


THREAD = _Thread()


class Function:
    """A kernel that is loaded on one device.

    `signature` has a `struct` code for each parameter: "P" for the pointers, which come first, and then any of "i",
    "I", "q", "Q", "f" and "d".
    """

    def __init__(self, name: str, handle: int, device: int, signature: str) -> None:
        self.name, self.handle, self.device, self.signature = name, c_void_p(handle), device, signature
        self._lock = threading.Lock()
        if len(signature) > _MOST_PARAMETERS:
            raise DriverError(f"{name} has {len(signature)} parameters, and a launch takes {_MOST_PARAMETERS}")
        if (found := self._parameter_sizes()) not in (None, sizes := [*map(struct.calcsize, signature)]):
            raise DriverError(f"{name} takes parameters of {found} bytes, but {signature!r} gives {sizes}")

    def _parameter_sizes(self) -> list[int] | None:
        """Only a recent driver shows parameters beyond the signature's: asking an older one for a parameter that is
        not there is an error to compute-sanitizer."""
        if not hasattr(library(), "cuFuncGetParamInfo"):  # before CUDA 12.4
            return None
        sizes: list[int] = []
        count, offset, size = c_size_t(len(self.signature)), c_size_t(), c_size_t()
        with context(self.device):
            if hasattr(library(), "cuFuncGetParamCount"):
                call("cuFuncGetParamCount", self.handle, byref(count))
            for index in range(count.value):
                status = library().cuFuncGetParamInfo(self.handle, c_size_t(index), byref(offset), byref(size))
                if status == _INVALID_VALUE:  # past the last
                    break
                _check(status, "cuFuncGetParamInfo")
                sizes.append(size.value)
        return sizes

    def attribute(self, which: int) -> int:
        """`which` is a CUfunction_attribute."""
        value = c_int()
        with context(self.device):
            call("cuFuncGetAttribute", byref(value), which, self.handle)
        return value.value

    def allow(self, shared: int, cluster: int) -> None:
        """Raises the limits that such a launch would break, and never lowers one."""
        with self._lock, context(self.device):
            if shared > self.attribute(_MOST_DYNAMIC_SHARED):
                status = library().cuFuncSetAttribute(self.handle, _MOST_DYNAMIC_SHARED, shared)
                _check(status, f"giving {self.name} {shared} bytes of shared memory")
            if cluster > _PORTABLE_CLUSTER:
                call("cuFuncSetAttribute", self.handle, _LARGE_CLUSTERS, 1)


@functools.cache
def _module(image: bytes, device: int) -> c_void_p:
    """Never unloaded, as a CUDA graph may hold its kernels."""
    module = c_void_p()
    call("cuModuleLoadData", byref(module), image)
    return module


def load(image: bytes, name: str, device: int, signature: str) -> Function:
    """A kernel from a cubin or PTX."""
    handle = c_void_p()
    with context(device):
        status = library().cuModuleGetFunction(byref(handle), _module(image, device), name.encode())
    _check(status, f"finding the kernel {name}")
    return Function(name, handle.value or 0, device, signature)


def _slots(signature: str) -> str:
    return "".join(f"{code.replace('P', 'Q')}{_SLOT - struct.calcsize(code)}x" for code in signature)


@functools.cache
def _packer(slots: str) -> Callable[..., None]:
    return struct.Struct(f"{_CONFIG}8x{slots}").pack_into


class Launch:
    """A function with its block size, dynamic shared bytes and blocks for each cluster. Make it once, and keep it.

    An `early` one may start before the kernel ahead of it has ended, and must wait for it with `griddepcontrol.wait`.
    """

    def __init__(
        self, function: Function, threads: int, shared: int = 0, cluster: int = 1, early: bool = False
    ) -> None:
        function.allow(shared, cluster)
        self.function, self.threads, self.shared, self.cluster = function, threads, shared, cluster
        asked = [struct.pack(_ATTRIBUTE, _CLUSTER_DIMENSION, cluster, 1, 1)] * (cluster > 1)
        asked += [struct.pack(_ATTRIBUTE, _DEPENDENT_LAUNCH, 1, 0, 0)] * early
        self._asked = ctypes.create_string_buffer(b"".join(asked), 2 * struct.calcsize(_ATTRIBUTE))
        self._sizes = struct.pack("=6I4x", 1, 1, threads, 1, 1, shared)
        self._attributes = struct.pack("=QI4x", ctypes.addressof(self._asked), len(asked))
        self._pack = _packer(_slots(function.signature))
        self.send = library().cuLaunchKernelEx

    def __call__(self, blocks: int, tensors: Sequence[Tensor | None], scalars: Sequence[float]) -> None:
        """Runs on the device's current stream. The grid has one axis, and None is a null pointer."""
        if not blocks:
            return
        if THREAD.recorder:
            THREAD.recorder.launch(self, blocks, tensors, scalars)
            return
        room, config, table = THREAD.room
        device = self.function.device
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        stream = torch._C._cuda_getCurrentRawStream(device)
        self._pack(room, 0, blocks, self._sizes, stream, self._attributes, *pointers, *scalars)
        if torch._C._cuda_getDevice() != device or self.send(config, self.function.handle, table, None):
            self.send_in_context()

    def prepacked(self, pointers: int, scalars: Sequence[float]) -> tuple[Callable[..., None], bytes, bytes, bytes]:
        """For scalars that stay the same: pack(room, 0, blocks, sizes, stream, attributes, *pointers, tail)."""
        signature = self.function.signature
        tail = struct.pack(_slots(signature[pointers:]), *scalars)
        return _packer(f"{_slots(signature[:pointers])}{len(tail)}s"), self._sizes, self._attributes, tail

    def send_in_context(self) -> None:
        """Launches what this thread has packed, though another device is current or, on a new thread, none is."""
        _, config, table = THREAD.room
        if torch._C._cuda_getDevice() == self.function.device:
            ensure_context(self.function.device)
        with context(self.function.device):
            _check(self.send(config, self.function.handle, table, None), f"launching {self.function.name}")

    def resident(self) -> int:
        """How many blocks the whole device can run at once."""
        count, function = c_int(), self.function
        with context(function.device):
            if self.cluster > 1:
                config = struct.pack(_CONFIG, self.cluster, self._sizes, 0, self._attributes)
                call("cuOccupancyMaxActiveClusters", byref(count), function.handle, config)
                return count.value * self.cluster
            query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
            call(query, byref(count), function.handle, self.threads, c_size_t(self.shared))
        return count.value * torch.cuda.get_device_properties(function.device).multi_processor_count
