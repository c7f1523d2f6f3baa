"""Writing a file so that readers, and other writers, never see part of it."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

PARTIAL = ".partial"


def draft_in(folder: Path) -> Path:
    """A name that no other writer has, and that marks what a killed one left."""
    return folder / f".{uuid.uuid4().hex}{PARTIAL}"


@contextlib.contextmanager
def written_whole(path: Path) -> Iterator[BinaryIO]:
    """What the block writes replaces `path` when it ends, unless it raises."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_in(path.parent)
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
