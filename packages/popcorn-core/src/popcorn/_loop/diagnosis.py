"""Says what limits a candidate on one case."""

from collections.abc import Mapping, Sequence
from typing import Any

from popcorn._loop import nsight
from popcorn._loop.child import Job
from popcorn._loop.process import Child, Lost
from popcorn._loop.trial import timed
from popcorn._loop.verdict import Time
from popcorn._records.record import stack_of
from popcorn._text import duration
from popcorn.bench._timing.roofline import flops, least_bytes, limits_for
from popcorn.kernels._op import KERNELS
from popcorn.spec._case import Case

_REPS, _MOST_OUTPUTS = 3, 64
_NEAR_THE_LIMIT = 70  # percent
_SHORT_KERNEL_MS = 0.005  # about what a GPU takes to start and finish any kernel
_RIDGE = 300  # FLOPs for each byte, from which a recent GPU is bound by compute


def profile(job: Job, case: Case) -> dict[str, Any]:
    """Raises what `Child.ask` does, with the end of the candidate's output as a note. Nothing is graded."""
    spec, stack = KERNELS[job.op]._spec, stack_of(job.device)
    with Child(job, case) as child:
        child.await_loading()
        try:
            time = timed(child, case, _REPS, 0, range(_MOST_OUTPUTS), 0, None)
            kernels, profiler, note = child.ask("kernels"), "torch", ""
        except (Lost, Exception) as error:
            error.add_note(child.output().strip())
            raise
    if job.device.type == "cuda":
        try:
            kernels, profiler = nsight.counters(job, case, sum(kernel["launches"] for kernel in kernels)), "ncu"
        except nsight.Unavailable as reason:
            note = str(reason)
    kernels.sort(key=lambda kernel: -kernel["time_ms"])
    device_ms, moved, computed = time.forward_ms + time.backward_ms, least_bytes(spec, case), flops(spec, case)
    shares = None
    if limits := limits_for(spec, stack):
        least_ms = {"bandwidth": moved / limits.bytes_per_ms, "compute": computed / limits.flops_per_ms}
        shares = {limit: 100 * ms / device_ms for limit, ms in least_ms.items()}
    limit, why = diagnose(time, kernels, shares, computed / max(1, moved))
    return {
        "op": job.op,
        "case": str(case),
        "device": stack.device,
        "limit": limit,
        "why": why,
        "device_ms": device_ms,
        "host_ms": time.host_ms,
        "useful_pct": shares,
        "profiler": profiler,
        "note": note,
        "kernels": kernels,
    }


def diagnose(
    time: Time, kernels: Sequence[Mapping[str, Any]], shares: Mapping[str, float] | None, flops_per_byte: float
) -> tuple[str, str]:
    """The limit and the evidence. `shares` are the percentages of the device's peaks that the op's least work makes."""
    device_ms, launches = time.forward_ms + time.backward_ms, sum(kernel["launches"] for kernel in kernels)
    if time.host_ms > device_ms:
        return "launch", f"the host takes {duration(time.host_ms)} to issue {duration(device_ms)} of work"
    if shares and max(shares.values()) >= _NEAR_THE_LIMIT:
        limit = max(shares, key=shares.__getitem__)
        return limit, f"it reaches {shares[limit]:.0f}% of the device's peak, so little is left to gain"
    if device_ms < launches * _SHORT_KERNEL_MS:
        return "launch", f"its {launches} launches take {duration(device_ms / launches)} each; fuse them"
    total = sum(kernel["time_ms"] for kernel in kernels)
    if spiller := next((kernel for kernel in kernels if kernel["spills"] and kernel["time_ms"] > total / 4), None):
        return "spills", f"{spiller['kernel']:.60} spills registers; use smaller blocks or more warps"
    if kernels and "bandwidth_pct" in kernels[0]:
        busy = {limit: kernels[0][f"{limit}_pct"] for limit in ("bandwidth", "compute")}
        limit = max(busy, key=busy.__getitem__)
        advice = "give it less to do" if busy[limit] >= _NEAR_THE_LIMIT else "it mostly waits, so try more programs"
        return limit, f"its longest kernel uses {busy[limit]:.0f}% of the device's {limit}; {advice}"
    limit = "compute" if flops_per_byte > _RIDGE else "bandwidth"
    reached = f", and reaches {shares[limit]:.0f}% of the device's peak" if shares else ""
    return limit, f"the op has {flops_per_byte:.0f} matrix FLOPs for each byte that it must move{reached}"
