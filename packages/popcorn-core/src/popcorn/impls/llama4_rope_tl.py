"""`llama4_rope` in Triton."""

from torch import Tensor

from popcorn.impls._rotary_tl import Form, rotate

_FORM = Form(heads_axis=2, interleaved=True, wide_tables=False, promotes=True)


def llama4_rope(q: Tensor, k: Tensor, freqs: Tensor) -> tuple[Tensor, Tensor]:
    return rotate(q, k, freqs, None, _FORM)
