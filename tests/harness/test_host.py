"""Small recurrences are solved on the host, with the answers that the device gives."""

import pytest
import torch

import popcorn
from popcorn._records.hazards import state_of
from popcorn.bench._cases.grid import other_options, template
from popcorn.bench._cases.inputs import draw
from popcorn.bench._cases.sizes import edge, resize
from popcorn.bench._grading.host import is_small_loop
from popcorn.bench._grading.solution import Solution

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CPU = torch.device("cpu")


def drawn(op, device, **sizes):
    spec = popcorn.KERNELS[op]._spec
    case = edge(spec, template(spec, other_options(spec)[-1], torch.bfloat16), "small")
    return spec, draw(spec, resize(spec, case, {"seq": 32} | sizes), device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
@pytest.mark.parametrize("op", ["comba", "hgrn", "mamba2_scan", "rwkv4"])
@pytest.mark.parametrize("trained", [None, [1]])
def test_the_answers_are_the_devices(op, device, trained):
    def solved(on_host):
        class Placed(Solution):
            _suits_host = property(lambda self: on_host, lambda self, value: None)

        solution = Placed(*drawn(op, torch.device(device)), grad=True, trained=trained)
        solution.refine()
        return solution

    here, there = solved(False), solved(True)
    assert (here.answers.keys(), here.upstream.keys()) == (there.answers.keys(), there.upstream.keys())
    for key, answer in here.answers.items():
        torch.testing.assert_close(there.answers[key].truth, answer.truth, rtol=1e-10, atol=1e-12)
        torch.testing.assert_close(there.answers[key].row_allowance, answer.row_allowance, rtol=1e-6, atol=1e-12)


def test_only_long_loops_over_small_states_go_to_the_host():
    assert is_small_loop(*drawn("comba", CPU))
    assert not is_small_loop(*drawn("comba", CPU, seq=31))
    assert not is_small_loop(*drawn("comba", CPU, key_dim=256, value_dim=256))
    assert not is_small_loop(*drawn("attn", CPU, kv_seq=32))


@pytest.mark.parametrize("op", [name for name, op in popcorn.KERNELS.items() if state_of(op._spec)])
def test_every_recurrence_has_a_size(op):
    spec = popcorn.KERNELS[op]._spec
    case = edge(spec, template(spec, spec.options[0], torch.bfloat16), "long")
    assert is_small_loop(spec, draw(spec, case, CPU)) == ("seq" in spec.dims and not spec.updates)
