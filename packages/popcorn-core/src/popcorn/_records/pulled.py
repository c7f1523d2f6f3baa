"""Where pulled records are kept: for each source, numbered stores, of which the highest counts.

A store gets its number in one rename, so a reader sees all of a pull or none of it.
"""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from popcorn._files import PARTIAL, draft_in
from popcorn._records.store import is_abandoned, local_store


def stores(cache_dir: Path) -> list[Path]:
    root = _root(cache_dir)
    return [newest for name in _names(root) for newest in _numbered(root / name)[-1:]]


def store_of(cache_dir: Path, source: str) -> Path | None:
    return next(reversed(_numbered(_home(cache_dir, source))), None)


@contextlib.contextmanager
def replacing(cache_dir: Path, source: str) -> Iterator[Path]:
    """An empty store, which becomes the source's if the block ends without an exception."""
    home = _home(cache_dir, source)
    staged = draft_in(home)
    staged.mkdir(parents=True)
    try:
        yield staged
        earlier = _numbered(home)
        staged.rename(home / str(int(earlier[-1].name) + 1 if earlier else 1))
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    # The previous pull is kept, as another process may have just listed its files.
    for folder in (*earlier[:-1], *filter(is_abandoned, home.glob(f".*{PARTIAL}"))):
        shutil.rmtree(folder, ignore_errors=True)


def forget(cache_dir: Path) -> None:
    root = _root(cache_dir)
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(root.rename(draft_in(root.parent)))


def _root(cache_dir: Path) -> Path:
    return local_store(cache_dir).with_name("pulled")


def _home(cache_dir: Path, source: str) -> Path:
    return _root(cache_dir) / hashlib.sha256(os.fsencode(source)).hexdigest()[:16]


def _numbered(home: Path) -> list[Path]:
    return [home / name for name in sorted(filter(str.isdecimal, _names(home)), key=int)]


def _names(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []
