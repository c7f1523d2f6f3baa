"""What every op with a state and `cu_seqlens` must satisfy, as its reference and as its chunked implementation."""

from itertools import pairwise

import pytest
import torch

import popcorn
from ops.recurrent import arguments_for, assert_same, function, spec_of
from popcorn._registry import IMPLEMENTATIONS

BLOCK = 4
# These take their gradients at the memory that a block of tokens began with, and a call begins a block.
# So a sequence can only be cut between blocks. The value is the parameter that sets their size.
ONLY_BETWEEN_BLOCKS = {"ttt": "mini_batch_size", "titans_linear": "chunk_size"}
NOT_RESUMABLE = {"titans_linear": "its state is the memory alone, and the momentum restarts with each call"}
ROUNDED_STATE = {"iplr_delta_rule": "it returns its state in float32, even for float64 inputs"}

# Chunked implementations need several chunks, and references are too slow for that many tokens.
LENGTHS = {"torch": 24, "chunked": 152}


def state_name(spec):
    return next((name for name, p in spec.tensors.items() if p.axes and p.axes[0].text == "states"), None)


OPS = [name for name, op in popcorn.KERNELS.items() if "cu_seqlens" in op._spec.tensors and state_name(op._spec)]
CASES = [(name, b) for name in sorted(OPS) for b in LENGTHS if b == "torch" or b in IMPLEMENTATIONS[name]]
every_op = pytest.mark.parametrize(("name", "backend"), CASES)
resumable_ops = pytest.mark.parametrize(("name", "backend"), [case for case in CASES if case[0] not in NOT_RESUMABLE])
with_and_without_state = pytest.mark.parametrize("stateful", [True, False], ids=["continued", "fresh"])


class Call:
    """One drawn call, any stretch of which can be run from any state."""

    def __init__(self, name, backend, stateful=True, offsets=None, seq=None, seed=0):
        spec = spec_of(name)
        self.fn, self.seq, self.state_name = function(name, backend), seq or LENGTHS[backend], state_name(spec)
        self.tolerance = 1e-5 if name in ROUNDED_STATE else 1e-9
        self.step = BLOCK if name in ONLY_BETWEEN_BLOCKS else 1
        options, sizes = {self.state_name: stateful or not spec.tensors[self.state_name].type.optional}, {}
        if "output_final_state" in spec.scalars:
            options["output_final_state"] = True
        if name in ONLY_BETWEEN_BLOCKS:
            options[ONLY_BETWEEN_BLOCKS[name]] = sizes[ONLY_BETWEEN_BLOCKS[name]] = BLOCK
        if offsets:
            options["cu_seqlens"], sizes = True, sizes | {"batch": 1, "boundaries": len(offsets)}
        self.arguments = arguments_for(name, options, seed=seed, seq=self.seq, **sizes) | {"cu_seqlens": None}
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


def test_the_registry_yields_each_kind_of_state():
    assert {"gated_delta_rule", "gla", "rwkv4", "rwkv7_channel_mixing", "causal_conv1d", "mamba2_scan"} <= set(OPS)
    assert ("gla", "chunked") in CASES


@resumable_ops
@with_and_without_state
def test_splitting_and_passing_the_state_equals_one_pass(name, backend, stateful):
    call = Call(name, backend, stateful)
    middle = call.seq // 2 + 1
    cuts = rounded([0, 0, 5, middle, middle, middle + 2, call.seq], name)
    assert_same(call.in_pieces(cuts), call.whole(), call.arguments, call.tolerance)


@resumable_ops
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
def test_the_future_is_ignored(name, backend):
    call, other = Call(name, backend), Call(name, backend, seed=1)
    cut, changed = call.seq // 2 + 1, {}
    for key, x in call.tokens.items():
        first = cut * x.shape[1] // call.seq
        changed[key] = torch.cat([x[:, :first], other.tokens[key][:, first:]], 1)
    original, altered = call.whole()[0], call.whole(**changed)[0]
    assert not torch.allclose(altered[:, cut:], original[:, cut:])
    assert_same(altered[:, :cut], original[:, :cut], call.arguments)


@every_op
@pytest.mark.parametrize("offsets", [[0, 4, 8], [4, 8, 12], [0, 8, 16], [0, 16, 12]], ids=str)
def test_offsets_that_do_not_cover_the_tokens_are_refused(name, backend, offsets):
    call = Call(name, backend, offsets=offsets, seq=12)
    with pytest.raises(ValueError, match="cu_seqlens must start at 0, never decrease and end at 12"):
        call.whole(cu_seqlens=torch.tensor(offsets))
