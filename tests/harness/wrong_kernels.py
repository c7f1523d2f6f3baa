"""Kernels with one fault each. `WRONG` has the op, the kernel and words that the first finding must contain."""

import collections

import torch
import torch.nn.functional as F

from popcorn import kernels

WRONG = {}
MEMORY = collections.defaultdict(int)  # cleared before each test


def wrong(op, finding):
    def add(fn):
        WRONG[fn.__name__] = op, fn, finding
        return fn

    return add


class Tap(torch.autograd.Function):
    """Passes the value through `forward` and the gradient through `backward`."""

    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.backward = backward
        return forward(x.detach()).clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.backward(grad), None, None


def tap(x, forward=lambda x: x, backward=lambda grad: grad):
    return Tap.apply(x, forward, backward)


def scrambled_unless_dense(x):
    return x if x.is_contiguous() else x.flip(-1)


softmax, swiglu, rms_norm = kernels.softmax.reference, kernels.swiglu.reference, kernels.rms_norm.reference
cross_entropy, attn = kernels.cross_entropy.reference, kernels.attn.reference


@wrong("swiglu", "is off by")
def ignores_strides(a, b):
    return swiglu(a, tap(b, scrambled_unless_dense))


@wrong("swiglu", "expanded")
def divides_by_a_stride(a, b):
    return swiglu(a, b) * (b.ndim < 2 or b.numel() == 0 or b.stride(0) > 0)


@wrong("softmax", "one element into")
def assumes_alignment(x):
    return softmax(x.roll(1, -1) if x.data_ptr() % 16 else x)


@wrong("softmax", "upstream gradient")
def ignores_upstream_strides(x):
    return tap(softmax(x), backward=scrambled_unless_dense)


@wrong("softmax", "overwrote the input x")
def works_in_place_without_grad(x):
    return softmax(x) if x.requires_grad else x.copy_(softmax(x))


@wrong("softmax", "overwrote the memory around x")
def writes_past_a_slice(x):
    if x.ndim == 2 and len(x) and x.stride(0) > x.shape[1]:
        x.data.as_strided((1,), (1,), x.shape[1]).zero_()
    return softmax(x)


@wrong("softmax", "overwrote upstream gradient")
def scribbles_on_the_upstream_gradient(x):
    return tap(softmax(x), backward=lambda grad: (grad.clone(), grad.data.zero_())[0])


@wrong("softmax", "overwrote the output afterwards")
def backward_reuses_the_output(x):
    y = tap(softmax(x), backward=lambda grad: (grad, y.data.zero_())[0])
    return y


@wrong("softmax", "two calls in flight")
def keeps_its_residual_in_a_global(x):
    MEMORY["y"] = softmax(x.detach().double())

    def backward(grad):
        return (MEMORY["y"] * (grad - (grad * MEMORY["y"]).sum(-1, keepdim=True))).to(x.dtype)

    return tap(x, softmax, backward)


@wrong("softmax", "a second backward")
def spends_its_residual(x):
    scale = torch.ones(())
    return tap(softmax(x), backward=lambda grad: grad * scale.mul_(2) / 2)


@wrong("swiglu", "old addresses")
def caches_by_address(a, b):
    _, first = MEMORY.setdefault(b.data_ptr(), (b, b.detach().clone()))
    return swiglu(a, tap(b, lambda _: first) if b.numel() else b)


@wrong("swiglu", "differs from the first call by")
def is_wrong_now_and_then_in_backward(a, b):
    def backward(grad):
        MEMORY[a.shape] += 1
        return grad * (1 + (MEMORY[a.shape] == 60))

    return tap(swiglu(a, b), backward=backward)


@wrong("swiglu", "float32 matmul precision")
def turns_on_tf32(a, b):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    return swiglu(a, b)


@wrong("swiglu", "inference_mode")
def reads_a_version_counter(a, b):
    return swiglu(a, b) + 0 * a._version


@wrong("swiglu", "alone")
def skips_backward_for_a_frozen_gate(a, b):
    return swiglu(a, b if a.requires_grad else b.detach())


