"""What the CuTe forms need."""

import functools
import importlib.metadata
import sys

from popcorn.plugin import Rule


@functools.cache
def _version(distribution: str) -> tuple[int, ...]:
    """Empty if it isn't installed."""
    from packaging.version import Version

    try:
        return Version(importlib.metadata.version(distribution)).release
    except importlib.metadata.PackageNotFoundError:
        return ()


@functools.cache
def import_dsl() -> None:
    """Call this before importing a CuTe kernel. The DSL would replace the process's hook for uncaught exceptions."""
    hook = sys.excepthook
    try:
        importlib.import_module("cutlass.cute")
    finally:
        sys.excepthook = hook


CUTE = (
    Rule("needs an NVIDIA GPU from Hopper on", lambda arch: arch.startswith("sm_") and int(arch[3:]) >= 90),
    Rule(
        'needs the CuTe DSL; run `pip install "nvidia-cutlass-dsl>=4.6" apache-tvm-ffi`',
        lambda: _version("nvidia-cutlass-dsl") >= (4, 6) and _version("apache-tvm-ffi") >= (0, 1),
    ),
)
ROW_OF_VECTORS = Rule("needs rows of a multiple of 16 bytes", lambda hidden, dtype: hidden * dtype.itemsize % 16 == 0)
LOGITS_OF_VECTORS = Rule("needs rows of a multiple of 16 bytes", lambda vocab, dtype: vocab * dtype.itemsize % 16 == 0)
ROW_IN_SHARED_MEMORY = Rule("needs hidden of at most 32768", lambda hidden: hidden <= 32768)
