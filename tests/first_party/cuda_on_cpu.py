"""Runs the CUDA kernels on CPU tensors, by compiling them as plain C++ against `cuda_on_cpu.h`."""

import ctypes
import functools
import re
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from popcorn._runtime import tensor_maps
from popcorn._runtime.nvrtc_kernel import Kernel
from popcorn.impls.cuda.common.teams import capacity

STAND_INS = {
    "ptx.cuh": "cuda_on_cpu.h",
    "hopper_ptx.cuh": "hopper_on_cpu.h",
    "warp_ptx.cuh": "warps_on_cpu.h",
    "streaming_ptx.cuh": "streaming_on_cpu.h",
    "fragment_ptx.cuh": "fragments_on_cpu.h",
    "grouped_ptx.cuh": "grouped_on_cpu.h",
}
GPUS = {
    "sm_80": SimpleNamespace(major=8, shared_memory_per_block_optin=163 * 1024),
    "sm_86": SimpleNamespace(major=8, shared_memory_per_block_optin=99 * 1024),
    "sm_90": SimpleNamespace(major=9, shared_memory_per_block_optin=227 * 1024),
    "sm_120": SimpleNamespace(major=12, shared_memory_per_block_optin=99 * 1024),
}
TYPES = {"P": ctypes.c_void_p, "i": ctypes.c_int, "q": ctypes.c_longlong, "f": ctypes.c_float}
# A misaligned access is reported on standard error.
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-fno-gnu-unique", "-fno-strict-aliasing", "-fsanitize=alignment", "-w"]


@functools.cache
def _compiled(kernel, variant, arch):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        stand_ins = {file: Path(__file__).with_name(own).read_text() for file, own in STAND_INS.items()}
        for file, text in {**kernel.sources, **stand_ins}.items():
            (folder / file).write_text(text)
        start = f"static auto ready = cpu::body = [] {{ cpu::call({kernel.spelled(variant)}); }};"
        size = sum(map(struct.calcsize, kernel.signature))
        start += f"static_assert(cpu::parameter_bytes({kernel.spelled(variant)}) == {size});"
        (folder / "main.cpp").write_text(f'#include "{next(iter(kernel.sources))}"\n{start}\n')
        command = ["g++", *FLAGS, f"-D__CUDA_ARCH__={arch[3:]}0", "main.cpp", "-o", "kernel.so"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        launch = ctypes.CDLL(str(folder / "kernel.so")).launch
    launch.restype = ctypes.c_char_p
    return launch


def _parameter(code, value):
    return TYPES[code](value) if code in TYPES else ctypes.create_string_buffer(value, struct.calcsize(code))


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    variant: tuple
    threads: int
    shared: int
    cluster: int
    arch: str
    early: bool = False

    function = SimpleNamespace(device=-1)

    def resident(self):
        return 2 * self.cluster  # so few that a team takes several rows

    def __call__(self, blocks, tensors, scalars):
        assert self.shared <= GPUS[self.arch].shared_memory_per_block_optin
        given = [*(tensor if tensor is None else tensor.data_ptr() for tensor in tensors), *scalars]
        values = [_parameter(code, value) for code, value in zip(self.kernel.signature, given, strict=True)]
        table = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        stores = [tensor.untyped_storage() for tensor in tensors if tensor is not None and tensor.numel()]
        ends = [end for store in stores for end in (store.data_ptr(), store.data_ptr() + store.nbytes())]
        ends = ends or [1, 2**63]  # pointers inside a structure come with no tensors to bound them
        together = blocks if self.early and blocks <= 16 else self.cluster  # attention's blocks wait for each other
        sizes, extents = (blocks, self.threads, self.shared, together), (ctypes.c_void_p * (len(ends) + 2))(*ends)
        fault = _compiled(self.kernel, self.variant, self.arch)(*sizes, table, extents)
        assert not fault, fault


def compiling(arch, folder):
    """A launch that only compiles, and the list to which it adds each kernel's bytes of stack."""
    tool, stacks = pytest.importorskip("triton").knobs.nvidia.cuobjdump.path, []

    class Compiling(Launch):
        def __call__(self, *arguments):
            (path := folder / "kernel.cubin").write_bytes(self.kernel.build(self.variant, arch).cubin)
            usage = subprocess.check_output([tool, "-res-usage", path], text=True)
            stacks.append(int(re.search(r"STACK:(\d+)", usage)[1]))

    return Compiling, stacks


def pretend(monkeypatch, arch, launch=Launch):
    """From now on the CPU is a GPU of this architecture to the CUDA kernels."""

    def prepare(kernel, device, variant, threads, shared=0, cluster=1, early=False):
        return launch(kernel, variant, threads, shared, cluster, arch, early)

    def encode(device, address, sizes, strides, box):
        return struct.pack("10Q48x", address, *sizes, *strides, *box[:2])

    monkeypatch.setattr(Kernel, "__call__", prepare)
    monkeypatch.setattr(tensor_maps, "_encode", encode)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: GPUS[arch])
    capacity.cache_clear()
