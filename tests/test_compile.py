import gc
import io
import subprocess
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import popcorn
from popcorn import DispatchError
from popcorn._compile import fusion
from popcorn._compile.boundary import Options
from popcorn._dispatch import reference_trace as trace
from popcorn._selection.estimate import Estimate
from popcorn._selection.ranking import Verdict
from popcorn.bench._cases.grid import real_cases, template
from popcorn.kernels import attn, gated_delta_rule, linear_cross_entropy, rms_norm
from support.records import record
from support.sorts import SORTS, Sorts, formula, inputs, loss_of, step
from support.toy import Spy

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


@pytest.fixture
def sorts():
    return Sorts()


def whole(fn, backend="aot_eager", **options):
    return torch.compile(fn, fullgraph=True, backend=backend, **options)


def crosses(counter):
    return [any("popcorn" in str(node.target) for node in graph.graph.nodes) for graph in counter.graphs]


def recurrent(seq, batch=2, grad=True):
    q, k, v = (torch.randn(batch, seq, 2, 8) / 3 for _ in range(3))
    tensors = q, k, v, -torch.rand(batch, seq, 2), torch.rand(batch, seq, 2)
    return [x.requires_grad_(grad) for x in tensors]


@pytest.mark.parametrize("sort", SORTS)
def test_a_kernel_with_evidence_runs_once_for_each_step_at_any_length(sorts, sort):
    sorts.add(sort)
    for rows in (2, 5, 20, 41, 64):  # the backward is tried once for each power of two
        sorts.op(*inputs(rows), scale=0.7, validate=rows in (2, 64))
    compiled = whole(lambda x, weight, scale: sorts.op(x.cos(), weight, scale), dynamic=True)
    for rows in (7, 19, 40):
        x, weight = inputs(rows)
        sorts.calls.clear()
        with torch._dynamo.config.patch(error_on_recompile=rows > 7):
            assert_close(step(compiled, x, weight, 0.7), step(lambda x, w: formula(x.cos(), w, 0.7), x, weight))
        assert sorts.calls[sort] == 1


def test_inductor_may_reuse_buffers_around_a_kernel(sorts):
    for sort in SORTS:
        sorts.add(sort)

    def layers(ops, x, weight):
        for op in ops:
            y, length = op(x.sin() + 1, weight)
            x = (y * 2 + length[..., None]).cos()
        return x

    x, weight = inputs(out=8)
    compiled = whole(lambda x, weight: layers([sorts.op[sort] for sort in SORTS], x, weight), "inductor")
    assert_close(step(compiled, x, weight), step(lambda *args: layers([formula] * 3, *args), x, weight))
    assert [sorts.calls[sort] for sort in SORTS] == [1, 1, 1]


@pytest.mark.measures
def test_a_kernel_without_evidence_is_measured_in_the_first_run(sorts):
    sorts.add("plain", portable=True)
    counter, args = CompileCounterWithBackend("eager"), inputs()
    assert_close(whole(lambda *args: sorts.op(*args), counter)(*args), formula(*args))
    assert crosses(counter) == [True]
    assert sorts.calls["plain"]


def test_with_measuring_off_the_compiler_gets_the_reference(sorts, monkeypatch):
    monkeypatch.setenv("POPCORN_MEASURE", "0")
    sorts.add("plain")
    counter, args = CompileCounterWithBackend("eager"), inputs()
    with pytest.warns(popcorn.UnvalidatedWarning, match="no kernel has passed"):
        assert_close(whole(lambda *args: sorts.op(*args), counter)(*args), formula(*args))
    assert (crosses(counter), sorts.calls) == ([False], {})


def test_a_first_call_check_runs_on_the_real_tensors_and_bars_a_wrong_kernel(sorts):
    wrong = []

    def kernel(x, weight):
        return formula(x, weight, 1.1 if wrong else 1.0)

    sorts.op.register("portable", portable=True)(kernel)
    sorts.op(*inputs(grad=False), bench=True)
    wrong.append(True)
    args = inputs()  # nobody has measured it with gradients
    with pytest.warns(RuntimeWarning, match="portable failed its check"):
        assert_close(step(whole(lambda *args: sorts.op(*args)), *args), step(formula, *args))


