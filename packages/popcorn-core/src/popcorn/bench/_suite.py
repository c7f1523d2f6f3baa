"""`popcorn.bench.suite`: `check` for every op of a backend, as a pytest test."""

from collections.abc import Callable

import torch

from popcorn._errors import unknown
from popcorn._registry import BROKEN_PLUGINS, unavailable
from popcorn.bench._check import check
from popcorn.bench._devices import resolve_device
from popcorn.kernels._op import KERNELS


def suite(backend: str, device: torch.device | str | None = None) -> Callable[[str], None]:
    """Write `test_kernels = suite("name")` in a test file, and pytest checks each op that the backend implements.

    It runs on the GPU if there is one. An op is skipped, with the reason, if the backend cannot run on the device.
    """
    import pytest

    if backend in BROKEN_PLUGINS:
        raise ValueError(f"the plugin {backend!r} failed to load: {BROKEN_PLUGINS[backend]}")
    ops = [name for name, op in KERNELS.items() if backend in op.backends()]
    if not ops:
        known = {name for op in KERNELS.values() for name in op.backends()}
        raise ValueError(f"{unknown('backend', backend, known)} (is its package installed?)")

    @pytest.mark.parametrize("op", ops)
    def test(op: str) -> None:
        __tracebackhide__ = True
        backends = {impl.backend for impl in KERNELS[op]._router.named(backend)}
        places = [resolve_device(device), *[torch.device("cpu")] * (device is None)]
        place = next((p for p in places if not all(unavailable(b, p.type) for b in backends)), None)
        if place is None:
            pytest.skip(f"{backend} {unavailable(backends.pop(), places[0].type)}")
        if not (report := check(op, KERNELS[op][backend], place)):
            pytest.fail(repr(report), pytrace=False)

    return test
