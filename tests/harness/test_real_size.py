"""Grading a call at its real size, on copies of a few rows or against the chunked form."""

import pytest
import torch

import popcorn
from popcorn._dispatch.call import Call
from popcorn._dispatch.metadata import CallMeta
from popcorn.bench._cases import inputs
from popcorn.bench._cases.grid import modes, template
from popcorn.bench._cases.sizes import edge, is_valid, settle
from popcorn.bench._devices import isolated
from popcorn.bench._grading.problem import Wrong
from popcorn.bench._live import real_size, sizes
from popcorn.kernels import attn, linear_cross_entropy, rms_norm

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def small_calls_count_as_large(monkeypatch):
    monkeypatch.setitem(real_size._WHOLE_WORK, "cpu", 2**8)
    monkeypatch.setattr(real_size, "_LONG", 8)
    monkeypatch.setattr(real_size, "_MOST_GRADED", 2**9)


def meta_of(op, *args, **kwargs):
    arguments = op._router.arguments(op._values(args, kwargs))
    return CallMeta.of(op._spec, Call.of(op._spec, arguments))


def attempt(meta, fn, case=None):
    with isolated(CPU):
        return real_size.RealSize(meta, case or meta.case, {}).attempt(fn)


@pytest.mark.parametrize("name", sorted(popcorn.KERNELS))
def test_the_reference_passes_in_a_callers_layout_at_its_size_and_a_smaller_one(name):
    op, spec = popcorn.KERNELS[name], popcorn.KERNELS[name]._spec
    case = edge(spec, modes(spec, template(spec, spec.options[0], torch.float32))[0], "small")
    case = settle(spec, case, {spec.outermost: 12 if spec.outermost != "batch" else 4}) or case
    arguments = inputs.draw(spec, case, CPU)
    for (tensor, _), layout in zip(case.dtypes, [inputs.sliced, inputs.swapped_axes] * 20, strict=False):
        x = arguments[tensor]
        if spec.tensors[tensor].leading and len(x) % 2 == 0:
            x = x.unflatten(0, (2, -1))
        arguments[tensor] = layout(x).requires_grad_(case.grad and x.is_floating_point())
    meta = meta_of(op, **arguments)
    others = sizes.neighbours(spec, meta.case, CPU, lambda case: True)
    assert all(is_valid(spec, other) for other in others)
    assert max(attempt(meta, spec.reference, case) for case in (meta.case, *others[-1:])) <= 1


def last_row_lost(x, *rest):
    y = rms_norm.reference(x, *rest)
    return torch.cat([y[:-1], y[:1]])


def one_block_left_out_of_the_gradient(x, weight, *rest):
    return torch.cat([rms_norm.reference(x[:-16], weight, *rest), rms_norm.reference(x[-16:], weight.detach(), *rest)])


def every_block_reads_the_first(x, *rest):
    return rms_norm.reference(x[:64].repeat(len(x) // 64, 1) + 0 * x, *rest)


def input_overwritten(x, *rest):
    y = rms_norm.reference(x.clone(), *rest)
    x.data[-1] = 0
    return y


@pytest.mark.parametrize(
    "fn", [last_row_lost, one_block_left_out_of_the_gradient, every_block_reads_the_first, input_overwritten]
)
def test_a_fault_in_a_few_of_many_rows_is_found(fn):
    meta = meta_of(rms_norm, torch.ones(1024, 8, requires_grad=True), torch.ones(8, requires_grad=True))
    with pytest.raises(Wrong):
        attempt(meta, fn)


def test_a_fault_late_in_a_long_sequence_is_found():
    q = torch.ones(1, 96, 2, 8, requires_grad=True)
    with pytest.raises(Wrong):
        attempt(meta_of(attn, q, q, q, causal=True), lambda q, k, v, *_: attn.reference(q, k, v, True, window=90))


@pytest.mark.parametrize("whole", [2**8, 2**30])
def test_a_mean_loss_under_autocast_with_a_frozen_head(whole, monkeypatch):
    monkeypatch.setitem(real_size._WHOLE_WORK, "cpu", whole)
    x, weight = torch.ones(20, 32, 16, dtype=torch.bfloat16, requires_grad=True), torch.ones(100, 16)
    with torch.autocast("cpu", torch.bfloat16):
        meta = meta_of(linear_cross_entropy, x.flatten(0, 1), weight, torch.zeros(640, dtype=torch.int64))
    assert attempt(meta, linear_cross_entropy.reference) <= 1
    with pytest.raises(Wrong):
        attempt(meta, lambda *args: 1.1 * linear_cross_entropy.reference(*args))


@pytest.mark.parametrize("size", [2, 7, 16, 48, 100, 255, 4096, 5001, 8191])
def test_neighbours_bracket_a_size_and_need_no_other_compilation(size):
    low, high, highest = (sizes._scaled(size, factor) for factor in (1 / 3, 1.5, 3))
    assert 2 <= low <= size < high <= highest <= 4 * size
    assert {n % 16 == 0 for n in (low, high, highest)} == {size % 16 == 0}
