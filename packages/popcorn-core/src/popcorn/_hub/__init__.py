"""Shares evidence: pulls it from a dataset or a folder, pushes it there, and shows what it changes."""
