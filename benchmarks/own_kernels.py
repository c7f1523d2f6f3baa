"""Times Popcorn's own kernels beside eager PyTorch, torch.compile and every installed library, on a GPU.

    python benchmarks/own_kernels.py [OP ...] [--models N] [--without [OP/]NAME] [--json FILE] [--plot FILE]
    python benchmarks/own_kernels.py --load FILE --plot FILE

Each op is timed in bfloat16, forward and backward, at real models' sizes. An op that memory bounds gets enough rows to
move 256 MB forward. A fused loss is also timed at Llama 3.2 1B's training step, and a recurrence on packed sequences
and on a decoding step. Times are the device's, with a cold L2 cache. The limit is the longer of two times that are
measured in the same run: a copy of the bytes that must move, and a large matrix product's time for the FLOPs.
"""

import argparse
import contextlib
import functools
import itertools
import json
import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from contenders import COMPILED, compiled, loops_over_tokens

import popcorn
from popcorn._records.record import REFERENCE, stack_of
from popcorn._registry import BACKENDS, limit_facts, runner, unsupported
from popcorn._text import duration, table
from popcorn.bench._cases.grid import modes, real_cases, template
from popcorn.bench._cases.inputs import draw
from popcorn.bench._cases.sizes import is_valid, resize
from popcorn.bench._cases.text import parse_case
from popcorn.bench._devices import resolve_device
from popcorn.bench._timing.roofline import bytes_of_each_pass, flops
from popcorn.bench._timing.timer import Step, measure
from popcorn.bench._workers.run import TIMEOUT
from popcorn.bench._workers.schedule import runnable
from popcorn.bench._workers.turns import Lost, in_turns
from popcorn.impls import FIRST_PARTY
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec

EAGER, BARE = "eager", "bare products"
LEAST_TRAFFIC = 256e6
LLAMA_STEP = {"tokens": 8192, "vocab": 128256, "hidden": 2048, "target_hidden": 2048, "teacher_hidden": 2048}
# The factors of each fused loss's logits, by position.
PRODUCTS = {"linear_cross_entropy": [(0, 1)], "linear_kl_div": [(0, 2), (1, 3)], "linear_jsd": [(0, 2), (1, 3)]}
Row = dict[str, Any]
Job = tuple[str, Case, str]  # the op, the case and the contender


def _family(spec: Spec) -> str:
    if spec.name in PRODUCTS:
        return "fused losses"
    if not spec.flops:
        return "bound by memory"
    return "recurrences" if "initial_state" in spec.tensors else "others"


