"""The backend that every module of this package adds to."""

import torch

from popcorn.impls._records import RECORDS
from popcorn.plugin import Backend

CHUNKED = Backend(
    "chunked", dtypes=(torch.bfloat16, torch.float16, torch.float32, torch.float64), records=RECORDS, portable=True
)
