"""One verdict on one implementation, for one case on one stack."""

import functools
import importlib.metadata
import math
import platform
from collections.abc import Hashable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import torch

from popcorn.spec._case import Case

REFERENCE = "torch"
RULES = 2  # the version of the harness; `hazards` says what a pass under an older one lacks

FAILURES = ("fail", "crash", "hang", "error")
INCONCLUSIVE = ("oom", "bench_error")
STATUSES = ("pass", *FAILURES, *INCONCLUSIVE, "unsupported")

# How much a pass covers.
PROBED = "probed"  # this case and every hazard
JOB = "job"  # this case and the hazards that bear on calls with its traits, as a running job grades them
CALL, SLICE = "call", "slice"  # in older stores: one caller's tensors, or a part of them

# The relative change in a timing that is expected between processes, however steady it is within one.
DEVICE_DRIFT, HOST_DRIFT = 0.01, 0.15


@dataclass(frozen=True)
class Stack:
    kind: str  # the device type
    device: str
    arch: str
    torch: str
    triton: str


@dataclass(frozen=True)
class Code:
    """Everything besides the stack that a verdict depends on."""

    fingerprint: str
    library: str
    contract: str
    rules: int = field(default=RULES, compare=False)  # not compared: new hazards outdate only some cases


@dataclass(frozen=True)
class Timing:
    """Medians in milliseconds. A spread is the interquartile range; host time is what issuing the call took."""

    fwd_ms: float
    fwd_spread_ms: float
    bwd_ms: float
    bwd_spread_ms: float
    host_ms: float
    peak_bytes: int | None

    @property
    def device_ms(self) -> float:
        return self.fwd_ms + self.bwd_ms

    @property
    def spread_ms(self) -> float:
        return self.fwd_spread_ms + self.bwd_spread_ms

    @property
    def cost_ms(self) -> float:
        return cost(self.device_ms, self.host_ms)


def cost(device_ms: float, host_ms: float) -> float:
    """Host and device overlap, so the larger time dominates; the smaller one still breaks near ties."""
    return math.hypot(device_ms, host_ms)


def now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


@dataclass(frozen=True)
class Record:
    op: str
    impl: str
    code: Code
    stack: Stack
    case: Case
    status: str
    detail: str = ""
    error: float | None = None  # the worst error, as a share of what is allowed
    depth: str = PROBED
    timing: Timing | None = None
    date: datetime = field(default_factory=now)

    @property
    def subject(self) -> Hashable:
        return self.op, self.impl, self.code, self.stack, self.case


@functools.cache
def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


@functools.cache
def stack_of(device: torch.device) -> Stack:
    version = str(torch.__version__)
    if device.type == "cpu":
        return Stack("cpu", _processor(), platform.machine(), version, "")
    triton = installed_version("triton") or ""
    if device.type != "cuda":
        return Stack(device.type, device.type, device.type, version, triton)
    found = torch.cuda.get_device_properties(device)
    arch = found.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{found.major}{found.minor}"
    return Stack("cuda", found.name, arch, version, triton)


def _processor() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, None) or platform.processor() or 'CPU'} ({torch.backends.cpu.get_cpu_capability()})"
