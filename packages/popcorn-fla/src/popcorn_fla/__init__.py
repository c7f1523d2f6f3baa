"""The `fla` backend."""

from pathlib import Path

from popcorn.plugin import Backend, hookimpl

FLA = Backend(
    "fla", library="fla-core>=0.6.2,<0.7", devices=("cuda",), records=Path(__file__).parent / "records", api=1
)


@hookimpl
def popcorn_backends() -> list[Backend]:
    return [FLA]