@wrong("swiglu", "autocast")
def follows_autocast(a, b):
    return swiglu(a, b).to(torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else a.dtype)


@wrong("swiglu", "rows=0")
def cannot_take_no_rows(a, b):
    return swiglu(a, b) + 0 * a.max()


@wrong("swiglu", "rows=65539")
def stops_at_the_end_of_a_grid_axis(a, b):
    y = swiglu(a, b).contiguous().clone()
    y.view(-1, y.shape[-1])[65535:] = 0
    return y


@wrong("softmax", "hidden=100003")
def sums_only_65536_columns(x):
    weights = (x.float() - x.detach().amax(-1, keepdim=True)).exp()
    return (weights / weights[..., -65536:].sum(-1, keepdim=True)).to(x.dtype)


@wrong("swiglu", "hidden=1025")
def drops_a_tail_of_one(a, b):
    keep = torch.arange(a.shape[-1]) < (1024 if a.shape[-1] == 1025 else 10**6)
    return swiglu(a, b) * keep


@wrong("rms_norm", "zero values")
def recovers_its_input_from_its_output(x, weight):
    return rms_norm(x, tap(weight, backward=lambda grad: grad * weight.detach() / weight.detach()))


@wrong("rms_norm", "eps=")
def ignores_eps(x, weight, eps=1e-6):
    return rms_norm(x, weight)


@wrong("rms_norm", "large values")
def squares_in_float16(x, weight):
    squares = x.square() if x.dtype == torch.float16 else x.float().square()
    return (x * (squares.float().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight).to(x.dtype)


@wrong("swiglu", "is off by")
def rounds_float32_like_tf32(a, b):
    return tap(swiglu(a, b), lambda y: (y.view(torch.int32) & -8192).view(y.dtype) if y.element_size() == 4 else y)


@wrong("swiglu", "off")
def approximates_the_sigmoid(a, b):
    return a * F.hardsigmoid(a) * b


@wrong("add_rms_norm", "one output alone")
def needs_both_upstream_gradients(x, residual, weight):
    y, total = kernels.add_rms_norm.reference(x, residual, weight)

    class Both(torch.autograd.Function):
        forward = staticmethod(lambda ctx, y, total: (y.clone(), total.clone()))
        backward = staticmethod(lambda ctx, dy, dtotal: (dy, dtotal * dy.any()))

    return Both.apply(y, total)


@wrong("cross_entropy", "the gradient of logits")
def takes_the_first_tokens_upstream_gradient(logits, labels, reduction="mean"):
    loss = cross_entropy(logits, labels, reduction=reduction)
    return tap(loss, backward=lambda grad: grad[:1].expand_as(grad) if grad.ndim else grad)


@wrong("cross_entropy", "ignore_index=")
def ignores_negative_labels_only(logits, labels, ignore_index=-100):
    return cross_entropy(logits, labels.masked_fill(labels < 0, -100))


@wrong("attn", "large values")
def masks_with_a_finite_number(q, k, v, causal=False):
    later = torch.ones(q.shape[1], k.shape[1]).triu(1 + k.shape[1] - q.shape[1])
    return attn(q, k, v, causal and q.shape[1] > k.shape[1], mask=-40 * later * causal)


@wrong("attn", "seq=1029")
def forgets_keys_beyond_1024(q, k, v, causal=False):
    return attn(q, k, v, causal, window=1024)


@wrong("gated_delta_rule", "state")
def drops_the_gradient_of_the_state(q, k, v, g, beta, initial_state=None, output_final_state=False):
    if initial_state is None:
        raise NotImplementedError
    given = {"initial_state": initial_state.detach(), "output_final_state": output_final_state}
    return kernels.gated_delta_rule(q, k, v, g, beta, **given, backend="chunked")


@wrong("softmax", "the gradient of x is not a plain tensor")
def gives_a_lazy_gradient(x):
    class Lazy(torch.Tensor):
        pass

    return softmax(tap(x, backward=lambda grad: grad.as_subclass(Lazy)))
