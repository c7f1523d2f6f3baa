"""The `aten` backend: PyTorch's own fused kernels."""

from popcorn.impls._records import RECORDS
from popcorn.plugin import Backend

ATEN = Backend("aten", records=RECORDS)
