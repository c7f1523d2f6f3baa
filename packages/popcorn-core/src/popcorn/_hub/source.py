"""Names the places that records are shared through, and says which ones are configured."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from popcorn._records.parquet import SCHEMA_VERSION
from popcorn._registry import BACKENDS

VARIABLE = "POPCORN_REPORTS_REPO"
# A dataset keeps each format in a folder of its own, so that old and new versions of Popcorn can share it.
PREFIX = f"v{SCHEMA_VERSION}"


class SharingError(OSError):
    """Records could not be fetched or sent; the message says what to do."""


@dataclass(frozen=True)
class Source:
    name: str  # a dataset's id, or a folder's absolute path
    revision: str | None = None

    @property
    def folder(self) -> Path | None:
        return Path(self.name) if os.path.isabs(self.name) else None

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name


def parse(text: str) -> Source:
    """A folder that exists or is written like a path, or else "owner/name[@revision]". Raises ValueError."""
    if text.startswith((".", "~")) or os.path.isabs(text) or os.path.isdir(text):
        return Source(os.path.abspath(os.path.expanduser(text)))
    return _dataset(text, "write owner/name for a Hugging Face dataset, or ./name for a folder")


def _dataset(text: str, advice: str) -> Source:
    if not (found := re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?", text, re.ASCII)):
        raise ValueError(f"{text!r} names no dataset; {advice}")
    return Source(found[1], found[2])


def configured(repo: str | None, revision: str | None = None) -> list[Source]:
    """`repo`, or else the environment's, or else those that packages pin. Raises ValueError."""
    if text := repo or os.environ.get(VARIABLE, "").strip():
        sources = [parse(text)]
    else:
        sources = [
            _dataset(str(backend.dataset), f'the backend {name} must pin one as "owner/name@revision"')
            for name, backend in BACKENDS.items()
            if backend.dataset
        ]
    if not sources:
        raise ValueError(
            "no dataset is set, so Popcorn uses the records that its packages ship; "
            f"pass --repo or set {VARIABLE} to a Hugging Face dataset (owner/name) or a folder"
        )
    if revision is None:
        return list(dict.fromkeys(sources))
    source = only_one(sources)
    if source.folder:
        raise ValueError(f"{source} is a folder, which has no revisions; leave out --revision")
    return [replace(source, revision=revision)]


def only_one(sources: list[Source]) -> Source:
    if len(names := sorted({source.name for source in sources})) > 1:
        raise ValueError(f"the installed packages pin {' and '.join(names)}; choose one with --repo")
    return sources[0]
