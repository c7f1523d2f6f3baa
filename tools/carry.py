"""Carries the shipped records over an edit that changed their fingerprints and not what runs.

    python tools/carry.py REVISION [OP...] [--store DIR] [--dry-run]

REVISION is a git revision at which the records were current. A record is carried to the working tree

- by its source, if the present way of hashing gives the same fingerprint for the code then and now;
- by its launches, if it is of a first-party kernel, and `tools/launches.py` finds the same PyTorch calls, launches and
  compiled kernels then and now, for its case and that case's hazards.

Nothing but a record's fingerprint and contract is ever changed. No GPU and no backend's library is needed.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import popcorn
from popcorn._dispatch import earlier_code
from popcorn._records import store
from popcorn._records.record import Record, installed_version
from popcorn.impls import FIRST_PARTY
from popcorn.spec._fingerprint import parameter_count

ROOT = Path(__file__).parents[1]
SCHEME = Path("packages/popcorn-core/src/popcorn/spec/_fingerprint")

# It runs in a checkout of any revision. That checkout's packages need not be installed.
HASHES = """
import importlib, json, pathlib, sys, popcorn
from popcorn._registry import reference_of
impls = [reference_of(op._spec) for op in popcorn.KERNELS.values()]
for path in pathlib.Path("packages").glob("*/src/popcorn*"):
    plugin = importlib.import_module("popcorn.impls" if path.name == "popcorn" else path.name)
    impls += [impl for backend in plugin.popcorn_backends() for impl in backend._implementations]
found = {name: {"": op._spec.contract} for name, op in popcorn.KERNELS.items() if name in sys.argv[1:]}
for impl in impls:
    if impl.op in found:
        found[impl.op][impl.name] = impl.fingerprint
print(json.dumps(found))
"""

Hashes = dict[str, dict[str, str]]  # by op and implementation; "" stands for the contract
Subject = tuple[str, str, str]  # an op, an implementation and a case


def run_in(tree: Path, *arguments: str, given: object = None) -> Any:
    path = os.pathsep.join(map(str, tree.glob("packages/*/src")))
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=tree,
        env={**os.environ, "PYTHONPATH": path},
        input=json.dumps(given),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])


def check_out(revision: str, folder: Path) -> None:
    archive = subprocess.run(["git", "archive", revision], cwd=ROOT, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"{revision} is not a revision of this repository; name one at which the records were current")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


def adopt_scheme(tree: Path) -> bool:
    """Gives the checkout the working tree's way of hashing. Returns whether it had another."""
    ours, theirs = ({p.name: p.read_bytes() for p in (root / SCHEME).glob("*.py")} for root in (ROOT, tree))
    shutil.rmtree(tree / SCHEME, ignore_errors=True)
    shutil.copytree(ROOT / SCHEME, tree / SCHEME)  # a package takes precedence over a module of its name
    return ours != theirs


def same_launches(tree: Path, records: Sequence[Record]) -> set[tuple[str, ...]]:
    """The subjects that launch the same kernels then and now. One with its Triton's version had to be compiled."""
    script = "tools/launches.py"
    if not records or not (tree / script).is_file():
        return set()

    def compare(subjects: Sequence[Subject], uncompiled: list[str] | None) -> tuple[set[Subject], set[Subject], Any]:
        given = {"subjects": subjects, "uncompiled": uncompiled}
        then, now = (run_in(root, script, given=given) for root in (tree, ROOT))
        traces = [(s, a, b) for s, a, b in zip(subjects, then["traces"], now["traces"], strict=True) if a and b]
        alike = {subject for subject, a, b in traces if a["calls"] == b["calls"]}
        same = {subject for subject, a, b in traces if a == b}
        return same, alike - same, sorted(set(then["kernels"]) & set(now["kernels"]))

    same, edited, unedited = compare(sorted(set(map(subject_of, records))), None)
    # What another Triton makes of the two sources says nothing about these records.
    triton = installed_version("triton") or ""
    edited &= {subject_of(record) for record in records if record.stack.triton == triton}
    compiled = compare(sorted(edited), unedited)[0] if edited else set()
    return {*same, *((*subject, triton) for subject in compiled)}


def subject_of(record: Record) -> Subject:
    return record.op, record.impl, str(record.case.having())


def renamings(then: Hashes, rehashed: Hashes) -> Hashes:
    """For each op, what the present way of hashing makes of each hash that the revision had."""
    return {op: {old: rehashed[op][name] for name, old in hashes.items()} for op, hashes in then.items()}


def by_source(record: Record, renamed: Mapping[str, str]) -> Record:
    """Under the present way of hashing, and past any optional parameters that its code has gained."""
    code, router = record.code, popcorn.KERNELS[record.op]._router
    contract, fingerprint = (renamed.get(digest, digest) for digest in (code.contract, code.fingerprint))
    code = replace(code, contract=contract, fingerprint=fingerprint)
    if impl := router.implementations().get(record.impl):
        used = earlier_code.options_in(router.spec, record.case) | earlier_code.interchangeable(router.spec)
        code = earlier_code.updated(router.spec, impl, code, used)
    return replace(record, code=code)


