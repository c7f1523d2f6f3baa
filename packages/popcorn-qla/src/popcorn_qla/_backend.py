"""The backend, and what it needs of the machine."""

import importlib.metadata
import os
import shutil
from pathlib import Path

import torch

from popcorn.plugin import Backend, Rule

_ARCHITECTURES = ("sm_90", "sm_100", "sm_103", "sm_120", "sm_121")


def _has_nvcc() -> bool:
    """In any of the places where TileLang looks."""
    homes = filter(None, [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"])
    if shutil.which("nvcc") or any(Path(home, "bin/nvcc").is_file() for home in homes):
        return True
    return any(importlib.metadata.distributions(name="nvidia-cuda-nvcc"))


def _lacks_a_compiler(device: str) -> str | None:
    if device == "cuda" and not _has_nvcc():
        return "compiles with nvcc, which was not found; set CUDA_HOME, or run `pip install 'tilelang[nvcc]'`"
    return None


QLA = Backend(
    "qla",
    library="flash-qla>=0.1.4,<0.2",
    devices=("cuda",),
    dtypes=(torch.bfloat16, torch.float16),
    limits=[
        Rule("needs a Hopper or Blackwell GPU", lambda arch: arch in _ARCHITECTURES),
        Rule("takes no empty input", lambda empty: not empty),
    ],
    records=Path(__file__).parent / "records",
    slow_start=True,
    unavailable=_lacks_a_compiler,
    api=1,
)
