"""The driver and replay, on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import popcorn
from popcorn._dispatch.router import _REPLAY_FROM
from popcorn._registry import IMPLEMENTATIONS
from popcorn._runtime import launch, replay
from popcorn._runtime.recording import Unrepeatable
from popcorn.bench._cases.grid import edge_cases, modes, template
from popcorn.bench._cases.inputs import draw
from popcorn.bench._cases.sizes import edge
from popcorn.bench._grading.grader import Grader
from popcorn.impls import FIRST_PARTY
from popcorn.kernels import rms_norm
from popcorn.spec._binding import differentiable
from runtime.replays import compare
from support.sorts import loss_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CUDA = torch.device("cuda", 0)
OWN_KERNELS = [
    pytest.param(impl, id=f"{op}-{name}")
    for op, impls in sorted(IMPLEMENTATIONS.items())
    for name, impl in impls.items()
    if impl.backend.name in FIRST_PARTY
]


@pytest.mark.parametrize("impl", OWN_KERNELS)
def test_a_replay_gives_the_same_bits(impl):
    spec = popcorn.KERNELS[impl.op]._spec
    templates = [template(spec, options, torch.bfloat16) for options in spec.options]
    sized = [case for base in templates for case in edge_cases(spec, base, ("aligned", "odd"))]
    for case in modes(spec, next(filter(Grader(spec, impl, CUDA).accepts, sized))):
        try:
            compare(spec, impl, case, CUDA)
        except Unrepeatable as reason:
            pytest.skip(f"is not replayed, for {reason}")


@pytest.mark.parametrize("name", ["rms_norm", "add_rms_norm", "softmax", "rope", "cross_entropy"])
def test_second_derivatives_of_a_replay_are_the_references(name):
    op = popcorn.KERNELS[name]
    arguments = draw(op._spec, edge(op._spec, template(op._spec, op._spec.options[0], torch.float32), "small"), CUDA)
    leaves = [x.requires_grad_() for x in differentiable(op._spec, arguments).values()]

    def penalty(backend):
        first = torch.autograd.grad(loss_of(op(**arguments, backend=backend)), leaves[0], create_graph=True)
        return first, torch.autograd.grad(loss_of(first), leaves, materialize_grads=True)

    expected = penalty("torch")
    for _ in range(_REPLAY_FROM + 2):
        torch.testing.assert_close(penalty("popcorn"), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("how", ["descriptor", "early"])
def test_other_kinds_of_launch_are_replayed(how):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs Hopper")
    from runtime import kernels

    run, x = getattr(kernels, how), torch.randn(256, 64, device=CUDA)
    run(x.cos())
    assert torch.equal(run(x), 4 * x)
    replayed = replay.record(run, (x.sin(),))
    assert torch.equal(replayed(x), 4 * x)
    for first_work in run, replayed:
        with ThreadPoolExecutor(1) as new_thread:  # which has no context yet
            assert torch.equal(new_thread.submit(first_work, x).result(), 4 * x)


def inputs(device=CUDA):
    return [torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True) for shape in ((8, 512), (512,))]


def step(x, weight):
    y = rms_norm(x, weight, backend="popcorn")
    return y.detach(), *torch.autograd.grad(y, (x, weight), x.detach())


def warm(*args):
    for _ in range(_REPLAY_FROM + 2):
        step(*args)


def through_triton(*args):
    knobs, seen = pytest.importorskip("triton").knobs.runtime, []
    knobs.launch_enter_hook.add(hook := lambda metadata: seen.append(metadata))
    try:
        results = step(*args)
    finally:
        knobs.launch_enter_hook.remove(hook)
    assert len(seen) >= 2
    return results


def assert_same(found, expected):
    assert all(map(torch.equal, found, expected))


def test_the_driver_and_a_replay_agree_with_tritons_launcher(monkeypatch):
    args = inputs()
    expected = through_triton(*args)
    assert_same(step(*args), expected)
    warm(*inputs())
    assert_same(through_triton(*args), expected)
    monkeypatch.delattr(launch.Launcher, "__call__")
    assert_same(step(*args), expected)


@pytest.mark.parametrize("replayed", [False, True])
def test_a_new_thread_can_launch(replayed):
    args = inputs()
    warm(*args) if replayed else step(*args)
    expected = step(*args)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: step(*args), range(4)):
            assert_same(found, expected)


def test_a_replayed_step_can_be_captured():
    static, stream, graph = inputs(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        warm(*static)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(*static)
    args = inputs()
    for x, new in zip(static, args, strict=True):
        x.data.copy_(new)
    graph.replay()
    assert_same(captured, through_triton(*args))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_replay_runs_on_the_tensors_device():
    args = inputs(torch.device("cuda", 1))
    warm(*args)
    assert_same(step(*args), through_triton(*args))
    assert torch.cuda.current_device() == 0
