"""The `unsloth` backend: Unsloth's Triton kernels, without importing Unsloth."""

from popcorn.plugin import Backend, hookimpl
from popcorn_unsloth import _activations, _losses, _norms, _positions  # noqa: F401
from popcorn_unsloth._backend import UNSLOTH


@hookimpl
def popcorn_backends() -> list[Backend]:
    return [UNSLOTH]