def cases_of(spec: Spec, models: int) -> list[Case]:
    """The longest case of a few models, evenly spread and ending with the largest."""
    real = real_cases(spec, modes(spec, template(spec, spec.options[0], torch.bfloat16))[0], "cuda")
    longest = {spec.model_dims(case): case for case in sorted(real, key=lambda case: spec.work(spec.facts(case)))}
    ordered = [longest[model] for model in dict.fromkeys(map(spec.model_dims, real))]
    picked = dict.fromkeys(ordered[math.ceil(len(ordered) * (i + 1) / models) - 1] for i in range(models))
    cases = [case if spec.flops else _large_enough(spec, case) for case in picked]
    if _family(spec) == "fused losses":
        cases.append(resize(spec, real[0], {name: LLAMA_STEP[name] for name, _ in real[0].dims}))
    elif _family(spec) == "recurrences":
        cases += _packed_and_decoding(spec, dict(cases[len(cases) // 2].dims))
    return list(dict.fromkeys(cases))


def _packed_and_decoding(spec: Spec, sizes: dict[str, int]) -> list[Case]:
    packed = modes(spec, template(spec, {**spec.options[0], "cu_seqlens": True}, torch.bfloat16))[0]
    stateful = {**spec.options[0], "initial_state": torch.float32, "output_final_state": True}
    step = template(spec, stateful, torch.bfloat16)
    return [
        resize(spec, packed, sizes | {"batch": 1, "seq": 8192, "boundaries": 9}),
        resize(spec, step, sizes | {"batch": 64, "seq": 1}),
    ]


def _large_enough(spec: Spec, case: Case) -> Case:
    times = math.ceil(LEAST_TRAFFIC / bytes_of_each_pass(spec, case)[0])
    larger = resize(spec, case, {spec.outermost: dict(case.dims)[spec.outermost] * times})
    return larger if is_valid(spec, larger) else case


def contenders(name: str, case: Case, device: torch.device, without: Iterable[str]) -> list[str]:
    op, stack = popcorn.KERNELS[name], stack_of(device)
    spec, left_out = op._spec, {REFERENCE, "inductor", *(x.removeprefix(f"{name}/") for x in without)}
    impls = [i for i in runnable(op, device.type, []) if not unsupported(spec, i, limit_facts(spec.facts(case), stack))]
    names = [impl.name for impl in impls if not left_out & {impl.name, impl.backend.name}]
    names += [label for label in (EAGER, COMPILED) if not loops_over_tokens(spec) and label not in left_out]
    return names + [BARE] * (name in PRODUCTS)


def bare_products(name: str, *args: Any) -> tuple[torch.Tensor, ...]:
    """The logits alone. Their backward pass is the two other products."""
    return tuple(args[x] @ args[weight].T for x, weight in PRODUCTS[name])


def prepare(job: Job, device: torch.device) -> Callable[[], Iterator[Row]]:
    name, case, label = job
    router = popcorn.KERNELS[name]._router
    spec = router.spec
    if label in (EAGER, COMPILED):
        fn = spec.reference if label == EAGER else compiled(spec)
    elif label == BARE:
        fn = functools.partial(bare_products, name)
    else:
        fn = runner(spec, router.implementations()[label])

    def step() -> Step:
        return Step(spec, fn, draw(spec, case, device), case.grad)

    def timed() -> Iterator[Row]:
        timing = measure(step())
        found = {"forward_ms": timing.fwd_ms, "backward_ms": timing.bwd_ms, "peak_bytes": timing.peak_bytes}
        yield {"op": name, "case": str(case), "contender": label, **found}

    if label not in (EAGER, BARE):
        step()()
    return timed


@functools.cache
def _ms_for_a_byte_and_a_flop(device: torch.device) -> tuple[float, float]:
    def clock(fn: Callable[[torch.Tensor], torch.Tensor], rows: int) -> float:
        x = torch.randn(rows, 8192, device=device, dtype=torch.bfloat16)
        return measure(Step(popcorn.KERNELS["sigmoid"]._spec, fn, {"x": x}, grad=False)).fwd_ms

    return clock(torch.clone, 2**15) / 2**30, clock(lambda x: x @ x, 8192) / (2 * 8192**3)


def limits_ms(spec: Spec, case: Case, device: torch.device) -> list[float]:
    """Of the forward pass and the backward."""
    per_byte, per_flop = _ms_for_a_byte_and_a_flop(device)
    forward = flops(spec, replace(case, grad=False))
    passes = zip(bytes_of_each_pass(spec, case), (forward, flops(spec, case) - forward), strict=True)
    return [max(moved * per_byte, computed * per_flop) for moved, computed in passes]


def run(options: argparse.Namespace) -> dict[str, Any]:
    device = resolve_device(options.device)
    if device.type != "cuda":
        raise SystemExit("Popcorn's own kernels need a GPU; --load shows an earlier run")
    names = options.ops or sorted({impl.op for backend in FIRST_PARTY for impl in BACKENDS[backend]._implementations})
    specs = [popcorn.KERNELS[name]._spec for name in names]
    cases = [(spec, case) for spec in specs for case in cases_of(spec, options.models)]
    found: dict[str, Any] = {"device": stack_of(device).device, "times": []}
    found["limits"] = [{"op": s.name, "case": str(c), "ms": limits_ms(s, c, device)} for s, c in cases]
    torch.cuda.empty_cache()
    jobs = [(s.name, case, label) for s, case in cases for label in contenders(s.name, case, device, options.without)]
    for row in in_turns(
        sorted(jobs, key=lambda job: not job[2].startswith("fla")), prepare, device, timeout=options.timeout
    ):
        if isinstance(row, Lost):
            print(f"{row.job[0]} {row.job[2]} on {row.job[1]}: {row.reason}", file=sys.stderr)
            continue
        found["times"].append(row)
        if options.json:
            options.json.write_text(json.dumps(found))
    return found


def by_case(found: dict[str, Any]) -> Iterator[Row]:
    """Each library's best form on each case, as its forward and backward times."""
    for limit in found["limits"]:
        best: dict[str, tuple[float, float]] = {}
        peaks = {}
        for row in (r for r in found["times"] if (r["op"], r["case"]) == (limit["op"], limit["case"])):
            library = row["contender"].partition(":")[0]
            library, times = "ours" if library in FIRST_PARTY else library, (row["forward_ms"], row["backward_ms"])
            if library not in best or sum(times) < sum(best[library]):
                best[library], peaks[library] = times, row["peak_bytes"]
        if ours := best.pop("ours", None):
            yield {**limit, "ours": ours, "peak_bytes": peaks["ours"], "bare": best.pop(BARE, None), "peers": best}


def _lead(row: Row) -> float | None:
    return min(map(sum, row["peers"].values())) / sum(row["ours"]) if row["peers"] else None


def _sizes(row: Row) -> str:
    return ",".join(word for word in row["case"].split(",") if word.partition("=")[2].isdecimal())


def report_fused_losses(rows: list[Row]) -> None:
    body = []
    for row in (row for row in rows if row["bare"]):
        spec = popcorn.KERNELS[row["op"]]._spec
        sizes = dict(parse_case(spec, row["case"]).dims)
        beyond = row["peak_bytes"] - 2 * (sizes["tokens"] + sizes["vocab"]) * sizes["hidden"]
        body.append((row["op"], _sizes(row), f"{sum(row['ours']) / sum(row['bare']):.2f}", f"{beyond / 2**30:.2f} GiB"))
    if body:
        print(f"\n{table([('op', 'sizes', f'ours/{BARE}', 'beyond inputs and gradients'), *body])}")


def report(rows: list[Row]) -> None:
    peers = sorted({peer for row in rows for peer in row["peers"]}, key=lambda name: (name != EAGER, name))
    body = []
    for row in rows:
        passes = [*zip(row["ms"], row["ours"], strict=True), (sum(row["ms"]), sum(row["ours"]))]
        shares = [f"{limit / time:.0%}" if time else "-" for limit, time in passes]
        if popcorn.KERNELS[row["op"]]._spec.flops:  # a fused loss does its backward's products in its forward pass
            shares[:2] = "-", "-"
        times = (duration(sum(row["peers"][peer])) if peer in row["peers"] else "-" for peer in peers)
        lead = f"{_lead(row):.2f}" if row["peers"] else "-"
        body.append((row["op"], _sizes(row), duration(sum(row["ours"])), *shares, lead, *times))
    print(table([("op", "sizes", "ours", "limit/forward", "/backward", "/both", "best peer/ours", *peers), *body]))


def report_families(rows: list[Row]) -> None:
    families = defaultdict(list)
    for row in rows:
        if lead := _lead(row):
            families[_family(popcorn.KERNELS[row["op"]]._spec)].append(lead)
    lines: list[tuple[str, ...]] = [("ops", "cases", "best peer/ours", "at worst", "cases over 3% slower")]
    for family, leads in families.items():
        mean, losses = statistics.geometric_mean(leads), sum(lead < 1 / 1.03 for lead in leads)
        lines.append((family, str(len(leads)), f"{mean:.2f}", f"{min(leads):.2f}", str(losses)))
    print(f"\n{table(lines)}")


def plot(rows: list[Row], device: str, path: Path) -> None:
    from matplotlib.figure import Figure

    ops = list(dict.fromkeys(row["op"] for row in rows))
    figure = Figure(figsize=(8.5, 1.4 + 0.21 * len(ops)), layout="constrained")
    axes = figure.subplots()
    markers = itertools.cycle("s^vD<>PXph*")
    for name in [*sorted({peer for row in rows for peer in row["peers"]}), "ours"]:
        points = []
        for place, op in enumerate(ops):
            own = [(sum(r["ms"]), {**r["peers"], "ours": r["ours"]}.get(name)) for r in rows if r["op"] == op]
            with contextlib.suppress(statistics.StatisticsError):  # it lacks the op
                points.append((statistics.geometric_mean(100 * ms / sum(times) for ms, times in own if times), place))
        style = {"color": "black", "s": 34} if name == "ours" else {"marker": next(markers), "s": 22, "alpha": 0.75}
        axes.scatter(*zip(*points, strict=True), label="Popcorn" if name == "ours" else name, **style)
    axes.set_yticks(range(len(ops)), ops, fontsize=8)
    axes.set(
        ylim=(len(ops) - 0.4, -0.6), xlim=(0, None), xlabel=f"Share of the limit, forward and backward (%), {device}"
    )
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=6, fontsize=8, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="*", metavar="OP")
    parser.add_argument("--models", type=int, default=3, help="how many models' sizes for each op")
    parser.add_argument("--without", action="append", default=[], metavar="[OP/]NAME", help="leave a contender out")
    parser.add_argument("--device")
    parser.add_argument("--timeout", type=float, default=TIMEOUT, help="seconds for one job to compile and tune")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every time here")
    parser.add_argument("--load", type=Path, metavar="FILE", help="show what --json wrote, and time nothing")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="needs matplotlib")
    options = parser.parse_args()
    found = json.loads(options.load.read_text()) if options.load else run(options)
    report(rows := list(by_case(found)))
    report_families(rows)
    report_fused_losses(rows)
    if options.plot:
        plot([row for row in rows if row["ours"][1]], found["device"], options.plot)


if __name__ == "__main__":
    main()
