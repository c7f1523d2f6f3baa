"""Liger's kernels in the CuTe DSL, each a form beside the Triton one."""

from popcorn_liger._cute import _activations, _divergences, _losses, _norms, _positions  # noqa: F401
