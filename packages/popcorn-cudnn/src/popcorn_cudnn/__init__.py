"""The `cudnn` backend: the PyTorch operators of NVIDIA's cuDNN frontend."""

from popcorn.plugin import Backend, hookimpl
from popcorn_cudnn import _attention, _convolutions, _delta_rule, _kda, _norms  # noqa: F401
from popcorn_cudnn._backend import CUDNN


@hookimpl
def popcorn_backends() -> list[Backend]:
    return [CUDNN]