def stale_part(record: Record, now: Hashes) -> str | None:
    router, code = popcorn.KERNELS[record.op]._router, record.code
    if impl := router.implementations().get(record.impl):
        code = earlier_code.updated(router.spec, impl, code, earlier_code.options_in(router.spec, record.case))
    if earlier_code.gained_by_op(router.spec, code.contract) is None:
        return "reference"
    return None if code.fingerprint == now[record.op].get(record.impl) else "implementation"


def extend_table(home: Path, renamed: Hashes, records: Iterable[Record]) -> None:
    """For what users have stored. It holds only what the source shows, as their cases were not compared."""
    path = home / earlier_code.CARRIED
    table: Hashes = json.loads(path.read_text()) if path.exists() else {}
    for op, digest in {(r.op, digest) for r in records for digest in (r.code.contract, r.code.fingerprint)}:
        if renamed[op].get(digest, digest) != digest:
            table.setdefault(op, {}).setdefault(digest, digest)
    lines = [
        f' "{op}": {json.dumps({old: renamed.get(op, {}).get(new, new) for old, new in sorted(table[op].items())})}'
        for op in sorted(table)
    ]
    if lines:
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def report(title: str, counts: Counter[tuple[str, str]]) -> None:
    by_impl = defaultdict(list)
    for (impl, op), count in sorted(counts.items()):
        by_impl[impl].append(f"{op} ({count})")
    print(f"{title}: {counts.total()}", *(f"  {impl}: {', '.join(ops)}" for impl, ops in by_impl.items()), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("revision")
    parser.add_argument("ops", nargs="*", metavar="OP", help="all by default")
    parser.add_argument("--store", type=Path, help="carry this folder of records, and not the shipped ones")
    parser.add_argument("--dry-run", action="store_true", help="only print")
    options = parser.parse_args()
    if unknown := set(options.ops) - set(popcorn.KERNELS):
        parser.error(f"{min(unknown)} is not an op; see `popcorn list`")
    if options.store and not store.ops_in(options.store):
        parser.error(f"{options.store} holds no records")
    ops = options.ops or list(popcorn.KERNELS)
    homes = [options.store] if options.store else sorted({*ROOT.glob("packages/*/src/*/records")})
    stored = {(home, op): records for home in homes for op in ops if (records := store.read(home, op))}

    with tempfile.TemporaryDirectory() as folder:
        check_out(options.revision, tree := Path(folder))
        now, then = run_in(ROOT, "-c", HASHES, *ops), run_in(tree, "-c", HASHES, *ops)
        rehashed = run_in(tree, "-c", HASHES, *ops) if adopt_scheme(tree) else then
        renamed = {op: {} for op in ops} | renamings(then, rehashed)
        carried = {key: [by_source(r, renamed[r.op]) for r in records] for key, records in stored.items()}

        def is_comparable(r: Record) -> bool:
            was_current = r.code.fingerprint == rehashed.get(r.op, {}).get(r.impl) and r.impl in now[r.op]
            on_hopper = r.impl.partition(":")[0] in FIRST_PARTY and r.stack.arch == "sm_90"
            return was_current and on_hopper and stale_part(r, now) == "implementation" and not vouches_further(r, now)

        comparable = {r for records in carried.values() for r in records if is_comparable(r)}
        same = same_launches(tree, list(comparable))

    counts: defaultdict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    for (home, op), records in carried.items():
        for index, (old, record) in enumerate(zip(stored[home, op], records, strict=True)):
            if record in comparable and same & {subject_of(record), (*subject_of(record), record.stack.triton)}:
                records[index] = replace(record, code=replace(record.code, fingerprint=now[op][record.impl]))
                counts["launches"][record.impl, op] += 1
            elif part := stale_part(record, now):
                counts[part][record.impl, op] += 1
            elif record != old:
                counts["source"][record.impl, op] += 1
        if records != stored[home, op] and not options.dry_run:
            store.overwrite(home, op, records)
    for home in [] if options.dry_run or options.store else homes:
        extend_table(home, renamed, (r for key, records in stored.items() if key[0] == home for r in records))
    report("carried by their source", counts["source"])
    report("carried by their launches", counts["launches"])
    report("to measure again, as the reference changed", counts["reference"])
    report("to measure again, as the implementation changed", counts["implementation"])


def vouches_further(record: Record, now: Hashes) -> bool:
    """Whether the kernel has gained a parameter whose other values the record would be taken to cover."""
    spec = popcorn.KERNELS[record.op]._spec
    before, after = (parameter_count(digest) or 0 for digest in (record.code.fingerprint, now[record.op][record.impl]))
    return after > before and any(p.name in earlier_code.interchangeable(spec) for p in spec.params[before:])


if __name__ == "__main__":
    main()
