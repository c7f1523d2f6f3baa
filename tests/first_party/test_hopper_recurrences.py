"""Hopper's recurrences, as plain C++ or on a GPU."""

import pytest

from first_party import cuda_on_cpu
from first_party.test_cuda_kernels import examine, faults, needs_compiler  # noqa: F401
from popcorn.impls.cuda import recurrence


class InTurn(cuda_on_cpu.Launch):
    """These blocks never wait for each other, so they can run one at a time."""

    def __init__(self, *fields):
        super().__init__(*fields[:-1])


STATE = "initial_state=fp32, output_final_state=True"
DELTA = "gated_delta_rule@heads=1, q+k+v+beta=fp16, g=fp32, grad"
MAMBA = "mamba2_scan@groups=1, x+B+C+dt=bf16, A+D+dt_bias=fp32, dt_softplus=True, grad"


@needs_compiler
@pytest.mark.parametrize(
    "target",
    [
        f"{DELTA}, batch=1, seq=270, v_heads=2, key_dim=128, value_dim=128, {STATE}",
        f"{MAMBA}, batch=2, seq=100, heads=2, state_dim=40, head_dim=72, {STATE}",
    ],
)
def test_kernels_pass_on_a_cpu(target, examine, capfd):  # noqa: F811
    op, case = target.split("@")
    assert faults(examine(op, "sm_90", InTurn), case) == []
    assert capfd.readouterr().err == ""
