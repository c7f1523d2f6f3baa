"""Chooses the records that are fit to share, and sends them."""

import hashlib
import tempfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from popcorn._files import written_whole
from popcorn._hub import client
from popcorn._hub.privacy import Scrubber, public_backends
from popcorn._hub.source import PREFIX, Source
from popcorn._records import store
from popcorn._records.parquet import write_file
from popcorn._records.record import FAILURES, INCONCLUSIVE, PROBED, Record
from popcorn._registry import IMPLEMENTATIONS
from popcorn.bench._stores import is_stale
from popcorn.kernels._op import KERNELS
from popcorn.spec._contract import SPECS


@dataclass(frozen=True)
class Offer:
    records: Sequence[Record]  # exactly as they would be sent
    left_out: Counter[str]  # by reason


def offer(records: Iterable[Record], included: Collection[str], shared: Iterable[Record]) -> Offer:
    """`included` names private ops and backends to send as well, and `shared` is what the target already has."""
    records = store.distinct(records)
    public, scrubber, known = public_backends(), Scrubber(records), set(shared)
    # A failure in a live call is not shared, so a pass of the same case is held back too.
    contradicted = {(r.op, r.impl, r.code, r.stack, r.case.having()) for r in records if _is_unshared_failure(r)}

    def why_left_out(record: Record) -> str | None:
        backend = record.impl.partition(":")[0]
        if record.op not in included and not (record.op in SPECS and KERNELS[record.op]._spec is SPECS[record.op]):
            return f"private op; --include {record.op} sends it"
        if backend not in included and not _is_public(record, public):
            return f"private or uninstalled backend; --include {backend} sends it"
        if record.depth != PROBED:
            return "not fully probed"
        if record.status in INCONCLUSIVE:
            return "inconclusive"
        if is_stale(record):
            return "stale"
        if record.status == "pass" and record.subject in contradicted:
            return "failed in a running job"
        if any(isinstance(value, str) and scrubber.text(value) != value for _, value in record.case.scalars):
            return "an argument holds a name or a path"
        return "already there" if record in known or scrubber.record(record) in known else None

    reasons = [why_left_out(record) for record in records]
    fit = [scrubber.record(record) for record, reason in zip(records, reasons, strict=True) if not reason]
    return Offer(fit, Counter(filter(None, reasons)))


def _is_unshared_failure(record: Record) -> bool:
    return record.status in FAILURES and record.depth != PROBED


def _is_public(record: Record, public: Collection[str]) -> bool:
    """`op.register` may give a user's function the name of a public backend that lacks the op."""
    return record.impl.partition(":")[0] in public and not (
        (impl := IMPLEMENTATIONS[record.op].get(record.impl)) and impl not in impl.backend._implementations
    )


def send(records: Sequence[Record], target: Source) -> str | None:
    """Returns where they went, or None if the dataset has them. Raises OSError."""
    with tempfile.TemporaryDirectory() as scratch:
        files = _files(records, Path(scratch))
        if not target.folder:
            return client.propose(target, files, *_message(records))
        for name, path in files.items():
            # A folder that is a plain store stays one.
            with written_whole(_store_in(target.folder) / name.removeprefix(f"{PREFIX}/")) as file:
                file.write(path.read_bytes())
        return target.name


def _store_in(folder: Path) -> Path:
    return folder if store.ops_in(folder) else folder / PREFIX


def _files(records: Sequence[Record], scratch: Path) -> dict[str, Path]:
    """A new file for each op, named by its content, so that pull requests never conflict."""
    by_op = defaultdict(list)
    for record in records:
        by_op[record.op].append(record)
    files = {}
    for op, rows in by_op.items():
        path = scratch / op / "records.parquet"
        write_file(path, rows)
        files[f"{PREFIX}/{op}/{hashlib.sha256(path.read_bytes()).hexdigest()[:32]}.parquet"] = path
    return files


def _message(records: Sequence[Record]) -> tuple[str, str]:
    devices = ", ".join(sorted({record.stack.device for record in records}))
    counts = Counter((record.op, record.stack.device, record.stack.torch) for record in records)
    lines = [f"- `{op}` on {device}, torch {torch}: {count}" for (op, device, torch), count in sorted(counts.items())]
    review = "Review with `popcorn bench diff <dataset> --revision refs/pr/<number>`."
    return f"Add {len(records)} records from {devices}"[:200], "\n".join([*lines, "", review])
