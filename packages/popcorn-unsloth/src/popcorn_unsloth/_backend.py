"""The backend that every module of this package adds to."""

from pathlib import Path

from popcorn.plugin import Backend, Rule

UNSLOTH = Backend(
    "unsloth",
    library="unsloth>=2026.10.9,<2026.11",
    devices=("cuda",),
    limits=[Rule("takes no empty input", lambda empty: not empty)],
    records=Path(__file__).parent / "records",
    api=1,
)
