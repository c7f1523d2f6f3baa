import itertools
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import Tensor

import popcorn
from popcorn._dispatch import index_guard, index_kernel
from popcorn._dispatch.index_guard import Limits
from popcorn._runtime import driver
from popcorn.bench._cases.grid import edge_cases, template
from popcorn.bench._cases.inputs import draw
from popcorn.kernels import attn_varlen, cross_entropy, embedding
from popcorn.spec import Float, Int, indices_into, lengths_up_to
from runtime import ptx
from runtime.stand_in import Driver

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
INDEXED = [
    (name, param.name)
    for name, op in popcorn.KERNELS.items()
    for param in op._spec.tensors.values()
    if param.type.label == "Int" and param.name not in ("slots", "counts", "seeds")  # any value of these is valid
]


@pytest.mark.parametrize(("name", "argument"), INDEXED)
def test_no_backend_is_given_bad_offsets_or_indices_on_a_warm_call(name, argument):
    op, calls = popcorn.KERNELS[name], []
    options = {argument: True} if op._spec.tensors[argument].type.optional else {}
    (case,) = edge_cases(op._spec, template(op._spec, options, torch.float32), ["small"])
    arguments = draw(op._spec, case, torch.device("cpu"))
    op.register("unchecked")(lambda *values: calls.append(1))
    with torch.no_grad():
        for _ in range(2):
            op(**arguments, backend="unchecked")
        for bad in (-2, 10**6):
            arguments[argument].data.view(-1)[-1] = bad  # which no version counter shows
            with pytest.raises(ValueError, match=rf"{name}: {argument} must .* got {bad} at {argument}\["):
                op(**arguments, backend="unchecked")
    assert len(calls) == 2


def own_op():
    @popcorn.kernel(derived={"cells": lambda slots, hidden: slots * hidden})
    def pick(
        x: Float[Tensor, "slots hidden"],
        at: Int[Tensor, "tokens", indices_into("cells", ignoring=-1)],
        used: Int[Tensor, "tokens", lengths_up_to("slots")],
    ) -> Tensor:
        return x.flatten()[at] * used

    return pick


@pytest.mark.parametrize("compiled", [False, True])
def test_a_users_op_is_checked_at_each_calls_sizes(compiled):
    pick = own_op()
    torch._dynamo.reset()
    run = torch.compile(lambda *args: pick(*args), fullgraph=True, dynamic=True, backend="aot_eager")
    run = run if compiled else pick
    for slots in (3, 5):
        x, at, used = torch.randn(slots, 4), torch.tensor([-1, 4 * slots - 1]), torch.tensor([0, slots])
        assert torch.equal(run(x, at, used), pick.reference(x, at, used))
        with pytest.raises(ValueError, match=rf"pick: at must .* got -2 at at\[0\] with cells={4 * slots}"):
            run(x, at - 1, used)
        with pytest.raises(ValueError, match=rf"pick: used must .* with slots={slots}"):
            run(x, at, used + 1)


def test_a_domain_must_name_a_dimension_of_its_op():
    def pick(x: Float[Tensor, "slots"], at: Int[Tensor, "tokens", indices_into("slot")]) -> Tensor:
        return x[at]

    with pytest.raises(TypeError, match="slot is not a parameter"):
        popcorn.kernel(pick)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_reference_asserts_with_pytorchs_own_ops(strict):
    class Loss(torch.nn.Module):
        def forward(self, logits, labels):
            return cross_entropy(logits, labels, backend="torch")

    logits, labels = torch.randn(3, 8), torch.tensor([7, -100, 0])
    program = torch.export.export(Loss(), (logits, labels), strict=strict)
    assert not any("popcorn" in str(node.target) for node in program.graph.nodes)
    assert torch.equal(program.module()(logits, labels), Loss()(logits, labels))
    with pytest.raises(RuntimeError, match="cross_entropy: labels must"):
        program.module()(logits, labels + 1)


@pytest.fixture
def gpu(monkeypatch):
    """A driver that interprets the kernel, in blocks of 4 threads. `failures` gets its messages."""
    gpu = Driver(monkeypatch)
    gpu.failures = set()
    monkeypatch.setattr(index_kernel, "_THREADS", 4)
    monkeypatch.setattr(index_kernel, "_MOST_BLOCKS", 2)
    monkeypatch.setattr(index_kernel, "runs_on", lambda device: True)
    monkeypatch.setattr(
        driver, "load", lambda image, _, device, codes: gpu.function(ptx.kernel(image.decode(), 4, gpu.failures), codes)
    )
    yield gpu
    index_kernel._launch.cache_clear()


