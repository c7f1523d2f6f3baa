"""The `popcorn` backend: our own Triton kernels."""

from popcorn.impls._records import RECORDS
from popcorn.plugin import Backend

POPCORN = Backend("popcorn", library="triton>=3.6", devices=("cuda",), records=RECORDS)
