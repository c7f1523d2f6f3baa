"""How much of a tensor a call needs, when its indices, offsets or masks have the values that the harness draws.

The roofline must stay a lower bound, and the draws differ between devices. So a count that varies by chance is taken
three standard deviations below its mean.
"""

import math
from collections.abc import Callable
from typing import Any

_DEVIATIONS = 3
_KEPT = 0.8413  # how often a standard normal number exceeds −1, which is how labels and masks keep a token
_SIGMOID_DEVIATION = 0.2083  # of a standard normal number's sigmoid, which is how padding is drawn


def _fewest(mean: float, variance: float) -> int:
    return max(0, round(mean - _DEVIATIONS * math.sqrt(max(0.0, variance))))


def _fewest_hit(targets: int, draws: int, taken: int, among: int) -> int:
    """How many of the targets are hit, if each draw takes `taken` distinct ones of `among` places."""
    if not targets or taken >= among:
        return targets * (draws > 0)
    one_missed = (1 - taken / among) ** draws
    two_missed = one_missed * (1 - taken / (among - 1)) ** draws
    variance = targets * (one_missed - one_missed**2 + (targets - 1) * (two_missed - one_missed**2))
    return max(_fewest(targets * (1 - one_missed), variance), taken * (draws > 0 and targets == among))


def rows_used(rows: int, draws: int, taken: int = 1) -> float:
    """The share of a table's rows, or of the experts, that some token chooses."""
    return _fewest_hit(rows, draws, taken, rows) / rows


def busy_groups(tokens: int, groups: int) -> float:
    """The share that are not empty. Each distinct offset between 0 and `tokens` starts one more."""
    return (1 + _fewest_hit(tokens - 1, groups - 1, 1, tokens + 1)) / groups if tokens else 0.0


def tokens_kept(tokens: int) -> float:
    """The share of tokens that are not ignored or masked."""
    return _fewest(tokens * _KEPT, tokens * _KEPT * (1 - _KEPT)) / max(1, tokens)


def unpadded(batch: int, starts: Any, ends: Any) -> float:
    """The share of positions that are left by `starts_in` and `ends_in`, where the call has them."""
    most = bool(starts) / 4, bool(ends) / 2
    spread = _DEVIATIONS * _SIGMOID_DEVIATION * math.hypot(*most) / math.sqrt(max(1, batch))
    return 1 - min(sum(most), sum(most) / 2 + spread)


def each(share: Callable[..., float], *names: str) -> dict[str, Callable[..., float]]:
    return dict.fromkeys(names, share)
