"""Dispatch's side of measuring: asks the harness, stores the records, and tells the user."""

import contextlib
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence

from popcorn import _hooks
from popcorn._config import Policy
from popcorn._dispatch.budget import Retry
from popcorn._dispatch.call import Call
from popcorn._dispatch.metadata import CallMeta, autocast, untraced
from popcorn._dispatch.request import Request
from popcorn._dispatch.survey import Survey
from popcorn._errors import warn_once
from popcorn._records.blame import is_resting
from popcorn._records.record import INCONCLUSIVE, Record
from popcorn._runtime.autocast import autocast_dtype
from popcorn._selection.evidence import SUSPECT
from popcorn._selection.ranking import STOCK, Verdict

_NO_VERDICT = (*INCONCLUSIVE, "hang")
_QUIET_SECONDS = 2.0
_MOST_KEPT = 4096
# Checks of one kind of call, after which further ones must wait. A check covers the next lengths only if a larger size
# fits in memory. Otherwise lengths that keep growing, as in decoding, would each get one.
_MOST_CHECKS = 8


class Measurer:
    """`learnt` is called whenever there are new records."""

    def __init__(self, survey: Survey, learnt: Callable[[], None]) -> None:
        self._survey, self._spec, self._learnt = survey, survey.spec, learnt
        self._retries: dict[Hashable, Retry] = {}
        self._checks: Counter[Hashable] = Counter()

    def _key(self, name: str, call: Call, policy: Policy) -> Hashable:
        impl = self._survey.implementations()[name]
        return impl, call.kind, call.stack, policy.cache_dir

    def postponed(self, verdict: Verdict, call: Call, policy: Policy) -> Retry | None:
        """Set while it is too soon for another attempt, after one that reached no verdict or after too many."""
        if verdict.failure and is_resting(verdict.failure):
            return Retry(float("inf"), 0)
        retry = self._retries.get(self._key(verdict.name, call, policy)) if self._retries else None
        return retry if retry and not retry.is_due else None

    def measure(
        self, verdicts: Sequence[Verdict], call: Call, policy: Policy, timed: bool, forced: bool, thorough: bool = False
    ) -> None:
        """`thorough` tries every hazard. With that or a `forced` backend, the user has asked to run it here."""
        requests = [self._request(verdict, call, policy, timed, thorough, forced or thorough) for verdict in verdicts]
        start, found = time.monotonic(), list[Record]()

        def save(records: list[Record]) -> None:
            if records:
                self._survey.records.add(records, policy)
                self._learnt()
                found.extend(records)

        what = f"{', '.join(verdict.name for verdict in verdicts)} for {self._spec.name}"
        dtype = autocast_dtype(call.device)
        line = f"popcorn: measuring {what} on first use; results go to {policy.cache_dir}"
        with _progress(line), untraced(), autocast(call.device, dtype):
            if call.opaque:  # the harness cannot read the caller's tensors, so it gets others like them
                call = call._replace(arguments=CallMeta.of(self._spec, call).arguments(), opaque=None)
            peaks = policy.bench or policy.objective == "memory"
            _hooks.harness().measure_call(self._spec, call, requests, thorough, peaks, save)
        if len(self._checks) >= _MOST_KEPT:
            self._checks.clear()
            self._retries.clear()
        for verdict in verdicts:
            key = self._key(verdict.name, call, policy)
            self._checks[key] += not thorough
            is_open = any(record.impl == verdict.name and record.status in _NO_VERDICT for record in found)
            if is_open or (self._checks[key] >= _MOST_CHECKS and not thorough):
                self._retries[key] = Retry.after(self._retries.get(key), time.monotonic() - start)
        for record in found:
            self._warn(record, call)

    def _request(
        self, verdict: Verdict, call: Call, policy: Policy, timed: bool, thorough: bool, here: bool
    ) -> Request:
        impl = self._survey.implementations()[verdict.name]
        candidate = self._survey.candidate(impl)
        failure = verdict.failure if verdict.level == SUSPECT else None
        is_new = not here and not self._survey.records.evidence(policy, call.case).has_passed_on(candidate, call.stack)
        may_be_fatal = bool(failure and failure.status in ("crash", "hang"))
        is_plain_pytorch = verdict.level == STOCK or impl.backend.portable
        first_run = may_be_fatal or (is_new and not is_plain_pytorch)
        return Request(impl, thorough or not verdict.probed, first_run, timed, failure)

    def _warn(self, record: Record, call: Call) -> None:
        if record.status != "pass" and set(record.case.traits) <= set(call.case.traits):
            outcome = "could not be checked" if record.status in _NO_VERDICT else "failed its check"
            message = f"{self._spec.name}: {record.impl} {outcome} on {record.case}: {record.detail}"
            warn_once((self._spec.name, record.impl, record.code, outcome), message)


@contextlib.contextmanager
def _progress(line: str) -> Iterator[None]:
    timer = threading.Timer(_QUIET_SECONDS, lambda: print(line, file=sys.stderr, flush=True))
    timer.name, timer.daemon = "popcorn-progress", True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
