"""The backend that every module of this package adds to."""

import torch

from popcorn.impls._records import RECORDS
from popcorn.plugin import Backend, Rule

STOCK = Backend(
    "stock",
    dtypes=(torch.bfloat16, torch.float16, torch.float32, torch.float64),
    limits=[Rule("takes no empty input", lambda empty: not empty)],
    records=RECORDS,
    stock=True,
)
