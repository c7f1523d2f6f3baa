"""Sizes of real models, which the grids are measured at."""

from collections.abc import Iterable

Shape = dict[str, int | tuple[int, ...]]

MODEL_WIDTHS = (128, 768, 2048, 3072, 4096, 8192, 16384)
MLP_WIDTHS = (1536, 8192, 14336, 28672)
VOCABULARIES = (1000, 32000, 50257, 128256, 262144)


def rows_by(width: str, widths: Iterable[int], rows: str = "rows", most: int = 2**27) -> list[Shape]:
    """Each width at row counts from decoding to long-context training, up to `most` elements."""
    counts = (1, 64, 1024, 4096, 16384, 131072)
    return [{width: n, rows: tuple(m for m in counts if m * n <= most)} for n in widths]


def sequences(*models: Shape, lengths: Iterable[tuple[int, int]]) -> list[Shape]:
    """Each model at each (batch, seq)."""
    pairs = list(lengths)
    return [{**model, "batch": batch, "seq": seq} for model in models for batch, seq in pairs]