def is_valid(rows, highest, ignored, step):
    if step:
        return all(r == sorted(r) and (r[0], r[-1]) == (0, highest) and not any(n % step for n in r) for r in rows)
    return all(0 <= n <= highest or n == ignored for n in itertools.chain(*rows))


def test_the_kernel_and_pytorchs_ops_agree_with_the_definition(gpu):
    rng, verdicts = random.Random(0), []
    for _ in range(400):
        shape, step = rng.choice([(), (1,), (2,), (11,), (3, 4), (2, 3, 3)]), rng.choice([0, 0, 1, 3])
        limits = Limits(12, 12 if step else rng.choice([12, 13, -100]), step)
        x = torch.randint(5, shape or (1,), dtype=rng.choice([torch.int32, torch.int64])).sort().values * 3
        x[..., 0], x[..., -1] = 0, 12
        if rng.random() < 0.6:
            x.view(-1)[rng.randrange(x.numel())] = rng.choice([-100, -1, 0, 4, 9, 13, torch.iinfo(x.dtype).min])
        expected = is_valid(x.view(-1, x.shape[-1]).tolist(), *limits)
        if not shape and not step:
            x = x[0]
        elif rng.random() < 0.5:
            x = x.new_full((*x.shape[:-1], x.shape[-1] + 1, 2), -7)[..., 1:, 0].copy_(x)
        gpu.failures.clear()
        index_kernel.launcher([(0, x, limits, "bad")])([x])
        assert (not gpu.failures) == index_guard.valid_entries(x, limits).all() == expected, (x, limits)
        verdicts.append(expected)
    assert 100 < sum(verdicts) < 300


def test_one_launch_checks_all_of_a_calls_tensors_and_names_the_bad_one(gpu):
    attn_varlen.register("unchecked")(lambda *values: None)
    q, good = torch.randn(6, 1, 8), torch.tensor([0, 2, 6], dtype=torch.int32)
    for count, offsets in enumerate([good, good, good - 1], 1):
        assert not gpu.failures
        attn_varlen(q, q, q, good, cu_seqlens_k=offsets, backend="unchecked")
        assert len(gpu.launches) == count
    (message,) = gpu.failures
    assert message.startswith("attn_varlen: cu_seqlens_k must")


def test_calls_are_still_checked_where_the_driver_refuses_the_kernel(gpu, monkeypatch):
    def refuse(*_):
        raise driver.DriverError("CUDA_ERROR_JIT_COMPILATION_DISABLED")

    monkeypatch.setattr(driver, "load", refuse)
    with pytest.raises(ValueError, match="embedding: indices must"):
        embedding(torch.randn(4, 8), torch.tensor([[4]]))
    with pytest.raises(RuntimeError, match="embedding: indices must"):
        index_guard.assert_on_device(embedding._spec, "indices", torch.tensor([[4]]), Limits(3, 3, 0))


def test_the_kernel_assembles(tmp_path):
    ptxas = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin/ptxas"
    (tmp_path / "check.ptx").write_text(index_kernel.source([(4, "a − b"), (8, "c")]))
    subprocess.run([ptxas, "-arch=sm_90", "check.ptx"], cwd=tmp_path, check=True)


ON_A_GPU = """
import sys, torch
from popcorn.kernels import cross_entropy

def inputs(tokens):
    return torch.randn(tokens, 512, device="cuda"), torch.zeros(tokens, dtype=torch.int64, device="cuda")

way = sys.argv[1]
run = lambda *args: cross_entropy(*args, backend="torch" if way == "compiled" else "popcorn")
run = torch.compile(run, fullgraph=True) if way == "compiled" else run
logits, labels = inputs(64)
for _ in range(12):
    run(logits, labels)
if way == "captured":
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run(logits, labels)
    run = lambda *args: graph.replay()
elif way == "new size":
    logits, labels = inputs(80)
torch.cuda.synchronize()
torch.cuda.set_sync_debug_mode("error")
run(logits, labels)
torch.cuda.set_sync_debug_mode("default")
torch.cuda.synchronize()
print("valid labels passed", flush=True)
labels[-1] = 512
run(logits, labels)
torch.cuda.synchronize()
"""


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("way", ["replayed", "new size", "captured", "compiled"])
def test_a_gpu_asserts_without_a_stall(way):
    done = subprocess.run([sys.executable, "-c", ON_A_GPU, way], capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert "valid labels passed" in output, output
    assert done.returncode
    assert "cross_entropy: labels must" in output, output
