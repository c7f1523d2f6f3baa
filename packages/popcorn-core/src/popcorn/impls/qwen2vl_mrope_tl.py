"""`qwen2vl_mrope` in Triton."""

from torch import Tensor

from popcorn.impls._rotary_tl import Form, rotate


def qwen2vl_mrope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: list[int]) -> tuple[Tensor, Tensor]:
    time, height, _ = mrope_section
    form = Form(heads_axis=1, interleaved=False, wide_tables=True, promotes=True, bands=(time, time + height))
    return rotate(q, k, cos, sin, form)
