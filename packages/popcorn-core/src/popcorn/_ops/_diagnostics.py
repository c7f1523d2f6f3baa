"""Results that an op reports beside the one that is trained."""

from torch import Tensor


def without_gradient(value: Tensor, beside: Tensor) -> Tensor:
    """`value`, detached, but requiring a gradient whenever `beside` does. Backward through it gives zeros."""
    return value.detach() + beside[..., :0].sum().to(value.dtype)
