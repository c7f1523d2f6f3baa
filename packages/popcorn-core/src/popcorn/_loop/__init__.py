"""The optimisation loop: try an edit of a kernel, then keep or revert it. docs/loop.md is its manual.

The command's process, the parent, computes the reference's results and grades (`trial.py`). The candidate runs in a
child process (`child.py`), where it cannot find them.
"""
