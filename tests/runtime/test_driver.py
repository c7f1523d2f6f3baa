import math
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from popcorn._runtime import driver
from runtime.stand_in import CPU, Driver
from support.processes import run_python


@pytest.fixture
def cuda(monkeypatch):
    return Driver(monkeypatch)


def noting(cuda, signature, device=CPU, **how):
    seen = []

    def note(*arguments):
        seen.append(arguments)

    return driver.Launch(cuda.function(note, signature, device), **{"threads": 32, **how}), seen


def test_a_launch_reaches_the_driver_as_it_was_given(cuda):
    (launch, seen), x = noting(cuda, "PPiqfdf", threads=256, shared=1000, cluster=4, early=True), torch.ones(1)
    cuda.stream = 2**45
    launch(8, (x, None), (-3, 2**40, 1.5, 0.1, 1e39))
    launch(0, (x, None), (0, 0, 0, 0, 0))
    assert seen == [(8, x.data_ptr(), 0, -3, 2**40, 1.5, 0.1, math.inf)]
    assert cuda.launches == [([8, 1, 1], [256, 1, 1], 1000, 2**45, {4: [4, 1, 1], 6: [1, 0, 0]})]


def test_limits_are_raised_and_never_lowered(cuda):
    function = cuda.function(print, "P")
    driver.Launch(function, 32, shared=100_000, cluster=16)
    driver.Launch(function, 32, shared=60_000)
    assert cuda.limits == {(function.address, 8): 100_000, (function.address, 14): 1}


@pytest.mark.parametrize("signature", ["Pi", "P", "Pqq"])
def test_a_wrong_signature_is_refused(cuda, signature):
    with pytest.raises(driver.DriverError, match=r"scale takes parameters of \[8, 8\] bytes"):
        driver.Function("scale", cuda.add(print, "Pq"), CPU, signature)


def test_an_older_driver_is_asked_only_for_parameters_that_should_be_there(cuda, monkeypatch):
    statuses, ask = [], cuda.cuFuncGetParamInfo
    monkeypatch.delattr(type(cuda), "cuFuncGetParamCount")
    monkeypatch.setattr(cuda, "cuFuncGetParamInfo", lambda *given: statuses.append(ask(*given)) or statuses[-1])
    cuda.function(print, "Pq")
    assert [status for status, *_ in statuses] == [0, 0]
    with pytest.raises(driver.DriverError, match=r"takes parameters of \[8, 8\] bytes"):
        driver.Function("scale", cuda.add(print, "Pq"), CPU, "Pqq")


def test_a_failed_launch_names_the_kernel_and_the_error(cuda):
    launch, _ = noting(cuda, "i")
    cuda.status = 701
    with pytest.raises(driver.DriverError, match="launching note failed with CUDA_ERROR_701: it went wrong"):
        launch(1, (), (0,))


def test_another_device_is_current_before_and_after(cuda):
    (launch, seen), before = noting(cuda, "i", device=3), list(cuda.contexts)
    launch(1, (), (7,))
    assert (seen, cuda.contexts) == ([(1, 7)], before)


def test_threads_without_a_context_launch_side_by_side(cuda):
    launch, seen = noting(cuda, "ii")
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda first: [launch(n, (), (n, -n)) for n in range(first, 2001, 4)], range(1, 5)))
    finally:
        sys.setswitchinterval(interval)
    assert sorted(seen) == [(n, n, -n) for n in range(1, 2001)]


THROUGH_THE_BINDINGS = """
import ctypes, sys, types
ctypes.CDLL(sys.argv[1])  # which then answers to the real driver's name
import pytest, torch
from popcorn._runtime import driver

torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream = lambda: 2, lambda device: 2**45
torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(multi_processor_count=10)
function = driver.load(b"cu\\0bin", "scale", 2, "Pi")
with pytest.raises(driver.DriverError, match="takes parameters of .8, 4. bytes"):
    driver.load(b"cu\\0bin", "scale", 2, "Pii")
with pytest.raises(driver.DriverError, match="the kernel other failed with CUDA_ERROR_NOT_FOUND: it went wrong"):
    driver.load(b"cu\\0bin", "other", 2, "Pi")
with pytest.raises(driver.DriverError, match="giving scale 999999 bytes .* CUDA_ERROR_INVALID_VALUE"):
    driver.Launch(function, 64, 999_999)
launch = driver.Launch(function, 64, 100_000, 16)
assert launch.resident() == (16 + 64 + 100_000 + 16) * 16
assert driver.Launch(function, 32, 100).resident() == 132 * 10
out = torch.zeros(5, dtype=torch.int64)
assert not int(driver.call("cuCtxGetCurrent"))
launch(48, (out,), (-7,))
assert out.tolist() == [48, -7, 2**45, 100_000, 1]
with pytest.raises(driver.DriverError, match="launching scale failed with CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
    launch(48, (None,), (0,))
"""


@pytest.mark.skipif(torch.cuda.is_available() or not shutil.which("cc"), reason="stands in for a GPU, in C")
def test_the_real_bindings_pass_on_what_they_are_given(tmp_path):
    pytest.importorskip("cuda.bindings")
    source, library = Path(__file__).with_name("libcuda.c"), tmp_path / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True)
    run_python("-c", THROUGH_THE_BINDINGS, str(library))
