"""The `quack` backend: QuACK's kernels, which are written in the CuTe DSL and compiled on first use."""

from popcorn.plugin import Backend, hookimpl
from popcorn_quack import _losses, _matmuls, _mlps, _norms, _positions, _rows  # noqa: F401
from popcorn_quack._backend import QUACK


@hookimpl
def popcorn_backends() -> list[Backend]:
    return [QUACK]
