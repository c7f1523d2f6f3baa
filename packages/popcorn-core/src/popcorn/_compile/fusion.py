"""Whether a compiler does better with the reference, which it can fuse, or with a kernel that it cannot see into."""

from collections.abc import Sequence

from popcorn._dispatch.reference_trace import MIXED, POINTWISE
from popcorn._records.record import REFERENCE, cost
from popcorn._selection.estimate import Estimate
from popcorn._selection.evidence import FAILED
from popcorn._selection.ranking import NEEDS_CHECK, Verdict

COMPILED = "inductor"  # the backend whose records say how fast the compiled reference is
# Fused with a neighbour, such as the residual addition before a norm, a row op saves about one memory pass in four.
_SHARE_LEFT_BY_FUSION = 0.75
_BOUNDARY_HOST_MS = {False: 0.02, True: 0.18}  # for inference and for training, as measured on an H100's host


def kernel_wins(
    kind: int, verdicts: Sequence[Verdict], winner: str, compiled: Verdict | None, grad: bool, dynamic: bool, goal: str
) -> bool:
    """`winner` is what eager dispatch picks among `verdicts`, and `dynamic` says that other sizes will follow."""
    admitted = [v for v in verdicts if v.name != REFERENCE and (v.is_vouched or v.level in NEEDS_CHECK)]
    if kind == POINTWISE or winner == COMPILED:
        return False
    if winner == REFERENCE:
        # The reference may win at this size only. With dynamic shapes, the custom op lets each size choose anew.
        return kind == MIXED and dynamic and bool(admitted)
    if compiled and compiled.level == FAILED:
        return True
    ours, theirs = next(v for v in verdicts if v.name == winner).estimate, compiled and compiled.estimate
    if not (ours and theirs):
        is_small = grad and not dynamic and goal == "time" and ours and _is_quicker_inlined(verdicts, ours)
        return kind == MIXED and not is_small
    if goal == "memory" and ours.peak_bytes is not None and theirs.peak_bytes is not None:
        return ours.peak_bytes < _SHARE_LEFT_BY_FUSION * theirs.peak_bytes
    # Inside a larger graph the compiled reference costs the host next to nothing.
    return _behind_boundary(ours, grad) < _SHARE_LEFT_BY_FUSION * theirs.device_ms


def _behind_boundary(kernel: Estimate, grad: bool) -> float:
    return cost(kernel.device_ms, kernel.host_ms + _BOUNDARY_HOST_MS[grad])


def _is_quicker_inlined(verdicts: Sequence[Verdict], kernel: Estimate) -> bool:
    """Whether a GPU trains with the reference, even unfused, in less time than the kernel takes behind the boundary."""
    timed = (v.estimate for v in verdicts if v.name == REFERENCE and not v.is_guess)
    reference = next(timed, None)
    if not reference or reference.nearest.stack.kind != "cuda":
        return False
    return reference.device_ms < _behind_boundary(kernel, grad=True)
