import importlib
import inspect

import pytest


@pytest.fixture(autouse=True)
def _references_only(fresh_popcorn, monkeypatch, recwarn):
    """Each test has an empty cache, so shipped records would cost it a first-call check of every op."""
    monkeypatch.setenv("POPCORN_SKIP_REPORTS", "1")


@pytest.fixture(autouse=True)
def _stock_delta_rule_in_plain_torch(monkeypatch):
    """Older versions of transformers call FLA's GPU kernels on any device once FLA is installed."""
    for family in ("qwen3_next", "qwen3_5", "qwen3_5_moe"):
        module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
            monkeypatch.setattr(module, name, inspect.unwrap(getattr(module, name)))
