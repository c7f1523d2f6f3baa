"""Keeps compiled kernels on disk.

There are no locks. Processes that start together each compile, and each puts a whole file in place by renaming it.
A file has a checksum, the kernel's symbol and the cubin, and counts as missing if they disagree.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from popcorn._errors import one_line, warn_once
from popcorn._files import written_whole
from popcorn._runtime import nvrtc
from popcorn._runtime.nvrtc import Binary


def _checksum(path: Path, content: bytes) -> bytes:
    """It covers the file's name too, so that one kernel's file cannot pass for another's."""
    return hashlib.sha256(path.name.encode() + content).hexdigest().encode()


def _read(path: Path) -> Binary | None:
    try:
        checksum, _, content = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    symbol, _, cubin = content.partition(b"\n")
    return Binary(symbol.decode(), cubin) if checksum == _checksum(path, content) else None


def _write(path: Path, binary: Binary) -> None:
    content = b"%s\n%s" % (binary.symbol.encode(), binary.cubin)
    try:
        with written_whole(path) as file:
            file.write(b"%s\n%s" % (_checksum(path, content), content))
    except OSError as error:
        problem = f"cannot save compiled kernels in {path.parent} ({one_line(error)})"
        warn_once(path.parent, f"{problem}, so each process compiles them again; set POPCORN_CACHE_DIR")


def build(cache_dir: Path, sources: Mapping[str, str], kernel: str, arch: str) -> Binary:
    """`nvrtc.compile_kernel`, unless the cache has its result."""
    key = json.dumps([sources, kernel, arch, nvrtc.OPTIONS, nvrtc.version()])
    path = cache_dir / "cuda" / f"{arch}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.kernel"
    binary = _read(path)
    if binary is None:
        binary = nvrtc.compile_kernel(sources, kernel, arch)
        _write(path, binary)
    return binary
