"""The `transformer_engine` backend. It calls the functions behind TE's modules, as those own their weights."""

from popcorn.plugin import Backend, hookimpl
from popcorn_te import _activations, _attention, _experts, _losses, _norms, _positions  # noqa: F401
from popcorn_te._backend import TE


@hookimpl
def popcorn_backends() -> list[Backend]:
    return [TE]
