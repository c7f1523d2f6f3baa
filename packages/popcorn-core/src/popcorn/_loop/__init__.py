"""The optimisation loop: try an edit of a kernel, then keep or revert it. docs/loop.md is its manual.

The command's own process holds the answers and judges. The candidate runs in a child, which `child.py` serves.
"""
