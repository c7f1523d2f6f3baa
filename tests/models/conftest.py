import inspect

import pytest


@pytest.fixture(autouse=True)
def _references_only(fresh_popcorn, monkeypatch, recwarn):
    """Each test has an empty cache, so shipped records would cost it a first-call check of every op."""
    monkeypatch.setenv("POPCORN_SKIP_REPORTS", "1")


@pytest.fixture(autouse=True)
def _stock_delta_rule_on_the_cpu(monkeypatch):
    """Older versions of transformers call FLA's GPU kernels on any device once FLA is installed."""
    from transformers.models.qwen3_next import modeling_qwen3_next as module

    for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
        monkeypatch.setattr(module, name, inspect.unwrap(getattr(module, name)))
