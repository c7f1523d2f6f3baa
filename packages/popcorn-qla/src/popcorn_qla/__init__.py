"""The `qla` backend: FlashQLA's gated delta rule."""

from popcorn.plugin import Backend, hookimpl
from popcorn_qla import _delta_rule  # noqa: F401
from popcorn_qla._backend import QLA


@hookimpl
def popcorn_backends() -> list[Backend]:
    return [QLA]
