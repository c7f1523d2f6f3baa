"""The compiler and CUDA graphs, on a GPU."""

import threading

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from popcorn.kernels import add_rms_norm, attn, gated_delta_rule, linear_cross_entropy, rms_norm, swiglu
from support.sorts import step

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning"),
]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    counters.clear()


def block(x, gain, projection, rows="popcorn", mixer="aten:flash"):
    h = rms_norm(x, gain, backend=rows)
    q, k, v = (h @ projection).unflatten(-1, (3, 4, 64)).unbind(2)
    h, total = add_rms_norm(attn(q, k, v, causal=True, backend=mixer).flatten(2), x, gain, backend=rows)
    return swiglu(h, total, backend=rows)


def exact(*args):
    return block(*(x.float() for x in args), rows="torch", mixer="torch")


def inputs(seq=128, grad=True):
    tensors = torch.randn(2, seq, 256), 1 + torch.randn(256) / 4, torch.randn(256, 768) / 16
    return [x.to("cuda", torch.bfloat16).requires_grad_(grad) for x in tensors]


def assert_near(found, expected):
    for a, b in zip((found[0], *found[1]), (expected[0], *expected[1]), strict=True):
        assert (a.float() - b.float()).norm() <= 0.05 * b.float().norm()


@pytest.mark.parametrize("backends", [("popcorn", "aten:flash"), (None, None)], ids=["forced", "automatic"])
def test_a_compiled_block_trains_at_every_length(backends):
    compiled = torch.compile(lambda *args: block(*args, *backends), fullgraph=True, dynamic=True)
    for seq in (136, 200):
        assert_near(step(compiled, *(args := inputs(seq))), step(exact, *args))


@pytest.mark.parametrize("grad", [False, True])
def test_reduce_overhead_replays_with_new_values(grad):
    compiled = torch.compile(block, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # warm-up, capture and two replays
        torch.compiler.cudagraph_mark_step_begin()
        assert_near(step(compiled, *(args := inputs(grad=grad))), step(exact, *args))
    assert grad or not counters["inductor"]["cudagraph_skips"]


def test_reduce_overhead_leaves_out_calls_that_read_integers_on_the_host():
    def packed(q, gates, head, offsets, labels):
        h = gated_delta_rule(q, q, q.cos(), -gates, gates, cu_seqlens=offsets).flatten(2)[0]
        return linear_cross_entropy(h.sin(), head, labels, backend="chunked")

    compiled = torch.compile(packed, fullgraph=True, mode="reduce-overhead")
    for cut in (5, 20, 33, 40):
        q = torch.nn.functional.normalize(torch.randn(1, 48, 2, 32), dim=-1)
        args = q, torch.rand(1, 48, 2), torch.randn(100, 64), torch.tensor([0, cut, 48]), torch.randint(100, (48,))
        args = [x.cuda() for x in args]
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(compiled(*args), packed(*args), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("compile_it", [False, True], ids=["eager", "compiled"])
def test_a_whole_training_step_can_be_captured(compile_it):
    fn, static = torch.compile(block, fullgraph=True) if compile_it else block, inputs()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            step(fn, *static)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(fn, *static)
    args = inputs()
    with torch.no_grad():
        for x, new in zip(static, args, strict=True):
            x.copy_(new)
    graph.replay()
    assert_near(captured, step(exact, *args))


def test_a_compiled_block_launches_the_kernels_of_an_eager_one_once_they_are_replayed():
    def launched(fn):
        for _ in range(12):
            assert_near(step(fn, *args), expected)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            step(fn, *args)
        return sorted(event.name for event in profile.events() if event.device_type.name == "CUDA")

    def gated(x, gain, backend="popcorn"):
        return swiglu(rms_norm(x, gain, backend=backend), x.cos(), backend=backend)

    args = inputs()[:2]
    expected = step(gated, *args, backend="torch")
    assert launched(torch.compile(gated, fullgraph=True, backend="aot_eager")) == launched(gated) != []


@pytest.mark.parametrize("multithreading", [False, True])
def test_a_kernels_backward_runs_on_the_thread_of_the_compiled_one(multithreading):
    threads = []

    def noted(y):
        y.register_hook(lambda grad: threads.append(threading.get_ident()))
        return y

    rms_norm.register("noted")(lambda x, weight, eps: noted(rms_norm.reference(x, weight, eps=eps)))
    compiled = torch.compile(lambda *args: rms_norm(*args, backend="noted"), fullgraph=True, backend="aot_eager")
    with torch.autograd.set_multithreading_enabled(multithreading):
        noted(compiled(*inputs()[:2])).sum().backward()
    assert threads == threads[:1] * 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_scope_reaches_the_recomputation_on_autograds_thread(reentrant):
    calls = []

    @rms_norm.register("counted")
    def counted(x, weight, eps):
        calls.append(None)
        return rms_norm.reference(x, weight, eps=eps)

    x, gain, _ = inputs()
    with rms_norm["counted"]:
        y = checkpoint(rms_norm, x, gain, use_reentrant=reentrant)
    y.sum().backward()
    assert len(calls) == 2


def test_second_derivatives_go_around_triton_and_flash_kernels():
    def penalty(fn, *args):
        (first,) = torch.autograd.grad(fn(*args).float().square().mean(), args[0], create_graph=True)
        return first, torch.autograd.grad(first.float().square().sum(), args)

    args = inputs(32)
    for a, b in zip(*((first, *rest) for first, rest in (penalty(block, *args), penalty(exact, *args))), strict=True):
        assert (a.float() - b.float()).norm() <= 0.1 * b.float().norm()
