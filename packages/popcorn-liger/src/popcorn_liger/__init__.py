"""The `liger` backend. It calls each kernel's own launcher, so Liger's dispatcher never picks between them."""

from popcorn.plugin import Backend, hookimpl
from popcorn_liger import (  # noqa: F401
    _activations,
    _attention,
    _distillation,
    _divergences,
    _experts,
    _linear,
    _losses,
    _norms,
    _policy_losses,
    _positions,
)
from popcorn_liger._backend import LIGER

# isort: split
from popcorn_liger import _cute  # noqa: F401  (last, so that an op lists its Triton form first)


@hookimpl
def popcorn_backends() -> list[Backend]:
    return [LIGER]
