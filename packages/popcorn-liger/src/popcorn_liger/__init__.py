"""The `liger` backend. It calls the launchers in `liger_kernel.ops.*`, which always run the Triton kernels."""

from popcorn.plugin import Backend, hookimpl
from popcorn_liger import _activations, _losses, _norms, _positions  # noqa: F401
from popcorn_liger._backend import LIGER


@hookimpl
def popcorn_backends() -> list[Backend]:
    return [LIGER]
