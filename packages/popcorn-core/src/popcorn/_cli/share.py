"""`popcorn bench pull` and `popcorn bench push`."""

import argparse
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from popcorn._cli.common import UsageError, command, print_json, print_rows
from popcorn._config import current_policy
from popcorn._errors import unknown
from popcorn._hub import pull as pulling
from popcorn._hub import push as pushing
from popcorn._hub.source import VARIABLE, SharingError, Source, configured, only_one
from popcorn._records import pulled, store
from popcorn._records.record import FAILURES, Record
from popcorn._text import table
from popcorn.kernels._op import KERNELS

GROUP = "bench"

_REPO = f"a Hugging Face dataset, as owner/name, or a folder; by default {VARIABLE}, or what packages pin"


def add_to(commands: Any) -> None:
    parser = command(commands, "pull", pull)
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--repo", metavar="ID", help=_REPO)
    either.add_argument("--forget", action="store_true", help="remove everything that was pulled instead")
    parser.add_argument("--revision", metavar="REV", help="a branch, tag, commit or refs/pr/N")

    parser = command(commands, "push", push)
    parser.add_argument("ops", nargs="*", metavar="OP", help="all of them by default")
    parser.add_argument("--repo", metavar="ID", help=_REPO)
    parser.add_argument("--store", type=Path, metavar="DIR", help="send these records instead of the cache's")
    parser.add_argument(
        "--include", action="append", default=[], metavar="NAME", help="a private op or backend to send; may repeat"
    )
    parser.add_argument("--dry-run", action="store_true", help="show what would go, and send nothing")


def pull(options: argparse.Namespace) -> None:
    """Fetch shared records, for dispatch to use beside the shipped and local ones.

    They replace what was pulled from the same place before. If anything fails, nothing changes.
    """
    policy, results = current_policy(), []
    if options.forget:
        pulled.forget(policy.cache_dir)
        message = "Removed all pulled records."
    elif policy.skip_reports:
        message = "Pulled nothing, because POPCORN_SKIP_REPORTS is set."
    else:
        try:
            sources = configured(options.repo, options.revision)
        except ValueError as error:
            raise UsageError(str(error)) from None
        try:
            results = pulling.pull(sources, policy.cache_dir)
        except OSError as error:
            raise SharingError(f"{error}. The records in {policy.cache_dir} are unchanged.") from error
        message = "\n".join(
            f"Pulled {r.records} records of {r.ops} ops from {' at '.join([r.source, *r.commits])}." for r in results
        )
    for op in KERNELS.values():
        op._router.refresh()
    print_json([dataclasses.asdict(result) for result in results]) if options.json else print(message)


def push(options: argparse.Namespace) -> None:
    """Offer your records to a dataset, as a pull request.

    Only current, fully probed records of public ops and backends go, with paths, hosts and user names removed.
    """
    cache_dir = current_policy().cache_dir
    folder = options.store or store.local_store(cache_dir)
    if not (present := store.ops_in(folder)):
        raise UsageError(f"{folder} holds no records; `popcorn bench fill` makes some")
    for name in set(options.ops) - set(present):
        raise UsageError(f"{folder}: {unknown('op with records', name, present)}")
    ops, target = list(dict.fromkeys(options.ops or present)), _target(options)
    copy = pulled.store_of(cache_dir, target.name) if target else None
    shared = [record for op in ops for record in store.read(copy, op)] if copy else []
    offer = pushing.offer((record for op in ops for record in store.read(folder, op)), options.include, shared)
    sent_to = pushing.send(offer.records, target) if target and offer.records and not options.dry_run else None
    rows, texts = _summary(offer.records), sorted({record.detail for record in offer.records} - {""})
    if options.json:
        return print_json({"sent_to": sent_to, "records": rows, "left_out": offer.left_out, "texts": texts})
    if rows:
        print_rows(rows)
    if options.dry_run and texts:
        print(table([("All the free text in them:",), *((f"  {text}",) for text in texts)]))
    if offer.left_out:
        print(table([(f"Left out {count}: {reason}.",) for reason, count in offer.left_out.items()]))
    if options.dry_run:
        return print(f"Would send {len(offer.records)} records{f' to {target.name}' if target else ''}.")
    return print(f"Sent {len(offer.records)} records to {sent_to}" if sent_to else "Nothing new to send.")


def _target(options: argparse.Namespace) -> Source | None:
    """The dataset to push to. None for a dry run that has none to use."""
    try:
        return Source(only_one(configured(options.repo)).name)
    except ValueError as error:
        if options.dry_run and not options.repo:
            return None
        raise UsageError(str(error)) from None


def _summary(records: Sequence[Record]) -> list[dict[str, Any]]:
    counts: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    for record in records:
        counts[record.op, record.stack.device, record.impl]["fail" if record.status in FAILURES else record.status] += 1
    return [
        {"op": op, "device": device, "backend": impl, **{name: c[name] for name in ("pass", "fail", "unsupported")}}
        for (op, device, impl), c in counts.items()
    ]
