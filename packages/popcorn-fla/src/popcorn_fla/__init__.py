"""The `fla` backend: the Triton kernels of Flash Linear Attention."""

from popcorn.plugin import Backend, hookimpl
from popcorn_fla import _activations, _attention, _delta_rule, _losses, _norms, _positions  # noqa: F401
from popcorn_fla._backend import FLA


@hookimpl
def popcorn_backends() -> list[Backend]:
    return [FLA]
