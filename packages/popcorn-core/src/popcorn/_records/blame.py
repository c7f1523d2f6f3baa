"""Tells a kernel's own faults from those of the machine that it ran on."""

import re
from datetime import timedelta

import torch

from popcorn._records.record import Record, now

AGAIN = "again, "  # starts the detail of a timeout that followed another
_REST_AFTER_TWO_TIMEOUTS = timedelta(days=1)
# Matched as text, because compilers wrap these errors in their own, and a record keeps only the text.
_MACHINE = re.compile(
    r"\b(OS|BlockingIO|BrokenPipe|Connection\w*|FileExists|FileNotFound|Interrupted|IsADirectory|NotADirectory"
    r"|Permission|Timeout|Import|ModuleNotFound|CalledProcess|BrokenProcessPool)Error\b|\[Errno \d+\]"
    r"|TimeoutExpired|KeyboardInterrupt|timed out|No space left|Disk quota|Read-only file system|Too many open files"
    r"|No such file|Cannot find (ptxas|cuobjdump|nvdisasm)|Failed to find C compiler|InvalidCxxCompiler"
    r"|(ptxas|nvcc|gcc|libcuda\S*)\W+(was |is )?(not found|cannot found|missing)|busy or unavailable"
    # What cuDNN and cuBLAS say when their own allocations fail, outside PyTorch's allocator.
    r"|CU(DNN|BLAS)_STATUS_(INTERNAL_ERROR|NOT_INITIALIZED)"
)
_NON_FINITE_INPUT = re.compile(r"on a caller's .*(non-finite entries|is finite at)")


def lacks_memory(error: Exception) -> bool:
    signs = "out of memory", "can't allocate memory", "STATUS_ALLOC_FAILED"
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


def is_the_machines(error: BaseException | None) -> bool:
    """Whether a full disk, a missing tool or library, a timeout or an interrupt is behind an exception."""
    for _ in range(16):  # a chain of causes can be a loop
        if error is None:
            break
        if isinstance(error, OSError | ImportError) or _MACHINE.search(f"{type(error).__name__}: {error}"):
            return True
        error = error.__cause__ or error.__context__
    return False


def is_doubtful(failure: Record) -> bool:
    """Whether a stored failure may not be the kernel's, so that a later pass overrules it.

    Besides timeouts, these are the machine's errors and the callers' NaNs that stores of release 0.1 hold.
    """
    if failure.status == "fail":
        return bool(_NON_FINITE_INPUT.match(failure.detail))
    return failure.status == "hang" or bool(_MACHINE.search(failure.detail))


def is_resting(failure: Record) -> bool:
    """Whether a kernel has timed out twice running, and too lately for a job to wait for it once more."""
    return failure.detail.startswith(AGAIN) and now() - failure.date < _REST_AFTER_TWO_TIMEOUTS
