"""What dispatch asks of the harness."""

from dataclasses import dataclass

from popcorn._records.record import Record
from popcorn.plugin import Implementation


@dataclass(frozen=True)
class Request:
    """To grade one implementation at the size of a call."""

    impl: Implementation
    hazards: bool  # try those too
    first_run: bool  # it has never passed on such a device, so it runs in another process first
    timed: bool
    failure: Record | None = None  # an earlier one, whose case is tried again
