"""`rotary_embedding` in Triton."""

from torch import Tensor

from popcorn.impls._rotary_tl import Form, rotate

_HALVES = Form(heads_axis=2, interleaved=False, wide_tables=False, promotes=False)
_NEIGHBOURS = _HALVES._replace(interleaved=True)


def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return rotate(x, None, cos, sin, _NEIGHBOURS if interleaved else _HALVES)[0]
