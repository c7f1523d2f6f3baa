"""Where the core's evidence is shipped: that of its own backends, and the references' timings."""

from pathlib import Path

RECORDS = Path(__file__).parent.parent / "records"
