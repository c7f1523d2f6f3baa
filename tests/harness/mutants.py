"""Edits one line of a first-party kernel, and checks the result in Triton's interpreter.

A script, because Triton picks its mode when it is imported: TRITON_INTERPRET=1 python mutants.py FOLDER
"""

import importlib.util
import json
import sys
from pathlib import Path

import torch

import popcorn.impls
from popcorn.bench import _check, check

# The op, the module, the text and what it becomes.
MUTANTS = {
    "no mask in the variance": ("layer_norm", "_norm_tl", "x = tl.where(inside, x -", "x = tl.where(True, x -"),
    "padding in the softmax": ("softmax", "softmax_tl", 'float("-inf") if DY', "0.0 if DY"),
    "no mask on ignored rows": ("cross_entropy", "cross_entropy_tl", "1.0, chosen), 0.0)", "1.0, chosen), 1.0)"),
    "a shifted label": ("cross_entropy", "cross_entropy_tl", "return label, counted", "return label + 1, counted"),
    "no mask on the count": ("cross_entropy", "_total_tl", " & (token < tokens)).to(", ").to("),
    "a narrow sum of squares": ("rms_norm", "_norm_tl", "tl.sum(x * x, 1)", "tl.sum((x * x).to(tl.float16), 1)"),
    "a narrow weight gradient": ("rms_norm", "_norm_tl", "+= dy * unit", "+= (dy * unit).to(tl.float16)"),
    "a short last block": ("swiglu", "_activation_tl", "at < size,", "at < size - 1,"),
    "another tensor's stride": ("swiglu", "_activation_tl", "d(b_stride,", "d(tl.minimum(a_stride, b_stride),"),
    "a skipped tile": ("rms_norm", "_norm_tl", "tl.cdiv(rows, ROWS), tl.num", "rows // ROWS, tl.num"),
    "eps left out of backward": (
        "rms_norm",
        "_norm_tl",
        "= _normalize(x, inside, eps,",
        "= _normalize(x, inside, 0.0,",
    ),
}


def mutated(op, module, old, new, folder):
    """The op's kernel, from fresh copies of its modules."""
    for name in dict.fromkeys([module, f"{op}_tl"]):
        source = Path(popcorn.impls.__file__).with_name(f"{name}.py").read_text()
        if name == module:
            assert source.count(old) == 1, f"{module} has {source.count(old)} of {old!r}"
            source = source.replace(old, new)
        path = folder / f"{name}.py"
        path.write_text(source)
        spec = importlib.util.spec_from_file_location(f"popcorn.impls.{name}", path)
        sys.modules[spec.name] = loaded = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(loaded)
    return getattr(loaded, op)


if __name__ == "__main__":
    _check._MOST_FINDINGS = 1
    for number, (name, mutant) in enumerate(MUTANTS.items()):
        (folder := Path(sys.argv[1], str(number))).mkdir()
        findings = check(mutant[0], mutated(*mutant, folder), dtypes=[torch.float32]).findings
        print(json.dumps([name, findings]), flush=True)
