"""Compiles all that Triton's autotuners would try, side by side and without tuning.

An autotuner compiles one configuration after another, and times each at once. That leaves cores idle, and on a GPU that
other workers are using it would pick badly. So workers compile first, and each tunes when it has the GPU to itself.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

THREADS = 6  # Triton's front end holds the GIL, so more gain little


class _NotTuned(Exception):
    """Leaves an autotuner before it saves times that were never taken."""


def _untimed(call: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
    call()
    return [0.0] * len(quantiles)


@contextlib.contextmanager
def without_tuning() -> Iterator[None]:
    """Inside, an autotuner with no saved choice compiles its configurations at once, and uses the first that runs.

    It must have been made with TRITON_CACHE_AUTOTUNING=1.
    """
    import triton
    from triton.runtime import Autotuner, JITFunction

    launch, check_disk_cache, untuned = JITFunction.run, Autotuner.check_disk_cache, []

    def compile_only(kernel: Any, *args: Any, warmup: bool, **options: Any) -> None:
        launch(kernel, *args, warmup=True, **options)

    def read_but_never_write(tuner: Any, key: Any, configs: Any, try_all: Callable[[], None]) -> None:
        def compile_all() -> None:
            untuned.append((tuner, key))
            with triton.AsyncCompileMode(pool, ignore_errors=True), mock.patch.object(JITFunction, "run", compile_only):
                try_all()
            try_all()  # which loads them, and drops those that need too much shared memory
            raise _NotTuned

        with contextlib.suppress(_NotTuned):
            check_disk_cache(tuner, key, configs, compile_all)

    changes = {"check_disk_cache": read_but_never_write, "do_bench": property(lambda tuner: _untimed)}
    try:
        with ThreadPoolExecutor(THREADS) as pool, mock.patch.multiple(Autotuner, **changes):
            yield
    finally:
        for tuner, key in untuned:
            tuner.cache.pop(key, None)
