"""Compiles CUDA C++ with the NVRTC library that PyTorch's wheels bring. It takes no toolkit and no GPU."""

import ctypes
import functools
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import torch

# With the second, every function that is not a kernel is device code.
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


def _places(major: str) -> Iterator[Path]:
    """Where wheels put the library, and then its bare name, for the system's loader."""
    name = f"nvrtc64_{major}0_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{major}"
    package = Path(torch.__file__).parent
    roots = [Path(root, "nvidia").absolute() for root in (str(package.parent), *sys.path)]
    folders = [package / "lib", *(root / part / "lib" for root in roots for part in (f"cu{major}", "cuda_nvrtc"))]
    yield from (folder / name for folder in folders if (folder / name).is_file())
    yield Path(name)


@functools.cache
def _library() -> Any:
    """The one of PyTorch's CUDA version, as the driver is then sure to load what it makes."""
    if not torch.version.cuda:
        raise CompileError(f"needs a PyTorch that was built for CUDA, found {torch.__version__}")
    major, problems = torch.version.cuda.partition(".")[0], []
    for path in _places(major):
        try:
            library = ctypes.CDLL(str(path))
            # NVRTC opens this by its bare name, which the loader knows only once it is loaded.
            for builtins in path.parent.glob(f"libnvrtc-builtins.so.{major}.*") if path.is_absolute() else ():
                ctypes.CDLL(str(builtins))
        except OSError as error:
            problems.append(error)
        else:
            library.nvrtcGetErrorString.restype = c_char_p
            return library
    package = "nvidia-cuda-nvrtc-cu12" if major == "12" else f"nvidia-cuda-nvrtc=={major}.*"
    raise CompileError(f'needs NVRTC, which did not load ({problems[0]}); run `pip install "{package}"`')


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), function)(*arguments):
        raise CompileError(f"{function} failed with {_library().nvrtcGetErrorString(status).decode()}")


def _fetch(what: str, program: c_void_p) -> bytes:
    size = c_size_t()
    _call(f"nvrtcGet{what}Size", program, byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{what}", program, buffer)
    return buffer.raw


def _strings(texts: Sequence[str]) -> Any:
    return (c_char_p * len(texts))(*(text.encode() for text in texts))


def version() -> str:
    major, minor = c_int(), c_int()
    _call("nvrtcVersion", byref(major), byref(minor))
    return f"{major.value}.{minor.value}"


def architectures() -> list[str]:
    count = c_int()
    _call("nvrtcGetNumSupportedArchs", byref(count))
    numbers = (c_int * count.value)()
    _call("nvrtcGetSupportedArchs", numbers)
    return [f"sm_{number}" for number in numbers]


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
    program, symbol, options = c_void_p(), c_char_p(), [*OPTIONS, f"--gpu-architecture={arch}"]
    included = len(headers), _strings(texts), _strings(headers)
    _call("nvrtcCreateProgram", byref(program), text.encode(), name.encode(), *included)
    try:
        _call("nvrtcAddNameExpression", program, kernel.encode())
        if _library().nvrtcCompileProgram(program, len(options), _strings(options)):
            log = _fetch("ProgramLog", program).rstrip(b"\0\n").decode(errors="replace")
            raise CompileError(f"NVRTC {version()} cannot compile {kernel} in {name} for {arch}:\n{log}")
        _call("nvrtcGetLoweredName", program, kernel.encode(), byref(symbol))
        return Binary((symbol.value or b"").decode(), _fetch("CUBIN", program))
    finally:
        _call("nvrtcDestroyProgram", byref(program))
