"""Jobs and a tunable kernel, for worker processes to import."""

import os
import time

from popcorn._runtime.tuning import tunable


@tunable
def pause(width):
    return [(1, 0), (2, 0), (3, 1)]


def prepare(job, device):
    if job == "hangs":
        time.sleep(600)
    if job == "dies preparing":
        os._exit(1)
    if job == "raises":
        raise ValueError("no such job")

    def run():
        start = time.monotonic_ns()
        time.sleep(0.01)
        yield job, start, time.monotonic_ns()

    return run


def paused(x):
    return x * pause(-1, x.shape[-1])[0]
