"""What every op with a state and `cu_seqlens` must satisfy, as its reference and as its chunked implementation."""

from itertools import pairwise

import pytest
import torch

import popcorn
from ops.recurrent import IMPLEMENTED, LENGTHS, arguments_for, assert_same, function, spec_of
from popcorn._records.hazards import state_of

BLOCK = 4
# These take their gradients at the memory that a block of tokens began with, and a call begins a block.
# So a sequence can only be cut between blocks. The value is the parameter that sets their size.
ONLY_BETWEEN_BLOCKS = {"ttt": "mini_batch_size", "titans_linear": "chunk_size"}
# The momentum restarts with each call, so a cut changes nothing only where this rate is 0.
MOMENTUM = {"titans_linear": "eta"}
ROUNDED_STATE = {"iplr_delta_rule": "it returns its state in float32, even for float64 inputs"}
WITHOUT_A_LOOP = {"causal_conv1d", "rwkv7_channel_mixing", "token_shift"}  # so they need no chunked implementation
STATELESS_FAMILIES = (".attention", ".gated_attention", ".sparse_attention", ".positions", ".scans")
ON_EACH_TOKEN_OR_CHUNK = {"embedding", "logsumexp", "momoe", "kda_gate", "kda_gate_cumsum"}
ON_EACH_TOKEN_OR_CHUNK |= {"rwkv7_addcmul", "rwkv7_gate_output", "rwkv7_k_update"}


OPS = [name for name in popcorn.kernels.__all__ if state_of(spec_of(name))]
CASES = [case for case in IMPLEMENTED if case[0] in OPS]
every_op = pytest.mark.parametrize(("name", "backend"), CASES)
with_and_without_state = pytest.mark.parametrize("stateful", [True, False], ids=["continued", "fresh"])


class Call:
    """One drawn call, any stretch of which can be run from any state."""

    def __init__(self, name, backend, stateful=True, offsets=None, seq=None):
        spec = spec_of(name)
        self.fn, self.seq, self.state_name = function(name, backend), seq or LENGTHS[backend], state_of(spec)
        self.tolerance = 1e-5 if name in ROUNDED_STATE else 1e-9
        self.step = BLOCK if name in ONLY_BETWEEN_BLOCKS else 1
        options, sizes = {self.state_name: stateful or not spec.tensors[self.state_name].type.optional}, {}
        if "output_final_state" in spec.scalars:
            options["output_final_state"] = True
        if name in ONLY_BETWEEN_BLOCKS:
            options[ONLY_BETWEEN_BLOCKS[name]] = sizes[ONLY_BETWEEN_BLOCKS[name]] = BLOCK
        if offsets:
            options["cu_seqlens"], sizes = True, sizes | {"batch": 1, "boundaries": len(offsets)}
        self.arguments = arguments_for(name, options, seq=self.seq, **sizes) | {"cu_seqlens": None}
        if name in MOMENTUM and not offsets:
            self.arguments[MOMENTUM[name]] = self.arguments[MOMENTUM[name]].detach()
            self.arguments[MOMENTUM[name]][:, ::BLOCK] = 0
        self.state = self.arguments[self.state_name]
        along_seq = [name for name, p in spec.tensors.items() if len(p.axes) > 1 and "seq" in p.axes[1].names]
        self.tokens = {name: self.arguments[name] for name in along_seq if self.arguments[name] is not None}

    def run(self, start, end, state, **changes):
        # Some tensors have several entries for each token.
        pieces = {name: x.unflatten(1, (self.seq, -1))[:, start:end].flatten(1, 2) for name, x in self.tokens.items()}
        return self.fn(**self.arguments | pieces | {self.state_name: state} | changes)

    def whole(self, **changes):
        return self.run(0, self.seq, self.state, **changes)

    def in_pieces(self, cuts):
        outputs, state = [], self.state
        for start, end in pairwise(cuts):
            output, state = self.run(start, end, state)
            outputs.append(output)
        return torch.cat(outputs, 1), state


def rounded(cuts, name):
    return [cut - cut % BLOCK if name in ONLY_BETWEEN_BLOCKS else cut for cut in cuts]


def test_every_op_along_a_sequence_has_a_state_unless_it_needs_none():
    along_seq = {name for name in popcorn.kernels.__all__ if "seq" in spec_of(name).dims}
    stateless = {name for name in along_seq if spec_of(name).reference.__module__.endswith(STATELESS_FAMILIES)}
    assert along_seq - stateless - ON_EACH_TOKEN_OR_CHUNK == set(OPS)


@pytest.mark.parametrize("name", OPS)
def test_the_interface_is_the_same(name):
    defaults = {param.name: param.default for param in spec_of(name).params}
    assert defaults["cu_seqlens"] is None
    if spec_of(name).tensors[state_of(spec_of(name))].type.optional:
        assert (defaults["initial_state"], defaults["output_final_state"]) == (None, False)
    assert ((name, "chunked") in CASES) != (name in WITHOUT_A_LOOP)


@every_op
@with_and_without_state
def test_splitting_and_passing_the_state_equals_one_pass(name, backend, stateful):
    call = Call(name, backend, stateful)
    middle = call.seq // 2 + 1
    cuts = rounded([0, 0, 5, middle, middle, middle + 2, call.seq], name)
    assert_same(call.in_pieces(cuts), call.whole(), call.arguments, call.tolerance)


@every_op
def test_decoding_token_by_token_equals_prefill(name, backend):
    call = Call(name, backend, stateful=False, seq=12)
    assert_same(call.in_pieces(range(0, call.seq + 1, call.step)), call.whole(), call.arguments, call.tolerance)


@every_op
@with_and_without_state
def test_packed_equals_separate(name, backend, stateful):
    seq = LENGTHS[backend]
    offsets = rounded([0, 0, 1, 7, 7, seq - 5, seq, seq], name)
    call = Call(name, backend, stateful, offsets)
    states = [None] * (len(offsets) - 1) if call.state is None else call.state.split(1)
    outputs, finals = zip(*map(call.run, offsets, offsets[1:], states), strict=True)
    packed = call.whole(cu_seqlens=torch.tensor(offsets, dtype=torch.int32))
    assert_same(packed, (torch.cat(outputs, 1), torch.cat(finals)), call.arguments)


@every_op
def test_an_empty_sequence_keeps_its_state(name, backend):
    call = Call(name, backend, seq=BLOCK)
    output, state = call.run(0, 0, call.state)
    assert output.shape[1] == 0
    assert_same(state.double(), call.state, call.arguments, call.tolerance)


@every_op
@pytest.mark.parametrize("offsets", [[0, 4, 8], [4, 8, 12], [0, 8, 16], [0, 16, 12]], ids=str)
def test_offsets_that_do_not_cover_the_tokens_are_refused(name, backend, offsets):
    call = Call(name, backend, offsets=offsets, seq=12)
    with pytest.raises(ValueError, match="cu_seqlens must start at 0, never decrease and end at 12"):
        call.whole(cu_seqlens=torch.tensor(offsets))
