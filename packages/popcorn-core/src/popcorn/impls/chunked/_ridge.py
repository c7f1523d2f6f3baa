"""Solves one ridge system for each token of a chunk, without forming their matrices.

Token t has the matrix M_t = from_start_t · first + Σ_j weights_(t,j) · k_j k_jᵀ + Diag(ridge). Multiplying each by
a vector takes three matrix products for the whole chunk, so conjugate gradients are much cheaper than a
factorisation for each token. They run until the residual is rounding error, and where they stall, it is factorised.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn.impls.chunked._chunks import is_launch_bound, without_autocast

_TOLERANCE = 4  # of the residual relative to the right-hand side, in units of the dtype's epsilon
_STEPS_FOR_EACH_ROW = 3  # exact arithmetic needs at most one; rounding delays convergence
_CACHED_ELEMENTS = 2**17  # of a right-hand side, so that a CPU iterates within its cache
_FACTORISED_ELEMENTS = 2**24  # bounds the memory of the matrices that exist at once


class Systems(NamedTuple):
    first: Tensor  # [chunks, width, width], symmetric but for rounding
    from_start: Tensor  # [chunks, size, 1]
    weights: Tensor  # [chunks, size, size]
    k: Tensor  # [chunks, size, width]
    ridge: Tensor  # [chunks, 1, width]

    def times(self, x: Tensor) -> Tensor:
        image = torch.bmm(x, self.first.mT).mul_(self.from_start).addcmul_(self.ridge, x)
        return image.baddbmm_(torch.bmm(x, self.k.mT).mul_(self.weights), self.k)

    def diagonals(self) -> Tensor:
        known = torch.addcmul(self.ridge, self.from_start, self.first.diagonal(0, -2, -1)[:, None])
        return known.baddbmm_(self.weights, self.k.square())

    def matrices(self) -> Tensor:
        written = (self.weights[..., None] * self.k[:, None]).mT @ self.k[:, None]
        return written + self.from_start[..., None] * self.first[:, None] + torch.diag_embed(self.ridge)


def _in_groups(solve: Callable[[Systems, Tensor], Tensor], count: int, systems: Systems, rhs: Tensor) -> Tensor:
    groups = zip(*(x.split(max(1, count)) for x in (rhs, *systems)), strict=True)
    return torch.cat([solve(Systems(*parts), rows) for rows, *parts in groups])


def _factorise(systems: Systems, rhs: Tensor) -> Tensor:
    def solve(systems: Systems, rhs: Tensor) -> Tensor:
        return torch.linalg.solve_ex(systems.matrices(), rhs[..., None])[0][..., 0]

    return _in_groups(solve, _FACTORISED_ELEMENTS // (rhs.shape[1] * rhs.shape[2] ** 2), systems, rhs)


def _dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(-1, keepdim=True)


def _iterate(systems: Systems, rhs: Tensor) -> Tensor:
    """Conjugate gradients, preconditioned by the diagonal."""
    limits = torch.finfo(rhs.dtype)
    scale = rhs.abs().amax(-1, keepdim=True).clamp_min(limits.tiny)  # or a small gradient's square would underflow
    inverse = systems.diagonals().reciprocal_()
    x, r = torch.zeros_like(rhs), rhs / scale
    p = inverse * r
    energy = _dot(r, p)
    enough = energy * (_TOLERANCE * limits.eps) ** 2
    active = energy != 0
    look_every = 4 if is_launch_bound(rhs) else 1  # looking waits for the device
    for step in range(1, _STEPS_FOR_EACH_ROW * rhs.shape[-1] + 1):
        image = systems.times(p)
        length = (energy / _dot(p, image)).where(active, 0)
        x.addcmul_(length, p)
        z = inverse * r.addcmul_(length, image, value=-1)
        before, energy = energy, _dot(r, z)
        active = energy.abs() > enough.abs()
        p = z.addcmul_((energy / before).where(active, 0), p)
        if step % look_every == 0 and not active.any():
            return x.mul_(scale)
    stalled = active.flatten(1).any(1)
    return x.mul_(scale).index_put_((stalled,), _factorise(Systems(*(y[stalled] for y in systems)), rhs[stalled]))


def _may_wait_for(x: Tensor) -> bool:
    """Whether the host can look at values: not while a graph is being traced or captured."""
    return not (torch.compiler.is_compiling() or x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing()))


class _Solve(torch.autograd.Function):
    """The gradient comes from one more solve, so no iteration is kept."""

    @staticmethod
    def forward(ctx: Any, rhs: Tensor, *parts: Tensor) -> Tensor:
        systems = Systems(*parts)
        if not _may_wait_for(rhs):
            x = _factorise(systems, rhs)
        elif is_launch_bound(rhs):
            x = _iterate(systems, rhs)
        else:
            x = _in_groups(_iterate, _CACHED_ELEMENTS // rhs.shape[1:].numel(), systems, rhs)
        ctx.save_for_backward(x, *parts)
        return x

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        x, first, from_start, weights, k, ridge = ctx.saved_tensors
        with without_autocast(x.device):
            y = solve_ridge(Systems(first.mT, from_start, weights, k, ridge), upstream)
            # The gradient of M_t is −y_t x_tᵀ.
            xk, yk = -x @ k.mT, y @ k.mT
            return (
                y,
                (y * -from_start).mT @ x,
                -_dot(y @ first, x),
                xk * yk,
                (weights * xk).mT @ y - (weights * yk).mT @ x,
                -(x * y).sum(1, keepdim=True),
            )


def solve_ridge(systems: Systems, rhs: Tensor) -> Tensor:
    """The rows x_t with M_t x_t = rhs_t."""
    return _Solve.apply(rhs, *systems)
