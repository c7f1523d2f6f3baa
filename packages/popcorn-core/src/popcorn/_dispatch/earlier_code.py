"""Recognises the present code under an earlier fingerprint, so that stored records, plans and logs outlive edits.

There are two ways. `tools/carry.py` lists renumbered fingerprints in a package's `records/carried.json`. And code that
has since gained optional parameters is hashed again with those at their defaults.
"""

import functools
import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from popcorn._records.record import Code
from popcorn._registry import BACKENDS
from popcorn.plugin import Implementation
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec
from popcorn.spec._params import REQUIRED, Param, ScalarParam

CARRIED = "carried.json"


@functools.cache
def _table(store: Path) -> dict[str, dict[str, str]]:
    """For each op, earlier fingerprints and contracts with their successors."""
    try:
        return json.loads((store / CARRIED).read_bytes())
    except (OSError, ValueError):
        return {}


def _successor(op: str, digest: str) -> str:
    tables = (_table(Path(backend.records)) for backend in BACKENDS.values() if backend.records)
    return next((table[op][digest] for table in tables if digest in table.get(op, ())), digest)


def _gained(
    op: str, then: str, now: str, params: Sequence[Param], without: Callable[[dict[str, Any]], str]
) -> Sequence[Param] | None:
    """The parameters that the code has gained since it had the hash `then`. None if it has changed otherwise."""
    from popcorn.spec._fingerprint import parameter_count

    if now in (then, then := _successor(op, then)):
        return ()
    before, after = parameter_count(then), parameter_count(now)
    if before is None or after is None or before >= after:
        return None
    gained = params[before - after :]
    # A size with a value is a dimension, which the earlier cases lack.
    if any(p.default is REQUIRED or (getattr(p, "size", None) and p.default is not None) for p in gained):
        return None
    return gained if without({p.name: p.default for p in gained}) == then else None


@functools.lru_cache(maxsize=1024)
def gained_by_op(spec: Spec, contract: str) -> Sequence[Param] | None:
    return _gained(spec.name, contract, spec.contract, spec.params, spec.contract_without)


@functools.lru_cache(maxsize=4096)
def _gained_by_implementation(spec: Spec, impl: Implementation, digest: str) -> Sequence[Param] | None:
    from popcorn.spec._fingerprint import fingerprint

    named = [p for p in spec.params if impl.signature and p.name in impl.signature.parameters]
    return _gained(spec.name, digest, impl.fingerprint, named, lambda left: fingerprint(impl.function, without=left))


def differs(then: str, now: str, shipped: bool) -> bool:
    """For plans and logs, which vouch for nothing. No table has release 0.1's hashes of a user's own code."""
    return bool(then) and then != now and (shipped or "." in then)


def options_in(spec: Spec, case: Case) -> frozenset[str]:
    """The optional parameters that the case uses."""
    given = {name for name, _ in (*case.scalars, *case.dtypes, *case.dims)}
    return frozenset(p.name for p in spec.params if p.default is not REQUIRED and p.name in given)


@functools.lru_cache(maxsize=1024)
def interchangeable(spec: Spec) -> frozenset[str]:
    """The scalars for which evidence about the default also counts for other values."""
    scalars = (p for p in spec.params if isinstance(p, ScalarParam) and p.default is not REQUIRED)
    return frozenset(p.name for p in scalars if p.kind_of(p.default) == "*")


def updated(spec: Spec, impl: Implementation, code: Code, used: Collection[str]) -> Code:
    """`code` with each hash brought up to date that still stands for what runs in calls with the options `used`."""
    if (gained := gained_by_op(spec, code.contract)) is not None and not any(p.name in used for p in gained):
        code = replace(code, contract=spec.contract)
    gained = _gained_by_implementation(spec, impl, code.fingerprint)
    if gained is not None and not any(p.name in used for p in gained):
        code = replace(code, fingerprint=impl.fingerprint)
    return code
