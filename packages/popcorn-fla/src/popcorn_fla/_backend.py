"""The backend that every module of this package adds to."""

from pathlib import Path

from popcorn.plugin import Backend, Rule

FLA = Backend(
    "fla",
    library="fla-core>=0.6.2,<0.7",
    devices=("cuda",),
    limits=[Rule("takes no empty input", lambda empty: not empty)],
    records=Path(__file__).parent / "records",
    api=1,
)

GRID_AXIS = 65535  # the most programs along a CUDA grid's second or third axis
PROGRAM_FOR_EACH_ROW = Rule("needs fewer than 2³¹ rows", lambda rows: rows < 2**31)
