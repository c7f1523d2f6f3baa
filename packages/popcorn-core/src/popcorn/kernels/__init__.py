"""Every op, by name: `from popcorn.kernels import rms_norm`. The stub beside this file is generated."""

import popcorn._ops as _ops  # noqa: F401  (declares the references)
from popcorn._errors import unknown as _unknown
from popcorn.kernels import _op
from popcorn.spec._contract import SPECS as _SPECS

globals().update({name: _op.add_op(spec) for name, spec in _SPECS.items()})
__all__ = sorted(_SPECS)


def __getattr__(name: str) -> object:
    if name in _op.KERNELS:  # one added by @popcorn.kernel
        return _op.KERNELS[name]
    raise AttributeError(_unknown("op", name, _op.KERNELS))
