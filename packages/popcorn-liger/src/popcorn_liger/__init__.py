"""The `liger` backend."""

from pathlib import Path

from popcorn.plugin import Backend, hookimpl

LIGER = Backend(
    "liger", library="liger-kernel>=0.8.7,<0.9", devices=("cuda",), records=Path(__file__).parent / "records", api=1
)


@hookimpl
def popcorn_backends() -> list[Backend]:
    return [LIGER]
