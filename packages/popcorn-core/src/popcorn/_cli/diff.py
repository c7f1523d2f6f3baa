"""`popcorn bench diff`."""

import argparse
from collections import Counter
from typing import Any

from popcorn._cli.common import UsageError, command, print_json, print_rows
from popcorn._config import current_policy
from popcorn._dispatch.record_cache import shipped_stores
from popcorn._hub.diff import SECTIONS, Row, changes
from popcorn._hub.intake import fetch
from popcorn._hub.source import VARIABLE, Source, configured, only_one, parse
from popcorn._records import pulled, store
from popcorn._text import duration
from popcorn.bench._stores import is_stale

GROUP = "bench"

_MOST_ROWS = 40
_TITLES = ("Changed winners", "Regressions", "New failures", "Implausible times", "Removed failures")


def add_to(commands: Any) -> None:
    parser = command(commands, "diff", diff)
    parser.add_argument("source", nargs="?", metavar="NEW", help="a dataset or a folder; your own records by default")
    parser.add_argument("--revision", metavar="REV", help=f"such as refs/pr/7, of NEW or {VARIABLE}")
    parser.add_argument("--against", metavar="OLD", help="a folder or owner/name[@revision] to compare with")


def diff(options: argparse.Namespace) -> int:
    """Show what new records change: winners, regressions, failures and implausible times.

    They are compared with the shipped records, and with the dataset's main branch if they are a revision of it,
    or else with what was pulled. Exits with 1 if a time is impossible.
    """
    policy = current_policy()
    source, base = _sources(options)
    proposed, earlier = fetch(source), fetch(base) if base else None
    if not proposed.files:
        raise UsageError(f"{source} holds no records; give a store, or a dataset that has some")
    folders = [] if policy.skip_reports else [*shipped_stores(), *([] if base else pulled.stores(policy.cache_dir))]
    is_revision = base is not None and base.name == source.name
    counts = Counter(new=0, stale=0)
    found: dict[str, list[Row]] = {section: [] for section in SECTIONS}
    for op in sorted({*proposed.files, *(earlier.files if earlier and is_revision else ())}):
        theirs, based = proposed.read(op), earlier.read(op) if earlier else []
        old = [*(record for folder in folders for record in store.read(folder, op)), *based]
        known, kept = set(old), set(theirs)
        new = [record for record in theirs if record not in known]
        counts.update(new=len(new), stale=sum(map(is_stale, new)))
        for section, rows in changes(old, new, [r for r in based if is_revision and r not in kept]).items():
            found[section] += rows
    found["implausible"].sort(key=lambda row: row["verdict"] != "impossible")
    print_json({**counts, **found}) if options.json else _print(counts, found)
    return int(any(row["verdict"] == "impossible" for row in found["implausible"]))


def _sources(options: argparse.Namespace) -> tuple[Source, Source | None]:
    try:
        if options.source or options.revision:
            source = only_one(configured(options.source, options.revision))
        elif store.ops_in(own := store.local_store(current_policy().cache_dir)):
            source = Source(str(own))
        else:
            raise UsageError("you have no records of your own; name a dataset or folder, or run `popcorn bench fill`")
        return source, parse(options.against) if options.against else Source(source.name) if source.revision else None
    except ValueError as error:
        raise UsageError(str(error)) from None


def _print(counts: Counter[str], found: dict[str, list[Row]]) -> None:
    print(f"{counts['new']} new records, of which {counts['stale']} are stale for the code installed here.")
    for title, rows in zip(_TITLES, found.values(), strict=True):
        print(f"\n{title}: {len(rows) or 'none'}")
        if rows:
            shown = [{name: value for name, value in row.items() if name != "reproduce"} for row in rows[:_MOST_ROWS]]
            times = dict.fromkeys(("before_ms", "after_ms", "time_ms", "floor_ms"), duration)
            print_rows(shown, **times, now=lambda name: name or "-")
        if len(rows) > _MOST_ROWS:
            print(f"and {len(rows) - _MOST_ROWS} more, which --json shows")
