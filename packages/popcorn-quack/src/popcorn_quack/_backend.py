"""The backend that every module of this package adds to."""

from pathlib import Path

from popcorn.plugin import Backend, Rule

QUACK = Backend(
    "quack",
    library="quack-kernels>=0.6.5,<0.7",
    devices=("cuda",),
    limits=[
        Rule("needs a Hopper or data-centre Blackwell GPU", lambda arch: arch in ("sm_90", "sm_100", "sm_103")),
        Rule("takes no empty input", lambda empty: not empty),
    ],
    records=Path(__file__).parent / "records",
    slow_start=True,
    api=1,
)

HALF = Rule("multiplies matrices in bfloat16 or float16 only", lambda dtype: dtype.itemsize == 2)
COUNTED_ROWS = Rule("needs fewer than 2³¹ rows", lambda rows: rows < 2**31)
COUNTED_TOKENS = Rule("needs fewer than 2³¹ tokens", lambda tokens: tokens < 2**31)


def aligned(*dims: str) -> list[Rule]:
    return [Rule.about(dim, "must be divisible by 8, for 16-byte loads", lambda size: size % 8 == 0) for dim in dims]
