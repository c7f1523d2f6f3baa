"""Finds, in a Hopper kernel's machine code, a fault of the ptxas that comes with Triton 3.6."""

import re

# A matrix descriptor's upper half is a constant that names its layout, plus a register that must hold zero.
_UPPER_HALF = re.compile(r"UIADD3\.X UR\d+, (UR\d+), (?:0x4000|-0x[37]fff)\w{4}, URZ")
_WRITE = re.compile(r"(?:@\S+ )?(\S+) (?:P\d, )?UR(\d+)\b")


def spoilt_descriptors(sass):
    """The instructions that build a descriptor from a register which was last given something else."""
    zeros, found = set(), []
    for instruction in (line.rpartition("\t")[2] for line in sass.splitlines()):
        if (upper := _UPPER_HALF.match(instruction)) and upper[1] not in zeros:
            found.append(instruction)
        if write := _WRITE.match(instruction):
            count = 2 if ".64" in write[1] or "WIDE" in write[1] else 1
            zeros -= {f"UR{int(write[2]) + i}" for i in range(count)}
            if instruction.startswith(f"UMOV UR{write[2]}, URZ"):
                zeros.add(f"UR{write[2]}")
    return found
