"""The backend that every module of this package adds to."""

from pathlib import Path

from popcorn.plugin import Backend, Rule

TE = Backend(
    "transformer_engine",
    library="transformer-engine>=2.11,<2.12",
    devices=("cuda",),
    limits=[Rule("takes no empty input", lambda empty: not empty)],
    records=Path(__file__).parent / "records",
    api=1,
)

HALF = Rule("takes bfloat16 or float16", lambda dtype: dtype.itemsize == 2)
COUNTED = Rule("needs fewer than 2³¹ elements", lambda rows, hidden: rows * hidden < 2**31)
