"""A CUDA driver whose kernels are Python functions on host memory. It reads a launch as cuda.h lays one out."""

import ctypes
import struct
import threading
from ctypes import POINTER, c_int, c_uint, c_void_p
from types import SimpleNamespace

import torch

from popcorn import _compat
from popcorn._runtime import driver

CPU = -1  # as a tensor's get_device() has it


class Attribute(ctypes.Structure):
    _fields_ = [("id", c_int), ("pad", c_int), ("value", c_uint * 16)]


class Config(ctypes.Structure):
    _fields_ = [
        *(("grid", c_uint * 3), ("block", c_uint * 3), ("shared", c_uint)),
        *(("stream", c_void_p), ("attributes", POINTER(Attribute)), ("count", c_uint)),
    ]


def at(address, count, dtype=torch.float32):
    if not address:  # as an empty tensor has
        return torch.empty(0, dtype=dtype)
    return torch.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype=dtype)


class Driver:
    CUfunction_attribute = SimpleNamespace(
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=8, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED=14
    )

    def __init__(self, patch):
        self.kernels, self.launches, self.limits = [None], [], {}
        self.device, self.stream, self.status = CPU, 0, 0
        self._threads = threading.local()
        self.contexts[:] = [self._context_of(CPU)]
        patch.setattr(driver, "bindings", lambda: self)
        patch.setattr(driver, "_launch_kernel", lambda: self.cuLaunchKernelEx)
        patch.setattr(driver, "_primary_context", self._context_of)
        patch.setitem(vars(_compat), "cuda_getDevice", lambda: self.device)
        patch.setitem(vars(_compat), "cuda_getCurrentRawStream", lambda device: self.stream)

    def add(self, body, signature, device=CPU):
        """The handle of a kernel that calls body(blocks, *arguments)."""
        self.kernels.append(SimpleNamespace(body=body, signature=signature, device=device))
        return len(self.kernels) - 1

    def function(self, body, signature, device=CPU):
        return driver.Function(body.__name__, self.add(body, signature, device), device, signature)

    @staticmethod
    def _context_of(device):
        return 100 + device

    @property
    def contexts(self):
        return vars(self._threads).setdefault("stack", [])

    def CUresult(self, status):
        return SimpleNamespace(name=f"CUDA_ERROR_{status}")

    def cuDriverGetVersion(self):
        return 0, 13000

    def cuCtxPushCurrent(self, context):
        return 0, self.contexts.append(context)

    def cuCtxPopCurrent(self):
        return 0, self.contexts.pop()

    def cuCtxSetCurrent(self, context):
        self.contexts[-1:] = [context]
        return (0,)

    def cuCtxGetCurrent(self):
        return 0, self.contexts[-1] if self.contexts else 0

    def cuGetErrorString(self, status):
        return 0, b"it went wrong"

    def cuFuncGetParamCount(self, address):
        return 0, len(self.kernels[address].signature)

    def cuFuncGetParamInfo(self, address, index):
        size = struct.calcsize(self.kernels[address].signature[index:][:1])
        return int(not size), 0, size

    def cuFuncGetAttribute(self, which, address):
        return 0, self.limits.get((address, which), 48 * 1024)

    def cuFuncSetAttribute(self, address, which, value):
        self.limits[address, which] = value
        return (0,)

    def cuLaunchKernelEx(self, config, handle, table, extra):
        kernel, config = self.kernels[handle.value], Config.from_buffer_copy(config._obj)
        if self.contexts[-1:] != [self._context_of(kernel.device)]:
            return 400 if self.contexts else 201
        if self.status:
            return self.status
        slots = zip(kernel.signature, table._obj, strict=False)
        arguments = [struct.unpack_from(code, ctypes.string_at(slot, 8))[0] for code, slot in slots]
        attributes = {one.id: one.value[:3] for one in config.attributes[: config.count]}
        self.launches.append((config.grid[:], config.block[:], config.shared, config.stream or 0, attributes))
        kernel.body(config.grid[0], *arguments)
        return 0
