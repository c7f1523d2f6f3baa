"""The backend that every module of this package adds to."""

from popcorn._compat import DisableAutocast
from popcorn.impls._records import RECORDS
from popcorn.plugin import Backend, Rule

ATEN = Backend(
    "aten", devices=("cpu", "cuda"), limits=[Rule("takes no empty input", lambda empty: not empty)], records=RECORDS
)

# Autocast would change these kernels' dtypes. This guard skips the Python work of `torch.autocast(enabled=False)`.
without_autocast = DisableAutocast
