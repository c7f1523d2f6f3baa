"""Compiles CUDA C++ with the NVRTC library that PyTorch's wheels bring. It takes no toolkit and no GPU."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from popcorn._errors import one_line

# The second makes every function that is not a kernel device code, with no `__device__` on each.
OPTIONS = ("--std=c++17", "--device-as-default-execution-space")

_INCLUDE = re.compile(r'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)


class CompileError(RuntimeError):
    pass


class Binary(NamedTuple):
    symbol: str  # the kernel's mangled name
    cubin: bytes


def read_sources(path: Path) -> dict[str, str]:
    """The text of a file and then of the headers that it includes from its folder, by name."""
    sources, waiting = {}, [path.name]
    for name in waiting:
        if name not in sources:
            sources[name] = (path.parent / name).read_text(encoding="utf-8")
            waiting += [header for header in _INCLUDE.findall(sources[name]) if (path.parent / header).is_file()]
    return sources


@functools.cache
def _bindings() -> Any:
    """Their NVRTC must be of PyTorch's major CUDA version, as the driver is then sure to load what it makes."""
    if not torch.version.cuda:
        raise CompileError(f"needs a PyTorch that was built for CUDA, found {torch.__version__}")
    major = torch.version.cuda.partition(".")[0]
    library = "nvidia-cuda-nvrtc-cu12" if major == "12" else f"nvidia-cuda-nvrtc=={major}.*"
    fix = f'run `pip install "{library}" "cuda-bindings=={major}.*"`'
    try:
        from cuda.bindings import nvrtc

        found = nvrtc.nvrtcVersion()[1]
    except (ImportError, RuntimeError) as error:
        raise CompileError(f"needs NVRTC, which did not load ({one_line(error)}); {fix}") from None
    if str(found) != major:
        raise CompileError(f"needs NVRTC {major}, to match PyTorch, and found {found}; {fix}")
    return nvrtc


def _call(function: str, *arguments: Any) -> Any:
    status, *results = getattr(_bindings(), function)(*arguments)
    if status:
        raise CompileError(f"{function} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def _fetch(what: str, program: Any) -> bytes:
    buffer = bytearray(_call(f"nvrtcGet{what}Size", program))
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)


def _encoded(texts: Sequence[str]) -> list[bytes]:
    return [text.encode() for text in texts]


def version() -> str:
    return "{}.{}".format(*_call("nvrtcVersion"))


def architectures() -> list[str]:
    return [f"sm_{number}" for number in _call("nvrtcGetSupportedArchs")]


def unavailable(gpus: Sequence[str]) -> str | None:
    """Why nothing can be compiled for a machine with GPUs of these architectures, with the fix."""
    try:
        known = architectures()
    except CompileError as error:
        return str(error)
    if gpus and not set(gpus) & set(known):
        return f"NVRTC {version()} cannot compile for {gpus[0]}; install a PyTorch whose CUDA version knows this GPU"
    return None


def compile_kernel(sources: Mapping[str, str], kernel: str, arch: str) -> Binary:
    """`sources` come from `read_sources`, and `kernel` is a C++ name, such as "scale<float, 4>"."""
    (name, *headers), (text, *texts) = sources.keys(), sources.values()
    options = _encoded([*OPTIONS, f"--gpu-architecture={arch}"])
    program = _call(
        "nvrtcCreateProgram", text.encode(), name.encode(), len(headers), _encoded(texts), _encoded(headers)
    )
    try:
        _call("nvrtcAddNameExpression", program, kernel.encode())
        if _bindings().nvrtcCompileProgram(program, len(options), options)[0]:
            log = _fetch("ProgramLog", program).rstrip(b"\0\n").decode(errors="replace")
            raise CompileError(f"NVRTC {version()} cannot compile {kernel} in {name} for {arch}:\n{log}")
        return Binary(_call("nvrtcGetLoweredName", program, kernel.encode()).decode(), _fetch("CUBIN", program))
    finally:
        _call("nvrtcDestroyProgram", program)
