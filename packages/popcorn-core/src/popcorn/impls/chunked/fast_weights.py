"""The test-time learners with all but the inner gradient step taken out of the loop.

That gradient is not linear in the state, so the blocks stay sequential, at the size that the op prescribes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._ops.fast_weights import require_whole_blocks
from popcorn.impls.chunked._backend import CHUNKED
from popcorn.impls.chunked._carry import first_state
from popcorn.impls.chunked._chunks import Chunks, add_product, chunkwise
from popcorn.impls.chunked._inner_steps import inner_steps


def _with_norm(y: Tensor, w: Tensor, b: Tensor, eps: float) -> Tensor:
    return torch.addcmul(y + b, w, F.layer_norm(y, y.shape[-1:], eps=eps))


@CHUNKED.implements("ttt")
def ttt(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    b: Tensor,
    eta: Tensor,
    eps: float = 1e-6,
    mini_batch_size: int = 16,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    require_whole_blocks(cu_seqlens, mini_batch_size)
    heads, width = q.shape[2:]
    state = first_state(initial_state, q, cu_seqlens, heads, width + 1, width)
    w, b = w.to(state.dtype)[:, None], b.to(state.dtype)[:, None]

    def mix(chunks: Chunks, state: Tensor, q: Tensor, k: Tensor, v: Tensor, eta: Tensor) -> tuple[Tensor, Tensor]:
        offset = w * (b - v + k)
        q, k = F.pad(q * width**-0.5, (0, 1), value=1), F.pad(k, (0, 1), value=1)
        u, recalled, state = inner_steps(chunks, state, w * w, offset, k, q, k * -eta[..., -1:, :], eps)
        return _with_norm(add_product(recalled, eta * (q @ k.mT).tril(), u, -1), w, b, eps), state

    o, state = chunkwise(mix, state, [q, k, v, eta[..., None]], cu_seqlens, mini_batch_size, exact=True)
    return (o.to(q.dtype), state) if output_final_state else o.to(q.dtype)


def _accumulate(factors: Tensor, inputs: Tensor) -> Tensor:
    """Rows x_t = factor_t · x_(t−1) + input_t, as a bidiagonal system: factors may be 0, so logarithms won't do."""
    system = torch.diag_embed(-factors[..., 1:, 0], offset=-1)
    return torch.linalg.solve_triangular(system, inputs, upper=False, unitriangular=True)


def _shares(theta: Tensor, alpha: Tensor, eta: Tensor) -> tuple[Tensor, Tensor]:
    """W_t and P_t as sums of the chunk's first W, its first P and each k_j u_jᵀ: two of [..., size, 2 + size]."""
    size, keep = theta.shape[-2], 1 - alpha
    into_momentum = [F.pad(eta[..., :1, :], (1, 0, 0, size - 1)), torch.diag_embed(-2 * theta[..., 0])]
    momentum = _accumulate(eta, torch.cat(into_momentum, -1))
    return _accumulate(keep, momentum + F.pad(keep[..., :1, :], (0, size + 1, 0, size - 1))), momentum


@CHUNKED.implements("titans_linear")
def titans_linear(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    b: Tensor,
    theta: Tensor,
    alpha: Tensor,
    eta: Tensor,
    eps: float = 1e-6,
    chunk_size: int = 16,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    heads, width = q.shape[2:]
    memory = first_state(initial_state, q, cu_seqlens, heads, width, width)
    w, b = w.to(memory.dtype)[:, None], b.to(memory.dtype)[:, None]

    def mix(chunks: Chunks, state: Tensor, q: Tensor, k: Tensor, v: Tensor, *rates: Tensor) -> tuple[Tensor, Tensor]:
        of_memory, of_momentum = _shares(*rates)
        from_state, from_writes = of_memory.split([2, chunks.size], -1)
        kept, written = torch.stack([of_memory[..., -1, :], of_momentum[..., -1, :]], -2).split([2, chunks.size], -1)
        reads = (from_state[..., None] * q[..., None, :]).flatten(-2)
        writes = (written.mT[..., None] * k[..., None, :]).flatten(-2)
        u, recalled, state = inner_steps(chunks, state, w * w, w * (b - v + k), k, reads, writes, eps, kept, width)
        return _with_norm(add_product(recalled, from_writes * (q @ k.mT), u), w, b, eps), state

    tokens = [q, k, v, theta[..., None], alpha[..., None], eta[..., None]]
    size = max(1, min(chunk_size, q.shape[1]))
    o, state = chunkwise(mix, F.pad(memory, (0, 0, 0, width)), tokens, cu_seqlens, size, exact=True)  # W above P
    return o.to(q.dtype), state[:, :, :width].to(q.dtype).contiguous() if output_final_state else None
