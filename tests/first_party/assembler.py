"""Reads a kernel's machine code, and finds in Hopper's a fault of the ptxas that comes with Triton 3.6."""

import re
import subprocess
import tempfile
from pathlib import Path

import pytest

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/ +(.*?) ?;")
# A matrix descriptor's upper half is a constant that names its layout, plus a register that must hold zero.
_UPPER_HALF = re.compile(r"UIADD3\.X UR\d+, (UR\d+), (?:0x4000|-0x[37]fff)\w{4}, URZ")
_WRITE = re.compile(r"(?:@\S+ )?(\S+) (?:P\d, )?UR(\d+)\b")


def disassemble(cubin):
    """All of a cubin's machine code. Triton's own `asm["sass"]` stops after 4,096 instructions."""
    tool = pytest.importorskip("triton").knobs.nvidia.nvdisasm.path
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        return subprocess.check_output([tool, "-c", file.name], text=True)


def spoilt_descriptors(listing):
    """The instructions that build a descriptor from a register which was last given something else."""
    zeros, found = set(), []
    for instruction in _INSTRUCTION.findall(listing):
        if (upper := _UPPER_HALF.match(instruction)) and upper[1] not in zeros:
            found.append(instruction)
        if write := _WRITE.match(instruction):
            count = 2 if ".64" in write[1] or "WIDE" in write[1] else 1
            zeros -= {f"UR{int(write[2]) + i}" for i in range(count)}
            if instruction.startswith(f"UMOV UR{write[2]}, URZ"):
                zeros.add(f"UR{write[2]}")
    return found