def test_a_pointwise_op_is_fused_even_if_a_kernel_is_faster_alone():
    spy = Spy(popcorn.kernel(_scaled_tanh()))
    spy.add("fast")
    x, gain = torch.randn(8, 16), torch.randn(16)
    assert spy.ran(x, gain, validate=True) == "fast"
    spy.calls.clear()
    whole(lambda x: spy.op(x, gain), "eager")(x)
    assert not spy.calls


def _scaled_tanh():
    from popcorn.spec import Float
    from support import toy

    def scaled_tanh(
        x: Float[torch.Tensor, "... hidden"],
        gain: Float[torch.Tensor, "hidden"],
        bias: Float[torch.Tensor, "hidden"] | None = None,
        slope: float = 1.0,
    ):
        return toy.formula(x, gain, bias, slope)

    return scaled_tanh


@pytest.mark.parametrize(
    ("kind", "kernel_ms", "compiled_ms", "wins"),
    [
        (trace.ROWWISE, 1.0, 2.0, True),
        (trace.ROWWISE, 1.0, 1.1, False),  # fusing with a neighbour would make up for that
        (trace.ROWWISE, 0.005, 0.02, False),  # the boundary costs more than it gains
        (trace.ROWWISE, 1.0, None, False),
        (trace.POINTWISE, 1.0, 2.0, False),
        (trace.MIXED, 1.0, None, True),
    ],
)
def test_a_kernel_must_beat_the_compiled_reference_clearly(kind, kernel_ms, compiled_ms, wins):
    def verdict(name, ms):
        return Verdict(name, "exact", estimate=ms and Estimate(ms, 0.0, None, record(name, 8, ms=ms)))

    kernel, compiled = verdict("kernel", kernel_ms), verdict("inductor", compiled_ms)
    assert fusion.kernel_wins(kind, [kernel, compiled], "kernel", compiled, False, False, "time") == wins


@pytest.mark.parametrize(
    ("change", "wins"),
    [
        ({}, False),
        ({"ms": 1.0}, True),
        ({"dynamic": True}, True),  # a larger size may follow
        ({"grad": False}, True),  # a CUDA graph may take the host's time away
        ({"goal": "memory"}, True),
        ({"is_guess": True}, True),
    ],
)
def test_a_small_training_call_is_not_worth_the_boundary(change, wins):
    call = {"ms": 0.1, "is_guess": False, "grad": True, "dynamic": False, "goal": "time"} | change
    on_a_gpu = SimpleNamespace(stack=SimpleNamespace(kind="cuda"))
    reference = Estimate(call.pop("ms"), 0.5, None, on_a_gpu)
    verdicts = [
        Verdict("kernel", "exact", estimate=Estimate(0.02, 0.06, None, on_a_gpu)),
        Verdict("torch", "reference", estimate=reference, is_guess=call.pop("is_guess")),
    ]
    assert fusion.kernel_wins(trace.MIXED, verdicts, "kernel", None, **call) == wins


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, trace.POINTWISE) for name in ("token_shift", "rope", "qwen2vl_mrope")),
        *((name, trace.MIXED) for name in ("causal_conv1d", "hadamard_transform")),
    ],
)
def test_a_convolution_or_a_butterfly_is_not_taken_for_a_pointwise_op(name, kind):
    spec = popcorn.KERNELS[name]._spec
    case = real_cases(spec, template(spec, spec.options[0], torch.float32), "cpu")[0]
    assert trace.trace_of(spec, case, torch.device("cpu"), None).kind == kind


def test_forcing_works_by_keyword_and_by_scope_inside_and_outside(sorts):
    sorts.add("plain", "a")
    sorts.add("plain", "b")
    op, args = sorts.op, inputs(grad=False)

    def inside(*args):
        with op["a"]:
            with popcorn.config(objective="memory"), op["b"]:
                first = op(*args)
            return first, op(*args), op(*args, backend="torch"), op["b"](*args)

    whole(inside, "eager")(*args)
    assert sorts.calls == {"a": 1, "b": 2}
    plain = whole(lambda *args: op(*args), "eager")
    for name in (None, "a", None, "b", "a"):
        sorts.calls.clear()
        with op[name] if name else popcorn.config():
            plain(*args)
        assert list(sorts.calls) == [name] * bool(name)


