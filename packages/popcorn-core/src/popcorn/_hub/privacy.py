"""Keeps private backends, paths, addresses and the names of users and hosts out of shared records."""

import contextlib
import getpass
import importlib.metadata
import os
import re
import socket
from collections.abc import Iterable
from dataclasses import replace

from popcorn._records.record import REFERENCE, Record
from popcorn._registry import BACKENDS, ENTRY_POINTS
from popcorn._text import printable

_WORD = r"""[^\s'"`()\[\]{}<>,;]"""
_PATH_START = r"(?:~|\.{0,2}/|[A-Za-z]:[\\/]|\\\\)"
_PLACES = [
    (re.compile(rf"""(['"`]){_PATH_START}.*?(?:\1|$)"""), "<path>"),  # quoted, so it may hold spaces
    (re.compile(rf"{_WORD}*(?:://|\w@\w){_WORD}*"), "<address>"),
    (re.compile(rf"{_WORD}*[/\\]{_WORD}+|{_WORD}+[/\\]"), "<path>"),
    (re.compile(r"\b\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?\b"), "<address>"),
    (re.compile(r"(?<![\w:])(?=[\da-f:]*\d)(?:[\da-f]{0,4}:){2,7}[\da-f]{1,4}\b", re.IGNORECASE), "<address>"),
]
_HOME = re.compile(r"[/\\](?:home|users)[/\\]([\w.-]+)", re.IGNORECASE)
# Records may come from other machines, whose names are unknown here. Most look like node17 or a.example.org.
_HOST_LIKE = re.compile(r"(?<![\w.-])[A-Za-z][\w-]*(?:\d|\.[A-Za-z])(?:[\w.-]*\w)?")
_TECHNICAL = re.compile(r"(?:torch|triton|tl)\.[\w.]+|(?:b?float|u?int|fp|bf|sm_?|gfx)\d+\w*|[A-Za-z]\d", re.IGNORECASE)


def public_backends() -> set[str]:
    """Those that come from an installed package with an open licence. `popcorn new backend` declares none."""
    packages = {e.module.partition(".")[0] for e in importlib.metadata.entry_points(group=ENTRY_POINTS) if _is_open(e)}
    return {REFERENCE} | {
        name
        for name, backend in BACKENDS.items()
        if any(_package_of(impl.target) in packages for impl in backend._implementations)
    }


def _is_open(entry: importlib.metadata.EntryPoint) -> bool:
    if entry.dist is None:
        return False
    licences, classifiers = (entry.dist.metadata.get_all(key) or [] for key in ("License-Expression", "Classifier"))
    return bool(licences) and not any(text.startswith(("LicenseRef", "Private ::")) for text in licences + classifiers)


def _package_of(target: object) -> str:
    return re.split("[.:]", target if isinstance(target, str) else getattr(target, "__module__", None) or "")[0]


class Scrubber:
    """Removes paths and addresses, this machine's and user's names, and the users in the records' own paths."""

    def __init__(self, records: Iterable[Record]) -> None:
        hosts = [socket.gethostname(), *(os.environ.get(name, "") for name in ("HOSTNAME", "SLURM_CLUSTER_NAME"))]
        names = {*hosts, *(host.partition(".")[0] for host in hosts), os.path.basename(os.path.expanduser("~"))}
        names.update(user for record in records for user in _HOME.findall(record.detail))
        with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
            names.add(getpass.getuser())
        either = "|".join(map(re.escape, sorted(filter(None, names), key=len, reverse=True)))
        self._names = re.compile(rf"(?<![A-Za-z\d<])(?:{either})(?![A-Za-z\d>])", re.IGNORECASE)

    def text(self, text: str) -> str:
        text = printable(text)
        for pattern, mask in _PLACES:
            text = pattern.sub(mask, text)
        return self._names.sub("<name>", text)

    def record(self, record: Record) -> Record:
        detail = self.text(record.detail)
        if record.status in ("error", "crash"):  # only these details quote a library's message
            detail = _HOST_LIKE.sub(lambda word: word[0] if _TECHNICAL.fullmatch(word[0]) else "<name>", detail)
        return replace(record, detail=detail)
