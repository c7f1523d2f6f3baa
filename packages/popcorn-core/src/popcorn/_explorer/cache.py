"""Caches an op's data for the page, until something that it depends on changes."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from popcorn._config import current_policy
from popcorn._dispatch.record_cache import stores
from popcorn._registry import BACKENDS, code_of
from popcorn.bench._stores import is_absent
from popcorn.kernels._op import Op
from popcorn.plugin import Implementation
from popcorn.spec._contract import SPECS, Spec


def cached(op: Op[Any], compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """`compute()`, or what it returned last time. If the file is damaged or cannot be saved, it is computed again."""
    policy, spec = current_policy(), op._spec
    records = _stamps(path for folder in stores(policy) for path in (folder / spec.name).glob("*.parquet"))
    # Not cached: an op without records, which is quick, and a user's op, whose source is not in the key.
    if not records or SPECS.get(spec.name) is not spec:
        return compute()
    impls = [_version(spec, impl) for impl in op._router.implementations().values()]
    key = hashlib.sha256(repr((_own_source(), records, impls, sorted(BACKENDS))).encode()).hexdigest()
    path = policy.cache_dir / "explorer" / f"{spec.name}.json"
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return json.loads(path.read_bytes())[key]
    content = compute()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({key: content}), "ascii")
    return content


def _version(spec: Spec, impl: Implementation) -> object:
    """What decides where the implementation is listed, and which of its records are stale."""
    return impl.name, impl.backend.devices, None if is_absent(spec, impl) else code_of(spec, impl)


@functools.cache
def _own_source() -> list[tuple[str, int, int]]:
    return _stamps(Path(__file__).parent.parent.rglob("*.py"))


def _stamps(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    stamps = []
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # another process has just compacted the store
            status = path.stat()
            stamps.append((str(path), status.st_size, status.st_mtime_ns))
    return sorted(stamps)
