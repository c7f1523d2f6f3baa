"""`rope` in Triton."""

from torch import Tensor

from popcorn.impls._rotary_tl import Form, rotate

_FORM = Form(heads_axis=1, interleaved=False, wide_tables=True, promotes=True)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return rotate(q, k, cos, sin, _FORM)
