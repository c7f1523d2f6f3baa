"""The backend that every module of this package adds to."""

from pathlib import Path

from popcorn.plugin import Backend, Rule

CUDNN = Backend(
    "cudnn",
    library="nvidia-cudnn-frontend>=1.35.1,<1.36",
    devices=("cuda",),
    limits=[
        Rule("needs an NVIDIA GPU from Ampere on", lambda arch: arch.startswith("sm_") and int(arch[3:]) >= 80),
        Rule("takes no empty input", lambda empty: not empty),
    ],
    records=Path(__file__).parent / "records",
    slow_start=True,
    api=1,
)

HALF = Rule("takes bfloat16 or float16", lambda dtype: dtype.itemsize == 2)
DATA_CENTRE = Rule("needs a Hopper or data-centre Blackwell GPU", lambda arch: arch in ("sm_90", "sm_100", "sm_103"))
