import inspect

import pytest


@pytest.fixture(autouse=True)
def _no_warning_about_evidence(recwarn):
    """These small shapes have no records, and here it does not matter which implementation runs."""


@pytest.fixture(autouse=True)
def _stock_delta_rule_on_the_cpu(monkeypatch):
    """Older versions of transformers call FLA's GPU kernels on any device once FLA is installed."""
    from transformers.models.qwen3_next import modeling_qwen3_next as module

    for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
        monkeypatch.setattr(module, name, inspect.unwrap(getattr(module, name)))
