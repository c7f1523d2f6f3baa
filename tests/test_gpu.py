"""What only a GPU can show. The shipped records cover the kernels' numerics."""

import subprocess
import sys
import warnings

import pytest
import torch

import popcorn
from popcorn._registry import runner
from popcorn.bench._cases.grid import modes, real_cases, template
from popcorn.bench._cases.inputs import draw
from popcorn.bench._grading.problem import Problem
from popcorn.bench._timing.timer import is_shared
from popcorn.kernels import cross_entropy, rms_norm, softmax

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CUDA = torch.device("cuda", 0)
FIRST_OPS = [
    *("rms_norm", "add_rms_norm", "layer_norm", "swiglu", "softmax", "rope"),
    *("cross_entropy", "linear_cross_entropy", "attn", "gated_delta_rule"),
]


def randn(*shape):
    return torch.randn(shape, device=CUDA, dtype=torch.bfloat16)


@pytest.mark.parametrize("name", FIRST_OPS)
def test_shipped_records_give_a_right_kernel_for_training(name):
    op = popcorn.KERNELS[name]
    spec = op._spec
    cases = real_cases(spec, modes(spec, template(spec, spec.options[0], torch.bfloat16))[0], "cuda")
    case = sorted(cases, key=lambda c: spec.work(spec.facts(c)))[len(cases) * 2 // 3]
    case = case.resized(**{dim: n - 3 for dim, n in case.dims if dim in spec.varying and n > 64})
    problem = Problem(spec, draw(spec, case, CUDA), grad=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", popcorn.UnvalidatedWarning)
        assert problem.attempt(op) <= 1
    explanation = op.explain(**problem.copies())
    print(explanation)
    assert explanation.winner != "torch"


def test_first_party_kernels_can_be_captured_in_a_graph():
    x, weight = randn(8, 512), randn(512)
    rms_norm["popcorn"](x, weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = rms_norm["popcorn"](x, weight)
    x.copy_(randn(8, 512))
    graph.replay()
    assert torch.equal(y, rms_norm["popcorn"](x, weight))


def test_no_check_runs_during_graph_capture(tmp_path):
    x = randn(8, 520)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = softmax(x, validate=True)
    graph.replay()
    torch.testing.assert_close(y, softmax.reference(x))
    assert not list(tmp_path.rglob("*.parquet"))


def test_first_call_check_admits_a_kernel_on_another_stack(monkeypatch, tmp_path):
    from popcorn._dispatch import call
    from popcorn._records.record import stack_of
    from popcorn.bench._grading import grader

    def newer(device):
        return type(stack_of(device))(**{**vars(stack_of(device)), "triton": "99"})

    monkeypatch.setattr(call, "stack_of", newer)
    monkeypatch.setattr(grader, "stack_of", newer)
    x, weight = randn(4, 2048, 4096).requires_grad_(), randn(4096).requires_grad_()
    assert rms_norm.explain(x, weight).as_dict()["candidates"][0]["evidence"] == "carried"
    state = torch.cuda.get_rng_state()
    torch.utils.checkpoint.checkpoint(rms_norm, x, weight, use_reentrant=False).sum().backward()
    assert torch.equal(state, torch.cuda.get_rng_state())
    after = rms_norm.explain(x, weight)
    assert (after.as_dict()["candidates"][0]["evidence"], after.winner != "torch") == ("checked", True)
    assert list(tmp_path.rglob("*.parquet"))


def test_another_process_on_the_gpu_is_noticed():
    assert not is_shared(CUDA)
    hog = "import torch\nx = torch.ones(8192, 8192, device='cuda')\nwhile True: print((x @ x).sum().item(), flush=True)"
    with subprocess.Popen([sys.executable, "-c", hog], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            noticed = [is_shared(CUDA) for _ in range(10)]
        finally:
            process.kill()
    assert sum(noticed) >= 8


def test_the_loss_kernel_reads_nothing_for_a_label_outside_the_vocabulary():
    """Dispatch refuses such labels, but its assertion on the device doesn't stop kernels that are already queued."""
    labels = torch.tensor([3, 10**9, -7], device=CUDA)
    kernel = runner(cross_entropy._spec, cross_entropy._router.implementations()["popcorn"])
    losses = kernel(*cross_entropy._values((randn(3, 100), labels), {"reduction": "none"}))
    assert losses.isnan().tolist() == [False, True, True]


FIRST_RUNS = """
import torch, triton, triton.language as tl, popcorn
from popcorn.spec import Float

@popcorn.kernel
def running_sum(x: Float[torch.Tensor, "... hidden"]):
    return torch.stack([x[..., : i + 1].sum(-1) for i in range(x.shape[-1])], -1)

@triton.jit
def scan(x, y, width, stray, BLOCK: tl.constexpr):
    at, inside = tl.program_id(0).to(tl.int64) * width + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < width
    tl.store(y + at + stray, tl.cumsum(tl.load(x + at, inside, 0.0), 0), inside)

def launch(x, stray):
    x = x.contiguous()
    y, width = torch.empty_like(x), x.shape[-1]
    scan[(x.numel() // width,)](x, y, width, stray, triton.next_power_of_2(width))
    return y

running_sum.register("right")(lambda x: launch(x, 0))
running_sum.register("wild")(lambda x: launch(x, 2**40))
x = torch.randn(512, 256, device="cuda")
for _ in range(12):
    torch.testing.assert_close(running_sum(x), x.cumsum(-1), atol=1e-4, rtol=1e-4)
print({c["name"]: c["evidence"] for c in running_sum.explain(x).as_dict()["candidates"]})
"""


def test_a_scripts_triton_kernel_is_measured_and_its_illegal_access_ends_nothing(tmp_path):
    (tmp_path / "train.py").write_text(FIRST_RUNS)
    done = subprocess.run([sys.executable, tmp_path / "train.py"], capture_output=True, text=True)
    assert done.stdout.strip() == str({"right": "checked", "torch": "reference", "wild": "failed"}), done.stderr


@pytest.mark.measures
def test_measuring_does_not_exhaust_the_memory_of_a_job_that_fits(monkeypatch):
    monkeypatch.setenv("POPCORN_SKIP_REPORTS", "1")
    x = randn(2**16, 4096)
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(CUDA).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2.2 * x.nbytes) / total)
    try:
        with warnings.catch_warnings(action="ignore"):
            for _ in range(8):
                assert softmax(x).shape == x.shape
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
