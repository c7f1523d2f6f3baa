"""The `popcorn` backend: our own Triton kernels, each imported when it is first a candidate."""

from popcorn.impls._records import RECORDS
from popcorn.plugin import Backend, Rule

POPCORN = Backend("popcorn", library="triton>=3.6", devices=("cuda",), records=RECORDS)

_ONE_BLOCK = Rule("holds a row in one program, so takes widths from 1 to 32768", lambda hidden: 0 < hidden <= 32768)
_LIMITS: dict[str, list[Rule]] = {
    "add_rms_norm": [_ONE_BLOCK],
    "cross_entropy": [],
    "layer_norm": [_ONE_BLOCK],
    "rms_norm": [_ONE_BLOCK],
    "rope": [],
    "softmax": [],
    "swiglu": [],
}

for _op, _limits in _LIMITS.items():
    POPCORN.add(_op, f"popcorn.impls.{_op}_tl:{_op}", *_limits)
