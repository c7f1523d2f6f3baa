"""The backend that every module of this package adds to."""

from pathlib import Path

from popcorn.plugin import Backend, Rule

LIGER = Backend(
    "liger",
    library="liger-kernel>=0.8.7,<0.9",
    devices=("cuda",),
    limits=[Rule("takes no empty input", lambda empty: not empty)],
    records=Path(__file__).parent / "records",
    api=1,
)

ROW_IN_ONE_BLOCK = Rule("needs hidden of at most 65536", lambda hidden: hidden <= 65536)
PROGRAM_FOR_EACH_ROW = Rule("needs fewer than 2³¹ rows", lambda rows: rows < 2**31)
PROGRAM_FOR_EACH_TOKEN = Rule("needs fewer than 2³¹ tokens", lambda tokens: tokens < 2**31)
ATOMIC_GRADIENT = Rule(
    "sums a gradient with atomics, so has no deterministic backward",
    lambda grad, deterministic: not (grad and deterministic),
)
HALF = Rule("would multiply float32 as TF32, so takes bfloat16 or float16", lambda dtype: dtype.itemsize == 2)
