from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ops.agreement import assert_agree, normal
from popcorn.kernels import cross_entropy, linear_cross_entropy

REDUCTIONS = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
EVERY_OPTION = {"label_smoothing": 0.2, "softcap": 2.0, "z_loss": 0.1}


def problem(tokens, vocab, ignore_index=-100):
    labels = torch.randint(vocab, (tokens,), generator=torch.Generator().manual_seed(0))
    labels[1::3] = ignore_index
    return labels, normal((tokens, 4), (vocab, 4), (vocab,))


def with_labels(fn, labels, **options):
    return lambda x, weight, bias: fn(x, weight, labels, bias, **options)


@REDUCTIONS
@pytest.mark.parametrize("smoothing", [0.0, 0.3])
@pytest.mark.parametrize("ignore_index", [-100, 2])
def test_cross_entropies_match_pytorch(reduction, smoothing, ignore_index):
    labels, tensors = problem(9, 7, ignore_index)
    options = {"reduction": reduction, "label_smoothing": smoothing, "ignore_index": ignore_index}
    theirs = partial(F.cross_entropy, target=labels, **options)
    assert_agree(partial(cross_entropy.reference, labels=labels, **options), theirs, F.linear(*tensors))
    fused = with_labels(linear_cross_entropy.reference, labels, **options)
    assert_agree(fused, lambda *tensors: theirs(F.linear(*tensors)), *tensors)


def test_z_loss_is_taken_after_the_softcap():
    labels, tensors = problem(9, 7)

    def theirs(logits):
        z = 2 * torch.tanh(logits / 2)
        return F.cross_entropy(z, labels) + 0.1 * z.logsumexp(-1)[labels >= 0].square().mean()

    assert_agree(partial(cross_entropy.reference, labels=labels, softcap=2.0, z_loss=0.1), theirs, F.linear(*tensors))


@REDUCTIONS
@pytest.mark.parametrize(
    ("tokens", "vocab", "options"),
    [
        (300, 11000, EVERY_OPTION),  # two chunks
        *((9, 7, {name: value}) for name, value in EVERY_OPTION.items()),
        (9, 7, {}),
        (1, 1, EVERY_OPTION),
        (0, 7, {}),
    ],
    ids=str,
)
def test_chunked_linear_cross_entropy(reduction, tokens, vocab, options):
    labels, tensors = problem(tokens, vocab)
    run = partial(with_labels, linear_cross_entropy, labels, reduction=reduction, **options)
    assert_agree(run(backend="chunked"), run(backend="torch"), *tensors, atol=1e-10, rtol=1e-10, equal_nan=True)


@pytest.mark.parametrize("backend", ["torch", "chunked"])
def test_a_mean_of_nothing_is_nan_with_zero_gradient(backend):
    tensors = [x.requires_grad_() for x in problem(5, 7)[1]]
    loss = with_labels(linear_cross_entropy, torch.full((5,), -100), backend=backend)(*tensors)
    assert loss.isnan()
    assert not any(grad.any() for grad in torch.autograd.grad(loss, tensors))


@REDUCTIONS
@pytest.mark.parametrize("trained", range(3))
def test_chunked_backward_twice_for_one_tensor(reduction, trained):
    labels, tensors = problem(9, 7)
    leaf = tensors[trained].requires_grad_()
    run = partial(with_labels, linear_cross_entropy, labels, reduction=reduction)
    ours, theirs = (run(backend=name)(*tensors).square().sum() for name in ("chunked", "torch"))
    expected = torch.autograd.grad(theirs, leaf)
    for _ in range(2):
        assert_close(torch.autograd.grad(ours, leaf, retain_graph=True), expected)
