"""Edits one line of a first-party kernel, and checks the result in Triton's interpreter.

A script, because Triton picks its mode when it is imported: TRITON_INTERPRET=1 python mutants.py FOLDER
"""

import importlib.util
import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import torch

from backends.interpreter import complete_the_interpreter
from popcorn._registry import IMPLEMENTATIONS
from popcorn.bench import _check, check

# The op, the module, the text and what it becomes.
MUTANTS = {
    "no mask in the variance": ("layer_norm", "norms.forward", "where(within(x, start, WIDTH),", "where(True,"),
    "padding in the softmax": ("softmax", "activations.softmax", 'float("-inf") if DY', "0.0 if DY"),
    "no mask on ignored rows": ("cross_entropy", "losses.cross_entropy", "exists & (label != ignore_index)", "exists"),
    "a shifted label": ("cross_entropy", "losses.cross_entropy", "return label, counted", "return label + 1, counted"),
    "no mask on the count": ("cross_entropy", "losses.total", "token < tokens, UNCOUNTED)", "token < tokens, 0.0)"),
    "a narrow sum of squares": ("rms_norm", "norms.forward", "(squares) /", "(squares.to(tl.float16)) /"),
    "a narrow weight gradient": ("rms_norm", "norms.held_backward", "(dweight, 0)", "(dweight.to(tl.float16), 0)"),
    "a short last block": ("swiglu", "activations.elementwise", "at < size,", "at < size - 1,"),
    "another tensor's stride": (
        "swiglu",
        "activations.elementwise",
        "d(b_stride,",
        "d(tl.minimum(a_stride, b_stride),",
    ),
    "a skipped tile": ("rms_norm", "norms.held_backward", "0, tokens - first,", "0, tokens - first - ROWS + 1,"),
    "eps left out of backward": ("rms_norm", "norms.held_backward", "live, eps, WIDTH", "live, 0.0, WIDTH"),
}


def mutated(op, module, old, new, folder):
    """The op's kernel, from fresh copies of its modules."""
    for name in [name for name in sys.modules if re.match(r"popcorn\.impls\.triton\.\w+\.", name)]:
        del sys.modules[name]
    original = importlib.util.find_spec(f"popcorn.impls.triton.{module}")
    source = Path(original.origin).read_text()
    assert source.count(old) == 1, f"{module} has {source.count(old)} of {old!r}"
    path = folder / "mutant.py"
    path.write_text(source.replace(old, new))
    spec = importlib.util.spec_from_file_location(original.name, path)
    sys.modules[spec.name] = loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return replace(IMPLEMENTATIONS[op]["popcorn"]).function


if __name__ == "__main__":
    complete_the_interpreter()
    _check._MOST_FINDINGS = 1
    for number, (name, mutant) in enumerate(MUTANTS.items()):
        (folder := Path(sys.argv[1], str(number))).mkdir()
        findings = check(mutant[0], mutated(*mutant, folder), dtypes=[torch.float32]).findings
        print(json.dumps([name, findings]), flush=True)
