"""Summarises and plots a log of experiments."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from popcorn._loop.log import Entry, best_kept
from popcorn._loop.verdict import KEEP


def _current(entries: Sequence[Entry]) -> list[tuple[int, Entry]]:
    """The runs that compare with the latest, each with its number in the log."""
    return [(number, entry) for number, entry in enumerate(entries, 1) if entry.series == entries[-1].series]


def summary(entries: Sequence[Entry], last: int) -> dict[str, Any]:
    best = best_kept(entries, entries[-1].series) if entries else None
    recent = [
        {"run": number, **{name: getattr(entry, name) for name in ("date", "verdict", "total_ms", "tag", "note")}}
        for number, entry in enumerate(entries, 1)
    ]
    return {
        "experiments": len(entries),
        "keeps": sum(entry.verdict == KEEP for entry in entries),
        "revert_streak": len(list(itertools.takewhile(lambda entry: entry.verdict != KEEP, reversed(entries)))),
        "best_ms": best and best.total_ms,
        "best_tag": best and best.tag,
        "best_fingerprint": best and best.fingerprint,
        "recent": recent[-last:],
    }


def plot(entries: Sequence[Entry], path: Path) -> None:
    """Raises ImportError without matplotlib, and ValueError for a kind of file that it cannot write."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    runs = _current(entries)
    timed = [(number, entry.total_ms, entry) for number, entry in runs if entry.total_ms]
    kept = [(number, ms) for number, ms, entry in timed if entry.verdict == KEEP]
    reverted = [(number, ms) for number, ms, entry in timed if entry.verdict != KEEP]
    failed = [(number, 0.97) for number, entry in runs if not entry.total_ms]
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    if kept:
        axes.step(*zip(*kept, (runs[-1][0], kept[-1][1]), strict=True), where="post", color="tab:green")
        axes.plot(*zip(*kept, strict=True), "o", color="tab:green", label="kept")
    if reverted:
        axes.plot(*zip(*reverted, strict=True), "o", color="tab:gray", fillstyle="none", label="reverted")
    if failed:
        axes.plot(
            *zip(*failed, strict=True), "x", color="tab:red", label="failed", transform=axes.get_xaxis_transform()
        )
    for number, ms, entry in timed:
        if entry.verdict == KEEP:
            axes.annotate(entry.tag[:24], (number, ms), (4, 4), textcoords="offset points", parse_math=False)
    axes.set_title(f"{entries[-1].op} on {entries[-1].device}", parse_math=False)
    axes.set(xlabel="experiment", ylabel="total time (ms)", ylim=(0, 1.15 * max((ms for _, ms, _ in timed), default=1)))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(loc="lower left")
    figure.savefig(path)