def test_a_graph_break_inside_a_block_leaves_the_scope_in_order(sorts):
    sorts.add("plain")

    def broken(x, weight):
        with popcorn.config(objective="memory"), sorts.op["plain"]:
            x = x + 1
            torch._dynamo.graph_break()
            y = sorts.op(x, weight)
        return y, sorts.op(x, weight)

    for count in (1, 2):
        torch.compile(broken, backend="eager")(*inputs(grad=False))
        assert sorts.calls == {"plain": count}


def test_an_op_can_be_compiled_by_itself_or_called_from_a_frame_that_is_not(sorts):
    args = inputs()
    outer = torch.compile(torch.compiler.disable(lambda *args: sorts.op(*args), recursive=False), backend="eager")
    assert_close(outer(*args), formula(*args))
    assert_close(whole(Sorts().op, "eager")(*args), formula(*args))


def test_an_eager_call_in_between_does_not_recompile(sorts):
    counter, args = CompileCounterWithBackend("eager"), inputs()
    compiled = whole(lambda *args: sorts.op(*args), counter)
    assert_close(compiled(*args), sorts.op(*args))
    compiled(*args)
    assert counter.frame_count == 1


def test_bad_arguments_raise_what_they_do_in_eager():
    x = torch.randn(4, 8)
    with pytest.raises(ValueError, match=r"rms_norm: weight must have shape \[hidden\] with hidden = 8"):
        torch.compile(lambda x: rms_norm(x, x[0, :3]), backend="eager")(x)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="rms_norm: eps must not be negative"):
        whole(lambda x: rms_norm(x, x[0], eps=-1.0), "eager")(x)
    with pytest.raises(DispatchError, match="unknown backend 'ligre'"):
        torch.compile(lambda x: rms_norm(x, x[0], backend="ligre"), backend="eager")(x)
    with pytest.raises(DispatchError, match="runs on cuda, not on cpu"):
        whole(lambda x: rms_norm(x, x[0], backend="popcorn"), "eager")(x)


@pytest.mark.parametrize("backend", [None, "torch", "chunked"])
def test_a_recurrence_is_never_unrolled(backend):
    counter = CompileCounterWithBackend("aot_eager")

    def packed(*args):
        return gated_delta_rule(*args[:5], output_final_state=True, cu_seqlens=args[5], backend=backend)

    compiled = whole(packed, counter, dynamic=True)
    for offsets in ([0, 3, 9, 11], [0, 1, 1, 30, 70], [0, 20, 21, 22, 23, 24]):
        args = *recurrent(offsets[-1], batch=1), torch.tensor(offsets)
        assert_close(step(compiled, *args), step(packed, *args))
    assert counter.frame_count == 1
    assert len(counter.graphs[0].graph.nodes) < 20


@pytest.mark.parametrize("sort", SORTS)
def test_frozen_and_strided_inputs_and_autocast(sorts, sort):
    sorts.add(sort)
    x, weight = torch.randn(8, 3, 2).permute(2, 1, 0).requires_grad_(), inputs(grad=False)[1]

    def mixed(x, weight):
        with torch.autocast("cpu"):
            return sorts.op[sort](x, weight)

    assert_close(step(whole(mixed), x, weight), step(mixed, x, weight))


@pytest.mark.parametrize("sort", SORTS)
def test_checkpointing_and_a_second_backward(sorts, sort):
    sorts.add(sort)
    args, op = inputs(), sorts.op[sort]
    expected = step(formula, *args)
    inner = whole(lambda *args: checkpoint(lambda *args: op(*args), *args, use_reentrant=False))
    compiled = whole(lambda *args: op(*args))
    for fn in (inner, lambda *args: checkpoint(compiled, *args, use_reentrant=False)):
        sorts.calls.clear()
        assert_close(step(fn, *args), expected)
        assert sorts.calls[sort] <= 2
    with torch._functorch.config.patch(donated_buffer=False):
        loss = loss_of(whole(lambda *args: op(*args))(*args))
        for _ in range(2):
            assert_close(torch.autograd.grad(loss, args, retain_graph=True), expected[1])


