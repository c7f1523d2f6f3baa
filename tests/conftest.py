import copy
import gc

import pytest
import torch

import popcorn
from popcorn import _errors, _registry
from popcorn._dispatch import budget, decider
from popcorn.kernels import _op as op_module
from support import affected


@pytest.fixture(autouse=True)
def fresh_popcorn(tmp_path, monkeypatch):
    """An empty cache, no warning given yet, and nothing left of the ops and backends that a test registers."""
    for name in ("POPCORN_SKIP_REPORTS", "POPCORN_VALIDATE", "POPCORN_BENCH", "POPCORN_MEASURE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("POPCORN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(_errors, "_warned", set())
    monkeypatch.setattr(op_module, "_OPS", dict(op_module._OPS))
    registered = {op: copy.copy(impls) for op, impls in _registry.IMPLEMENTATIONS.items()}
    torch.manual_seed(0)
    yield
    _registry.IMPLEMENTATIONS.clear()
    _registry.IMPLEMENTATIONS.update(registered)
    for op in popcorn.KERNELS.values():
        op._router.refresh()


def pytest_addoption(parser):
    text = "run only the tests that depend on what has changed since REVISION, which is main by default"
    parser.addoption("--affected", nargs="?", const="main", metavar="REVISION", help=text)


@pytest.fixture(autouse=True)
def no_contests(request, monkeypatch):
    """Which calls get measured on first use depends on the clock, so only the tests that ask for it have that."""
    if not request.node.get_closest_marker("measures"):
        monkeypatch.setattr(decider, "contenders", lambda *facts: [])
    monkeypatch.setattr(budget.Budget, "total_ms", 0.0)


def pytest_configure(config):
    config.addinivalue_line("markers", "measures: unmeasured candidates are measured on first use, as for users")
    if revision := config.getoption("affected"):
        config.pluginmanager.register(affected.since(revision, popcorn.KERNELS))
    # The tests are small, and run side by side under xdist.
    torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or each garbage collection goes through everything that the tests import


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report their frozen objects as leaks, after pytest's summary
