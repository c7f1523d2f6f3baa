"""The backend that every module of this package adds to, and the limits that several of them share."""

from pathlib import Path

from popcorn.plugin import Backend, Rule

FLA = Backend(
    "fla",
    library="fla-core>=0.6.2,<0.7",
    devices=("cuda",),
    limits=[
        Rule("takes no empty input", lambda empty: not empty),
        Rule(
            "needs Ampere or later, as on older GPUs importing FLA sets TRITON_F32_DEFAULT for the whole process",
            lambda arch: not arch.startswith(("sm_5", "sm_6", "sm_7")),
        ),
    ],
    records=Path(__file__).parent / "records",
    api=1,
)

GRID_AXIS = 65535  # the most programs along a CUDA grid's second or third axis
PROGRAM_FOR_EACH_ROW = Rule("needs fewer than 2³¹ rows", lambda rows: rows < 2**31)
ROW_IN_REGISTERS = Rule("needs rows of at most 64 KiB", lambda hidden, dtype: hidden * dtype.itemsize <= 65536)
NO_BACKWARD = Rule("has no backward", lambda grad: not grad)
HALF_PRECISION = Rule("takes 16-bit inputs only, as FLA refuses float32", lambda dtype: dtype.itemsize == 2)
FLOAT16_INSIDE = Rule("rounds operands to float16, so takes 16-bit inputs only", lambda dtype: dtype.itemsize == 2)


def on_grid_axis(*dims: str) -> Rule:
    """The product of these dimensions is a grid's second or third axis."""
    says = f"needs {' × '.join(dims)} of at most {GRID_AXIS}, the length of a grid axis"
    return Rule(says, lambda first, second=1: first * second <= GRID_AXIS, dims)


def at_most(limit: int, *dims: str) -> Rule:
    """One program holds each of these dimensions whole."""
    says = f"needs {' and '.join(dims)} of at most {limit}, to fit one program"
    return Rule(says, lambda *sizes: max(sizes) <= limit, dims)


def matrix_sides(*dims: str) -> Rule:
    """These dimensions are inner sides of matrix products, in tiles that FLA doesn't widen."""
    says = f"needs {' and '.join(dims)} of at least 16, the side of a matrix tile"
    return Rule(says, lambda *sizes: min(sizes) >= 16, dims)


def even(*dims: str) -> Rule:
    return Rule(f"needs even {' and '.join(dims)}", lambda *sizes: not any(size % 2 for size in sizes), dims)


def power_of_two(dim: str) -> Rule:
    return Rule.about(dim, "must be a power of two", lambda size: size.bit_count() == 1)