def test_saved_tensors_may_be_moved_between_the_passes(sorts):
    for sort in SORTS:
        sorts.add(sort)
    args = inputs()
    for sort in SORTS:
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: x if x.dtype == torch.uint8 else x.clone(), lambda x: x
        ):
            assert_close(step(whole(lambda *args, sort=sort: sorts.op[sort](*args)), *args), step(formula, *args))
    # The library holds its input where it cannot be swapped for the moved one.
    assert [sorts.calls[sort] for sort in SORTS] == [1, 1, 2]


@pytest.mark.parametrize("backward", [False, True])
def test_residuals_are_freed_with_or_without_a_backward(sorts, backward):
    residuals = []

    def kernel(x, weight):
        raised = x.exp()
        residuals.append(weakref.ref(raised.untyped_storage()))
        return formula(raised.log(), weight)

    sorts.op.register("keeps")(kernel)
    residuals.clear()
    compiled, args = whole(lambda *args: sorts.op["keeps"](*args)), inputs()
    compiled(*args)
    gc.collect()
    gc.disable()
    try:
        loss = loss_of(compiled(*args))
        assert residuals[-1]() is not None
        if backward:
            loss.backward()
        else:
            del loss
        assert [residual() for residual in residuals] == [None, None]
    finally:
        gc.enable()


def test_opcheck_passes(sorts):
    sorts.add("explicit")
    options, ops = Options.encode(["x", "weight"], {"scale": 0.5}, "explicit", {}), torch.ops.popcorn
    torch.library.opcheck(ops.call, ("squash", options, list(inputs())))
    torch.library.opcheck(ops.forward, ("squash", options, list(inputs()), None, [True, True]))
    tensors = list(inputs(grad=False))
    torch.library.opcheck(ops.infer, ("squash", options, tensors, None))
    results = ops.forward("squash", options, tensors, None, [True, False])
    grads = [torch.randn_like(y) for y in results[:-1]]
    torch.library.opcheck(ops.backward, ("squash", options, tensors, None, [True, False], results, grads))


class Hybrid(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.head = torch.nn.Parameter(torch.rand(8)), torch.nn.Parameter(torch.randn(11, 16))

    def forward(self, q, k, v, g, beta):
        h = rms_norm(gated_delta_rule(q, k, v, g, beta), self.gain)
        h = attn(h, k, v, causal=True, backend="chunked").flatten(0, 1).flatten(1)
        return linear_cross_entropy(h, self.head, (h[:, 0] > 0).long())


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_saves_loads_and_trains_at_other_lengths(strict):
    model, seq = Hybrid(), {1: torch.export.Dim("seq", min=2)}
    program = torch.export.export(model, (*recurrent(9, grad=False),), dynamic_shapes=[seq] * 5, strict=strict)
    torch.export.save(program, saved := io.BytesIO())
    loaded, args = torch.export.load(io.BytesIO(saved.getvalue())).module(), recurrent(21)
    assert_close(step(loaded, *args), step(model, *args))


def test_importing_popcorn_is_enough_to_run_an_exported_program_and_loads_nothing_heavy(tmp_path):
    model, args = Hybrid(), recurrent(5, grad=False)
    torch.export.save(torch.export.export(model, (*args,)), tmp_path / "model.pt2")
    torch.save((args, model(*args)), tmp_path / "data.pt")
    script = """
import sys, torch, popcorn
assert not {"torch._dynamo", "sympy", "pyarrow", "popcorn.bench", "popcorn._plans"} & set(sys.modules)
args, expected = torch.load("data.pt")
torch.testing.assert_close(torch.export.load("model.pt2").module()(*args), expected)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
