"""Results that an op reports beside the one that is trained."""

from torch import Tensor


def without_gradient(value: Tensor, beside: Tensor) -> Tensor:
    """`value`, which backward may start from whenever it may from `beside`, and which contributes zero."""
    return value.detach() + beside[..., :0].sum().to(value.dtype)
