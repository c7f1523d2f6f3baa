"""A call at a new length takes a short way through dispatch, which must end where the long way does."""

import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch

import popcorn
from popcorn._config import current_policy
from popcorn._dispatch import call as call_module
from popcorn._dispatch import survey
from popcorn._dispatch.call import Call
from popcorn._dispatch.decider import Decider
from popcorn._dispatch.resizing import Resizer
from popcorn._selection.ranking import NEEDS_CHECK
from popcorn.bench._cases.grid import modes, real_cases, template
from popcorn.bench._cases.inputs import shapes_of
from popcorn.bench._cases.sizes import edge, resize
from popcorn.spec import Float, Rule
from support.records import H100

ROUTED = ["add_rms_norm", "attn", "attn_varlen", "linear_cross_entropy", "rope", "swiglu"]
OURS = ["aten", "chunked", "popcorn", "popcorn_cuda"]


def arguments_of(spec, case, spare=0, dense=False):
    """Views of one element, unless `dense`. Each tensor has `spare` further axes in front, where it may."""
    facts = spec.facts(case)
    arguments = {name: facts[name] for name in spec.names}
    for name, shape in shapes_of(spec, case).items():
        x = torch.empty((), dtype=facts[name]).expand([1] * spare * spec.tensors[name].leading + shape)
        x = x.new_empty(x.shape) if dense else x
        arguments[name] = x.requires_grad_(case.grad and x.is_floating_point())
    return arguments


def outcome(bind, arguments):
    try:
        return bind(arguments)._replace(arguments=None)
    except (TypeError, ValueError) as error:
        return repr(error)


def with_one_change(arguments, rng):
    name = rng.choice([name for name, x in arguments.items() if torch.is_tensor(x)])
    x, shape = arguments[name].detach(), list(arguments[name].shape)
    if shape and rng.random() < 0.7:
        axis = rng.randrange(len(shape))
        shape[axis] = rng.choice([0, 1, shape[axis] + 1, max(shape[axis] - 1, 0)])
        changed = x.new_empty(()).expand(shape).requires_grad_(arguments[name].requires_grad)
    else:
        changed = rng.choice([x, x[None], x.double(), x.contiguous(), x.to("meta"), None, 1.0])
    return {**arguments, name: changed}


@pytest.fixture
def checked_in_full(monkeypatch):
    cases, of = [], Call.of
    monkeypatch.setattr(Call, "of", lambda spec, arguments: cases.append(spec) or of(spec, arguments))
    return cases


def test_every_op_binds_and_refuses_a_new_length_as_it_does_a_first_call(checked_in_full):
    rng, count = random.Random(0), 0
    for op in popcorn.KERNELS.values():
        spec, resizer, form = op._spec, Resizer(op._spec), (rng.randrange(2), rng.random() < 0.8)
        options = template(spec, rng.choice(spec.options), torch.bfloat16)
        case = edge(spec, rng.choice(modes(spec, options)), "odd") or edge(spec, options, "aligned")
        for _ in range(24 if case else 0):
            lengths = {name: rng.choice([n, n + 1, max(n - 1, 1)]) for name, n in case.dims if name in spec.varying}
            arguments = arguments_of(spec, resize(spec, case, lengths), *form)
            arguments = with_one_change(arguments, rng) if rng.random() < 0.4 else arguments
            with rng.choice([nullcontext()] * 8 + [torch.no_grad(), torch.autocast("cpu")]):
                assert outcome(resizer.call, arguments) == outcome(partial(Call.of, spec), arguments), spec.name
            count += 1
    resized = 2 * count - len(checked_in_full)
    assert count > 20 * len(popcorn.KERNELS)
    assert resized > count / 5


def test_decisions_on_shipped_records_are_those_of_a_decider_that_checks_every_call(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(call_module, "stack_of", lambda device: H100)
    monkeypatch.setattr(survey, "unavailable", lambda backend, kind: None if backend.name in OURS else "is a peer")
    monkeypatch.setenv("POPCORN_MEASURE", "0")
    assert "popcorn" in set().union(*map(winners_of_equal_decisions, ROUTED))


def winners_of_equal_decisions(name):
    rng, router, policy = random.Random(name), popcorn.KERNELS[name]._router, current_policy()
    spec, winners = router.spec, set()
    quick, plain, resizer = Decider(spec, router.records, {}), Decider(spec, router.records, {}), Resizer(spec)
    options = modes(spec, template(spec, spec.options[0], torch.bfloat16))[0]
    for case in rng.sample(real_cases(spec, options, "cuda"), 3):
        for _ in range(30):
            scale = rng.uniform(0.4, 1.3)
            lengths = {dim: max(int(n * scale), 1) for dim, n in case.dims if dim in spec.varying and n > 64}
            arguments = arguments_of(spec, resize(spec, case, lengths))
            call = Call.of(spec, arguments)
            decision = quick.decide(resizer.call(arguments), policy, None, may_check=True)
            assert decision == plain.decide(call, policy, None, may_check=True)
            ranked = {v.name: v for v in Decider(spec, router.records, {}).survey.verdicts(call, policy, None)}
            assert decision._chosen.level == ranked[decision.winner].level not in NEEDS_CHECK
            winners.add(decision.winner)
    return winners


def test_a_new_length_skips_the_full_check_but_no_rule_or_limit(checked_in_full):
    @popcorn.kernel(requires=[Rule("needs even rows", lambda rows: rows % 2 == 0)], shapes=[{"rows": 64, "hidden": 8}])
    def doubled(x: Float[torch.Tensor, "... hidden"]):
        return 2 * x

    doubled.register("mine", Rule("needs rows in fours", lambda rows: rows % 4 == 0))(lambda x: x + x)
    doubled(torch.ones(36, 8), backend="mine")
    with popcorn.record() as workload:
        doubled(torch.ones(40, 8), backend="mine")
    assert len(checked_in_full) == 1
    assert "rows=40" in str(workload)
    with pytest.raises(popcorn.DispatchError, match="needs rows in fours, got rows=42"):
        doubled(torch.ones(42, 8), backend="mine")
    with pytest.raises(ValueError, match="needs even rows, got rows=43"):
        doubled(torch.ones(43, 8))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", [None, "torch"])
def test_a_trace_whose_lengths_are_tensors_gets_the_reference(backend):
    op, weight, x = popcorn.KERNELS["rms_norm"], torch.randn(8), torch.randn(7, 8)
    op(x[:5], weight, backend=backend)
    traced = torch.jit.trace(lambda x: op(x, weight, backend=backend), x[:6])
    assert torch.equal(traced(x), op.reference(x, weight))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_a_nested_tensor_is_refused_clearly(layout):
    popcorn.kernels.rms_norm(torch.ones(2, 3, 8), torch.ones(8))
    x = torch.nested.nested_tensor([torch.ones(3, 8), torch.ones(2, 8)], layout=layout)
    with pytest.raises(TypeError, match=r"rms_norm: x must be .* got a nested tensor; pass x.values\(\)"):
        popcorn.kernels.rms_norm(x, torch.ones(8))
