"""`popcorn demo`."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch

from popcorn._cli.common import command, find_device, print_json, print_rows
from popcorn._cli.measure import execute_with_progress
from popcorn._config import config
from popcorn._records import store
from popcorn._records.record import REFERENCE, stack_of
from popcorn._text import duration
from popcorn.bench._cases.inputs import draw
from popcorn.bench._cases.text import parse_case
from popcorn.bench._workers.run import Settings
from popcorn.bench._workers.schedule import plan, runnable
from popcorn.impls.stock import STOCK
from popcorn.kernels._op import KERNELS, Op
from popcorn.spec._binding import differentiable
from popcorn.spec._case import Case

_CASES = {
    "cpu": {
        "layer_norm": "rows=512,hidden=768,x+weight+bias=fp32,grad",
        "cross_entropy": "tokens=64,vocab=8192,logits=fp32,labels=int64,grad",
        "attn": "batch=1,seq=512,q_heads=4,kv_heads=2,head_dim=32,q+k+v=fp32,causal=true,grad",
        "gated_delta_rule": "batch=1,seq=256,heads=2,key_dim=32,value_dim=32,q+k+v+g+beta=fp32,grad",
    },
    "cuda": {
        "rms_norm": "rows=8192,hidden=4096,x+weight=bf16,grad",
        "swiglu": "rows=4096,hidden=14336,a+b=bf16,grad",
        "cross_entropy": "tokens=2048,vocab=32000,logits=bf16,labels=int64,grad",
        "attn": "batch=2,seq=1024,q_heads=16,kv_heads=4,head_dim=128,q+k+v=bf16,causal=true,grad",
    },
}


def add_to(commands: Any) -> None:
    command(commands, "demo", demo).add_argument("--device", metavar="D", help="the GPU by default, if there is one")


def demo(options: argparse.Namespace) -> None:
    """Measure a few ops on this machine, and show who wins.

    Everything shown is measured now, forward and backward. Nothing is kept. With --json, it also says why each
    other backend lost.
    """
    device = find_device(options.device)
    cases = {KERNELS[name]: parse_case(KERNELS[name]._spec, text) for name, text in _CASES[device.type].items()}
    quick = {impl.backend.name for op in cases for impl in runnable(op, device.type, []) if not impl.backend.slow_start}
    with (
        tempfile.TemporaryDirectory() as scratch,
        config(cache_dir=scratch, skip_reports=True, validate=False, bench=False, measure=False, plan=False),
    ):
        todo = plan({op: {case: 0} for op, case in cases.items()}, stack_of(device), sorted(quick), [])
        execute_with_progress(todo, Settings(device, store.local_store(Path(scratch))))
        decisions = [_decision(op, case, device) for op, case in cases.items()]
    if options.json:
        return print_json(decisions)
    print(f"Graded against float64, then timed forward and backward, on {stack_of(device).device}:\n")
    print_rows([_row(decision) for decision in decisions])
    print("\nSpeed-up is over the op's plain PyTorch reference; stock is PyTorch's own function, where it has one.")
    return print("`popcorn explore` shows the recorded results of every op, by size and device.")


def _decision(op: Op[Any], case: Case, device: torch.device) -> dict[str, Any]:
    arguments = draw(op._spec, case, device)
    for tensor in differentiable(op._spec, arguments).values():
        tensor.requires_grad_()
    return op.explain(**arguments).as_dict()


def _row(decision: dict[str, Any]) -> dict[str, str]:
    costs = {candidate["name"]: candidate["cost_ms"] for candidate in decision["candidates"] if candidate["cost_ms"]}
    best, reference = costs.get(decision["winner"]), costs.get(REFERENCE)
    stock = min((cost for name, cost in costs.items() if name.partition(":")[0] == STOCK.name), default=None)
    return {
        "op": decision["op"],
        "winner": decision["winner"],
        "time": duration(best),
        "stock": duration(stock),
        "reference": duration(reference),
        "speed-up": f"{reference / best:.2f}x" if best and reference else "-",
    }
