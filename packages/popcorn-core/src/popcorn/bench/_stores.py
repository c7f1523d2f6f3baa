"""Reads records across stores, tells which are stale, and joins stores."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from popcorn._config import current_policy
from popcorn._dispatch import earlier_code
from popcorn._dispatch.record_cache import stores
from popcorn._records import store
from popcorn._records.record import FAILURES, PROBED, REFERENCE, Record
from popcorn._registry import BACKENDS, code_of, library_version, limit_facts, load_failure, unavailable, unsupported
from popcorn.kernels._op import KERNELS
from popcorn.plugin import Implementation
from popcorn.spec._contract import Spec


def known_records(ops: Iterable[str], extra: Sequence[Path] = ()) -> list[Record]:
    folders = dict.fromkeys([*stores(current_policy()), *extra])
    return store.distinct(updated(record) for op in ops for folder in folders for record in store.read(folder, op))


def updated(record: Record) -> Record:
    """The record with today's fingerprints, if the code has only been renumbered or gained options it never used."""
    if record.op not in KERNELS:
        return record
    router = KERNELS[record.op]._router
    spec, impl = router.spec, router.implementations().get(record.impl)
    if impl is None or is_absent(spec, impl) or record.code == code_of(spec, impl):
        return record
    used = earlier_code.options_in(spec, record.case) | earlier_code.interchangeable(spec)
    code = earlier_code.updated(spec, impl, record.code, used)
    return record if code == record.code else replace(record, code=code)


def is_absent(spec: Spec, impl: Implementation) -> bool:
    return bool((unavailable(impl.backend) and not library_version(impl.backend)) or load_failure(spec, impl))


def is_stale(record: Record) -> bool:
    """Whether the op, the implementation or its library has changed since, as far as can be told here."""
    if record.op not in KERNELS:
        return False
    router = KERNELS[record.op]._router
    spec, impl = router.spec, router.implementations().get(record.impl)
    if earlier_code.gained_by_op(spec, record.code.contract) is None:
        return True
    if impl is None:
        return record.impl.partition(":")[0] in BACKENDS
    if is_absent(spec, impl) or record.code == (code := code_of(spec, impl)):
        return False
    return earlier_code.updated(spec, impl, record.code, earlier_code.options_in(spec, record.case)) != code


def merge(sources: Sequence[Path], target: Path) -> int:
    """Add the records of `sources` to `target`. Returns how many were read."""
    count = 0
    for op in sorted({op for source in sources for op in store.ops_in(source)}):
        records = [record for source in sources for record in store.read(source, op)]
        store.append(target, store.distinct(records))
        store.compact(target, op)
        count += len(records)
    return count


def ship(sources: Sequence[Path]) -> int:
    """Put each fully probed record in the package of its backend."""
    homes = {name: Path(backend.records) for name, backend in BACKENDS.items() if backend.records}
    homes[REFERENCE] = Path(__file__).parent.parent / "records"
    count = 0
    for op in KERNELS:
        by_home = defaultdict(list)
        for record in (updated(r) for source in sources for r in store.read(source, op)):
            if (home := homes.get(record.impl.partition(":")[0])) and record.depth == PROBED:
                by_home[home].append(record)
                count += 1
        for home in set(homes.values()):
            shipped = store.read(home, op)
            kept = _worth_shipping(store.distinct([*shipped, *by_home[home]]))
            if set(kept) != set(shipped):
                store.overwrite(home, op, kept)
    return count


def _worth_shipping(records: Sequence[Record]) -> list[Record]:
    """The current records, and the stale ones that still help to rank: those not yet redone on their device."""
    current, stale = [], []
    for record in records:
        if is_stale(record):
            if record.status != "unsupported" and record.impl in KERNELS[record.op]._router.implementations():
                stale.append(record)
        elif not (record.status == "unsupported" and _is_lifted(record)):
            current.append(record)
    redone = {(r.impl, r.stack.device) for r in current if r.timing or (r.status in FAILURES and not r.case.traits)}
    return [*current, *(record for record in stale if (record.impl, record.stack.device) not in redone)]


def _is_lifted(refusal: Record) -> bool:
    """Whether an "unsupported" record no longer holds: its limit changed, or concerned another machine's packages."""
    router = KERNELS[refusal.op]._router
    spec, impl = router.spec, router.implementations().get(refusal.impl)
    if impl is None or load_failure(spec, impl):
        return False
    return not unsupported(spec, impl, limit_facts(spec.facts(refusal.case), refusal.stack))
