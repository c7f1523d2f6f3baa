"""The `flex` backend: PyTorch's FlexAttention. It stands apart from `aten` because it compiles on first use."""

from popcorn.impls.flex._attention import FLEX

__all__ = ["FLEX"]
