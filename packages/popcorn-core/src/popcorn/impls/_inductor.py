"""The `inductor` backend: `torch.compile` of the reference."""

from popcorn.impls._records import RECORDS
from popcorn.plugin import Backend

INDUCTOR = Backend("inductor", records=RECORDS, slow_start=True)
