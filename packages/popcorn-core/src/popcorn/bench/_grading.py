"""The rule that says whether a result is right. docs/validation.md derives it and states its limits."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_ROUNDOFF = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11, torch.float32: 2.0**-16, torch.float64: 2.0**-40}
_BIAS_FROM = 256  # with fewer elements, rounding alone can look like a bias


def roundoff(*dtypes: torch.dtype) -> float:
    """The relative error that is granted outright: one rounding in 16 bits, a few hundred in wider types."""
    return max(_ROUNDOFF.get(dtype, 0.0) for dtype in dtypes)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1] if x.ndim else 1)


def _row_rms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=1) / x.shape[1] ** 0.5


def _row_peak(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, torch.inf, dim=1)


def _scale(x: Tensor) -> Tensor:
    """Each row's RMS plus the tensor's, so that a row which happens to be tiny isn't held to nothing."""
    rms = _row_rms(x)
    return rms + rms.square().mean().sqrt()


def _dot(x: Tensor, y: Tensor) -> Tensor:
    return torch.dot(x.flatten(), y.flatten())


@dataclass
class Answer:
    """One output or gradient in float64, with the error that a right kernel may have.

    Call `allow` with each estimate of unavoidable error before `measure`.
    """

    shape: torch.Size
    dtype: torch.dtype
    truth: Tensor  # as rows, and zero where it is not graded
    graded: Tensor
    must_overflow: Tensor | None  # None for a gradient, which is not graded where the truth is not finite
    row_allowance: Tensor
    peak_allowance: Tensor
    bias_allowance: Tensor

    @staticmethod
    def of(truth: Tensor, narrow: Tensor, unit: float, upstream_rms: Tensor | None) -> "Answer":
        """`narrow` is the reference's own result in the call's dtypes; `upstream_rms` marks a gradient."""
        shape, dtype = narrow.shape, narrow.dtype
        if truth.numel() == 0 or not dtype.is_floating_point:
            nothing = truth.new_zeros((), dtype=torch.float64)
            return Answer(shape, dtype, truth, nothing, None, nothing, nothing, nothing)
        truth, narrow, limits = _rows(truth.double()), _rows(narrow), torch.finfo(dtype)
        unit = max(unit, roundoff(dtype))
        # Near the top of the range, and where the reference itself overflows, either result is right.
        graded = (truth.abs() < limits.max / 2) & narrow.isfinite()
        must_overflow = ~truth.isfinite() if upstream_rms is None else None
        truth = truth.where(graded, 0)
        # GPUs may flush subnormals in any type with float32's range, but not in float16.
        floor = truth.new_full((), 2 * limits.smallest_normal * (limits.eps if dtype == torch.float16 else 1))
        if upstream_rms is not None:  # terms that cancel exactly in theory leave a trace in practice
            floor = floor + 4 * unit * upstream_rms * (truth.abs().max() <= 1e-10 * upstream_rms)
        rows, peak = 2 * unit * _scale(truth) + floor, 4 * unit * _row_peak(truth)
        bias = 2 * unit + floor / _row_rms(truth).square().mean().sqrt()
        answer = Answer(shape, dtype, truth, graded, must_overflow, rows, peak, bias)
        answer.allow(narrow)
        return answer

    def _deviation(self, result: Tensor) -> Tensor:
        return (_rows(result) - self.truth).masked_fill_(~self.graded, 0)

    def allow(self, result: Tensor, random: bool = False) -> None:
        """Grant four times the error of `result`. A `random` error could as well have been all bias."""
        if self.graded.ndim == 0:
            return
        noise = self._deviation(result).nan_to_num_(0, 0, 0)
        self.row_allowance = self.row_allowance + 4 * _scale(noise)
        self.peak_allowance = self.peak_allowance + 4 * _row_peak(noise)
        if self.must_overflow is None:
            # A gradient's terms cancel in a few rows, where one sample of the noise can be small by luck.
            self.row_allowance = self.row_allowance + _row_rms(noise).max()
            self.peak_allowance = self.peak_allowance + _row_peak(noise).max()
        energy = _dot(self.truth, self.truth)
        bias = (_dot(noise, noise) / energy).sqrt() if random else 4 * _dot(noise, self.truth).abs() / energy
        self.bias_allowance = self.bias_allowance + bias

    def measure(self, result: Tensor) -> Tensor:
        """Counts and ratios for `describe`, left on the device so that one transfer serves a whole call."""
        if self.graded.ndim == 0:
            wrong = (result != self.truth).sum()
            return torch.stack([wrong, *[torch.zeros_like(wrong)] * 3]).double()
        finite = _rows(result).isfinite()
        misplaced = self.graded & ~finite
        if self.must_overflow is not None:
            misplaced |= self.must_overflow & finite
        error = self._deviation(result).nan_to_num_(0, 0, 0)
        rows = (_row_rms(error) / self.row_allowance).max()
        peak = (_row_peak(error) / (self.peak_allowance + 2 * self.row_allowance)).max()
        slack = self.bias_allowance * _dot(self.truth, self.truth)
        bias = (_dot(error, self.truth).abs() / slack).nan_to_num(0) * (error.numel() >= _BIAS_FROM)
        return torch.stack([misplaced.sum().double(), rows, peak, bias])

    def describe(self, result: Tensor, measures: Sequence[float]) -> str | None:
        """What differs, where and by how much, or None if the result is right."""
        misplaced, rows, peak, bias = measures
        if not misplaced and max(rows, peak, bias) <= 1:
            return None
        if self.graded.ndim == 0:
            return f"has {misplaced:.0f} wrong of {result.numel()} integers"
        error = self._deviation(result)
        if misplaced:
            missing = (~error.isfinite()).flatten().nonzero()
            if len(missing) == 0:
                return f"is finite at {misplaced:.0f} entries where the reference is not"
            return f"has {misplaced:.0f} non-finite entries; {self._entry(result, int(missing[0]))}"
        if max(rows, peak) <= 1:
            gain = float(_dot(error, self.truth) / _dot(self.truth, self.truth))
            return f"is {gain:+.2%} off throughout, {bias:.1f} times what is allowed"
        worst = int((error.abs() / self.row_allowance[:, None]).argmax())
        return f"is off by {max(rows, peak):.3g} times what is allowed; {self._entry(result, worst)}"

    def _entry(self, result: Tensor, flat: int) -> str:
        index, rest = [], flat
        for size in reversed(self.shape):
            rest, position = divmod(rest, size)
            index.append(position)
        found, expected = float(result[tuple(reversed(index))]), float(self.truth.flatten()[flat])
        return f"{index[::-1]} is {found:.6g}, not {expected:.6g}"
